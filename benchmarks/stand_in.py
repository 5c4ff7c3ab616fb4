"""A worker with no JAX and no script. It is a real process, and says all that a real worker says to its supervisor."""

import os
import select
import time

from elastic_fsm.launch.processes import heartbeat_seconds
from elastic_fsm.runtime.channel import SharedFile

from elastic_fsm.machine import events
from elastic_fsm.runtime import journal


def main(channel, policy, task):
    """The plan's command holds a folder, and `replicated` or `sharded`."""
    (folder, layout), attempt, rank = task["command"], task["attempt"], task["rank"]
    step, running, file, wish_at = 0, False, SharedFile.in_memory(), None
    beat = heartbeat_seconds(policy, len(task["slice_of_rank"].split()))

    def send(kind, files=(), **fields):
        channel.send(kind, files, progress=(step, step), **fields)

    def post(event):
        send("event", input=journal.event_fields(event), traceback="")

    def watch():
        send("watch", watch={"attempt": attempt, "seconds": 600, "description": "step"})

    if rank == 1:
        with open(f"{folder}/victim", "w") as note:  # noqa: PTH123
            note.write(str(os.getpid()))
    send("joined", has_probe=False, num_steps=None)
    while True:
        if not select.select([channel.connection], [], [], beat)[0]:
            send("beat")
            if wish_at and time.monotonic() > wish_at:
                wish_at = send("wish", need=1)
            continue
        if (messages := channel.receive()) is None:
            return
        for message in messages:
            match message["kind"]:
                case "resume":
                    post(events.Resumed(attempt, step := 1000 * attempt))
                case "run":
                    running, step = True, step + 1
                    watch()
                    post(events.Stepped(attempt, step, 0))
                case "hold":
                    send("bound", step=step + 1)
                case "meet":
                    step, own = message["step"], ["digest", f"shard {rank}"][: 1 + (layout == "sharded")]
                    watch()
                    send("share", [file, file], step=step, seconds=0, digest="digest", contents=[[*own, "all"], own])
                case "committed":
                    watch()
            if running and rank == 0 and message["kind"] in ("run", "committed"):
                wish_at = time.monotonic() + policy.snapshot.every.seconds
