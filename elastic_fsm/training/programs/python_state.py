"""The Python values that a trace of a function can read, so that a later trace can be known to read the same.

`jax.jit` reads them during the call. If the caller then changes one, as in `model.eval(); f(); model.train()`, a trace
behind the steps would be of another program, and could confirm a wrong one.
"""

import argparse
import collections
import dis
import functools
import sys
import threading
import types
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from jax.tree_util import PyTreeDef

from elastic_fsm.training.programs.call import innermost
from elastic_fsm.training.programs.interface import NotKeptError

MAX_OBJECTS = 1_000_000
MAX_CHECKSUMMED_BYTES = 2**26  # a larger NumPy array counts as changed only if it is replaced

_SCALARS = (bool, int, float, complex, str, bytes, types.NoneType)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, functools.partial, types.MethodType, staticmethod, property)
_OPAQUE_PACKAGES = sys.stdlib_module_names | {"jax", "jaxlib", "numpy", "elastic_fsm"}
_ABSENT = object()


class PythonState:
    """Follows closures, containers and attributes and, in the user's own code, the globals that it names.

    Of the user's modules and plain objects it follows only the attributes that such code names, so that a trainer's
    step counter does not count.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._own_package = _package_of(innermost(function))
        self._readings: list[tuple[str, Callable[[], list[Any]], list[Any]]] = []
        self._queue = collections.deque(("an argument", each) for each in (function, *arguments))
        self._attribute_names = {"__call__", "__getattr__", "__getitem__"}
        self._namespaces: list[tuple[Mapping[str, Any], set[str]]] = []  # each with the names not followed yet
        seen: dict[int, Any] = {}
        while self._queue:
            name, value = self._queue.popleft()
            if not isinstance(value, _SCALARS) and id(value) not in seen:
                seen[id(value)] = value
                self._visit(name, value)
            if len(seen) + len(self._queue) > MAX_OBJECTS:
                raise NotKeptError(f"it can reach over {MAX_OBJECTS:,} Python objects")
            if not self._queue:
                for namespace, unfollowed in self._namespaces:
                    self._follow(namespace, named := unfollowed & self._attribute_names)
                    unfollowed -= named

    def find_change(self) -> str | None:
        for name, read, before in self._readings:
            if len(now := read()) != len(before) or not all(map(_is_same, now, before)):
                return f"it can read `{name}`, which changed after the call"
        return None

    def _visit(self, name: str, value: Any) -> None:
        kind: Any = type(value)
        if issubclass(kind, dict):
            self._record(name, lambda: [part for item in list(dict.items(value)) for part in item])
        elif issubclass(kind, list | tuple | set | frozenset):
            self._record(name, lambda: list(value))
        elif kind is np.ndarray and value.nbytes <= MAX_CHECKSUMMED_BYTES:
            self._record(name, lambda: [zlib.crc32(value.tobytes())])
        elif kind is PyTreeDef:
            self._queue += ((name, part) for part in (*(value.node_data() or ()), *value.children()))
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif issubclass(kind, types.ModuleType):
            if self._is_own(value.__name__):
                self._namespaces.append((vars(value), set(vars(value))))
        elif issubclass(kind, type):
            for base in value.__mro__:
                if self._is_own(base.__module__):
                    self._visit_attributes(vars(base), value)
        elif issubclass(kind, _RECORDS) or _package_of(kind) not in _OPAQUE_PACKAGES:
            self._queue.append((name, kind))
            self._visit_attributes(getattr(value, "__dict__", {}), kind)
            for slot in _slots(kind):
                self._record(slot, functools.partial(_read_slot, value, slot))
        else:  # such as a jitted or a cached function
            self._follow(getattr(value, "__dict__", {}), ["__wrapped__"])

    def _visit_function(self, function: types.FunctionType) -> None:
        self._queue.append((function.__name__, (function.__defaults__, function.__kwdefaults__)))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._record(name, functools.partial(_read_slot, cell, "cell_contents"))
        if self._is_own(function.__globals__.get("__name__", "")):
            global_names, attribute_names = _names_in(function.__code__)
            # A module's `threading.local` is copied to the thread that traces, as it is at the call.
            shared = {name for name in global_names if not isinstance(function.__globals__.get(name), threading.local)}
            self._follow(function.__globals__, shared)
            self._attribute_names |= attribute_names

    def _visit_attributes(self, namespace: Mapping[str, Any], owner: type) -> None:
        if all(base is object or self._is_own(base.__module__) for base in owner.__mro__):
            self._namespaces.append((namespace, set(namespace)))
        else:  # a library's code may read any of them
            self._follow(namespace, list(namespace))

    def _follow(self, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in names:
            self._record(name, functools.partial(_read_item, namespace, name))

    def _record(self, name: str, read: Callable[[], list[Any]]) -> None:
        self._readings.append((name, read, values := read()))
        self._queue += ((name, value) for value in values)

    def _is_own(self, module: str) -> bool:
        package = module.partition(".")[0]
        return not _is_library(module) or (package == self._own_package and package not in _OPAQUE_PACKAGES)


@functools.cache
def _is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in _OPAQUE_PACKAGES or "site-packages" in file or "dist-packages" in file


def _package_of(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


@functools.cache
def _names_in(code: types.CodeType) -> tuple[set[str], set[str]]:
    """The globals that the code reads, and the attributes, with those of the functions inside it."""
    instructions = list(dis.get_instructions(code))
    global_names = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    attribute_names = {each.argval for each in instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            global_names |= _names_in(constant)[0]
            attribute_names |= _names_in(constant)[1]
    return global_names, attribute_names


@functools.cache
def _slots(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType) and name != "__dict__"]


def _read_item(namespace: Mapping[str, Any], name: str) -> list[Any]:
    return [namespace.get(name, _ABSENT)]


def _read_slot(holder: Any, name: str) -> list[Any]:
    try:
        return [object.__getattribute__(holder, name)]
    except (AttributeError, ValueError):  # it is empty
        return []


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (isinstance(first, _SCALARS) and type(first) is type(second) and first == second)
