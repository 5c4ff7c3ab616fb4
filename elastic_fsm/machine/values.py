"""The machine's values. A replay makes millions, so they are kept cheap."""

from dataclasses import dataclass, field
from typing import Any, TypeVar, dataclass_transform

_Value = TypeVar("_Value")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def value(kind: type[_Value]) -> type[_Value]:
    """A dataclass that mypy holds to be frozen. One that is frozen at run time takes four times as long to make."""
    return dataclass(unsafe_hash=True)(kind)


def replace(original: _Value, /, **changes: Any) -> _Value:
    """As `dataclasses.replace`, in a fifth of the time."""
    copy = object.__new__(type(original))
    copy.__dict__ = fields = original.__dict__ | changes
    if len(fields) > len(original.__dict__):
        raise TypeError(f"{type(original).__name__} lacks one of {list(changes)}")
    return copy
