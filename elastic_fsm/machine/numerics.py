"""What the machine knows of bad numbers, and how each event and each effect of a row changes that.

These functions weigh the evidence, and guards read the result. The table decides what to do about it.
"""

from collections.abc import Collection, Sequence

from elastic_fsm.machine import skips
from elastic_fsm.machine.bisection import Bisection, Trial, next_move
from elastic_fsm.machine.frozen_dataclass import replace, value
from elastic_fsm.machine.readings import SuspectSteps
from elastic_fsm.machine.skips import SkippedRange
from elastic_fsm.policy.model import Numerics
from elastic_fsm.policy.vocabulary import Effect

_ROLLBACKS_BEFORE_BISECTING = 2  # a faulty slice need not strike at the same step twice


@value
class NumericFault:
    """The evidence that an attempt's results are wrong."""

    steps: SuspectSteps
    message: str
    data_step: int | None = None  # of the first suspect step; None if the data cannot be the cause
    batches_per_step: int = 1
    outvoted: tuple[int, ...] = ()  # slices whose replicas differ from the majority's


@value
class Exclusion:
    """A slice that the machine leaves out, although it answers polls."""

    slice: int
    until: float | None  # None for as long as it is not replaced


@value
class NumericsState:
    """It outlives a process: the journal carries it to the next."""

    good_step: int | None = None  # the saves up to this step are good; None if nothing is watched, so that all are
    must_discard: bool = False  # saves after `good_step` may exist, and must not be restored
    rollbacks: int = 0  # in a row, since the last checked progress
    trials: int = 0  # likewise
    fault: NumericFault | None = None  # the newest outside a trial, until a good save is past it
    has_repeated: bool = False  # it came at the same steps as the one before it
    bisection: Bisection | None = None
    is_bisecting: bool = False  # attempts are trials
    skips: tuple[SkippedRange, ...] = ()
    unproven_skips: int = 0  # how many of the last skips no good save is past yet
    quarantined: tuple[Exclusion, ...] = ()


@value
class Verdict:
    """What the evidence allows, as of the newest `bad_numbers` or `trial_ended`."""

    blamed: tuple[int, ...] = ()
    can_bisect: bool = False
    skip: SkippedRange | None = None  # set if the data is to blame
    can_skip: bool = False


def at_launch(rules: Numerics, earlier: NumericsState, had_failed: bool) -> NumericsState:
    """A failed run gets fresh budgets. It forgets the skips that did not help, since the cause lay elsewhere."""
    state = earlier
    if earlier.good_step is not None and not (rules.watch or earlier.must_discard):
        state = replace(earlier, good_step=None)
    if not had_failed:
        return state
    kept = len(state.skips) - state.unproven_skips * state.must_discard
    return NumericsState(state.good_step, state.must_discard, skips=state.skips[:kept])


def good_step_after_restore(rules: Numerics, good_step: int | None, restored: int) -> int | None:
    """The first state that a watched run restores is taken to be good."""
    return (restored if good_step is None else min(restored, good_step)) if rules.watch else None


def after_restore(rules: Numerics, state: NumericsState, step: int) -> NumericsState:
    return replace(state, good_step=good_step_after_restore(rules, state.good_step, step), must_discard=False)


def after_good_save(state: NumericsState, step: int, is_progress: bool) -> NumericsState:
    if state.good_step is not None:
        state = replace(state, good_step=max(step, state.good_step))
    if is_progress:
        state = replace(state, rollbacks=0, trials=0)
    if state.fault and step > state.fault.steps.last:
        return replace(_without_fault(state), unproven_skips=0)
    return state


def after_fault(state: NumericsState, fault: NumericFault, active: tuple[int, ...]) -> NumericsState:
    """For a fault outside a trial."""
    # A fault further on shows that the skips before it have helped.
    has_moved_on = state.fault is not None and fault.steps.since > state.fault.steps.last
    # A skip brings the data after it forward, and with it a long stretch of bad data.
    follows_skip = bool(state.unproven_skips) and (fault.data_step or 0) >= state.skips[-1].stop and not has_moved_on
    has_repeated = state.fault is not None and (state.fault.steps.overlaps(fault.steps) or follows_skip)
    # Bad data may have hidden a faulty slice from the trials before the first skip.
    is_worth_keeping = has_repeated and not (
        state.bisection and state.bisection.skips_before == 0 < state.unproven_skips
    )
    bisection = state.bisection if is_worth_keeping else None
    if bisection is None and (has_repeated or state.rollbacks >= _ROLLBACKS_BEFORE_BISECTING):
        bisection = Bisection(active, skips_before=state.unproven_skips)
    return replace(
        state,
        must_discard=state.good_step is not None,
        fault=fault,
        has_repeated=has_repeated,
        bisection=bisection,
        unproven_skips=0 if has_moved_on else state.unproven_skips,
    )


def after_trial(state: NumericsState, active: tuple[int, ...], had_fault: bool | None) -> NumericsState:
    """`had_fault` is None if the job could not run on so few slices."""
    assert state.bisection
    if had_fault is None:
        return replace(state, bisection=replace(state.bisection, fewest=len(active) + 1))
    return replace(
        state, bisection=replace(state.bisection, trials=(*state.bisection.trials, Trial(active, had_fault)))
    )


def weigh(
    rules: Numerics,
    state: NumericsState,
    outvoted: tuple[int, ...],
    was_trial: bool,
    healthy: Collection[int],
    sizes: Sequence[int],
) -> Verdict:
    if outvoted:
        return Verdict(blamed=outvoted)
    move = state.bisection and next_move(state.bisection, healthy, sizes)
    if move and move.culprit is not None:
        return Verdict(blamed=(move.culprit,))
    can_bisect = bool(move and move.trial) and state.trials < rules.max_trials
    # If no trial saw the fault it may have passed, so one more replay must show it before any data is skipped.
    is_still_there = not (was_trial and state.bisection) or any(trial.had_fault for trial in state.bisection.trials)
    skip = _next_skip(rules, state) if state.has_repeated and is_still_there else None
    can_skip = skip is not None and skips.total_steps([*state.skips, skip]) <= rules.skip.total
    return Verdict(can_bisect=can_bisect, skip=skip, can_skip=can_skip)


def apply_effects(
    rules: Numerics, state: NumericsState, verdict: Verdict, effects: frozenset[Effect], now: float
) -> NumericsState:
    if Effect.QUARANTINE in effects and verdict.blamed:
        added = (exclusion(index, now + rules.quarantine_for) for index in verdict.blamed)
        state = replace(_without_fault(state), quarantined=(*state.quarantined, *added))
    if Effect.SKIP in effects and verdict.skip:
        state = replace(state, skips=(*state.skips, verdict.skip), unproven_skips=state.unproven_skips + 1)
    is_bisecting = Effect.BISECT in effects and verdict.can_bisect
    rollbacks = state.rollbacks + (Effect.ROLLBACK in effects)
    return replace(state, is_bisecting=is_bisecting, trials=state.trials + is_bisecting, rollbacks=rollbacks)


def exclusion(index: int, until: float) -> Exclusion:
    return Exclusion(index, None if until == float("inf") else until)  # JSON has no infinity


def standing(exclusions: tuple[Exclusion, ...], now: float) -> tuple[Exclusion, ...]:
    return tuple(each for each in exclusions if each.until is None or now < each.until)


def _without_fault(state: NumericsState) -> NumericsState:
    return replace(state, fault=None, has_repeated=False, bisection=None, is_bisecting=False)


def _next_skip(rules: Numerics, state: NumericsState) -> SkippedRange | None:
    if (fault := state.fault) is None or fault.data_step is None:
        return None
    most_back = fault.steps.first - (state.good_step or 0)
    start, stop = skips.plan_skip(
        rules.skip, fault.steps, fault.data_step, state.skips, state.unproven_skips, most_back
    )
    return SkippedRange(start, stop, fault.batches_per_step)
