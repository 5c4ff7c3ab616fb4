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

from elastic_fsm.runtime.channel import SharedFile
from elastic_fsm.training import plain, stored, transfer
from elastic_fsm.training.layout import Layout, may_differ
from elastic_fsm.training.snapshot import Bookmark, Leaf
from elastic_fsm.training.stored import Stored

_LENGTH_BYTES = 8
_ALIGNMENT = 64

Box = tuple[tuple[int, int], ...]
"""A start and a stop for each dimension."""


@dataclass(frozen=True)
class Piece:
    leaf: int
    box: Box
    data: Any
    processes: frozenset[int]  # all that have a replica of it


@dataclass(frozen=True)
class Share:
    """One process's part of a snapshot. Two with one digest hold the same values outside their pieces."""

    header: dict[str, Any]
    digest: str
    pieces: Sequence[Piece]

    @classmethod
    def of(cls, snapshot: Stored) -> "Share":
        """The arrays may be on devices, or whole on the host."""
        entries, pieces, own = [], [], {}
        for number, leaf in enumerate(snapshot.leaves):
            entries.append(stored.describe(leaf))
            if leaf.path in snapshot.layout.placements and not may_differ(leaf.value) and not leaf.variants:
                entries[-1] |= {"shape": leaf.value.shape, "dtype": leaf.value.dtype.name}
                pieces += _pieces(number, leaf.value)
            else:
                own[leaf.path] = plain.encode(np.array(leaf.value) if may_differ(leaf.value) else leaf.value)
        bookmark = snapshot.bookmark.to_json() | {"seconds": snapshot.bookmark.progress.seconds}
        values = {"position": bookmark["position"], "leaves": own}
        digest = hashlib.sha256(json.dumps(values).encode()).hexdigest()
        header = {"bookmark": bookmark, "layout": snapshot.layout.to_json(), "outline": snapshot.outline}
        return cls(header | {"leaves": entries, "own": values, "digest": digest}, digest, pieces)

    def contents(self) -> set[str]:
        """Names for what it holds. A snapshot is whole while each name is in some file."""
        return {self.digest, *(_name(processes) for processes in {piece.processes for piece in self.pieces})}

    def held_only_by(self, processes: frozenset[int]) -> "Share":
        return replace(self, pieces=[piece for piece in self.pieces if piece.processes <= processes])


def _name(processes: frozenset[int]) -> str:
    return hashlib.sha256(str(sorted(processes)).encode()).hexdigest()[:16]


def _pieces(number: int, array: Any) -> list[Piece]:
    if not isinstance(array, jax.Array):
        return [Piece(number, _box((), array.shape), array, frozenset())]
    holders = _holders(array.sharding, array.shape)
    shards = {_box(shard.index, array.shape): shard.data for shard in array.addressable_shards}
    return [Piece(number, box, data, holders[box]) for box, data in shards.items()]


@functools.lru_cache(maxsize=1024)
def _holders(sharding: Any, shape: tuple[int, ...]) -> dict[Box, frozenset[int]]:
    holders = collections.defaultdict(set)
    for device, index in sharding.devices_indices_map(shape).items():
        holders[_box(index, shape)].add(device.process_index)
    return {box: frozenset(processes) for box, processes in holders.items()}


def _box(index: Sequence[Any], shape: Sequence[int]) -> Box:
    slices = [part for part in index if part is not ...] or [slice(None)] * len(shape)
    return tuple(part.indices(length)[:2] for part, length in zip(slices, shape, strict=True))


def _extent(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


class Buffer:
    """A file that is written again and again, and stays mapped, since fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self.file = SharedFile.in_memory()
        self._memory: mmap.mmap | None = None

    def write(self, share: Share) -> None:
        offsets, size = [], 0
        for piece in share.pieces:
            offsets.append(size)
            size += math.ceil(piece.data.nbytes / _ALIGNMENT) * _ALIGNMENT
        table = [(piece.leaf, piece.box, offset) for piece, offset in zip(share.pieces, offsets, strict=True)]
        header = json.dumps(share.header | {"pieces": table}).encode()
        size += _ALIGNMENT  # an empty file cannot be mapped
        os.ftruncate(self.file.fd, size)
        with open(self.file.fd, "r+b", closefd=False) as file:
            file.seek(size)
            file.write(header + len(header).to_bytes(_LENGTH_BYTES))
        if self._memory is None or len(self._memory) != size:
            self._memory = mmap.mmap(self.file.fd, size)
        sources = [piece.data for piece in share.pieces]
        targets = [
            np.ndarray(s.shape, s.dtype, self._memory, offset) for s, offset in zip(sources, offsets, strict=True)
        ]
        transfer.copy_out(list(zip(targets, sources, strict=True)))


@dataclass
class Scattered:
    """An array that lies in pieces. A process reads only the parts that it asks for."""

    shape: tuple[int, ...]
    dtype: Any
    pieces: dict[Box, Any] = field(default_factory=dict)

    def __getitem__(self, index: Sequence[Any]) -> Any:
        wanted = _box(index, self.shape)
        if wanted in self.pieces:
            return self.pieces[wanted]
        result, filled = np.empty(_extent(wanted), self.dtype), 0
        for box, piece in self.pieces.items():
            both = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, wanted, strict=True))
            if all(start < stop for start, stop in both):
                result[_within(both, wanted)] = piece[_within(both, box)]
                filled += math.prod(_extent(both))
        if filled != result.size:
            raise RuntimeError(f"the snapshot holds {filled} of the {result.size} values at {wanted}")
        return result


def _within(inner: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(slice(start - origin, stop - origin) for (start, stop), (origin, _) in zip(inner, outer, strict=True))


def read(files: Iterable[SharedFile], digests: Sequence[str]) -> Stored:
    """`digests` has each writing process's, in order. The large arrays come back `Scattered`."""
    headers: dict[str, dict[str, Any]] = {}
    arrays: dict[int, Scattered] = {}
    for file in files:
        memory = mmap.mmap(file.fd, 0, access=mmap.ACCESS_READ)
        length = int.from_bytes(memory[-_LENGTH_BYTES:])
        header = json.loads(memory[-_LENGTH_BYTES - length : -_LENGTH_BYTES])
        headers[header["digest"]] = header
        for number, corners, offset in header["pieces"]:
            entry, box = header["leaves"][number], tuple(map(tuple, corners))
            array = arrays.setdefault(number, Scattered(tuple(entry["shape"]), np.dtype(entry["dtype"])))
            array.pieces[box] = np.ndarray(_extent(box), array.dtype, memory, offset)
    first = headers[digests[0]]
    leaves = [
        stored.described(
            entry, arrays[number] if "shape" in entry else plain.decode(first["own"]["leaves"][entry["path"]])
        )
        for number, entry in enumerate(first["leaves"])
    ]
    bookmark = Bookmark.from_json(first["bookmark"], first["bookmark"]["seconds"])
    bookmark, leaves = stored.join(bookmark, leaves, [headers[digest]["own"] for digest in digests])
    return Stored(bookmark, Layout.from_json(first["layout"]), first["outline"], leaves)


def gathered(leaf: Leaf) -> Leaf:
    return replace(leaf, value=leaf.value[()]) if isinstance(leaf.value, Scattered) else leaf
