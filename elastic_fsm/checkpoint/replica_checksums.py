"""Checksums each device's copy of the arrays that are replicated across slices.

The sums are computed on the devices, with no collective, so only four bytes a shard reach the host.
"""

import collections
import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from elastic_fsm.checkpoint import chunks
from elastic_fsm.checkpoint.layout import may_differ
from elastic_fsm.checkpoint.snapshot import StateSnapshot
from elastic_fsm.machine.replicas import ReplicaChecksum


class ReplicaChecksums:
    """For the snapshots of one attempt. Every process must call `of` at the same steps."""

    def __init__(self, slice_of_device: Mapping[Any, int]) -> None:
        self._slice_of_device = slice_of_device
        self._contents = functools.cache(self._find_contents)

    def of(self, flattened: StateSnapshot) -> tuple[ReplicaChecksum, ...]:
        pending = [
            (contents, _summing(array.sharding)(array))
            for leaf in flattened.leaves
            if _is_comparable(array := leaf.value) and (contents := self._contents(array.sharding, array.shape))
        ]
        crcs = collections.Counter[tuple[str, Any]]()
        for contents, sums in pending:
            for shard in sums.addressable_shards:
                key = contents[shard.device], shard.device
                crcs[key] = chunks.crc32(np.asarray(shard.data).tobytes(), crcs[key])
        found = (
            ReplicaChecksum(content, self._slice_of_device[device], crc) for (content, device), crc in crcs.items()
        )
        return tuple(dict.fromkeys(found))

    def _find_contents(self, sharding: NamedSharding, shape: chunks.Shape) -> dict[Any, str]:
        """For each device, a name for the devices that hold the same shard. Empty if no shard spans two slices."""
        holders: dict[chunks.Index, list[Any]] = collections.defaultdict(list)
        for device, slices in sharding.devices_indices_map(shape).items():
            holders[chunks.index_of(slices, shape)].append(device)
        if not sharding.device_set <= self._slice_of_device.keys():
            return {}
        if all(len({self._slice_of_device[device] for device in devices}) == 1 for devices in holders.values()):
            return {}
        contents: dict[Any, str] = {}
        for devices in holders.values():
            name = hashlib.sha256(str(sorted(device.id for device in devices)).encode()).hexdigest()[:12]
            contents |= dict.fromkeys(devices, name)
        return contents


def _is_comparable(value: Any) -> bool:
    if not (isinstance(value, jax.Array) and value.size and isinstance(value.sharding, NamedSharding)):
        return False
    return value.sharding.memory_kind != "pinned_host" and not may_differ(value)


@functools.lru_cache(maxsize=256)
def _summing(sharding: NamedSharding) -> Callable[[jax.Array], jax.Array]:
    """A function that gives one sum for each device."""
    each_device = PartitionSpec(sharding.mesh.axis_names)
    return jax.jit(
        jax.shard_map(_sum_of_bits, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=each_device, check_vma=False)
    )


def _sum_of_bits(shard: jax.Array) -> jax.Array:
    """Each word has an odd weight, so no flip of one bit leaves the sum as it was."""
    if jnp.issubdtype(shard.dtype, jnp.complexfloating):
        shard = jnp.stack([shard.real, shard.imag])
    elif shard.dtype.itemsize == 1:  # some of these types are narrower than a byte
        shard = shard.astype(jnp.float32)
    words = jax.lax.bitcast_convert_type(shard, jnp.uint16 if shard.dtype.itemsize == 2 else jnp.uint32).reshape(-1)
    weights = 2 * jax.lax.iota(jnp.uint32, len(words)) + 1
    return jnp.sum(words.astype(jnp.uint32) * weights, dtype=jnp.uint32, keepdims=True)
