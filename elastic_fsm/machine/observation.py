"""Records an event in the state, and names the trigger to look up in the table. The table makes the decision."""

from collections.abc import Callable

from elastic_fsm.machine import events, numerics, stragglers
from elastic_fsm.machine.blame import offered_slices
from elastic_fsm.machine.budget import refill, write_delay
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.machine.state import (
    NO_CONTROL,
    NO_NUMERICS,
    NO_SPEED,
    Budget,
    Deadline,
    MachineState,
    allowed_sizes,
    usable_size,
    wait_deadline,
)
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import LOSSES, Outcome, State, Trigger

Observation = tuple[MachineState, Trigger | None]
_Exclusions = tuple[numerics.Exclusion, ...]

CTRL_C = "SIGINT"

_ACCEPTED_WHILE_ENDING = (
    events.Tick,
    events.Closed,
    events.Committed,
    events.Stored,
    events.Checked,
    events.SetAside,
    events.Signalled,
)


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
    if type(event) is events.Timed:
        return state.phase is not State.RUNNING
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
        return state if policy.numerics.watch else _commit(state, event.step), None
    if type(event) is events.Drained:
        refused = event.retry_refused
        return state if refused == state.retry_refused else replace(state, retry_refused=refused), Trigger.DRAINED
    if type(event) is events.Resumed:
        return _resume(policy, state, event), Trigger.RESUMED
    if type(event) is events.Faulted:
        return _fault(policy, state, event)
    match event:
        case events.Started():
            return _start(policy, event)
        case events.Tick():
            return _tick(state, event.time)
        case events.Measured(ruled_out=ruled_out):
            return replace(state, ruled_out=ruled_out), Trigger.MISFIT if len(state.active) in ruled_out else None
        case events.Stored(step=step):
            budget = replace(state.budget, stored_step=step)
            state = replace(state, budget=budget, failed_writes=0, write_again_at=NEVER)
            return state if policy.numerics.watch else _commit(state, step), None
        case events.Checked(step=step):
            return _commit(state, step), None
        case events.SetAside(step=step):
            return replace(state, budget=replace(state.budget, stored_step=step)), None
        case events.NumbersBad(fault=fault) if not state.is_trial:
            state = replace(state, numerics=numerics.after_fault(state.numerics, fault, state.active))
            return _weigh(policy, state, fault.outvoted), Trigger.BAD_NUMBERS
        case events.NumbersBad(fault=fault):
            return _end_trial(policy, state, had_fault=True, outvoted=fault.outvoted)
        case events.TrialPassed():
            return _end_trial(policy, state, had_fault=False)
        case events.Timed():
            return _timed(policy, state, event)
        case events.Rewound(step=step):
            return replace(state, budget=replace(state.budget, best_step=step, stored_step=step)), None
        case events.WriteFailed():
            return _write_failed(policy, state, event)
        case events.DataEnded(step=step):
            return _data_ended(policy, state, step)
        case events.ProgramStale():
            return state, Trigger.STALE_PROGRAM
        case events.Finished():
            return replace(state, finished=True), Trigger.FINISHED
        case events.Stranded():
            return state, Trigger.STRANDED
        case events.Replaced():
            return _replaced(state, event), None
        case events.Noticed():
            return _notice(policy, state, event)
        case events.Signalled():
            return _signal(policy, state, event)
        case events.Requested():
            return state, event.kind
        case events.Reloaded():
            return _reloaded(policy, state, event.time), None
        case events.Closed():
            return replace(state, closed=True), None
    return state, None


def fallback_trigger(state: MachineState, event: events.Event) -> Trigger | None:
    """What one of `TRIGGERS_WITH_FALLBACK` arrives as in a table that has no row for it."""
    if isinstance(event, events.WriteFailed):
        # Tables answer a loss only while an attempt is under way.
        return event.kind if state.live or event.kind is Trigger.FATAL else None
    return None if isinstance(event, events.Timed | events.Requested) else Trigger.FATAL


def _fault(policy: Policy, state: MachineState, event: events.Faulted) -> Observation:
    if event.healthy is not None:
        state = _probe(policy, state, event.healthy, event.time)
    if event.kind is Trigger.HANG and policy.timeouts.learns_step:
        state = replace(state, speed=replace(state.speed, hung_at=max(event.step, state.speed.hung_at or 0)))
    if state.is_trial and event.attempt is not None and event.kind in (Trigger.FATAL, Trigger.OUT_OF_MEMORY):
        assert state.numerics.bisection
        if len(state.active) < len(state.numerics.bisection.suspects):  # these very steps ran on more slices
            return _end_trial(policy, state, had_fault=None)
    return state, event.kind


def _data_ended(policy: Policy, state: MachineState, step: int) -> Observation:
    if state.is_trial:
        return _end_trial(policy, state, had_fault=False)
    if state.data_end is not None and step >= state.data_end:  # a replay would never get any further
        return state, Trigger.FATAL
    fault = state.numerics.fault
    if fault and state.numerics.unproven_skips > 1 and step <= fault.steps.last:
        return state, Trigger.FATAL  # skipping has used the data up and cured nothing, so this is no completion
    return replace(state, data_end=step), Trigger.DATA_ENDED


def _end_trial(
    policy: Policy, state: MachineState, had_fault: bool | None, outvoted: tuple[int, ...] = ()
) -> Observation:
    state = replace(state, numerics=numerics.after_trial(state.numerics, state.active, had_fault))
    return _weigh(policy, state, outvoted), Trigger.TRIAL_ENDED


def _weigh(policy: Policy, state: MachineState, outvoted: tuple[int, ...]) -> MachineState:
    healthy, sizes = state.availability.healthy, allowed_sizes(policy, state)
    verdict = numerics.weigh(policy.numerics, state.numerics, outvoted, state.is_trial, healthy, sizes)
    return replace(state, verdict=verdict)


def _timed(policy: Policy, state: MachineState, event: events.Timed) -> Observation:
    """An eviction is judged first. If it has not helped, another one would not either."""
    state = replace(state, straggler=event.straggler, eviction_pays=False)
    if stragglers.eviction_failed(state.speed, event.step_seconds, event.straggler):
        return state, Trigger.STILL_SLOW
    state = replace(state, speed=replace(state.speed, seconds_before_eviction=None))
    if event.straggler is None:
        return state, None
    size = usable_size(policy, state, len(state.availability.healthy) - 1 - len(event.straggler.other_slices))
    share_left = size / len(state.active) if size >= policy.bounds(state.total_slices)[0] else 0.0
    pays = stragglers.eviction_pays(
        policy.stragglers, state.speed, event.straggler, share_left, event.seconds_left, event.restart_seconds
    )
    return replace(state, eviction_pays=pays), Trigger.SLOW_SLICE


def _replaced(state: MachineState, event: events.Replaced) -> MachineState:
    state = replace(state, availability=state.availability.after_replacement(event.slices))
    renewed = event.slices - event.same_hosts
    return _keep_exclusions(state, lambda exclusions: tuple(each for each in exclusions if each.slice not in renewed))


def _keep_exclusions(state: MachineState, choose: Callable[[_Exclusions], _Exclusions]) -> MachineState:
    if not (state.numerics.quarantined or state.speed.evicted):
        return state
    return replace(
        state,
        numerics=replace(state.numerics, quarantined=choose(state.numerics.quarantined)),
        speed=replace(state.speed, evicted=choose(state.speed.evicted)),
    )


def _without_excluded(policy: Policy, state: MachineState, answering: frozenset[int]) -> frozenset[int]:
    """A quarantined or drained slice is never used. An evicted one is, if the job cannot run without it."""
    sound = answering.difference((each.slice for each in state.numerics.quarantined), state.control.drained)
    evicted = frozenset(each.slice for each in state.speed.evicted)
    return offered_slices(sound, evicted, fewest=min(allowed_sizes(policy, state), default=0))


def _write_failed(policy: Policy, state: MachineState, event: events.WriteFailed) -> Observation:
    """Counts the failure and schedules the next write. An error that no retry can cure keeps its own kind."""
    count = state.failed_writes + 1
    state = replace(state, failed_writes=count, write_again_at=event.time + write_delay(policy.retries.backoff, count))
    return state, Trigger.WRITE_FAILED if event.kind in LOSSES else fallback_trigger(state, event)


def _resume(policy: Policy, state: MachineState, event: events.Resumed) -> MachineState:
    if policy.numerics.watch or state.numerics.must_discard:
        state = replace(state, numerics=numerics.after_restore(policy.numerics, state.numerics, event.step))
    good_step = event.step if state.numerics.good_step is None else state.numerics.good_step
    if good_step > state.budget.best_step:
        state = replace(state, budget=replace(state.budget, best_step=good_step))
    # A supervisor learns only now whether a completed run has been given more steps.
    job_end = state.budget.first_start + policy.timeouts.job if event.work_left else state.job_end
    return state if job_end == state.job_end else replace(state, job_end=job_end)


def _start(policy: Policy, event: events.Started) -> Observation:
    """The first state of a call. It keeps the budget of earlier calls, but a failed run gets fresh retries."""
    budget = event.budget or Budget(first_start=event.time)
    if event.outcome is Outcome.FAILED:
        budget = replace(refill(budget, budget.best_step), total_retries=0)
    control = event.control or NO_CONTROL
    if event.outcome in (Outcome.FAILED, Outcome.COMPLETED):
        control = replace(control, paused=False)
    state = MachineState(
        since=event.time,
        budget=budget,
        total_slices=event.total_slices,
        data_end=event.data_end,
        numerics=numerics.at_launch(policy.numerics, event.numerics or NO_NUMERICS, event.outcome is Outcome.FAILED),
        speed=event.speed or NO_SPEED,
        control=control,
        job_end=budget.first_start + policy.timeouts.job if event.work_left else NEVER,
    )
    state = replace(state, timeout=wait_deadline(policy, state, event.time))
    return state, Trigger.CRASHED if event.mid_attempt and event.work_left else None


def _reloaded(policy: Policy, state: MachineState, now: float) -> MachineState:
    """The limits of the job and of a wait are the new policy's at once. Other deadlines run their course."""
    state = replace(state, job_end=state.budget.first_start + policy.timeouts.job)
    if not state.live:  # a reload that changes these ends the attempt first
        state = replace(
            state, ruled_out=frozenset(), numerics=numerics.at_launch(policy.numerics, state.numerics, False)
        )
    return (
        replace(state, timeout=wait_deadline(policy, state, now)) if state.phase is State.WAITING_FOR_SLICES else state
    )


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
    offered = answering
    if state.numerics.quarantined or state.speed.evicted or state.control.drained:
        state = _keep_exclusions(state, lambda exclusions: numerics.standing(exclusions, now))
        offered = _without_excluded(policy, state, answering)
    availability = state.availability.after_poll(offered, now, policy.slices.stable_for)
    lost = frozenset(state.active) - answering if state.live else state.lost
    if state.live and lost:  # the table must still see that this loss had been announced
        availability = replace(availability, notices=state.availability.notices)
    return replace(state, availability=availability, lost=lost)


def _commit(state: MachineState, step: int) -> MachineState:
    """Records a good save. Only a step beyond the best so far counts as progress."""
    if state.numerics is not NO_NUMERICS:
        state = replace(state, numerics=numerics.after_good_save(state.numerics, step, step > state.budget.best_step))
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
        state = replace(state, control=replace(state.control, paused=False))  # as after `ctl stop`
    state = replace(state, signal=state.signal or event.name, leave_by=min(leave_by, state.leave_by))
    return _shorten_drain(state, state.leave_by), None if state.ending else trigger


def _shorten_drain(state: MachineState, time: float) -> MachineState:
    """If the run is draining or ending, brings its deadline forward to `time`."""
    if state.phase is State.DRAINING or state.ending:
        return replace(state, timeout=min(state.timeout, Deadline(time, "timeouts.drain")))
    return state
