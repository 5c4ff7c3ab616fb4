"""One call of a jitted function, and the key under which its program is kept.

The key only has to find a program that is likely to be right, and that is safe to run. A trace decides the rest.
"""

import contextlib
import copy
import functools
import hashlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import numpy as np
from jax.sharding import NamedSharding

from elastic_fsm.training import jax_patches

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class StaticArguments:
    """Which arguments `jax.jit` takes for static. Given only numbers or only names, it infers the others."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        numbers, names = options.get("static_argnums"), options.get("static_argnames")
        self.numbers = {numbers} if isinstance(numbers, int) else set(numbers or ())
        self.names = {names} if isinstance(names, str) else set(names or ())
        if (numbers is None) != (names is None):
            for number, parameter in enumerate(inspect.signature(function).parameters.values()):
                is_static = number in self.numbers or parameter.name in self.names
                if is_static and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                    self.numbers.add(number)
                    self.names.add(parameter.name)


class Call:
    def __init__(self, static: StaticArguments, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._static_args = {
            n: each for n, each in enumerate(args) if not static.numbers.isdisjoint((n, n - len(args)))
        }
        self._static_kwargs = {name: kwargs[name] for name in sorted(static.names & kwargs.keys())}
        dynamic_args = tuple(each for number, each in enumerate(args) if number not in self._static_args)
        dynamic_kwargs = {name: each for name, each in kwargs.items() if name not in static.names}
        self.tree: Any
        self.leaves, self.tree = jax.tree.flatten((dynamic_args, dynamic_kwargs))

    @functools.cached_property
    def signature(self) -> tuple[object, ...]:
        """Within one process, calls with equal signatures run the same program."""
        static = tuple(
            (at, type(each), each) for at, each in (*self._static_args.items(), *self._static_kwargs.items())
        )
        leaves = tuple((jax.typeof(leaf), _placement(sharding_of(leaf))) for leaf in self.leaves)
        return static, self.tree, leaves, jax_patches.trace_context()

    @property
    def static_values(self) -> list[Any]:
        return [*self._static_args.values(), *self._static_kwargs.values(), self.tree]

    def key(self, function: str) -> str:
        """The same for equal calls in different workers."""
        text = _ADDRESS.sub("", f"{function} {self.signature} {environment()}")
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]

    def abstract(self, shardings: Sequence[jax.sharding.Sharding | None]) -> "Call":
        """The call with shapes in place of its placed arrays, which the step may donate."""
        call = copy.copy(self)
        call.leaves = [
            jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=jax.typeof(leaf).weak_type, sharding=sharding)
            if sharding
            else leaf
            for leaf, sharding in zip(self.leaves, shardings, strict=True)
        ]
        return call

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        dynamic_args, kwargs = self.tree.unflatten(self.leaves)
        args = list(dynamic_args)
        for number, each in self._static_args.items():
            args.insert(number, each)
        return args, kwargs | self._static_kwargs


def sharding_of(leaf: Any) -> jax.sharding.Sharding | None:
    """None if `jax.jit` is free to place the argument."""
    return leaf.sharding if isinstance(leaf, jax.Array) and leaf.committed else None


def innermost(function: Callable[..., Any]) -> Callable[..., Any]:
    function = inspect.unwrap(function)
    return innermost(function.func) if isinstance(function, functools.partial) else function


def settings_of(function: Callable[..., Any]) -> str:
    """The plain values that are bound into it. They tell apart the functions that one factory returns."""
    values = [*getattr(function, "args", ()), *getattr(function, "keywords", {}).values()]
    for cell in getattr(innermost(function), "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # it is not assigned yet
            values.append(cell.cell_contents)
    return repr([value for value in values if isinstance(value, int | float | str | type | np.dtype)])


def source_of(function: Callable[..., Any]) -> str:
    """Names the function, and changes when its file or the script is edited, which spares a wasted attempt."""
    function = innermost(function)
    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", type(function).__qualname__)
    return f"{module}:{name} {_digest_of(module)} {_digest_of('__main__')}"


@functools.cache
def environment() -> str:
    """What a compiled program depends on, besides its function and its arguments."""
    devices = [(each.id, each.process_index, each.device_kind) for each in jax.devices()]
    backend = jax.devices()[0].client
    # Code for CPU devices uses the instructions of the host that compiled it.
    instructions = np.show_config(mode="dicts").get("SIMD Extensions") if backend.platform == "cpu" else None
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    parts = (jax.__version__, jaxlib.version.__version__, backend.platform_version, devices, instructions, flags)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def _digest_of(module: str) -> str:
    path = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""


@functools.lru_cache(maxsize=1024)
def _placement(sharding: jax.sharding.Sharding | None) -> Hashable:
    """Equal for shardings that are only spelt differently, such as a restored array's and a step's result's."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    sizes = sharding.mesh.shape
    entries = ((entry,) if isinstance(entry, str) else entry or () for entry in sharding.spec)
    split = tuple((dimension, axis) for dimension, axes in enumerate(entries) for axis in axes if sizes[axis] > 1)
    return sharding.mesh, split, sharding.memory_kind
