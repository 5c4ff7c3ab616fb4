"""A supervised worker's line to its supervisor. It stands in for the driver's inbox and for the watchdog."""

import contextlib
import gc
import io
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NoReturn

from elastic_fsm.machine import events
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime import journal
from elastic_fsm.runtime.channel import Channel, SharedFile
from elastic_fsm.runtime.watchdog import TimeLimit

MAX_TRACEBACK = 100_000


@dataclass(frozen=True)
class Assignment:
    attempt: int
    rank: int
    slice_of_rank: Sequence[int]
    total_slices: int


class SupervisorClient:
    current: ClassVar["SupervisorClient | None"] = None
    """Set in a worker, before its script starts."""

    def __init__(self, channel: Channel, policy: Policy, assignment: Assignment, imports: Callable[[], object]) -> None:
        self.channel = channel
        self.policy = policy
        self.assignment = assignment
        self.imports = imports  # names what later workers may start with
        self.progress: Callable[[], object] = lambda: None
        self.cause: BaseException | None = None  # the newest error that was reported
        self.joined = self.ended = self.completed = False

    def send(self, kind: str, /, files: Sequence[SharedFile] = (), **fields: Any) -> None:
        self.channel.send(kind, files, progress=self.progress(), **fields)

    def post(self, event: events.Event, cause: BaseException | None = None) -> None:
        self.cause = cause or self.cause
        text = "".join(traceback.format_exception(cause))[-MAX_TRACEBACK:] if cause else ""
        code = (cause.code or 0) if isinstance(cause, SystemExit) and not self.joined else None  # as argparse does
        if isinstance(code, int):
            self.send("event", input=journal.event_fields(event), traceback="", wanted_code=code)
        else:
            self.send("event", input=journal.event_fields(event), traceback=text)

    def deliver(self, event: events.Event | None = None) -> None:
        if event:
            self.post(event)

    def watch(self, watch: TimeLimit | None) -> None:
        self.send("watch", watch=watch and asdict(watch))

    def report_notice(self, signal_name: str) -> None:
        self.post(events.Noticed(frozenset({self.assignment.slice_of_rank[self.assignment.rank]})))

    def leave(self) -> NoReturn:
        """Waits to be ended with the others: a worker that exits alone makes its peers abort."""
        files = [found for found in gc.get_objects() if type(found) in (io.TextIOWrapper, io.BufferedWriter)]
        for stream in (sys.stdout, sys.stderr, *files):
            with contextlib.suppress(Exception):
                stream.flush()
        self.send("left")
        while True:
            threading.Event().wait()
