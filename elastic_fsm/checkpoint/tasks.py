"""Carries out one of the coordinator's storage tasks, in a checkpoint writer process or on a thread.

None needs JAX or a living worker: the data comes from the snapshot's files, a few chunks at a time.
"""

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace

from elastic_fsm.checkpoint import array_store, checkpoint_files
from elastic_fsm.checkpoint.chunks import Bytes, DamageError
from elastic_fsm.checkpoint.snapshot_files import ChunkTable, SnapshotReader
from elastic_fsm.checkpoint.store import CheckpointStore
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.rpc import storage_messages as wire
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.file_messages import WithFiles
from elastic_fsm.rpc.process_messages import WriterSpec
from elastic_fsm.rpc.server import RangeClient, Server
from elastic_fsm.runtime.error_to_event import describe_fault
from elastic_fsm.runtime.errors import ElasticRuntimeError


def carry_out(
    request: WithFiles, policy: Policy, spec: WriterSpec, answer: Callable[[Message], None], cancelled: threading.Event
) -> None:
    """Calls `answer` once. A task that serves a checkpoint then returns only when `cancelled` is set."""
    try:
        with contextlib.closing(RangeClient(spec.token, policy.slices.lease)) as client:
            result = _result(request, policy, client, cancelled)
        serves = isinstance(request.message, wire.FindCheckpoint) and request.message.serves
        if serves and isinstance(result, wire.CheckpointFound) and (found := result.checkpoint):
            read = checkpoint_files.key_reader(found.folder)
            with contextlib.closing(Server(spec.token, policy.slices.lease, lambda key: bytes(read(key)))) as server:
                answer(replace(result, checkpoint=replace(found, proxy=server.listen(spec.host))))
                cancelled.wait()
            return
    except Exception as error:
        result = _describe_failure(policy, error)
    answer(result)


def _result(request: WithFiles, policy: Policy, client: RangeClient, cancelled: threading.Event) -> Message:
    local = dict(zip(request.names, request.files, strict=True))
    match task := request.message:
        case wire.FindCheckpoint():
            return CheckpointStore(task.storage, policy).find(task)
        case wire.SetAsideDamaged():
            return CheckpointStore(task.storage, policy).set_aside_damaged(task)
        case wire.SetAsideNewer():
            return CheckpointStore(task.storage, policy).set_aside_newer(task)
        case wire.BeginCheckpoint():
            return CheckpointStore(task.storage, policy).begin(task)
        case wire.WriteShards():
            return _write_shards(task, SnapshotReader.of(task.files, local, client), cancelled)
        case wire.PublishCheckpoint():
            described = SnapshotReader.of(task.headers, local, client).describe(task.digests)
            return CheckpointStore(task.begun.storage, policy).publish(task, described, cancelled)
        case _:
            assert isinstance(task, wire.DiscardDraft)
            return CheckpointStore(task.storage, policy).discard_draft(task)


def _write_shards(task: wire.WriteShards, reader: SnapshotReader, cancelled: threading.Event) -> wire.ShardsWritten:
    try:
        array_store.read_file(task.draft.folder, task.draft.token)
    except (OSError, ValueError):  # another disk under the same path, or no access to the bucket
        return wire.ShardsWritten(stores=None)
    header = reader.table(next(file.info.content for file in task.files if file.info.is_header))

    def chunks() -> Iterator[tuple[str, Bytes, int]]:
        for part in task.parts:
            table: ChunkTable = reader.table(part.content)
            first, end = (len(table) * number // part.out_of for number in (part.number, part.number + 1))
            for key in list(table)[first:end]:
                if cancelled.is_set():
                    raise InterruptedError("the write was given up")
                path = header["leaves"][int(key.partition("/")[0])]["path"]
                yield key, reader.read_chunk(part.content, key, path), table[key][2]

    return wire.ShardsWritten(tuple(checkpoint_files.write_chunks(task.draft.folder, header, chunks())))


def _describe_failure(policy: Policy, error: Exception) -> wire.TaskFailed:
    fault = describe_fault(policy, error, attempt=None)
    if isinstance(error, ElasticRuntimeError):  # it says what to do, and a traceback would add nothing
        return wire.TaskFailed(fault.kind, str(error), fault.rule)
    kind = Trigger.TRANSIENT if isinstance(error, DamageError) else fault.kind  # the next snapshot will be good
    text = "".join(traceback.format_exception(error))
    return wire.TaskFailed(kind, fault.message, fault.rule, text, error.errno if isinstance(error, OSError) else None)
