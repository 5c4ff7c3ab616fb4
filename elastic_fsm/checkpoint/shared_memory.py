"""Writes and reads snapshots in shared-memory files, which outlive the worker that wrote them.

A file holds one process's shards, then a JSON header, then the header's length. The format has no version, because
the writer and the reader always run the same release.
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
from elastic_fsm.rpc.shared_file import SharedFile

_LENGTH_BYTES = 8
_ALIGNMENT = 64

ShardIndex = tuple[tuple[int, int], ...]
"""Where a shard lies in its array: a start and a stop for each dimension."""


@dataclass(frozen=True)
class Shard:
    """One rectangular part of an array, with its data."""

    leaf: int  # the array's position among the snapshot's leaves
    index: ShardIndex
    data: Any
    processes: frozenset[int]  # every process that holds a replica of it


@dataclass(frozen=True)
class LocalShards:
    """One process's part of a snapshot: its shards of the large arrays, and a header with everything else.

    `digest` is a hash of the values that may differ between processes. Processes with the same digest can be restored
    from each other's headers.
    """

    header: dict[str, Any]
    digest: str
    shards: Sequence[Shard]

    @classmethod
    def of(cls, snapshot: SerializedSnapshot) -> "LocalShards":
        """Collects this process's shards, without copying them. Each array may be on devices, or whole on the host."""
        entries = []
        shards = []
        own = {}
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
        header = {"metadata": metadata, "layout": snapshot.layout.to_json(), "structure": snapshot.structure}
        return cls(header | {"leaves": entries, "own": values, "digest": digest}, digest, shards)

    def contents(self) -> set[str]:
        """Returns a name for the header, and one for each group of shards that the same processes hold.

        A snapshot can be restored for as long as each of its names is in some surviving file.
        """
        return {self.digest, *(_content_name(processes) for processes in {shard.processes for shard in self.shards})}

    def held_only_by(self, processes: frozenset[int]) -> "LocalShards":
        """Keeps only the shards that have no replica outside these processes, and so would be lost with them."""
        return replace(self, shards=[shard for shard in self.shards if shard.processes <= processes])


def _content_name(processes: frozenset[int]) -> str:
    return hashlib.sha256(str(sorted(processes)).encode()).hexdigest()[:16]


def _shards(number: int, array: Any) -> list[Shard]:
    if not isinstance(array, jax.Array):
        return [Shard(number, _shard_index((), array.shape), array, frozenset())]
    holders = _holders(array.sharding, array.shape)
    local = {_shard_index(shard.index, array.shape): shard.data for shard in array.addressable_shards}
    return [Shard(number, shard_index, data, holders[shard_index]) for shard_index, data in local.items()]


@functools.lru_cache(maxsize=1024)
def _holders(sharding: Any, shape: tuple[int, ...]) -> dict[ShardIndex, frozenset[int]]:
    """Returns, for each shard of an array with this sharding, the processes that hold it."""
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
    """A shared-memory file that is reused for many snapshots.

    It stays mapped between them, because faulting in fresh pages costs more than the copy itself.
    """

    def __init__(self) -> None:
        self.file = SharedFile.in_memory()
        self._memory: mmap.mmap | None = None

    def write(self, local_shards: LocalShards) -> None:
        """Replaces the file's contents with these shards, copied from the devices."""
        offsets = []
        size = 0
        for shard in local_shards.shards:
            offsets.append(size)
            size += math.ceil(shard.data.nbytes / _ALIGNMENT) * _ALIGNMENT
        table = [(shard.leaf, shard.index, offset) for shard, offset in zip(local_shards.shards, offsets, strict=True)]
        header = json.dumps(local_shards.header | {"shards": table}).encode()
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
    """An array that is held as separate shards in host memory. Indexing it reads only the shards that are needed."""

    shape: tuple[int, ...]
    dtype: Any
    shards: dict[ShardIndex, Any] = field(default_factory=dict)

    def __getitem__(self, index: Sequence[Any]) -> Any:
        wanted = _shard_index(index, self.shape)
        if wanted in self.shards:
            return self.shards[wanted]
        result = np.empty(_extent(wanted), self.dtype)
        filled = 0
        for shard_index, shard in self.shards.items():
            overlap = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(shard_index, wanted, strict=True))
            if all(start < stop for start, stop in overlap):
                result[_within(overlap, wanted)] = shard[_within(overlap, shard_index)]
                filled += math.prod(_extent(overlap))
        if filled != result.size:
            raise RuntimeError(f"the snapshot holds {filled} of the {result.size} values at {wanted}")
        return result


def _within(inner: ShardIndex, outer: ShardIndex) -> tuple[slice, ...]:
    """Returns the slices that select `inner` from a shard that lies at `outer`."""
    return tuple(slice(start - origin, stop - origin) for (start, stop), (origin, _) in zip(inner, outer, strict=True))


def read(files: Iterable[SharedFile], digests: Sequence[str]) -> SerializedSnapshot:
    """Assembles a snapshot from its files. `digests` has the digest of each process that wrote it, in order.

    The large arrays are not copied: each is returned as a `ShardedHostArray` over the mapped files.
    """
    headers: dict[str, dict[str, Any]] = {}
    arrays: dict[int, ShardedHostArray] = {}
    for file in files:
        memory = mmap.mmap(file.fd, 0, access=mmap.ACCESS_READ)
        length = int.from_bytes(memory[-_LENGTH_BYTES:])
        header = json.loads(memory[-_LENGTH_BYTES - length : -_LENGTH_BYTES])
        headers[header["digest"]] = header
        for number, bounds, offset in header["shards"]:
            entry = header["leaves"][number]
            shard_index = tuple(map(tuple, bounds))
            array = arrays.setdefault(number, ShardedHostArray(tuple(entry["shape"]), np.dtype(entry["dtype"])))
            array.shards[shard_index] = np.ndarray(_extent(shard_index), array.dtype, memory, offset)
    first = headers[digests[0]]
    leaves = [
        serialization.leaf_from_description(
            entry, arrays[number] if "shape" in entry else json_values.decode(first["own"]["leaves"][entry["path"]])
        )
        for number, entry in enumerate(first["leaves"])
    ]
    metadata = CheckpointMetadata.from_json(first["metadata"], first["metadata"]["seconds"])
    metadata, leaves = serialization.join(metadata, leaves, [headers[digest]["own"] for digest in digests])
    return SerializedSnapshot(metadata, Layout.from_json(first["layout"]), first["structure"], leaves)


def gathered(leaf: Leaf) -> Leaf:
    """Returns the leaf with its `ShardedHostArray`, if it has one, joined into a single NumPy array."""
    return replace(leaf, value=leaf.value[()]) if isinstance(leaf.value, ShardedHostArray) else leaf
