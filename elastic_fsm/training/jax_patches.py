"""Every use of JAX's private names, and every patch to JAX.

If JAX has moved a name, a function falls back to a harmless default, or raises and so has `elastic_fsm.jit` fall back
to `jax.jit`. A test then fails to tell us.
"""

import copy
import functools
import importlib
import socket
import threading
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from types import FunctionType, SimpleNamespace
from typing import Any

import jax


def find(module: str, name: str) -> Any:
    """Returns the module's attribute, or None if this version of JAX lacks the module or the attribute."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


def forget_effect_tokens() -> None:
    """Drops JAX's effect tokens, which would make a later `jax.effects_barrier()` raise a failed attempt's error."""
    if tokens := find("jax._src.dispatch", "runtime_tokens"):
        tokens.clear()


def coordinator_host() -> str:
    """Returns the host of JAX's coordinator, which is process 0. Falls back to this host's name."""
    address = getattr(find("jax._src.distributed", "global_state"), "coordinator_address", None)
    return address.rpartition(":")[0].strip("[]") if address else socket.gethostname()


def cache_compilations_of_every_process(only_on_cpu: bool = False) -> bool:
    """Lets every CPU process write to the persistent compile cache. Returns whether JAX could be patched.

    JAX lets only process 0 write. On CPU the other processes have different cache keys, so without this patch they
    compile again after every restart. With `only_on_cpu`, a program for an accelerator is not written at all.
    """
    write = find("jax._src.compiler", "_cache_write")
    obtain = find("jax._src.compiler", "compile_or_get_cached")
    if not (obtain and isinstance(write, FunctionType) and "distributed" in write.__code__.co_names):
        return False
    as_process_0 = {"distributed": SimpleNamespace(global_state=SimpleNamespace(process_id=0))}
    write_anyway = FunctionType(write.__code__, write.__globals__ | as_process_0, argdefs=write.__defaults__)
    latest = threading.local()

    def write_on_cpu(key: str, seconds: float, name: str, backend: Any, executable: Any, *callbacks: Any) -> None:
        if backend.platform != "cpu":
            if not only_on_cpu:
                write(key, seconds, name, backend, executable, *callbacks)
            return
        long_enough = max(seconds, jax.config.values["jax_persistent_cache_min_compile_time_secs"])
        write_anyway(key, long_enough, name, backend, executable, *callbacks)
        latest.was_written = not any(callbacks)

    def obtain_from_cache(*arguments: Any, **options: Any) -> Any:
        # In JAX 0.12, a CPU rank that has just compiled deadlocks with one that loaded from the cache.
        # So a rank that has compiled and cached a program loads it back, like the others.
        latest.was_written = False
        executable = obtain(*arguments, **options)
        return obtain(*arguments, **options) if latest.was_written else executable

    write.__globals__.update(_cache_write=write_on_cpu, compile_or_get_cached=obtain_from_cache)
    return True


def bind_gloo_to(host: str) -> bool:
    """Makes CPU collectives listen on this address. Returns whether JAX could be patched.

    Without the patch, gloo uses the address that the host's name resolves to.
    """
    library = find("jax._src.xla_bridge", "_jax")
    if not hasattr(library, "make_gloo_tcp_collectives"):
        return False
    library.make_gloo_tcp_collectives = functools.partial(library.make_gloo_tcp_collectives, hostname=host)
    return True


def is_outside_traces() -> bool:
    """False inside `jit`, `grad` and their like. It is always False if JAX has moved the name, so nothing is kept."""
    return bool(_trace_state_clean and _trace_state_clean())


def trace_context() -> Hashable:
    """The settings of this thread on which a trace depends, such as the mesh."""
    return find("jax._src.config", "trace_context")()  # type: ignore[no-any-return]


def setting_class() -> type[Any]:
    """The class of JAX's settings, each of which has a value of its own in each thread."""
    return find("jax._src.config", "config_ext").Config  # type: ignore[no-any-return]


def constants_of(compiled: Any) -> list[Any]:
    """The closed-over arrays that newer JAX passes to a program before its arguments. Older JAX embeds them."""
    return list(getattr(compiled._params, "const_args", ()))


class Compilation:
    """JAX's request for an executable. The arguments are those of `compile_or_get_cached`."""

    def __init__(self, obtain: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        self._obtain = functools.partial(obtain, *arguments, **options)
        self._serialized: bytes | None = None
        self.executable: Any = None
        self._backend, self._module, self._device_array, self._options, callbacks, self._devices, *_ = arguments
        self.has_callbacks = bool(callbacks)
        self.spans_all_processes = len({device.process_index for device in self._devices}) == jax.process_count()

    def cache_key(self) -> str | None:
        """JAX's own key, with the devices' ids in place of the topology, which on CPU differs from rank to rank."""
        if not isinstance(get := find("jax._src.cache_key", "get"), FunctionType):
            return None
        options = copy.deepcopy(self._options)
        debug = options.executable_build_options.debug_options
        debug.xla_gpu_per_fusion_autotune_cache_dir = ""  # only a host that has the run directory has a cache
        ids = repr([device.id for device in self._devices]).encode()
        hash_ids = {"_hash_accelerator_config": lambda digest, _devices: digest.update(ids)}
        get_with_ids = FunctionType(get.__code__, get.__globals__ | hash_ids, argdefs=get.__defaults__)
        return str(get_with_ids(self._module, self._device_array, options, self._backend))

    def compile(self) -> Any:
        """Compiles, or reads JAX's compile cache."""
        cache_reads: list[bytes] = []
        outer = _cache_reads.set(cache_reads)
        try:
            self.executable = self._obtain()
        finally:
            _cache_reads.reset(outer)
        self._serialized = cache_reads[-1] if cache_reads else None
        return self.executable

    def load(self, serialized: bytes) -> Any:
        return self._backend.deserialize_executable(serialized, self._devices, self._options)

    def serialize(self) -> bytes:
        """Call it after `compile`. A CPU executable that was itself loaded would leave its machine code out."""
        return self._serialized or self.executable.serialize()


class CompileHook:
    """Within its `with` block, `answer` is asked for each executable that JAX needs on this thread."""

    def __init__(self, answer: Callable[[Compilation], Any]) -> None:
        self._answer = answer

    def __enter__(self) -> None:
        _install_compile_hook()
        self._outer = _answer.set(self._answer)

    def __exit__(self, *error: object) -> None:
        _answer.reset(self._outer)


@functools.cache
def _install_compile_hook() -> None:
    """If JAX has moved a name, no hook is ever asked, so nothing is kept."""
    obtain = find("jax._src.compiler", "compile_or_get_cached")
    extract = find("jax._src.compilation_cache", "extract_executable_and_time")

    def ask_hook(*arguments: Any, **options: Any) -> Any:
        answer = _answer.get()
        return answer(Compilation(obtain, *arguments, **options)) if answer else obtain(*arguments, **options)

    def note_cache_read(entry: bytes) -> Any:
        serialized, seconds = extract(entry)
        _cache_reads.get([]).append(serialized)
        return serialized, seconds

    if obtain and extract:
        vars(importlib.import_module("jax._src.compiler")).update(compile_or_get_cached=ask_hook)
        vars(importlib.import_module("jax._src.compilation_cache")).update(extract_executable_and_time=note_cache_read)


_trace_state_clean = find("jax._src.core", "trace_state_clean")
_answer: ContextVar[Callable[[Compilation], Any] | None] = ContextVar("answer", default=None)
_cache_reads: ContextVar[list[bytes]] = ContextVar("cache_reads")
