"""Encodes small Python and NumPy values as JSON, keeping their exact types, without pickle."""

import base64
from typing import Any

import ml_dtypes
import numpy as np

_AS_IS = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any) -> Any:
    """Returns the value as JSON data. Raises `TypeError` for a value that `decode` could not rebuild exactly."""
    kind = type(value)
    if kind in _AS_IS:
        return value
    if kind in _COLLECTIONS.values():
        return {kind.__name__: [encode(item) for item in value]}
    if kind is dict:
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is complex:
        return {"complex": [value.real, value.imag]}
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject and not value.dtype.fields:
        name = value.dtype.name if hasattr(ml_dtypes, value.dtype.name) else value.dtype.str
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {"numpy": [name, shape, encode(value.tobytes())]}
    raise TypeError(f"a value of type {kind.__name__} cannot be saved without pickle")


def decode(data: Any) -> Any:
    """The reverse of `encode`."""
    if not isinstance(data, dict):
        return data
    [(kind, content)] = data.items()
    match kind:
        case "dict":
            return {decode(key): decode(item) for key, item in content}
        case "bytes":
            return base64.b64decode(content)
        case "complex":
            return complex(*content)
        case "numpy":
            name, shape, raw = content
            array = np.ndarray(shape or (), np.dtype(name), bytearray(decode(raw)))
            return array[()] if shape is None else array
    return _COLLECTIONS[kind](map(decode, content))
