"""The one loop that feeds the machine, keeps its time, and hands its actions to an executor."""

import logging
import queue
import threading
import time
from dataclasses import dataclass, replace
from typing import Protocol

from elastic_fsm.machine import events, schedule
from elastic_fsm.machine.actions import Action, Poll
from elastic_fsm.machine.engine import Machine
from elastic_fsm.machine.narration import narrate
from elastic_fsm.machine.observation import is_late
from elastic_fsm.machine.state import Decision, MachineState
from elastic_fsm.policy.loader import policy_to_data
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Outcome, Trigger
from elastic_fsm.runtime import journal
from elastic_fsm.runtime.listeners import ListenerDispatcher, Transition

logger = logging.getLogger("elastic_fsm")

_FOR_THE_RECORD = (events.Stepped, events.Committed, events.Replaced)
_ROUTINE = frozenset({Trigger.POLLED, Trigger.RESUMED, Trigger.FINISHED, Trigger.DRAINED})


class Executor(Protocol):
    """Carries out the machine's actions, and posts their results to the inbox."""

    @property
    def step(self) -> int:
        """The steps completed, for the record."""

    def carry_out(self, action: Action, time_left: float) -> None:
        """Must not block. `time_left` is what the machine allows for it."""


class EventSink(Protocol):
    """`EventQueue`, or what leads to one in another process."""

    def post(self, event: events.Event, cause: BaseException | None = None) -> None: ...
    def deliver(self, event: events.Event | None = None) -> None: ...


@dataclass(frozen=True)
class _QueuedEvent:
    event: events.Event | None
    cause: BaseException | None = None
    handled: "threading.Event | None" = None


class EventQueue:
    """The only way to the machine, for every thread and signal handler."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[_QueuedEvent] = queue.SimpleQueue()
        self._open = True

    def post(self, event: events.Event, cause: BaseException | None = None) -> None:
        self._queue.put(_QueuedEvent(event, cause))

    def deliver(self, event: events.Event | None = None) -> None:
        """Posts, and waits until the machine has answered this and all before it."""
        handled = threading.Event()
        self._queue.put(_QueuedEvent(event, handled=handled))
        if self._open:
            handled.wait()

    def get(self, seconds: float) -> _QueuedEvent | None:
        try:
            return self._queue.get(timeout=min(seconds, threading.TIMEOUT_MAX))
        except queue.Empty:
            return None

    def close(self) -> None:
        self._open = False
        while queued := self.get(0):
            if queued.handled:
                queued.handled.set()


class Driver:
    def __init__(
        self,
        policy: Policy,
        event_queue: EventQueue,
        listeners: ListenerDispatcher,
        journal_writer: journal.Journal | None,
    ) -> None:
        self.state = MachineState()
        self.cause: BaseException | None = None  # the newest error that no progress has followed
        self.verdict = ""  # why the run ended
        self._policy = policy
        self._machine = Machine(policy)
        self._event_queue = event_queue
        self._listeners = listeners
        self._journal = journal_writer
        self._last_poll: float | None = None
        self._polling: Poll | None = None
        self._epoch = time.time() - time.monotonic()

    def now(self) -> float:
        """Unix time that never jumps, so that setting the clock cannot fire a timeout."""
        return self._epoch + time.monotonic()

    def run(self, executor: Executor, started: events.Started) -> None:
        """Returns once the run has ended and closed."""
        try:
            self._handle(executor, started)
            while not self.state.closed:
                self._turn(executor)
        finally:
            self._event_queue.close()

    def _turn(self, executor: Executor) -> None:
        now = self.now()
        poll_at = NEVER if self._polling else schedule.next_poll(self._policy, self.state, self._last_poll)
        if self.state.next_deadline <= now:
            self._handle(executor, events.Tick())
        elif poll_at <= now:
            self._last_poll, self._polling = now, schedule.poll(self.state)
            executor.carry_out(self._polling, self._policy.slices.probe_timeout)
        elif queued := self._event_queue.get(min(poll_at, self.state.next_deadline) - now):
            try:
                if queued.event:
                    self._handle(executor, queued.event, queued.cause)
            finally:
                if queued.handled:
                    queued.handled.set()

    def _handle(self, executor: Executor, event: events.Event, cause: BaseException | None = None) -> None:
        if is_late(self.state, event):
            return
        before, event = self.state, replace(event, time=self.now())
        self.state, actions = self._machine.step(before, event)
        recovered = self.state.budget.best_step > before.budget.best_step and not self.state.ending
        self.cause = cause or (None if recovered and self.state.live else self.cause)
        if self.state.since != before.since:
            self._last_poll = self._polling = None
        elif isinstance(event, events.Polled):
            self._polling = None
        if actions or self.state != before or isinstance(event, _FOR_THE_RECORD):
            decision = next((action for action in actions if isinstance(action, Decision)), None)
            self._record(event, decision, executor.step)
        for action in actions:
            executor.carry_out(action, self.state.timeout.time - event.time)

    def _record(self, event: events.Event, decision: Decision | None, step: int) -> None:
        line = journal.describe(event, self.state, decision, step)
        if decision:
            line["message"] = narrate(self._policy, decision, event, self.state)
            self._announce(decision, line)
        if isinstance(event, events.Started):
            line |= {"policy_file": self._policy.file, "policy": policy_to_data(self._policy)}
        if self._journal:
            self._journal.append(line)

    def _announce(self, decision: Decision, line: journal.Line) -> None:
        time, step, message = line["time"], line["step"], line["message"]
        if decision.outcome:
            self.verdict = f"at step {step}: {message}"
        level = logging.INFO if decision.trigger in _ROUTINE else logging.WARNING
        level = logging.ERROR if decision.outcome in (Outcome.FAILED, Outcome.RESTART) else level
        if "to" not in line:
            logger.log(level, "%s at step %d: %s", decision.source, step, message)
            return
        logger.log(level, "%s -> %s at step %d: %s", decision.source, decision.to, step, message)
        transition = Transition(time, decision.trigger, decision.source, decision.to, step, decision.outcome, message)
        self._listeners.dispatch("on_transition", transition)
