"""A process that moves one checkpoint between the disk and shared memory, so that no worker waits on storage."""

import os
import sys
import threading
import traceback
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from elastic_fsm.checkpoint import shared_memory
from elastic_fsm.checkpoint.store import CheckpointStore
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime import journal
from elastic_fsm.runtime.channel import Channel, Message, SharedFile
from elastic_fsm.runtime.faults import describe_fault


def main(channel: Channel, policy: Policy, task: Mapping[str, Any]) -> None:
    files: list[SharedFile] = []
    for request in channel:
        files += request["files"]
        if request["kind"] != "files":
            break
    try:
        _serve(
            channel,
            CheckpointStore(Path(task["run_dir"]), policy, request["stored_step"], task["location"]),
            request,
            files,
        )
    except Exception as error:
        fault = journal.event_fields(describe_fault(policy, error, attempt=None))
        channel.send("failed", input=fault, traceback=traceback.format_exc())
    sys.stderr.flush()
    os._exit(0)


def _serve(channel: Channel, checkpoints: CheckpointStore, request: Message, files: list[SharedFile]) -> None:
    if request["kind"] == "write":
        stored = shared_memory.read(files, request["digests"])
        checkpoints.write(replace(stored, leaves=list(map(shared_memory.gathered, stored.leaves))), threading.Event())
        channel.send("done")
    elif (newest := checkpoints.restore()) is None:
        channel.send("done")
    else:
        share, buffer = shared_memory.LocalShards.of(newest), shared_memory.SharedMemoryBuffer()
        buffer.write(share)
        channel.send("done", [buffer.file], step=newest.metadata.progress.step, digest=share.digest)
