"""What a policy does about an error that keeps coming back, found by running the machine."""

from collections.abc import Iterator
from dataclasses import replace

from elastic_fsm.machine import events
from elastic_fsm.machine.engine import Machine
from elastic_fsm.machine.state import Decision, MachineState
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import format_duration
from elastic_fsm.policy.vocabulary import Effect, ErrorKind, State, Trigger

MAX_REPEATS = 1000


def forecast(policy: Policy, kind: ErrorKind) -> Iterator[str]:
    """Sentences on what happens if this kind of error recurs on healthy slices, with no progress in between."""
    total = max(policy.slices.min.count, policy.slices.max.count, min(policy.slices.sizes or [1]))
    machine, everyone, count, now = Machine(policy), frozenset(range(min(total, 100_000))), 0, 0.0
    state, _ = machine.step(MachineState(), events.Started(len(everyone)))
    for _ in range(5 * MAX_REPEATS):
        attempt = state.budget.attempt
        if state.phase is State.WAITING_FOR_SLICES:
            now = max(now, min(state.backoff_until, state.next_deadline))
        event = {
            State.WAITING_FOR_SLICES: events.Polled(attempt, state.phase, everyone),
            State.RESUMING: events.Resumed(attempt, 0),
            State.RUNNING: events.Faulted(attempt, Trigger(kind)),
            State.DRAINING: events.Drained(attempt, state.live),
        }[state.phase]
        event = events.Tick() if state.next_deadline <= now else event
        state, actions = machine.step(state, replace(event, time=now))
        count += isinstance(event, events.Faulted)
        if count == 1 and isinstance(event, events.Faulted) and isinstance(actions[0], Decision):
            yield f"While RUNNING, {_describe(actions[0])}."
            if state.ending:
                return
        if state.ending:
            waits = f", after {format_duration(now)} of backoff" if now else ""
            yield f"If it comes {count} times with no progress{waits}, {_describe(state.ending)}."
            return
    yield f"The run has not ended after {count} in a row."


def _describe(decision: Decision) -> str:
    if not decision.row:
        return "no row answers it, and the run fails"
    if decision.outcome:
        return f"the run ends as {decision.outcome}, by {decision.row}"
    cost = "spends a retry" if Effect.CHARGE in decision.row.effects else "spends no retry"
    return f"the run {cost} and goes to {decision.to}, by {decision.row}"
