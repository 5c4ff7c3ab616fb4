"""A worker with no JAX and no script. It is a real process, and says all that a real worker says to its supervisor."""

import os
import secrets
import select
import time
from pathlib import Path

from elastic_fsm.machine import events, timing
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.rpc import process_messages as wire
from elastic_fsm.rpc import snapshot_messages as saves
from elastic_fsm.rpc.file_messages import FileInfo, KeepFiles, WithFiles
from elastic_fsm.rpc.shared_file import SharedFile
from elastic_fsm.rpc.sync_messages import HoldSteps, StepBound, SyncAt, SyncRequest, SyncWanted


def main(channel, policy, spec):
    """The job's command holds a directory, and `replicated` or `sharded`."""
    (folder, layout), attempt, rank = spec.attempt.command, spec.attempt.number, spec.rank
    step, file, snapshot_at = 0, SharedFile.in_memory(), None
    interval = timing.heartbeat_interval(policy, spec.attempt.workers)

    def post(event):
        channel.send(wire.EventPosted(event, progress=(step, step)))

    def set_limit():
        channel.send(wire.TimeLimitSet(600, "step", progress=(step, step)))

    if rank == 1:
        Path(folder, "victim").write_text(str(os.getpid()))
    channel.send(wire.Joined(rank, has_probe=False, num_steps=None))
    while True:
        if not channel.has_buffered and not select.select([channel.connection], [], [], interval)[0]:
            channel.send(wire.Heartbeat("", progress=(step, step)))
            if snapshot_at and time.monotonic() > snapshot_at:
                snapshot_at = channel.send(SyncWanted(SyncRequest.SNAPSHOT))
            continue
        match message := channel.receive():
            case WithFiles():
                channel.send(saves.RestoreRead())
            case saves.Restore() | saves.RestoreAccepted():
                post(events.Resumed(attempt, step := 1000 * attempt))
            case wire.StartStepping():
                step += 1
                set_limit()
                post(events.Stepped(attempt, step, 0))
            case HoldSteps():
                channel.send(StepBound(step + 1))
            case SyncAt():
                step, own = message.step, f"shard {rank}" if layout == "sharded" else "all"
                set_limit()
                infos = FileInfo(secrets.token_hex(8), "header", 0, 0, 0), FileInfo(secrets.token_hex(8), own, 1, 1, 0)
                taken = saves.SnapshotTaken(Progress(step), rank, infos, scores={})
                channel.send(KeepFiles(tuple(info.name for info in infos), (file, file), taken))
            case saves.SnapshotCommitted():
                set_limit()
        if rank == 0 and isinstance(message, wire.StartStepping | saves.SnapshotCommitted):
            snapshot_at = time.monotonic() + policy.snapshot.every.seconds
