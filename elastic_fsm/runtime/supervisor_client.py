"""A supervised worker's channel to the supervisor. It takes the place of the event queue and of the watchdog."""

import contextlib
import gc
import io
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from typing import ClassVar, NoReturn

from elastic_fsm.machine import events, timing
from elastic_fsm.machine.blame import ErrorTrait, error_traits
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.policy.model import Policy
from elastic_fsm.rpc import process_messages as wire
from elastic_fsm.rpc.channel import Channel
from elastic_fsm.runtime.watchdog import TimeLimit

MAX_TRACEBACK = 100_000

HOW_TO_JOIN = (
    "under `elastic-fsm run`, a script must call run_with_policy, elastic_fsm.attach or Manager.with_policy; "
    "for an unchanged script with its own Orbax checkpoints, give --progress-from ORBAX_DIR"
)


class SupervisorClient:
    current: ClassVar["SupervisorClient | None"] = None
    """Set in a worker before its script starts, which is how `run_with_policy` knows that it is supervised."""

    def __init__(
        self, channel: Channel, policy: Policy, spec: wire.WorkerSpec, list_imports: Callable[[], Mapping[str, str]]
    ) -> None:
        self.channel = channel
        self.policy = policy
        self.attempt = spec.attempt
        self.rank = spec.rank
        self.token = spec.token
        self.list_imports = list_imports  # names the modules that later workers may start with
        self.read_progress: Callable[[], tuple[int, ...] | None] = lambda: None
        self.cause: BaseException | None = None  # the newest error that was reported
        self.has_joined = False  # the script has called `run_with_policy` or its like, or needs no such call
        self.has_ended = False  # that call is over
        self.has_completed = False
        self._signals: queue.SimpleQueue[str] = queue.SimpleQueue()

    def report(self, report: wire.WorkerReport) -> None:
        self.channel.send(replace(report, progress=self.read_progress() or ()))

    def post(self, event: events.Event, cause: BaseException | None = None) -> None:
        if isinstance(event, events.Faulted):
            self.report_error(event, cause)
        elif not isinstance(event, events.Committed | events.Checked | events.Stored):  # these came from the supervisor
            self.report(wire.EventPosted(event))

    def deliver(self, event: events.Event | None = None) -> None:
        if event:
            self.post(event)

    def report_error(self, fault: events.Faulted, error: BaseException | None, *traits: ErrorTrait) -> None:
        self.cause = error or self.cause
        report = describe_error(fault, error, *traits)
        is_outside_our_call = not self.has_joined or self.attempt.progress_from
        code = (error.code or 0) if isinstance(error, SystemExit) and is_outside_our_call else None
        self.report(replace(report, traceback="", exit_code=code) if isinstance(code, int) else report)

    def watch(self, limit: TimeLimit | None) -> None:
        if limit:
            self.report(wire.TimeLimitSet(limit.seconds, limit.description, limit.waits_for_peers))
        else:
            self.report(wire.TimeLimitSet(None))

    def on_signal(self, name: str) -> None:
        """For a signal handler, which may have interrupted a send. The heartbeat thread reports the notice."""
        self._signals.put(name)

    def send_heartbeats(self) -> NoReturn:
        """The body of a thread of its own."""
        interval = timing.heartbeat_interval(self.policy, self.attempt.workers)
        while True:
            self.report(wire.Heartbeat(_main_thread_location()))
            with contextlib.suppress(queue.Empty):
                self._signals.get(timeout=interval)
                self.post(events.Noticed(frozenset({self.attempt.slice_of(self.rank)})))

    def wait_to_be_killed(self) -> NoReturn:
        """A worker that exited by itself would make its peers abort, so all are killed together."""
        flush_open_files()
        self.report(wire.ReadyToExit())
        while True:
            threading.Event().wait()


def describe_error(fault: events.Faulted, error: BaseException | None, *traits: ErrorTrait) -> wire.ErrorRaised:
    """The message that reports `error`, which `fault` classifies."""
    text = "".join(traceback.format_exception(error))[-MAX_TRACEBACK:] if error else ""
    found = error_traits(error) if error else frozenset()
    return wire.ErrorRaised(fault.kind, fault.message, fault.rule, found.union(traits), text)


def flush_open_files() -> None:
    """Saves what the script wrote to files that it left open, as an ordinary exit would."""
    files = [found for found in gc.get_objects() if type(found) in (io.TextIOWrapper, io.BufferedWriter)]
    for stream in (sys.stdout, sys.stderr, *files):
        with contextlib.suppress(Exception):
            stream.flush()


def _main_thread_location() -> str:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return f"{frame.f_code.co_qualname}:{frame.f_lineno}" if frame else ""
