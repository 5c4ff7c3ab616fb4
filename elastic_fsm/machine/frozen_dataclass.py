"""Cheap immutable dataclasses for the machine's states and events, of which a simulation makes millions."""

from dataclasses import dataclass, field
from typing import Any, TypeVar, dataclass_transform

_Value = TypeVar("_Value")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def value(kind: type[_Value]) -> type[_Value]:
    """Makes a dataclass that only mypy treats as frozen. A really frozen one takes four times as long to create."""
    return dataclass(unsafe_hash=True)(kind)


def replace(original: _Value, /, **changes: Any) -> _Value:
    """Does what `dataclasses.replace` does, in a fifth of the time."""
    copy = object.__new__(type(original))
    copy.__dict__ = fields = original.__dict__ | changes
    if len(fields) > len(original.__dict__):
        raise TypeError(f"{type(original).__name__} lacks one of {list(changes)}")
    return copy
