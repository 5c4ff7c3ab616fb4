"""Opens the snapshot or the checkpoint that a restore is to read. Nothing but its description is read yet."""

import contextlib
import functools
import zlib
from collections.abc import Iterator, Sequence

from elastic_fsm.checkpoint import checkpoint_files, manifest
from elastic_fsm.checkpoint.checkpoint_files import ReadKey
from elastic_fsm.checkpoint.chunks import Bytes, DamageError
from elastic_fsm.checkpoint.manifest import MANIFEST
from elastic_fsm.checkpoint.serialization import SavedState
from elastic_fsm.checkpoint.snapshot_files import SnapshotReader
from elastic_fsm.checkpoint.store import is_inconclusive
from elastic_fsm.policy.model import Policy
from elastic_fsm.rpc.file_messages import ReadRange
from elastic_fsm.rpc.server import RangeClient
from elastic_fsm.rpc.storage_messages import CheckpointSource
from elastic_fsm.runtime.error_to_event import summarize


def open_snapshot(step: int, digests: Sequence[str], reader: SnapshotReader) -> SavedState:
    described = reader.describe(digests)
    return SavedState.of(f"the saved state of step {step}", described, functools.partial(reader.open_array, described))


def open_checkpoint(source: CheckpointSource, client: RangeClient, policy: Policy) -> SavedState:
    """An error that says something about the checkpoint, now or when an array is read, is a `DamageError`."""

    @contextlib.contextmanager
    def errors_as_damage(what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, DamageError) or is_inconclusive(policy, error):
                raise
            raise DamageError(f"{what} cannot be read: {summarize(error)}") from error

    def read(key: str) -> Bytes:
        with errors_as_damage(key):
            return read_key(key)

    with errors_as_damage("it"):
        read_key, data = _reach(source, client)
        return read_checkpoint(source.folder, read, data)


def read_checkpoint(folder: str, read: ReadKey, manifest_data: Bytes) -> SavedState:
    described = manifest.decode(manifest_data, folder)
    open_array = functools.partial(checkpoint_files.open_array, read, described)
    return SavedState.of(f"the checkpoint {folder}", described, open_array)


def _reach(source: CheckpointSource, client: RangeClient) -> tuple[ReadKey, Bytes]:
    """How to read the checkpoint, and its manifest. A host that does not see it reads through the one that does."""
    if (proxy := source.proxy) is None:
        return (read := checkpoint_files.key_reader(source.folder)), read(MANIFEST)
    with contextlib.suppress(OSError, ValueError):
        read = checkpoint_files.key_reader(source.folder)
        if zlib.crc32(data := read(MANIFEST)) == source.manifest_crc:
            return read, data

    def read_through_proxy(key: str) -> Bytes:
        return client.read(proxy, ReadRange(key))

    return read_through_proxy, read_through_proxy(MANIFEST)
