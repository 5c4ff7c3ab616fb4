"""`step(state, event) -> (state, actions)`: takes the row that the policy's table gives, and carries it out."""

from elastic_fsm.machine.actions import Abort, Action, Close, Resume, Run, Save
from elastic_fsm.machine.budget import backoff_delay, charge, used_up
from elastic_fsm.machine.events import Event
from elastic_fsm.machine.observation import is_late, observe
from elastic_fsm.machine.state import Deadline, Decision, MachineState, facts
from elastic_fsm.machine.table import Table
from elastic_fsm.machine.values import replace
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import Effect, Facts, Outcome, State, Trigger

Step = tuple[MachineState, tuple[Action, ...]]

OPTIONAL_TRIGGERS = frozenset({Trigger.POLLED, Trigger.NOTICE})
"""The run can go on without a row for these. After any other it would stand still, so it fails instead."""


class Machine:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._table = Table(policy.transitions)

    def step(self, state: MachineState, event: Event) -> Step:
        """Start from `MachineState()` with a `Started` event. A `Decision` leads any other actions."""
        if is_late(state, event):
            return state, ()
        state, trigger = observe(self.policy, state, event)
        if trigger is None:
            return state, ()
        known = facts(self.policy, state, event.time)
        row, to = self._table.lookup(state.phase, trigger, known)
        if row is None and trigger in OPTIONAL_TRIGGERS:
            return state, ()
        limits = _limits(state, trigger) + (used_up(known, row.guard.variables) if row and row.guard else ())
        decision = Decision(trigger, state.phase, to, row, row.outcome if row else None, limits)
        if row is None or (row.to is State.RESUMING and not known.usable_slices):
            decision = replace(decision, to=State.FAILED, outcome=Outcome.FAILED)
        state, actions = self._carry_out(state, decision, known, event.time)
        return state, (decision, *actions)

    def _carry_out(self, state: MachineState, decision: Decision, known: Facts, now: float) -> Step:
        effects = decision.row.effects if decision.row else frozenset()
        if Effect.CHARGE in effects:
            state = self._charge(state, decision.trigger is Trigger.UNKNOWN and not state.lost, now)
        if decision.row and decision.row.to is None:
            return state, ()
        draining_by = state.timeout if state.phase is State.DRAINING else Deadline()
        state = replace(state, phase=decision.to, since=now, job_end_seen=False, timeout=Deadline())
        if decision.outcome:
            return self._end(state, decision, Effect.SNAPSHOT in effects)
        if decision.to is State.RUNNING:
            return state, (Run(state.budget.attempt),)
        if decision.to is State.DRAINING:
            return self._drain(state, effects, draining_by)
        # A table may go straight from a live attempt to the next; the old one must still stop.
        saved = decision.trigger is Trigger.DRAINED
        stop = (Abort(state.budget.attempt),) if state.live and not saved else ()
        state = replace(state, live=False, finished=False)
        if decision.to is State.WAITING_FOR_SLICES:
            return self._wait(state, now), stop
        state = self._begin_attempt(state, known.usable_slices)
        return state, (*stop, Resume(state.budget.attempt, state.active))

    def _charge(self, state: MachineState, unexplained: bool, now: float) -> MachineState:
        budget = charge(state.budget, unexplained)
        state = replace(state, budget=budget, backoff_until=now + backoff_delay(self.policy.retries.backoff, budget))
        return self._wait(state, now) if state.phase is State.WAITING_FOR_SLICES else state

    def _wait(self, state: MachineState, now: float) -> MachineState:
        return replace(state, timeout=self._deadline(max(now, state.backoff_until), "wait"))

    def _begin_attempt(self, state: MachineState, size: int) -> MachineState:
        return replace(
            state,
            budget=replace(state.budget, attempt=state.budget.attempt + 1),
            live=True,
            active=state.roster.choose(size, preferred=state.active),
            lost=frozenset(),
            progressed=False,
            timeout=self._deadline(state.since, "resume"),
        )

    def _drain(self, state: MachineState, effects: frozenset[Effect], draining_by: Deadline) -> Step:
        attempt = state.budget.attempt
        if Effect.ABORT in effects or not state.live:
            state = replace(state, live=False, finished=False)
            return self._limited(state, "drain"), (Abort(attempt),)
        save = Save(attempt, to_disk=Effect.CHECKPOINT in effects)
        if not state.noticed:
            return self._limited(state, "save"), (save,)
        # The notice's time keeps running, even if a second save follows the first.
        return replace(state, timeout=min(self._limited(state, "drain").timeout, draining_by)), (save,)

    def _end(self, state: MachineState, decision: Decision, salvage: bool) -> Step:
        # A run that asks for a new process has given up on this one's step already.
        patience = 0.0 if decision.outcome is Outcome.RESTART else self.policy.timeouts.drain
        close = Close(state.budget.attempt, salvage and state.live, patience)
        return self._limited(replace(state, ending=decision, live=False), "save"), (close,)

    def _limited(self, state: MachineState, limit: str) -> MachineState:
        told_to_leave = Deadline(state.leave_by, "timeouts.drain")
        return replace(state, timeout=min(self._deadline(state.since, limit), told_to_leave))

    def _deadline(self, start: float, limit: str) -> Deadline:
        return Deadline(start + getattr(self.policy.timeouts, limit), f"timeouts.{limit}")


def _limits(state: MachineState, trigger: Trigger) -> tuple[str, ...]:
    if trigger is Trigger.TIMEOUT:
        return (state.timeout.setting,)
    return ("timeouts.job",) if trigger is Trigger.JOB_TIMEOUT else ()
