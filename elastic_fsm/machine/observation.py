"""Books an event into the state, and names the trigger that it raises in the table. Decides nothing."""

from elastic_fsm.machine import events
from elastic_fsm.machine.budget import refill
from elastic_fsm.machine.state import Budget, Deadline, MachineState
from elastic_fsm.machine.values import replace
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Outcome, State, Trigger

Observation = tuple[MachineState, Trigger | None]

CTRL_C = "SIGINT"


def is_late(state: MachineState, event: events.Event) -> bool:
    """Whether the event answers something that the machine no longer asks."""
    if state.closed:
        return True
    if isinstance(event, events.Stored | events.Signalled):
        return False
    attempt = getattr(event, "attempt", None)
    if attempt not in (None, state.budget.attempt):
        return True
    if state.ending:
        # The ending may still be waiting for a last snapshot.
        return not isinstance(event, events.Tick | events.Closed | events.Committed)
    match event:
        case events.Polled():
            return event.phase is not state.phase
        case events.Drained():
            return state.phase is not State.DRAINING or event.saved != state.live
        case events.Stranded():
            return state.phase is not State.DRAINING or state.live
        case events.Measured() | events.Resumed():
            return state.phase is not State.RESUMING
        case events.Closed():
            return True
    return attempt is not None and not state.live


def observe(policy: Policy, state: MachineState, event: events.Event) -> Observation:
    match event:
        case events.Started():
            return _start(policy, event)
        case events.Tick():
            return _tick(state, event.time)
        case events.Polled(healthy=frozenset() as answering):
            state = _probe(policy, state, answering, event.time)
            return state, Trigger.SLICE_DOWN if state.live and state.lost else Trigger.POLLED
        case events.Measured(ruled_out=ruled_out):
            return replace(state, ruled_out=ruled_out), Trigger.MISFIT if len(state.active) in ruled_out else None
        case events.Resumed(step=step):
            budget = replace(state.budget, best_step=max(step, state.budget.best_step))
            # A supervisor learns only now whether a completed folder has been given more steps.
            job_end = budget.first_start + policy.timeouts.job if event.work_left else state.job_end
            return replace(state, budget=budget, job_end=job_end), Trigger.RESUMED
        case events.Committed(step=step):
            return _commit(state, step), None
        case events.Stored(step=step):
            return _commit(replace(state, budget=replace(state.budget, stored_step=step)), step), None
        case events.Finished():
            return replace(state, finished=True), Trigger.FINISHED
        case events.Drained():
            return state, Trigger.DRAINED
        case events.Stranded():
            return state, Trigger.STRANDED
        case events.Replaced(slices=slices):
            return replace(state, roster=state.roster.after_replacement(slices)), None
        case events.Faulted(healthy=answering):
            return state if answering is None else _probe(policy, state, answering, event.time), event.kind
        case events.Noticed():
            return _notice(policy, state, event)
        case events.Signalled():
            return _signal(policy, state, event)
        case events.Closed():
            return replace(state, closed=True), None
    return state, None


def _start(policy: Policy, event: events.Started) -> Observation:
    budget = event.budget or Budget(first_start=event.time)
    if event.outcome is Outcome.FAILED:
        budget = replace(refill(budget), total_retries=0)
    state = MachineState(
        since=event.time,
        budget=budget,
        total_slices=event.total_slices,
        timeout=Deadline(event.time + policy.timeouts.wait, "timeouts.wait"),
        job_end=budget.first_start + policy.timeouts.job if event.work_left else NEVER,
    )
    return state, Trigger.CRASHED if event.mid_attempt and event.work_left else None


def _tick(state: MachineState, now: float) -> Observation:
    if now < state.next_deadline:
        return state, None
    if state.ending:
        return replace(state, closed=True), None
    if state.job_deadline <= state.timeout.time:
        return replace(state, job_end_seen=True), Trigger.JOB_TIMEOUT
    return replace(state, timeout=replace(state.timeout, time=NEVER)), Trigger.TIMEOUT


def _probe(policy: Policy, state: MachineState, answering: frozenset[int], now: float) -> MachineState:
    roster = state.roster.after_poll(answering, now, policy.slices.stable_for)
    lost = frozenset(state.active) - answering if state.live else state.lost
    if state.live and lost:  # the table must still see that this loss had been announced
        roster = replace(roster, notices=state.roster.notices)
    return replace(state, roster=roster, lost=lost)


def _commit(state: MachineState, step: int) -> MachineState:
    if step <= state.budget.best_step:
        return state
    return replace(state, budget=replace(refill(state.budget), best_step=step), progressed=True)


def _notice(policy: Policy, state: MachineState, event: events.Noticed) -> Observation:
    state = replace(state, roster=state.roster.after_notice(event.slices, event.time, policy.preemption.grace))
    if not state.live or event.slices.isdisjoint(state.active):
        return state, None
    return _hurry(state, event.time + policy.timeouts.drain), Trigger.NOTICE


def _signal(policy: Policy, state: MachineState, event: events.Signalled) -> Observation:
    if event.name != CTRL_C:
        leave_by, trigger = event.time + policy.timeouts.drain, Trigger.TERMINATE
    else:
        leave_by, trigger = event.time if state.signal else NEVER, Trigger.INTERRUPT
    state = replace(state, signal=state.signal or event.name, leave_by=min(leave_by, state.leave_by))
    return _hurry(state, state.leave_by), None if state.ending else trigger


def _hurry(state: MachineState, time: float) -> MachineState:
    """A save that is under way must now be over by `time`."""
    if state.phase is State.DRAINING or state.ending:
        return replace(state, timeout=min(state.timeout, Deadline(time, "timeouts.drain")))
    return state
