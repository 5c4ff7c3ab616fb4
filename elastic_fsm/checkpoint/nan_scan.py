"""Looks for NaN in a state's leaves, at about the speed at which memory can be read."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

_VALUES_AT_A_TIME = 2**20


@functools.cache
def can_hold_nan(dtype: np.dtype[Any]) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def holds_nan(value: Any) -> bool:
    """For a value in host memory. Anything but a float or an array of floats holds none."""
    if not isinstance(value, float | complex | np.generic | np.ndarray):
        return False
    array = np.asarray(value)
    if not (array.size and can_hold_nan(array.dtype)):
        return False
    if array.dtype in (np.float32, np.float64):
        return bool(np.isnan(array.max()))  # NaN wins every comparison here, and no second array is made
    values = array.reshape(-1)
    if array.dtype in (np.float16, jnp.bfloat16):
        return _holds_16_bit_nan(values)
    return any(np.isnan(values[at : at + _VALUES_AT_A_TIME]).any() for at in range(0, len(values), _VALUES_AT_A_TIME))


def _holds_16_bit_nan(values: NDArray[Any]) -> bool:
    """NumPy is slow with these types. As integers, a NaN's bits lie above those of the infinity of its sign."""
    positive, negative = np.array([np.inf, -np.inf], values.dtype).view(np.uint16)
    return bool(values.view(np.int16).max() > positive or values.view(np.uint16).max() > negative)
