"""Turns the machine's values into plain JSON data and back, checking each field against its annotation."""

import dataclasses
import enum
import functools
import math
import types
import typing
from typing import Any

_type_hints = functools.cache(typing.get_type_hints)


def to_json(item: Any) -> Any:
    if dataclasses.is_dataclass(item):
        return {name: to_json(field) for name, field in vars(item).items()}
    return list(map(to_json, item)) if isinstance(item, tuple) else item


def from_json(hint: Any, data: Any) -> Any:
    """Data that does not fit raises `AttributeError`, `KeyError`, `TypeError` or `ValueError`."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:  # always `X | None`
        return None if data is None else from_json(arguments[0], data)
    if origin is tuple:
        return tuple(from_json(arguments[0], item) for item in data)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return hint(**{name: from_json(_type_hints(hint)[name], item) for name, item in data.items()})
    if isinstance(hint, enum.EnumType):
        return hint(data)
    if hint in (int, float) and type(data) in (int, hint):
        if not (abs(data) < 2**63 or (hint is float and type(data) is float and math.isfinite(data))):
            raise ValueError("a number is out of range")
    elif type(data) is not hint:
        raise TypeError(f"{type(data).__name__} in place of {hint.__name__}")
    return data
