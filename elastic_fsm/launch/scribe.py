"""A process that moves one checkpoint between the disk and shared memory, so that no worker waits on storage."""

import os
import sys
import threading
import traceback
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime import journal
from elastic_fsm.runtime.channel import Channel, Message, SharedFile
from elastic_fsm.runtime.faults import describe_fault
from elastic_fsm.training import shared
from elastic_fsm.training.checkpoints import Checkpoints


def main(channel: Channel, policy: Policy, task: Mapping[str, Any]) -> None:
    files: list[SharedFile] = []
    for request in channel:
        files += request["files"]
        if request["kind"] != "files":
            break
    try:
        _serve(
            channel,
            Checkpoints(Path(task["run_dir"]), policy, request["stored_step"], task["location"]),
            request,
            files,
        )
    except Exception as error:
        fault = journal.event_fields(describe_fault(policy, error, attempt=None))
        channel.send("failed", input=fault, traceback=traceback.format_exc())
    sys.stderr.flush()
    os._exit(0)


def _serve(channel: Channel, checkpoints: Checkpoints, request: Message, files: list[SharedFile]) -> None:
    if request["kind"] == "write":
        stored = shared.read(files, request["digests"])
        checkpoints.write(replace(stored, leaves=list(map(shared.gathered, stored.leaves))), threading.Event())
        channel.send("done")
    elif (newest := checkpoints.restore()) is None:
        channel.send("done")
    else:
        share, buffer = shared.Share.of(newest), shared.Buffer()
        buffer.write(share)
        channel.send("done", [buffer.file], step=newest.bookmark.progress.step, digest=share.digest)
