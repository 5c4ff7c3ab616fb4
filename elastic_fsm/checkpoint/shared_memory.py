"""A snapshot in files of shared memory, which outlive the process that wrote them.

A file holds pieces of arrays, then a JSON header, then the header's length. Both ends are one release.
"""

import collections
import functools
import hashlib
import json
import math
import mmap
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from elastic_fsm.checkpoint import json_values, serialization, transfer
from elastic_fsm.checkpoint.layout import Layout, may_differ
from elastic_fsm.checkpoint.serialization import SerializedSnapshot
from elastic_fsm.checkpoint.snapshot import CheckpointMetadata, Leaf
from elastic_fsm.runtime.channel import SharedFile

_LENGTH_BYTES = 8
_ALIGNMENT = 64

ShardIndex = tuple[tuple[int, int], ...]
"""A start and a stop for each dimension."""


@dataclass(frozen=True)
class Shard:
    leaf: int
    index: ShardIndex
    data: Any
    processes: frozenset[int]  # all that have a replica of it


@dataclass(frozen=True)
class LocalShards:
    """One process's part of a snapshot. Two with one digest hold the same values outside their pieces."""

    header: dict[str, Any]
    digest: str
    shards: Sequence[Shard]

    @classmethod
    def of(cls, snapshot: SerializedSnapshot) -> "LocalShards":
        """The arrays may be on devices, or whole on the host."""
        entries, shards, own = [], [], {}
        for number, leaf in enumerate(snapshot.leaves):
            entries.append(serialization.describe(leaf))
            if leaf.path in snapshot.layout.placements and not may_differ(leaf.value) and not leaf.variants:
                entries[-1] |= {"shape": leaf.value.shape, "dtype": leaf.value.dtype.name}
                shards += _shards(number, leaf.value)
            else:
                own[leaf.path] = json_values.encode(np.array(leaf.value) if may_differ(leaf.value) else leaf.value)
        metadata = snapshot.metadata.to_json() | {"seconds": snapshot.metadata.progress.seconds}
        values = {"position": metadata["position"], "leaves": own}
        digest = hashlib.sha256(json.dumps(values).encode()).hexdigest()
        header = {"bookmark": metadata, "layout": snapshot.layout.to_json(), "outline": snapshot.structure}
        return cls(header | {"leaves": entries, "own": values, "digest": digest}, digest, shards)

    def contents(self) -> set[str]:
        """Names for what it holds. A snapshot is whole while each name is in some file."""
        return {self.digest, *(_name(processes) for processes in {shard.processes for shard in self.shards})}

    def held_only_by(self, processes: frozenset[int]) -> "LocalShards":
        return replace(self, shards=[shard for shard in self.shards if shard.processes <= processes])


def _name(processes: frozenset[int]) -> str:
    return hashlib.sha256(str(sorted(processes)).encode()).hexdigest()[:16]


def _shards(number: int, array: Any) -> list[Shard]:
    if not isinstance(array, jax.Array):
        return [Shard(number, _shard_index((), array.shape), array, frozenset())]
    holders = _holders(array.sharding, array.shape)
    local = {_shard_index(shard.index, array.shape): shard.data for shard in array.addressable_shards}
    return [Shard(number, shard_index, data, holders[shard_index]) for shard_index, data in local.items()]


@functools.lru_cache(maxsize=1024)
def _holders(sharding: Any, shape: tuple[int, ...]) -> dict[ShardIndex, frozenset[int]]:
    holders = collections.defaultdict(set)
    for device, index in sharding.devices_indices_map(shape).items():
        holders[_shard_index(index, shape)].add(device.process_index)
    return {shard_index: frozenset(processes) for shard_index, processes in holders.items()}


def _shard_index(index: Sequence[Any], shape: Sequence[int]) -> ShardIndex:
    slices = [part for part in index if part is not ...] or [slice(None)] * len(shape)
    return tuple(part.indices(length)[:2] for part, length in zip(slices, shape, strict=True))


def _extent(shard_index: ShardIndex) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in shard_index)


class SharedMemoryBuffer:
    """A file that is written again and again, and stays mapped, since fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self.file = SharedFile.in_memory()
        self._memory: mmap.mmap | None = None

    def write(self, local_shards: LocalShards) -> None:
        offsets, size = [], 0
        for shard in local_shards.shards:
            offsets.append(size)
            size += math.ceil(shard.data.nbytes / _ALIGNMENT) * _ALIGNMENT
        table = [(shard.leaf, shard.index, offset) for shard, offset in zip(local_shards.shards, offsets, strict=True)]
        header = json.dumps(local_shards.header | {"pieces": table}).encode()
        size += _ALIGNMENT  # an empty file cannot be mapped
        os.ftruncate(self.file.fd, size)
        with open(self.file.fd, "r+b", closefd=False) as file:
            file.seek(size)
            file.write(header + len(header).to_bytes(_LENGTH_BYTES))
        if self._memory is None or len(self._memory) != size:
            self._memory = mmap.mmap(self.file.fd, size)
        sources = [shard.data for shard in local_shards.shards]
        targets = [
            np.ndarray(s.shape, s.dtype, self._memory, offset) for s, offset in zip(sources, offsets, strict=True)
        ]
        transfer.copy_out(list(zip(targets, sources, strict=True)))


@dataclass
class ShardedHostArray:
    """An array that lies in pieces. A process reads only the parts that it asks for."""

    shape: tuple[int, ...]
    dtype: Any
    shards: dict[ShardIndex, Any] = field(default_factory=dict)

    def __getitem__(self, index: Sequence[Any]) -> Any:
        wanted = _shard_index(index, self.shape)
        if wanted in self.shards:
            return self.shards[wanted]
        result, filled = np.empty(_extent(wanted), self.dtype), 0
        for shard_index, shard in self.shards.items():
            both = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(shard_index, wanted, strict=True))
            if all(start < stop for start, stop in both):
                result[_within(both, wanted)] = shard[_within(both, shard_index)]
                filled += math.prod(_extent(both))
        if filled != result.size:
            raise RuntimeError(f"the snapshot holds {filled} of the {result.size} values at {wanted}")
        return result


def _within(inner: ShardIndex, outer: ShardIndex) -> tuple[slice, ...]:
    return tuple(slice(start - origin, stop - origin) for (start, stop), (origin, _) in zip(inner, outer, strict=True))


def read(files: Iterable[SharedFile], digests: Sequence[str]) -> SerializedSnapshot:
    """`digests` has each writing process's, in order. The large arrays come back `ShardedHostArray`."""
    headers: dict[str, dict[str, Any]] = {}
    arrays: dict[int, ShardedHostArray] = {}
    for file in files:
        memory = mmap.mmap(file.fd, 0, access=mmap.ACCESS_READ)
        length = int.from_bytes(memory[-_LENGTH_BYTES:])
        header = json.loads(memory[-_LENGTH_BYTES - length : -_LENGTH_BYTES])
        headers[header["digest"]] = header
        for number, corners, offset in header["pieces"]:
            entry, shard_index = header["leaves"][number], tuple(map(tuple, corners))
            array = arrays.setdefault(number, ShardedHostArray(tuple(entry["shape"]), np.dtype(entry["dtype"])))
            array.shards[shard_index] = np.ndarray(_extent(shard_index), array.dtype, memory, offset)
    first = headers[digests[0]]
    leaves = [
        serialization.leaf_from_description(
            entry, arrays[number] if "shape" in entry else json_values.decode(first["own"]["leaves"][entry["path"]])
        )
        for number, entry in enumerate(first["leaves"])
    ]
    metadata = CheckpointMetadata.from_json(first["bookmark"], first["bookmark"]["seconds"])
    metadata, leaves = serialization.join(metadata, leaves, [headers[digest]["own"] for digest in digests])
    return SerializedSnapshot(metadata, Layout.from_json(first["layout"]), first["outline"], leaves)


def gathered(leaf: Leaf) -> Leaf:
    return replace(leaf, value=leaf.value[()]) if isinstance(leaf.value, ShardedHostArray) else leaf
