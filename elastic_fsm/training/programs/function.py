"""What `elastic_fsm.jit` returns in a supervised worker.

It passes its calls on to `jax.jit`, and keeps the programs that come of them. In a later attempt it runs the kept
program until a trace has confirmed it, by which time JAX's own caches hold it, and `jax.jit` takes over again.
"""

import collections
import contextlib
import functools
import threading
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from elastic_fsm.training import jax_patches
from elastic_fsm.training.jax_patches import Compilation
from elastic_fsm.training.programs.call import Call, StaticArguments, environment, settings_of, sharding_of, source_of
from elastic_fsm.training.programs.interface import NotKeptError, ProgramCaller, constants_of, describe
from elastic_fsm.training.programs.kept import KeptPrograms
from elastic_fsm.training.programs.program_file import KeptProgram, write_program
from elastic_fsm.training.programs.python_state import PythonState
from elastic_fsm.training.programs.thread_context import in_this_context

_Runner = Callable[[Sequence[Any]], Any]

_lookalikes: collections.Counter[str] = collections.Counter()
"""Counts the functions, or calls, that have the same description, so that their order can tell them apart."""


class _Compiled(NamedTuple):
    compilation: Compilation
    fingerprint: str | None
    executable: Any
    serialize: Callable[[], bytes]


class KeptFunction:
    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._jitted: Any = jax.jit(function, **options)
        self._static = StaticArguments(function, options)
        source = source_of(function)
        self._function = function
        self._identity = _numbered(f"{source} {settings_of(function)} {sorted(options.items())}")
        self._keys: dict[Hashable, str] = {}  # by signature
        self._checks_ended: list[threading.Event] = []
        self._name = source.split()[0].partition(":")[2]
        self._unchecked: dict[Hashable, _Runner | None] = {}  # by signature; None leaves the call to `jax.jit`
        self._is_warmed_up = False  # it was used before the steps, and has not been called in them yet
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        programs = KeptPrograms.in_use
        if programs is None or programs.thread != threading.get_ident() or not jax_patches.is_outside_traces():
            self._is_warmed_up |= programs is None
            return self._jitted(*args, **kwargs)
        was_warmed_up, self._is_warmed_up = self._is_warmed_up, False
        if programs.checks.is_open and (result := self._run_unchecked(programs, args, kwargs)):
            return result[0]
        compiled: list[_Compiled] = []
        with jax_patches.CompileHook(functools.partial(_load_or_compile, programs, compiled)):
            result = self._jitted(*args, **kwargs)
        if compiled and programs.can_publish:
            try:
                self._publish(programs, Call(self._static, args, kwargs), compiled[-1])
            except Exception as error:
                programs.warn_once(self._name, error)
        elif was_warmed_up and not compiled:
            programs.warn_once(self._name, NotKeptError("it was compiled before the first step, as by a warm-up"))
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        """`lower`, `trace`, `eval_shape` and the rest are those of `jax.jit`."""
        if name in ("lower", "trace"):
            if (programs := KeptPrograms.in_use) is None:
                self._is_warmed_up = True
            elif self._checks_ended:
                # A check learns nothing from a program that is in JAX's caches already, so it must come first.
                programs.checks.trace_now()
                for has_ended in self._checks_ended:
                    has_ended.wait()
        return getattr(object.__getattribute__(self, "_jitted"), name)

    def __reduce__(self) -> Any:
        return self._jitted.__reduce__()

    def _run_unchecked(self, programs: KeptPrograms, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Returns the result in a list, which is empty if no kept program answers the call."""
        try:
            call = Call(self._static, args, kwargs)
            if call.signature not in self._unchecked:
                self._unchecked[call.signature] = None
                self._load(programs, call)
        except Exception:  # `jax.jit` has a better message for a bad argument, and needs no kept program
            return []
        return [run(call.leaves)] if (run := self._unchecked[call.signature]) else []

    def _load(self, programs: KeptPrograms, call: Call) -> None:
        if (program := programs.with_key(key := self._key(call))) is None:
            return
        caller = ProgramCaller(program.interface, program.constants(), call)
        with jax_patches.CompileHook(program.load):
            run = caller.bind(caller.compile(call.leaves))
        abstract, has_ended = call.abstract(caller.arguments), threading.Event()
        python_state = PythonState(self._function, *call.static_values)

        def find_change() -> str | None:
            return (change := python_state.find_change()) and f"{self._name} cannot be checked: {change}"

        def check() -> str | None:
            try:
                return find_change() or self._find_difference(program, abstract, caller)
            finally:
                has_ended.set()

        if programs.checks.add(key, behind_steps=in_this_context(check), after_step=find_change):
            programs.note_in_use(key)
            self._checks_ended.append(has_ended)
            self._unchecked[call.signature] = run

    def _key(self, call: Call) -> str:
        if call.signature not in self._keys:
            self._keys[call.signature] = _numbered(call.key(self._identity))
        return self._keys[call.signature]

    def _find_difference(self, program: KeptProgram, call: Call, caller: ProgramCaller) -> str | None:
        """Traces the function, which also readies `jax.jit` to run the kept program without a pause."""
        is_same = False

        def load_if_same(compilation: Compilation) -> Any:
            nonlocal is_same
            if not (is_same := _fingerprint(compilation) == program.fingerprint):
                raise NotKeptError  # a rank must not compile while the others step
            return program.load(compilation)

        traced = self._trace(call)
        lowered = traced.lower()
        with contextlib.suppress(NotKeptError), jax_patches.CompileHook(load_if_same):
            compiled = lowered.compile()
            if is_same and describe(traced, compiled, call, caller.arguments) == program.interface:
                return None
        return f"{self._name} now traces to another program"

    def _publish(self, programs: KeptPrograms, call: Call, new: _Compiled) -> None:
        """Raises unless a new worker could check the program, and call it as `jax.jit` does."""
        compilation, fingerprint, executable, serialize = new
        if not compilation.spans_all_processes:
            raise NotKeptError("it runs on the devices of only some processes; place its arguments on the whole mesh")
        if fingerprint is None:
            raise NotKeptError("it has callbacks into Python")
        key = self._key(call)
        if not programs.lacks(key, fingerprint):
            return

        def same_executable(compilation: Compilation) -> Any:
            if _fingerprint(compilation) != fingerprint:
                raise NotKeptError("it traces to another program each time")
            return executable

        arguments = list(map(sharding_of, call.leaves))
        call = call.abstract(arguments)
        traced = self._trace(call)
        lowered = traced.lower()
        with jax_patches.CompileHook(same_executable):
            compiled = lowered.compile()
        interface, constants = describe(traced, compiled, call, arguments), constants_of(compiled)
        caller = ProgramCaller(interface, constants, call)
        with jax_patches.CompileHook(lambda compilation: executable):
            stand_in = caller.compile(call.leaves)
        if not caller.acts_like(compiled, stand_in):
            raise NotKeptError("its arguments or results are placed in a way that cannot be described")
        python_state = PythonState(self._function, *call.static_values)
        programs.publish(
            self._name, key, python_state, lambda: write_program(fingerprint, interface, constants, serialize())
        )

    def _trace(self, call: Call) -> Any:
        args, kwargs = call.arguments()
        traced = self._jitted.trace(*args, **kwargs)
        if traced.jaxpr.effects:
            raise NotKeptError("it has side effects, such as a mutable array")
        return traced


def _numbered(text: str) -> str:
    _lookalikes[text] += 1
    return f"{text}.{_lookalikes[text]}"


def _load_or_compile(programs: KeptPrograms, compiled: list[_Compiled], compilation: Compilation) -> Any:
    """No rank compiles a program that was offered, because another may have loaded it without a trace."""
    fingerprint = _fingerprint(compilation)
    program = programs.with_fingerprint(fingerprint) if fingerprint else None
    executable = program.load(compilation) if program else compilation.compile()
    compiled.append(_Compiled(compilation, fingerprint, executable, (program or compilation).serialize))
    return executable


def _fingerprint(compilation: Compilation) -> str | None:
    """Equal only if XLA would be asked for the same program. None if that program belongs to this process."""
    key = None if compilation.has_callbacks else compilation.cache_key()
    return key and f"{key} {environment()}"
