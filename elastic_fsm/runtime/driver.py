"""Feeds events to the machine, keeps its time, records its decisions, and hands its actions to an executor."""

import logging
import time
from collections.abc import Callable
from typing import Protocol

from elastic_fsm.machine import events, schedule
from elastic_fsm.machine.actions import Action, Poll
from elastic_fsm.machine.engine import Machine
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.machine.narration import describe_control, describe_timing, log_line, narrate
from elastic_fsm.machine.observation import is_late
from elastic_fsm.machine.state import Decision, MachineState
from elastic_fsm.machine.transition import Transition
from elastic_fsm.policy import reload
from elastic_fsm.policy.loader import policy_to_data
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Outcome, Trigger
from elastic_fsm.runtime import journal

PostEvent = Callable[[events.Event, BaseException | None], None]
"""Queues an event for the machine, with the error behind it if there is one."""

logger = logging.getLogger("elastic_fsm")

# The journal needs these for `report`, even when they change nothing in the machine.
_ALWAYS_RECORDED = (
    events.Stepped,
    events.Committed,
    events.Checked,
    events.Replaced,
    events.Logged,
    events.Requested,
    events.Reloaded,
)
_ROUTINE = frozenset({Trigger.POLLED, Trigger.RESUMED, Trigger.FINISHED, Trigger.DRAINED})


class Executor(Protocol):
    """Carries out the machine's actions, and posts their results as events."""

    @property
    def step(self) -> int:
        """The steps completed, for the journal."""

    def carry_out(self, action: Action, time_left: float) -> None:
        """Must not block. `time_left` is the seconds that the machine allows for the action."""


def steady_unix_time() -> Callable[[], float]:
    """A clock of Unix time that never jumps, so that setting the system's clock cannot fire a timeout."""
    epoch = time.time() - time.monotonic()
    return lambda: epoch + time.monotonic()


class Driver:
    """It never waits by itself. Its caller waits for the next event, for at most `seconds_until_due`."""

    def __init__(
        self,
        policy: Policy,
        on_transition: Callable[[Transition], None] = lambda transition: None,
        record: Callable[[journal.Line], None] | None = None,
        now: Callable[[], float] | None = None,
    ) -> None:
        """`record` takes the journal's lines. Neither it nor `on_transition` may block."""
        self.state = MachineState()
        self.cause: BaseException | None = None  # the newest error that no progress has followed
        self.verdict = ""  # why the run ended
        # Each hears every journal line, on the driver's thread, once `state` is the one after it. None may block.
        self.observers: list[Callable[[journal.Line], None]] = [record] if record else []
        self.now = now or steady_unix_time()
        self.policy = policy
        self._machine = Machine(policy)
        self._on_transition = on_transition
        self._last_poll: float | None = None
        self._is_polling = False
        self.on_reload: Callable[[], None] = lambda: None
        self.offered_policy: Policy | None = None  # for the next `ctl_reload`, if the table accepts that
        self.next_policy: Policy | None = None  # accepted, and waiting for the attempt to end

    def seconds_until_due(self) -> float:
        """Until the machine's next deadline, or the next poll."""
        poll_at = NEVER if self._is_polling else schedule.next_poll(self.policy, self.state, self._last_poll)
        return min(poll_at, self.state.next_deadline) - self.now()

    def do_what_is_due(self, executor: Executor) -> None:
        """Call it once `seconds_until_due` has reached zero."""
        now = self.now()
        if self.state.next_deadline <= now:
            self.handle(executor, events.Tick())
        else:
            self._last_poll = now
            self._is_polling = True
            poll: Poll = schedule.poll(self.state)
            executor.carry_out(poll, self.policy.slices.probe_timeout)

    def handle(self, executor: Executor, event: events.Event, cause: BaseException | None = None) -> None:
        if is_late(self.state, event):
            return
        if isinstance(event, events.Drained) and self.next_policy:
            self._reload(executor)  # now, since the row for this event may start the next attempt
        before = self.state
        event = replace(event, time=self.now())
        self.state, actions = self._machine.step(before, event)
        if isinstance(event, events.Stored) and before.failed_writes:
            logger.info("checkpoints can be written again; step %d is on disk", event.step)
        has_recovered = self.state.budget.best_step > before.budget.best_step and not self.state.ending
        self.cause = cause or (None if has_recovered and self.state.live else self.cause)
        if self.state.since != before.since or self.state.phase is not before.phase:
            self._last_poll = None
            self._is_polling = False
        elif isinstance(event, events.Polled):
            self._is_polling = False
        if isinstance(event, events.Timed) and not actions:
            self._log_timing(event, before)
        if actions or self.state != before or isinstance(event, _ALWAYS_RECORDED):
            decision = next((action for action in actions if isinstance(action, Decision)), None)
            self._record(event, decision, executor.step, earlier_size=len(before.active))
        for action in actions:
            executor.carry_out(action, self.state.timeout.time - event.time)
        if isinstance(event, events.Requested) and actions:
            self._after_request(executor, event)
        elif self.next_policy and not (self.state.live or self.state.ending):
            self._reload(executor)

    def _after_request(self, executor: Executor, request: events.Requested) -> None:
        if request.kind is Trigger.CTL_RELOAD:
            self.next_policy = self.offered_policy
            if self.next_policy and not (self.state.ending or (request.needs_new_attempt and self.state.live)):
                self._reload(executor)
        if not self.state.ending and self.state.phase in schedule.POLLING_STATES:
            executor.carry_out(schedule.poll(self.state), self.policy.slices.probe_timeout)  # it may free a slice

    def _reload(self, executor: Executor) -> None:
        assert self.next_policy
        reload.overwrite(self.policy, self.next_policy)
        self._machine = Machine(self.policy)
        self.next_policy = None
        self.on_reload()
        logger.warning("the policy is reloaded from %s", self.policy.position.label)
        self.handle(executor, events.Reloaded())

    def _log_timing(self, timed: events.Timed, before: MachineState) -> None:
        """For a slow worker that no row does anything about. It is timed again and again, and logged once."""
        slow_slice_before, slow_slice = (each.straggler and each.straggler.slice for each in (before, self.state))
        if slow_slice != slow_slice_before:
            evicts = self.policy.stragglers.evict
            reason = "evicting it would not pay" if evicts else self.policy.cite("stragglers.evict")
            logger.warning("%s", describe_timing(timed) + (f"; going on, as {reason}" if timed.straggler else ""))

    def _record(self, event: events.Event, decision: Decision | None, step: int, earlier_size: int) -> None:
        line = journal.describe(event, self.state, decision, step)
        if decision:
            line["message"] = narrate(self.policy, decision, event, self.state, earlier_size)
            self._announce(decision, line)
        elif isinstance(event, events.WriteFailed):  # between attempts, under a table with no row for it
            logger.warning("writing a checkpoint failed (%s); it will be written again", event.message)
        if isinstance(event, events.Started) and self.state.control.suspends_waiting:
            logger.warning("%s", describe_control(self.state.control))
        if isinstance(event, events.Started | events.Reloaded):
            line |= {"policy_file": self.policy.position.label, "policy": policy_to_data(self.policy)}
        for observer in self.observers:
            observer(line)

    def _announce(self, decision: Decision, line: journal.Line) -> None:
        step, message = line["step"], line["message"]
        if decision.outcome:
            self.verdict = f"at step {step}: {message}"
        level = logging.INFO if decision.trigger in _ROUTINE else logging.WARNING
        level = logging.ERROR if decision.outcome in (Outcome.FAILED, Outcome.RESTART) else level
        logger.log(level, "%s", log_line(decision, self.state, step, message))
        if "to" in line:
            self._on_transition(
                Transition(
                    time=line["time"],
                    event=decision.trigger,
                    source=decision.source,
                    to=decision.to,
                    step=step,
                    outcome=decision.outcome,
                    message=message,
                )
            )
