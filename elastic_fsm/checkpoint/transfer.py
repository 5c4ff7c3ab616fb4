"""Copies arrays between devices and host memory, a bounded window at a time.

A device array never shares memory with a snapshot's buffer.
"""

import functools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Sharding
from numpy.typing import NDArray

from elastic_fsm.checkpoint import chunks
from elastic_fsm.checkpoint.chunks import ChunkedArray, Index
from elastic_fsm.runtime.background import in_parallel

WINDOW_BYTES = 128 * 2**20
"""How much is on its way at one time, unless a single shard (to the host) or array (to the devices) is larger."""
ALIGNMENT = 64  # XLA's CPU client uses memory with this alignment in place, and copies any other

_BYTES_PER_THREAD = 16 * 2**20
_THREADS = min(8, os.cpu_count() or 1)
_SMALL_SHARD_BYTES = 2**16

_Array = NDArray[Any]
_Item = TypeVar("_Item")


def to_host(pairs: Sequence[tuple[_Array, Any]]) -> None:
    """Fills the target of each (target, source) pair. A source is on a single device, or on the host."""
    for window in _windows((pair, pair[0].nbytes) for pair in pairs):
        _copy_window(window)


def on_host(source: Any) -> _Array:
    """One shard, for a quick look. On CPU it is a view, which keeps the shard from being donated while it lives."""
    return np.asarray(_start_copy(source, source.nbytes))


def _copy_window(pairs: Sequence[tuple[_Array, Any]]) -> None:
    sources = [_start_copy(source, target.nbytes) for target, source in pairs]
    copies: list[tuple[_Array, _Array]] = []
    for (target, _), source in zip(pairs, map(np.asarray, sources), strict=True):
        if (parts := target.nbytes // _BYTES_PER_THREAD) > 1 and source.flags.c_contiguous:
            target_parts, source_parts = (np.array_split(each.reshape(-1), parts) for each in (target, source))
            copies += zip(target_parts, source_parts, strict=True)
        else:
            copies.append((target, source))
    threads = min(_THREADS, sum(target.nbytes for target, _ in pairs) // _BYTES_PER_THREAD)
    in_parallel([functools.partial(np.copyto, *copy) for copy in copies], threads)


def _start_copy(source: Any, nbytes: int) -> Any:
    """JAX keeps an accelerator's host copy for as long as the array lives, so this goes through a short-lived alias."""
    if nbytes > _SMALL_SHARD_BYTES and isinstance(source, jax.Array):
        source = jax.make_array_from_single_device_arrays(source.shape, source.sharding, [source])
    if hasattr(source, "copy_to_host_async"):
        source.copy_to_host_async()
    return source


def to_devices(arrays: Sequence[ChunkedArray | _Array], shardings: Sequence[Sharding]) -> list[jax.Array]:
    """Returns new device arrays. Of each, only this process's shards are read, and no other process takes part."""
    plans = [
        (array, sharding, _local_indices(sharding, array.shape))
        for array, sharding in zip(arrays, shardings, strict=True)
    ]
    sizes = (sum(math.prod(chunks.extent(index)) for index in own) * array.dtype.itemsize for array, _, own in plans)
    return [array for window in _windows(zip(plans, sizes, strict=True)) for array in _place_window(window)]


def _place_window(plans: Sequence[tuple[ChunkedArray | _Array, Sharding, Sequence[Index]]]) -> list[jax.Array]:
    reads = []
    local_shards = []
    for array, _, indices in plans:
        shards = {index: _aligned_empty(chunks.extent(index), array.dtype) for index in indices}
        local_shards.append(shards)
        for index, shard in shards.items():
            if isinstance(array, ChunkedArray):
                reads.append((array, index, shard))
            else:
                shard[...] = array[tuple(slice(*bounds) for bounds in index)]
    chunks.read_into(reads)
    placed = [_from_shards(plan[0], plan[1], shards) for plan, shards in zip(plans, local_shards, strict=True)]
    return jax.block_until_ready(placed)  # type: ignore[no-any-return]


def _from_shards(array: ChunkedArray | _Array, sharding: Sharding, shards: dict[Index, _Array]) -> jax.Array:
    shape = array.shape
    return jax.make_array_from_callback(shape, sharding, lambda slices: shards[chunks.index_of(slices, shape)])


@functools.lru_cache(maxsize=1024)
def _local_indices(sharding: Sharding, shape: tuple[int, ...]) -> list[Index]:
    by_device = sharding.addressable_devices_indices_map(shape)
    return sorted({chunks.index_of(slices, shape) for slices in by_device.values()})


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> _Array:
    raw = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, offset=-raw.ctypes.data % ALIGNMENT)


def _windows(sized: Iterable[tuple[_Item, int]]) -> Iterator[list[_Item]]:
    window: list[_Item] = []
    total = 0
    for item, size in sized:
        if window and total + size > WINDOW_BYTES:
            yield window
            window, total = [], 0
        window.append(item)
        total += size
    yield window
