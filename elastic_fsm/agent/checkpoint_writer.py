"""A process that writes one checkpoint from a snapshot in shared memory, or reads one into shared memory.

That way no worker waits for storage, and a write that hangs can be killed.
"""

import os
import secrets
import sys
import threading
from dataclasses import replace
from pathlib import Path

from elastic_fsm.checkpoint import shared_memory
from elastic_fsm.checkpoint.store import CheckpointStore
from elastic_fsm.policy.model import Policy
from elastic_fsm.rpc import process_messages as wire
from elastic_fsm.rpc.channel import Channel
from elastic_fsm.rpc.codec import Message
from elastic_fsm.runtime.error_to_event import describe_fault
from elastic_fsm.runtime.supervisor_client import describe_error


def main(channel: Channel, policy: Policy, spec: wire.WriterSpec) -> None:
    request = channel.receive()
    try:
        checkpoints = CheckpointStore(Path(spec.run_dir), policy, spec.stored_step, spec.location)
        answer = _write(checkpoints, request) if isinstance(request, wire.WithFiles) else _read(checkpoints)
    except Exception as error:
        answer = describe_error(describe_fault(policy, error, attempt=None), error)
    sys.stderr.flush()
    channel.send(answer)
    os._exit(0)  # an ordinary exit would wait for storage threads


def _write(checkpoints: CheckpointStore, request: wire.WithFiles) -> Message:
    assert isinstance(request.message, wire.WriteCheckpoint)
    snapshot = shared_memory.read(request.files, request.message.digests)
    checkpoints.write(replace(snapshot, leaves=list(map(shared_memory.gathered, snapshot.leaves))), threading.Event())
    return wire.CheckpointWritten()


def _read(checkpoints: CheckpointStore) -> Message:
    if (newest := checkpoints.restore()) is None:
        return wire.CheckpointRead(step=0, digest="", file=None)
    shards, buffer = shared_memory.LocalShards.of(newest), shared_memory.SharedMemoryBuffer()
    buffer.write(shards)
    info = wire.FileInfo(secrets.token_hex(8), buffer.file.size, frozenset({shards.digest}))
    return wire.KeepFiles(
        (info.name,), (buffer.file,), wire.CheckpointRead(newest.metadata.progress.step, shards.digest, info)
    )
