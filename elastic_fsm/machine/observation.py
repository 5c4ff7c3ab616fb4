"""Records an event in the state, and names the trigger to look up in the table. The table makes the decision."""

from elastic_fsm.machine import events
from elastic_fsm.machine.budget import refill, write_delay
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.machine.state import Budget, Deadline, MachineState
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import LOSSES, Outcome, State, Trigger

Observation = tuple[MachineState, Trigger | None]

CTRL_C = "SIGINT"

_ACCEPTED_WHILE_ENDING = (events.Tick, events.Closed, events.Committed, events.Stored, events.Signalled)


def is_late(state: MachineState, event: events.Event) -> bool:
    """Whether to ignore the event, because the attempt or the phase that it belongs to is over."""
    if state.closed:
        return True
    attempt = getattr(event, "attempt", None)
    if attempt is not None and attempt != state.budget.attempt:
        return True
    if state.ending:  # it may still be waiting for a last snapshot
        return not isinstance(event, _ACCEPTED_WHILE_ENDING)
    if type(event) is events.Polled:
        return event.phase is not state.phase
    if type(event) is events.Drained:
        # A live attempt is being saved, and any other is being aborted. Only the answer to that counts.
        return state.phase is not State.DRAINING or event.saved != state.live
    if type(event) is events.Resumed or type(event) is events.Measured:
        return state.phase is not State.RESUMING
    if type(event) is events.Stranded:
        return state.phase is not State.DRAINING or state.live
    return type(event) is events.Closed or (attempt is not None and not state.live)


def observe(policy: Policy, state: MachineState, event: events.Event) -> Observation:
    """The state with the event recorded, and the trigger that it raises. Many events raise none."""
    # The commonest come first, and by exact type: a `match` on classes took a fifth of a replay.
    if type(event) is events.Polled and event.healthy is not None:
        state = _probe(policy, state, event.healthy, event.time)
        return state, Trigger.SLICE_DOWN if state.live and state.lost else Trigger.POLLED
    if type(event) is events.Committed:
        return _commit(state, event.step), None
    if type(event) is events.Drained:
        refused = event.retry_refused
        return state if refused == state.retry_refused else replace(state, retry_refused=refused), Trigger.DRAINED
    if type(event) is events.Resumed:
        return _resume(policy, state, event), Trigger.RESUMED
    if type(event) is events.Faulted:
        return state if event.healthy is None else _probe(policy, state, event.healthy, event.time), event.kind
    match event:
        case events.Started():
            return _start(policy, event)
        case events.Tick():
            return _tick(state, event.time)
        case events.Measured(ruled_out=ruled_out):
            return replace(state, ruled_out=ruled_out), Trigger.MISFIT if len(state.active) in ruled_out else None
        case events.Stored(step=step):
            budget = replace(state.budget, stored_step=step)
            return _commit(replace(state, budget=budget, failed_writes=0, write_again_at=NEVER), step), None
        case events.Rewound(step=step):
            return replace(state, budget=replace(state.budget, best_step=step, stored_step=step)), None
        case events.WriteFailed():
            return _write_failed(policy, state, event)
        case events.DataEnded(step=step):
            if state.data_end is not None and step >= state.data_end:  # a replay would never get any further
                return state, Trigger.FATAL
            return replace(state, data_end=step), Trigger.DATA_ENDED
        case events.Finished():
            return replace(state, finished=True), Trigger.FINISHED
        case events.Stranded():
            return state, Trigger.STRANDED
        case events.Replaced(slices=slices):
            return replace(state, availability=state.availability.after_replacement(slices)), None
        case events.Noticed():
            return _notice(policy, state, event)
        case events.Signalled():
            return _signal(policy, state, event)
        case events.Closed():
            return replace(state, closed=True), None
    return state, None


def fallback_trigger(state: MachineState, event: events.Event) -> Trigger | None:
    """What `write_failed` or `data_ended` arrives as in a table that has no row for it."""
    if isinstance(event, events.WriteFailed):
        # Tables answer a loss only while an attempt is under way.
        return event.kind if state.live or event.kind is Trigger.FATAL else None
    return Trigger.FATAL


def _write_failed(policy: Policy, state: MachineState, event: events.WriteFailed) -> Observation:
    """Counts the failure and schedules the next write. An error that no retry can cure keeps its own kind."""
    count = state.failed_writes + 1
    state = replace(state, failed_writes=count, write_again_at=event.time + write_delay(policy.retries.backoff, count))
    return state, Trigger.WRITE_FAILED if event.kind in LOSSES else fallback_trigger(state, event)


def _resume(policy: Policy, state: MachineState, event: events.Resumed) -> MachineState:
    if event.step > state.budget.best_step:
        state = replace(state, budget=replace(state.budget, best_step=event.step))
    # A supervisor learns only now whether a completed run has been given more steps.
    job_end = state.budget.first_start + policy.timeouts.job if event.work_left else state.job_end
    return state if job_end == state.job_end else replace(state, job_end=job_end)


def _start(policy: Policy, event: events.Started) -> Observation:
    """The first state of a call. It keeps the budget of earlier calls, but a failed run gets fresh retries."""
    budget = event.budget or Budget(first_start=event.time)
    if event.outcome is Outcome.FAILED:
        budget = replace(refill(budget, budget.best_step), total_retries=0)
    state = MachineState(
        since=event.time,
        budget=budget,
        total_slices=event.total_slices,
        data_end=event.data_end,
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
    """Records which slices answered a probe, and which of the attempt's slices are therefore lost."""
    availability = state.availability.after_poll(answering, now, policy.slices.stable_for)
    lost = frozenset(state.active) - answering if state.live else state.lost
    if state.live and lost:  # the table must still see that this loss had been announced
        availability = replace(availability, notices=state.availability.notices)
    return replace(state, availability=availability, lost=lost)


def _commit(state: MachineState, step: int) -> MachineState:
    """Records a saved step. Only a step beyond the best so far counts as progress."""
    if step <= state.budget.best_step:
        return state
    # Progress that cannot reach the disk earns no retries back, or a table that retries failed writes would never end.
    budget = replace(state.budget, best_step=step) if state.failed_writes else refill(state.budget, step)
    return replace(state, budget=budget, progressed=True)


def _notice(policy: Policy, state: MachineState, event: events.Noticed) -> Observation:
    state = replace(
        state, availability=state.availability.after_notice(event.slices, event.time, policy.preemption.grace)
    )
    if not state.live or event.slices.isdisjoint(state.active):
        return state, None
    return _shorten_drain(state, event.time + policy.timeouts.drain), Trigger.NOTICE


def _signal(policy: Policy, state: MachineState, event: events.Signalled) -> Observation:
    """Sets the time by which the run must exit. The first Ctrl-C sets none, and a second sets it to now."""
    if event.name != CTRL_C:
        leave_by, trigger = event.time + policy.timeouts.drain, Trigger.TERMINATE
    else:
        leave_by, trigger = event.time if state.signal else NEVER, Trigger.INTERRUPT
    state = replace(state, signal=state.signal or event.name, leave_by=min(leave_by, state.leave_by))
    return _shorten_drain(state, state.leave_by), None if state.ending else trigger


def _shorten_drain(state: MachineState, time: float) -> MachineState:
    """If the run is draining or ending, brings its deadline forward to `time`."""
    if state.phase is State.DRAINING or state.ending:
        return replace(state, timeout=min(state.timeout, Deadline(time, "timeouts.drain")))
    return state
