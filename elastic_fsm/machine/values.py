"""Copies of the machine's frozen values."""

from typing import Any, TypeVar

_Value = TypeVar("_Value")


def replace(value: _Value, /, **changes: Any) -> _Value:
    """As `dataclasses.replace`, which took half of each step's time, for classes that check nothing when made."""
    if not changes.keys() <= vars(value).keys():
        raise TypeError(f"{type(value).__name__} lacks one of {list(changes)}")
    copy = object.__new__(type(value))
    vars(copy).update(vars(value), **changes)
    return copy
