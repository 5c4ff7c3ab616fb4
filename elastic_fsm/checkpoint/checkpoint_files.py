"""Writes a snapshot's chunks and manifest into a checkpoint's folder, and reads any part of them back."""

import functools
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from elastic_fsm.checkpoint import array_store, chunks, manifest
from elastic_fsm.checkpoint.chunks import Bytes, ChunkedArray, DamageError, Position
from elastic_fsm.checkpoint.description import Description, Entry
from elastic_fsm.checkpoint.manifest import MANIFEST, Summary
from elastic_fsm.checkpoint.orbax_layout import ITEM, OrbaxLayout, name_of, zarr_metadata

_CHECKSUMS = "checksums.json"  # in each store, for the manifest; a writer's first store has all of that writer's

ReadKey = Callable[[str], Bytes]
"""Reads a checkpoint's manifest, or a key of its arrays' store."""


def write_chunks(folder: str, described: Description, data: Iterable[tuple[str, Bytes, int]]) -> list[str]:
    """Writes some of a checkpoint's chunks, each with its `chunk_key` and checksum. Returns their stores' names."""
    names = list(map(name_of, OrbaxLayout(described).addresses))
    checksums = {}

    def values() -> Iterator[tuple[str, Bytes]]:
        for key, chunk, crc in data:
            checksums[key] = crc
            leaf, _, position = key.partition("/")
            yield f"{names[int(leaf)]}/{position}", chunk

    stores = array_store.write_stores(f"{folder}/{ITEM}", values())
    files = {f"{store}/{_CHECKSUMS}": json.dumps({} if n else checksums).encode() for n, store in enumerate(stores)}
    array_store.write_files(f"{folder}/{ITEM}", files)
    return stores


def complete(folder: str, described: Description, stores: Sequence[str], summary: Summary) -> bytes:
    """Adds everything but the manifest to a folder in which `write_chunks` has made these stores.

    Returns the manifest. Raises `DamageError` if a chunk has not been written.
    """
    checksums: dict[str, int] = {}
    for store in stores:
        checksums |= json.loads(array_store.read_file(f"{folder}/{ITEM}/{store}", _CHECKSUMS))
    layout = OrbaxLayout(described)
    values = layout.values()
    keys: dict[str, bytes] = {}
    for address, value in values.items():
        if value is not None and not isinstance(value, str):
            array = np.asarray(value)
            keys[f"{name_of(address)}/.zarray"] = zarr_metadata(array.shape, array.dtype, array.shape)
            keys[f"{name_of(address)}/{chunks.position_name((0,) * array.ndim)}"] = array.tobytes()
    entries = []
    nbytes = sum(value.nbytes for value in values.values() if isinstance(value, np.ndarray))  # the small arrays
    for number, (address, entry) in enumerate(zip(layout.addresses, described["leaves"], strict=True)):
        if "value" not in entry:
            shape, dtype = entry["shape"], np.dtype(entry["dtype"])
            keys[f"{name_of(address)}/.zarray"] = zarr_metadata(shape, dtype, entry["chunks"])
            entry = {name: value for name, value in entry.items() if name not in ("shard", "tiling")}
            entry |= {"address": list(map(str, address)), "crc32s": _checksums_of(number, entry, checksums)}
            nbytes += math.prod(shape) * dtype.itemsize
        entries.append(entry)
    array_store.merge_stores(f"{folder}/{ITEM}", stores, keys)
    array_store.write_files(folder, layout.small_files(values))
    stored = {name: value for name, value in described.items() if name not in ("seconds", "tilings")}
    return manifest.encode(replace(summary, time=time.time(), nbytes=nbytes), stored | {"leaves": entries})


def _checksums_of(number: int, entry: Entry, checksums: dict[str, int]) -> list[int]:
    positions = chunks.positions(chunks.whole(entry["shape"]), entry["chunks"])
    try:
        return [checksums[chunks.chunk_key(number, position)] for position in positions]
    except KeyError:
        raise DamageError(f"a part of {entry['path']} has not been written") from None


def key_reader(folder: str) -> ReadKey:
    """Reads the checkpoint from storage."""
    store = array_store.StoreReader(f"{folder}/{ITEM}")
    return lambda key: array_store.read_file(folder, key) if key == MANIFEST else store.read(key)


def open_array(read: ReadKey, described: Description, number: int) -> ChunkedArray:
    """The leaf with that number, which must be one that is kept in chunks."""
    entry = described["leaves"][number]
    name, path = name_of(entry["address"]), entry["path"]
    grid = entry if "chunks" in entry else json.loads(bytes(read(f"{name}/.zarray")))  # in version 1
    shape, chunk_shape = tuple(grid["shape"]), tuple(grid["chunks"])
    read_chunk = functools.partial(_read_chunk, read, name, entry)
    return ChunkedArray(shape, np.dtype(entry["dtype"]), chunk_shape, read_chunk, entry.get("crc32"), path)


def _read_chunk(read: ReadKey, name: str, entry: Entry, position: Position, _: memoryview | None) -> Bytes:
    data = read(f"{name}/{chunks.position_name(position)}")
    if (
        "crc32s" in entry
        and chunks.crc32(data) != entry["crc32s"][chunks.ordinal(position, entry["shape"], entry["chunks"])]
    ):
        raise DamageError(f"{entry['path']} does not match its checksum")
    return data
