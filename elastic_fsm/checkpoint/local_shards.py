"""One process's part of a snapshot: which of its shards go into which file, and the header that describes the state.

Every process that holds the same shards lays them out in the same way, without a word to the others.
"""

import collections
import functools
import hashlib
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding
from numpy.typing import NDArray

from elastic_fsm.checkpoint import chunks, json_values, tree_structure
from elastic_fsm.checkpoint.chunks import Index, Shape
from elastic_fsm.checkpoint.description import Description, Entry, can_be_chunked
from elastic_fsm.checkpoint.layout import may_differ
from elastic_fsm.checkpoint.nan_scan import can_hold_nan, holds_nan
from elastic_fsm.checkpoint.snapshot import Leaf, StateSnapshot
from elastic_fsm.checkpoint.transfer import ALIGNMENT

ProcessOf = Callable[[Any], int]
"""Gives the index of the process that a device belongs to."""

_process_of = operator.attrgetter("process_index")


@dataclass(frozen=True)
class _Tiling:
    """How a sharding cuts up an array of one shape. A shard's content is named after the processes that hold it."""

    shard_shape: Shape
    contents: tuple[str, ...]  # of every shard, in row-major order
    local: tuple[tuple[Index, str, Any], ...]  # this process's shards: each one's index, content, and a device


@dataclass(frozen=True)
class Shard:
    """One of this process's shards, and its place in the file of its content."""

    leaf: int
    index: Index
    dtype: np.dtype[Any]
    device: Any  # None for a NumPy array
    offset: int

    @property
    def shape(self) -> Shape:
        return chunks.extent(self.index)

    def data_in(self, flattened: StateSnapshot) -> Any:
        """The shard in the live state: an array on one device, or on the host."""
        array = flattened.leaves[self.leaf].value
        if self.device is None:
            return array
        return next(each.data for each in array.addressable_shards if each.device is self.device)

    def chunk_spans(self) -> Iterator[tuple[str, int, int]]:
        """Each chunk's key, offset and size."""
        shape = chunks.chunk_shape(self.shape, self.dtype.itemsize)
        size = math.prod(shape) * self.dtype.itemsize
        for number, position in enumerate(chunks.positions(self.index, shape)):
            yield chunks.chunk_key(self.leaf, position), self.offset + number * size, size


class LocalShards:
    """It copies the state's small values at once, and keeps no reference to any array."""

    def __init__(self, flattened: StateSnapshot, process: int, process_of: ProcessOf = _process_of) -> None:
        self._process = process
        self._process_of = process_of
        self.by_content: dict[str, list[Shard]] = collections.defaultdict(list)
        self.file_bytes = collections.Counter[str]()  # by content
        self.total_bytes = 0  # of the arrays that are kept in chunks, over all processes
        self._small_leaves_with_nan: list[str] = []
        self._tilings: dict[tuple[str, ...], int] = {}
        self._entries = [self._add(number, leaf) for number, leaf in enumerate(flattened.leaves)]
        self.outline = replace(flattened, leaves=list(map(_without_array, flattened.leaves)))

    def header(self) -> Description:
        outline = self.outline
        return outline.metadata.to_json() | {
            "seconds": outline.metadata.progress.seconds,
            "layout": outline.layout.to_json(),
            "outline": tree_structure.encode_structure(outline.shapes()),
            "leaves": [leaf.to_json() | entry for leaf, entry in zip(outline.leaves, self._entries, strict=True)],
            "tilings": list(self._tilings),
        }

    def leaves_with_nan(self, read: Callable[[str, Shard], NDArray[Any]]) -> list[str]:
        """The paths of those of which this process's part holds NaN. `read` takes a content, and one of its shards."""
        numbers = {
            shard.leaf
            for content, own in self.by_content.items()
            for shard in own
            if can_hold_nan(shard.dtype) and holds_nan(read(content, shard))
        }
        return [*(self.outline.leaves[number].path for number in sorted(numbers)), *self._small_leaves_with_nan]

    def _add(self, number: int, leaf: Leaf) -> Entry:
        array = leaf.value
        if not _is_kept_in_chunks(array):
            if holds_nan(own := _own_value(array)):
                self._small_leaves_with_nan.append(leaf.path)
            return {"value": json_values.encode(own)}
        sharding = array.sharding if isinstance(array, jax.Array) else None
        tiling = _tiling(sharding, array.shape, self._process, self._process_of)
        shard_bytes = math.prod(tiling.shard_shape) * array.dtype.itemsize
        for index, content, device in tiling.local:
            self.by_content[content].append(Shard(number, index, array.dtype, device, self.file_bytes[content]))
            self.file_bytes[content] += math.ceil(shard_bytes / ALIGNMENT) * ALIGNMENT
        self.total_bytes += array.nbytes
        return {
            "shape": array.shape,
            "dtype": array.dtype.name,
            "chunks": chunks.chunk_shape(tiling.shard_shape, array.dtype.itemsize),
            "shard": tiling.shard_shape,
            "tiling": self._tilings.setdefault(tiling.contents, len(self._tilings)),
        }


def _is_kept_in_chunks(value: Any) -> bool:
    """Every other value is in the header, since it may differ between processes or Orbax cannot hold it."""
    if isinstance(value, jax.Array):
        return can_be_chunked(value) and not may_differ(value)
    return isinstance(value, np.ndarray) and can_be_chunked(value) and jax.process_count() == 1


def _own_value(value: Any) -> Any:
    if isinstance(value, jax.Array):
        return np.array(value) if value.size else np.empty(value.shape, value.dtype)
    return None if callable(value) else value


def _without_array(leaf: Leaf) -> Leaf:
    if isinstance(leaf.value, jax.Array | np.ndarray):
        return replace(leaf, value=_stand_in(leaf.value.shape, leaf.value.dtype))
    return leaf


@functools.lru_cache(maxsize=1024)
def _stand_in(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.broadcast_to(np.empty((), dtype), shape)


@functools.lru_cache(maxsize=1024)
def _tiling(sharding: Sharding | None, shape: Shape, process: int, process_of: ProcessOf) -> _Tiling:
    if sharding is None:
        return _Tiling(shape, (_content_name((0,)),), ((chunks.whole(shape), _content_name((0,)), None),))
    devices: dict[Index, list[Any]] = collections.defaultdict(list)
    for device, slices in sharding.devices_indices_map(shape).items():
        devices[chunks.index_of(slices, shape)].append(device)
    contents = []
    local = []
    for index in sorted(devices):
        contents.append(_content_name(tuple(sorted(set(map(process_of, devices[index]))))))
        if own := [device for device in devices[index] if process_of(device) == process]:
            local.append((index, contents[-1], own[0]))
    return _Tiling(sharding.shard_shape(shape), tuple(contents), tuple(local))


def _content_name(processes: tuple[int, ...]) -> str:
    return hashlib.sha256(str(processes).encode()).hexdigest()[:12]
