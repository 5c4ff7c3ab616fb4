"""Copies arrays between devices and host buffers. A device array never shares memory with a buffer."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from numpy.typing import NDArray

_Array = NDArray[Any]

_ALIGNMENT = 64  # XLA's CPU client uses memory with this alignment in place, and copies any other
_CHUNK_BYTES = 32 * 2**20
_THREADS = min(8, os.cpu_count() or 1)


def to_host(arrays: Sequence[jax.Array], buffers: Sequence[_Array]) -> None:
    """Fills each buffer from its array, reading one replica of each shard."""
    shards = [
        (buffer[(*shard.index, ...)], shard.data)
        for array, buffer in zip(arrays, buffers, strict=True)
        for shard in array.addressable_shards
        if shard.replica_id == 0
    ]
    copy_out(shards)


def copy_out(pairs: Sequence[tuple[_Array, Any]]) -> None:
    """Fills the target of each (target, source) pair. A source is on a single device, or on the host."""
    for _, source in pairs:
        if isinstance(source, jax.Array):
            source.copy_to_host_async()
    _copy_all([(target, np.asarray(source)) for target, source in pairs])


def to_devices(buffers: Sequence[_Array], shardings: Sequence[NamedSharding]) -> list[jax.Array]:
    """Returns new device arrays with the buffers' values. Overwriting a buffer later does not change them."""
    copies: list[tuple[_Array, _Array]] = []
    plans = [_host_shards(buffer, sharding, copies) for buffer, sharding in zip(buffers, shardings, strict=True)]
    _copy_all(copies)
    arrays = [
        jax.make_array_from_callback(buffer.shape, sharding, lambda index, shards=shards: shards[str(index)])  # type: ignore[misc]
        for buffer, sharding, shards in zip(buffers, shardings, plans, strict=True)
    ]
    return jax.block_until_ready(arrays)  # type: ignore[no-any-return]


def _host_shards(buffer: _Array, sharding: NamedSharding, copies: list[tuple[_Array, _Array]]) -> dict[str, _Array]:
    """Returns the host array to give JAX for each local shard, by its index as text.

    A CPU device would use the buffer's own memory, so it is given a new array instead. The (target, source) pair that
    fills that array is added to `copies`, for the caller to carry out.
    """
    indices: dict[str, Any] = {
        str(index): index for index in sharding.addressable_devices_indices_map(buffer.shape).values()
    }
    shards = {name: buffer[(*(index or ()), ...)] for name, index in indices.items()}
    if sharding.mesh.devices.flat[0].platform != "cpu":
        return shards
    aligned = {name: _aligned_like(shard) for name, shard in shards.items()}
    copies += zip(aligned.values(), shards.values(), strict=True)
    return aligned


def _aligned_like(array: _Array) -> _Array:
    raw = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    return np.ndarray(array.shape, array.dtype, raw, offset=-raw.ctypes.data % _ALIGNMENT)


def _copy_all(pairs: Sequence[tuple[_Array, _Array]]) -> None:
    """Copies each source to its target. Large copies are split into chunks, and run on several threads."""
    if sum(source.nbytes for _, source in pairs) < _CHUNK_BYTES:
        for target, source in pairs:
            np.copyto(target, source)
        return
    chunks: list[tuple[_Array, _Array]] = []
    for target, source in pairs:
        parts = min(len(source), math.ceil(source.nbytes / _CHUNK_BYTES)) if source.nbytes > _CHUNK_BYTES else 0
        split = zip(np.array_split(target, parts), np.array_split(source, parts), strict=True) if parts else None
        chunks += split or [(target, source)]
    with ThreadPoolExecutor(_THREADS, thread_name_prefix="elastic-fsm copy") as pool:
        list(pool.map(np.copyto, *zip(*chunks, strict=True)))
