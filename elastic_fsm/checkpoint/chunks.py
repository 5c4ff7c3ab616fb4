"""Cuts arrays into chunks, the unit in which they are checksummed, sent and stored, and reads parts of them back.

A chunk lies within one shard, and is a contiguous run of that shard's bytes. An array's chunks have one shape.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401 (so that NumPy knows its dtypes by name)
import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from elastic_fsm.runtime.background import in_parallel

CHUNK_BYTES = 4 * 2**20
READ_THREADS = 8

Shape = tuple[int, ...]
Position = tuple[int, ...]
"""Where a chunk or a shard lies in its array, counted in chunks or in shards."""
Index = tuple[tuple[int, int], ...]
"""A rectangular part of an array: a start and a stop for each dimension."""
Bytes = bytes | bytearray | memoryview


crc32: Callable[..., int] = zlib_ng.crc32  # the same values as zlib's, several times as fast


class DamageError(ValueError):
    """Saved data is missing, or is not what was written."""


@functools.lru_cache(maxsize=4096)
def chunk_shape(shard_shape: Shape, itemsize: int) -> Shape:
    """The shape of about `CHUNK_BYTES` that divides the shard evenly, by cutting its leading dimensions."""
    for axis, length in enumerate(shard_shape):
        rest = shard_shape[axis + 1 :]
        if (rows := CHUNK_BYTES // (math.prod(rest) * itemsize)) >= 1:
            return (1,) * axis + (_divisor_near(length, rows),) + rest
    return shard_shape


def _divisor_near(length: int, most: int) -> int:
    """The largest divisor of `length` up to `most`, unless that is tiny: then the next one."""
    low = [divisor for divisor in range(1, math.isqrt(length) + 1) if length % divisor == 0]
    divisors = {*low, *(length // divisor for divisor in low)}
    below = max(divisor for divisor in divisors if divisor <= most)
    return below if below == length or below * 64 >= most else min(each for each in divisors if each > most)


def whole(shape: Sequence[int]) -> Index:
    return tuple((0, length) for length in shape)


def index_of(slices: Sequence[slice] | None, shape: Sequence[int]) -> Index:
    """Converts the slices by which JAX places a shard."""
    return tuple(part.indices(length)[:2] for part, length in zip(slices or (), shape, strict=True))


def extent(index: Index) -> Shape:
    return tuple(stop - start for start, stop in index)


def positions(index: Index, tile: Sequence[int]) -> Iterator[Position]:
    """The chunks, or the shards, of the shape `tile` that overlap this part of the array, in row-major order."""
    ranges = (range(start // size, -(-stop // size)) for (start, stop), size in zip(index, tile, strict=True))
    return itertools.product(*ranges)


def ordinal(position: Position, shape: Sequence[int], tile: Sequence[int]) -> int:
    """The place of `position` among `positions(whole(shape), tile)`."""
    number = 0
    for coordinate, length, size in zip(position, shape, tile, strict=True):
        number = number * -(-length // size) + coordinate
    return number


def position_name(position: Position) -> str:
    """As zarr names a chunk."""
    return ".".join(map(str, position)) or "0"


def chunk_key(leaf: int, position: Position) -> str:
    """Names a chunk within the whole state. `leaf` is the number of its array."""
    return f"{leaf}/{position_name(position)}"


def as_bytes(array: NDArray[Any]) -> Any:
    """The array's bytes in row-major order, without a copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


@dataclass(frozen=True)
class ChunkedArray:
    """A saved array of which nothing has been read yet. `read_chunk` checks each chunk's checksum, if it has one."""

    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape
    # It may save a copy, by filling and returning the buffer that it is given.
    read_chunk: Callable[[Position, memoryview | None], Bytes]
    whole_crc: int | None = None  # format version 1 has one checksum for the whole array, and none for its chunks
    path: str = ""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, index: Index | None = None) -> NDArray[Any]:
        index = whole(self.shape) if index is None else index
        read_into([(self, index, result := np.empty(extent(index), self.dtype))])
        return result

    def verify(self) -> None:
        """Reads every chunk and keeps none. Raises `DamageError` if one is not what was written."""
        if self.whole_crc is not None:
            self.read(whole([1] * len(self.shape)))  # the reader of the first value checks them all
        else:
            everywhere = positions(whole(self.shape), self.chunks)
            in_parallel([functools.partial(self.read_chunk, position, None) for position in everywhere], READ_THREADS)

    def _copy_chunk(self, position: Position, index: Index, target: NDArray[Any]) -> None:
        """Copies what the chunk has of `index` into `target`, which holds that part of the array."""
        in_chunk: list[Any] = []
        in_target: list[Any] = []
        for coordinate, size, (start, stop) in zip(position, self.chunks, index, strict=True):
            origin = coordinate * size
            low, high = max(start, origin), min(stop, origin + size)
            in_chunk.append(slice(low - origin, high - origin))
            in_target.append(slice(low - start, high - start))
        part = target[(*in_target, ...)]
        buffer = memoryview(as_bytes(part)) if part.shape == self.chunks and part.flags.c_contiguous else None
        data = self.read_chunk(position, buffer)
        if len(data) != math.prod(self.chunks) * self.dtype.itemsize:
            raise DamageError(f"a chunk of {self.path} has the wrong size")
        if data is not buffer:
            part[...] = np.ndarray(self.chunks, self.dtype, data)[(*in_chunk, ...)]

    def _check_whole_crc(self, index: Index, values: NDArray[Any]) -> None:
        """Checks the whole array, given the values at `index`. The rest is read one row of chunks at a time."""
        crc = crc32(f"{self.dtype.name}{self.shape}".encode())
        if index == whole(self.shape):
            crc = crc32(as_bytes(values), crc)
        else:
            for start in range(0, self.shape[0], self.chunks[0]):
                rows = ((start, min(start + self.chunks[0], self.shape[0])), *whole(self.shape[1:]))
                values = np.empty(extent(rows), self.dtype)
                for position in positions(rows, self.chunks):
                    self._copy_chunk(position, rows, values)
                crc = crc32(as_bytes(values), crc)
        if crc != self.whole_crc:
            raise DamageError(f"{self.path} does not match its checksum")


def read_into(requests: Sequence[tuple[ChunkedArray, Index, NDArray[Any]]]) -> None:
    """Fills the target of each (array, index, target), reading only the chunks that overlap the index."""
    copies = [
        functools.partial(array._copy_chunk, position, index, target)
        for array, index, target in requests
        for position in positions(index, array.chunks)
    ]
    in_parallel(copies, READ_THREADS)
    # Of the readers that share an array between them, the one with its first value checks it for all.
    for array, index, target in requests:
        if array.whole_crc is not None and not any(start for start, _ in index):
            array._check_whole_crc(index, target)
