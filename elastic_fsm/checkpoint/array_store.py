"""Reads and writes a checkpoint's files and chunks with TensorStore, on a disk or in a bucket.

The chunks are in OCDBT, the key-value format that Orbax uses. Each writer fills stores of its own. A merge then makes
one index over them all, and copies no data.
"""

import contextlib
import itertools
import os
import re
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorstore as ts

from elastic_fsm.checkpoint.chunks import Bytes, DamageError

STORE_PREFIX = "ocdbt.process_"
BATCH_BYTES = 16 * 2**20
PARALLEL_STORES = 4

INDEX = "manifest.ocdbt"
_CONFIG = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 100_000_000, "manifest_kind": "single"}  # Orbax's
_CACHE_BYTES = 256 * 2**20  # for the index; chunks are not cached
_OS_ERROR = re.compile(r"os_error_code='(\d+)'")


@contextlib.contextmanager
def _os_errors(folder: str) -> Iterator[None]:
    """TensorStore raises a `ValueError` of many lines that ends with its cause. This raises that cause."""
    try:
        yield
    except ValueError as error:
        if found := _OS_ERROR.search(str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), folder) from error
        raise


def kvstore_spec(folder: str) -> dict[str, str]:
    if folder.startswith("gs://"):
        bucket, _, path = f"{folder}/".removeprefix("gs://").partition("/")
        return {"driver": "gcs", "bucket": bucket, "path": path}
    return {"driver": "file", "path": f"{folder}/"}


def _open(spec: Any, context: ts.Context | None = None) -> ts.KvStore:
    return ts.KvStore.open(spec, context=context).result()


def _context() -> ts.Context:
    return ts.Context({"cache_pool": {"total_bytes_limit": _CACHE_BYTES}})


def read_file(folder: str, name: str) -> bytes:
    """Raises `FileNotFoundError` if there is none."""
    with _os_errors(folder):
        found = _open(kvstore_spec(folder)).read(name).result()
    if found.state != "value":
        raise FileNotFoundError(f"{folder}/{name} does not exist")
    return found.value


def write_files(folder: str, files: Mapping[str, bytes]) -> None:
    """Each file appears whole or not at all, and is durable when this returns."""
    with _os_errors(folder):
        store = _open(kvstore_spec(folder))
        for write in [store.write(name, data) for name, data in files.items()]:
            write.result()


def write_stores(folder: str, values: Iterable[tuple[str, Bytes]]) -> list[str]:
    """Writes the keys and values into new stores in `folder`, and returns their names.

    A store commits one batch at a time, so the batches go to several in turn.
    """
    stores: list[_NewStore] = []
    remaining = iter(values)
    with _os_errors(folder):
        for number, first in enumerate(remaining):
            if number < PARALLEL_STORES:
                stores.append(_NewStore(folder))
            stores[number % PARALLEL_STORES].write_batch(itertools.chain([first], remaining))
        return [store.finish() for store in stores]


class _NewStore:
    """Its index is kept in memory until the end, since a bucket allows an object only one change a second."""

    def __init__(self, parent: str) -> None:
        self._name = f"{STORE_PREFIX}{uuid.uuid4().hex[:12]}"
        self._folder = f"{parent}/{self._name}"
        self._context = _context()
        spec = {"driver": "ocdbt", "base": kvstore_spec(self._folder), "manifest": "memory://", "config": _CONFIG}
        self._store = _open(spec | {"assume_config": True}, self._context)
        self._commit: Any = None

    def write_batch(self, values: Iterator[tuple[str, Bytes]]) -> None:
        """Takes about `BATCH_BYTES` of the values, once the last batch is written."""
        if self._commit:
            self._commit.result()
        batch, size = ts.Transaction(atomic=True), 0
        for key, value in values:
            self._store.with_transaction(batch).write(key, value)  # type: ignore[arg-type, unused-ignore]
            if (size := size + len(value)) >= BATCH_BYTES:
                break
        self._commit = batch.commit_async()

    def finish(self) -> str:
        self._commit.result()
        write_files(self._folder, {INDEX: _open("memory://", self._context).read(INDEX).result().value})
        return self._name


def merge_stores(folder: str, names: Iterable[str], more: Mapping[str, bytes]) -> None:
    """Makes `folder` a store with the keys of the named stores in it, and with `more`."""
    with _os_errors(folder):
        context, transaction = _context(), ts.Transaction(atomic=True)
        merged = _open({"driver": "ocdbt", "base": kvstore_spec(folder), "config": _CONFIG}, context)
        merged = merged.with_transaction(transaction)
        parts = [_open({"driver": "ocdbt", "base": kvstore_spec(f"{folder}/{name}")}, context) for name in names]
        for copy in [part.experimental_copy_range_to(merged) for part in parts]:
            copy.result()
        for key, value in more.items():
            merged.write(key, value)
        transaction.commit_async().result()


class StoreReader:
    """Reads values from a merged store. Several threads may use it at once."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._opened_at = time.time()  # a checkpoint never changes, so its index is read once
        self._store = _open({"driver": "ocdbt", "base": kvstore_spec(folder)}, _context())

    def read(self, key: str) -> bytes:
        with _os_errors(self._folder):
            found = self._store.read(key, staleness_bound=self._opened_at).result()
        if found.state != "value":
            raise DamageError(f"{key} is missing from {self._folder}")
        return found.value
