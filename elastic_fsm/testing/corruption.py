"""Spoils a state as faulty hardware would."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def with_nan(state: Any) -> Any:
    def spoil(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
        is_float = isinstance(leaf, float) or (is_array and jnp.issubdtype(leaf.dtype, jnp.floating))
        return leaf * float("nan") if is_float else leaf

    return jax.tree.map(spoil, state)


def with_flipped_bit(state: Any, devices: Collection[Any]) -> Any:
    """Flips one bit on these devices alone, in the largest array that other devices hold too."""
    leaves = jax.tree.leaves(state)
    replicated = [number for number, leaf in enumerate(leaves) if _has_other_copies(leaf, devices)]
    if not replicated:
        raise ValueError("BitFlip needs an array of floats that is replicated across slices, and this state has none")
    number = max(replicated, key=lambda number: leaves[number].nbytes)
    array = leaves[number]
    with jax.set_mesh(None):
        shards = [
            jax.device_put(_flipped(each.data), each.device) if each.device in devices else each.data
            for each in array.addressable_shards
        ]
        leaves[number] = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
    return jax.tree.unflatten(jax.tree.structure(state), leaves)


def _has_other_copies(leaf: Any, devices: Collection[Any]) -> bool:
    if not (isinstance(leaf, jax.Array) and leaf.size and jnp.issubdtype(leaf.dtype, jnp.floating)):
        return False
    indices = leaf.sharding.devices_indices_map(leaf.shape)
    own = [index for device, index in indices.items() if device in devices]
    return any(index in own for device, index in indices.items() if device not in devices)


def _flipped(shard: jax.Array) -> Any:
    values = np.array(shard)
    # A bit of the mantissa that is high enough for rounding not to mend it.
    values.reshape(-1).view(np.uint8)[max(0, values.itemsize - 2)] ^= 1
    return values
