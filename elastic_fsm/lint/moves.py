"""What the linter can make happen next, and the moves that are about bad numbers, slow slices and requests.

What the machine knows of the first two would multiply the states, so no explored state keeps it. Each such move sets
it up first, once for each case that a guard can tell apart.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from elastic_fsm.machine import events
from elastic_fsm.machine.bisection import Bisection, Trial
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.machine.numerics import NumericFault, NumericsState
from elastic_fsm.machine.readings import SuspectSteps
from elastic_fsm.machine.skips import SkippedRange
from elastic_fsm.machine.stragglers import SpeedState, Straggler
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import REQUESTS, Trigger

ATTEMPT = 1  # the number of every attempt

_FAULT = NumericFault(SuspectSteps(1, 2, 2), "bad numbers", data_step=2)
_FAR_AHEAD = 10


class Move(NamedTuple):
    """One thing that can happen next. Counterexample files store its `name`, so a name must never change."""

    name: str
    event: events.Event
    changes: tuple[tuple[str, Any], ...] = ()  # fields of the state to set first, such as a deadline that is now due
    can_recur: bool = True  # False for an event whose next repeat would have a higher count


def verdict_moves(policy: Policy, active: tuple[int, ...], guard_numbers: Collection[int]) -> Iterator[Move]:
    """`guard_numbers` are those that guards compare `rollbacks` with."""
    rules = policy.numerics
    limits = {*guard_numbers, *(number + 1 for number in guard_numbers), rules.max_rollbacks} - {NEVER}
    counts = sorted({int(count) for limit in limits for count in (limit - 1, limit) if count >= 0} or {0})
    for count in counts:
        is_last = count == counts[-1]  # it stands for all higher counts too
        known = NumericsState(good_step=0 if rules.watch else None, rollbacks=count)
        for name, event, numerics in _verdicts(policy, active, known):
            changes = (("numerics", numerics), ("is_trial", numerics.is_bisecting))
            yield Move(f"{name} (rollbacks is {count}{' or more' * is_last})", event, changes, can_recur=is_last)


def _verdicts(
    policy: Policy, active: tuple[int, ...], known: NumericsState
) -> Iterator[tuple[str, events.Event, NumericsState]]:
    rules = policy.numerics
    bad = events.NumbersBad(ATTEMPT, _FAULT)
    outvoted = events.NumbersBad(ATTEMPT, replace(_FAULT, outvoted=active[-1:]))
    repeated = replace(known, fault=_FAULT, has_repeated=True)
    no_trials_left = replace(repeated, trials=rules.max_trials)
    all_skipped = () if rules.skip.total == NEVER else (SkippedRange(_FAR_AHEAD, _FAR_AHEAD + int(rules.skip.total)),)
    yield "bad numbers", bad, replace(known, trials=rules.max_trials)
    yield "a slice's replica is outvoted", outvoted, known
    yield "the bad numbers repeat", bad, repeated
    yield "the bad numbers repeat, with no trials left", bad, no_trials_left
    yield "the bad numbers repeat, with no trials or skips left", bad, replace(no_trials_left, skips=all_skipped)
    if rules.max_trials:
        first = replace(repeated, is_bisecting=True, bisection=Bisection((*active, len(active))))
        last = replace(first, trials=rules.max_trials)
        with_fault = replace(last, bisection=Bisection(active, (Trial(active, had_fault=True),)))
        yield "a trial passes", events.TrialPassed(ATTEMPT), first
        yield "a trial blames a slice", outvoted, first
        yield "the last trial passes", events.TrialPassed(ATTEMPT), last
        yield "the last trial has the fault too", bad, with_fault
        yield "the last trial has the fault too, with no skips left", bad, replace(with_fault, skips=all_skipped)


def speed_moves(active: tuple[int, ...]) -> Iterator[Move]:
    for name, expected_seconds in (("a slice is a little slow", 1.0), ("a slice is very slow", 1e-6)):
        yield Move(name, events.Timed(ATTEMPT, 1.0, Straggler(0, active[-1], 1.0, expected_seconds, "")))
    evicted = (("speed", SpeedState(seconds_before_eviction=1.0)),)
    yield Move("an eviction has not helped", events.Timed(ATTEMPT, 1.0), evicted)


def request_moves(active: tuple[int, ...]) -> Iterator[Move]:
    for kind in REQUESTS:
        index = -1 if kind in (Trigger.CTL_DRAIN, Trigger.CTL_UNDRAIN) else None  # a slice that no attempt uses
        yield Move(f"the request {kind}", events.Requested(kind, index))
    if active:
        yield Move("the request ctl_drain, of a slice in use", events.Requested(Trigger.CTL_DRAIN, active[-1]))
        reload = events.Requested(Trigger.CTL_RELOAD, needs_new_attempt=True)
        yield Move("the request ctl_reload, which needs a new attempt", reload)
