"""Finds the worker that holds a job up, and works out whether the job is better off without its slice.

The time of a whole step only raises the suspicion, since the fast workers wait for the slow one. What places it is
each worker's own time, and a probe that needs no other worker.
"""

import collections
import statistics
from collections.abc import Hashable, Sequence

from elastic_fsm.machine.frozen_dataclass import replace, value
from elastic_fsm.machine.numerics import Exclusion, exclusion
from elastic_fsm.policy.model import Stragglers

ROUNDS = 3
"""A slice is named only if it is the slow one in this many rounds of timing in a row."""
STEPS_PER_ROUND = 5
SETTLING_STEPS = 8
"""An attempt's first steps compile and fill queues, so they are not timed."""
BURSTS_TO_NOTICE = 3
"""How many slow bursts of steps it takes to raise the suspicion."""

_LEAST_SHARE_OF_A_STEP = 0.25  # less host time than this in excess is hidden by the devices' work, or is noise
_LEAST_EXCESS_SECONDS = 0.002
_MOST_STEPS_MARGIN = 2
_LEAST_GAIN = 1.1
_LARGEST_GAIN = 100
_EVICTIONS_REMEMBERED = 16
_BURSTS_JUDGED = 2 * BURSTS_TO_NOTICE - 1
_SUSPICIOUS_SLOWDOWN = 1.4
_REST_SECONDS = 60.0


@value
class WorkerTiming:
    rank: int
    slice: int
    role: Hashable  # only workers with the same role, such as one pipeline stage, do the same work
    step_seconds: float
    host_seconds: float  # the median, of a step's time not spent blocked in JAX
    least_host_seconds: float  # in any of the steps that were timed
    probe_seconds: float  # 0 if the probe could not run


@value
class Straggler:
    rank: int
    slice: int
    step_seconds: float
    expected_seconds: float  # of a step without it
    evidence: str
    other_slices: tuple[int, ...] = ()  # that are slow too, so that the job gains nothing until they have all gone


def find_stragglers(rules: Stragglers, timings: Sequence[WorkerTiming], healthy_step: float = 0.0) -> list[Straggler]:
    """The workers that are slow in this round, the one that costs the job most first.

    `healthy_step` is the attempt's step time when it last had no slow worker, or 0 if that is not known.
    """
    by_role = collections.defaultdict(list)
    for timing in timings:
        by_role[timing.role].append(timing)
    found: list[Straggler] = []
    for alike in by_role.values():
        # The lower median, which with two workers is the faster one.
        host = statistics.median_low(timing.host_seconds for timing in alike)
        probe = statistics.median_low(timing.probe_seconds for timing in alike)
        found += filter(None, (_judge(rules, timing, host, probe, healthy_step) for timing in alike))
    return sorted(found, key=lambda each: each.expected_seconds / each.step_seconds)


def _judge(
    rules: Stragglers, timing: WorkerTiming, usual_host: float, usual_probe: float, healthy_step: float
) -> Straggler | None:
    step, excess = timing.step_seconds, timing.host_seconds - usual_host
    is_material = excess > max(_LEAST_SHARE_OF_A_STEP * step, _LEAST_EXCESS_SECONDS)
    # Noise is not slow in every step, nor very slow in most.
    if (
        is_material
        and max(timing.least_host_seconds, timing.host_seconds / _MOST_STEPS_MARGIN) > rules.slower_by * usual_host
    ):
        evidence = f"{timing.host_seconds:.3g}s of host time a step, against {usual_host:.3g}s on its peers"
        expected = max(step - excess, step * usual_host / timing.host_seconds, step / _LARGEST_GAIN)
        return Straggler(timing.rank, timing.slice, step, expected, evidence)
    # A probe is short, and so easily disturbed. It counts only if the steps have become slower too.
    if timing.probe_seconds > rules.slower_by * usual_probe > 0 and step > _SUSPICIOUS_SLOWDOWN * healthy_step:
        slowdown = timing.probe_seconds / usual_probe
        evidence = f"a test computation takes it {slowdown:.1f} times as long as its peers"
        return Straggler(timing.rank, timing.slice, step, max(step / slowdown, healthy_step), evidence)
    return None


def worst_of(found: Sequence[Straggler]) -> Straggler:
    """The first of what `find_stragglers` gave, with the slices of the rest."""
    return replace(found[0], other_slices=tuple(sorted({each.slice for each in found} - {found[0].slice})))


class RoundCounter:
    """Counts the rounds in a row in which each slice has had a slow worker."""

    def __init__(self) -> None:
        self._rounds: dict[int, int] = {}

    @property
    def has_candidate(self) -> bool:
        return bool(self._rounds)

    def named(self, found: Sequence[Straggler]) -> Straggler | None:
        """Takes one round's stragglers, and returns the worst of those that have been slow for long enough."""
        self._rounds = {each.slice: self._rounds.get(each.slice, 0) + 1 for each in found}
        slow = [each for each in found if self._rounds[each.slice] >= ROUNDS]
        return worst_of(slow) if slow else None


class Suspicion:
    """Watches the time of whole steps, and says when the workers should be timed."""

    def __init__(self) -> None:
        self._recent = collections.deque[float](maxlen=_BURSTS_JUDGED)
        self._usual: float | None = None  # the fastest step time since the suspicion was last raised
        self._threshold = _SUSPICIOUS_SLOWDOWN
        self._raised_at = 0.0

    def is_raised_by(self, step_seconds: float, now: float) -> bool:
        """Call it after each burst of steps, with their mean time."""
        self._recent.append(step_seconds)
        if len(self._recent) < _BURSTS_JUDGED:
            return False
        current = statistics.median(self._recent)
        self._usual = min(current, self._usual or current)
        if now > self._raised_at + _REST_SECONDS:
            self._threshold = _SUSPICIOUS_SLOWDOWN
        if current <= self._threshold * self._usual or current - self._usual < _LEAST_EXCESS_SECONDS:
            return False
        # Noise must not keep a job busy with timing, so for a while it takes more to raise the suspicion again.
        self._threshold = min(2.0, self._threshold * 1.2) if self._threshold < 2 else self._threshold * 2
        self._raised_at = now
        self._recent.clear()
        self._usual = current  # this much is being looked into, but a further rise is not
        return True


@value
class SpeedState:
    """What the machine knows of slow and hung steps. It outlives a process: the journal carries it to the next."""

    evicted: tuple[Exclusion, ...] = ()
    seconds_before_eviction: float | None = None  # the step time, until the last eviction has been judged
    next_to_evict: tuple[int, ...] = ()  # the `other_slices` of the last eviction
    earlier_evictions: tuple[int, ...] = ()  # the slice of each of the last few
    tolerated_seconds: float = 0.0  # a step time that an eviction has been seen not to cure
    hung_at: int | None = None  # under `timeouts.step: auto`, the furthest step at which the run has hung


def eviction_pays(
    rules: Stragglers,
    state: SpeedState,
    straggler: Straggler,
    share_left: float,
    seconds_left: float | None,
    restart_seconds: float,
) -> bool:
    """`share_left` is the job's size without the slice, over its size now. `seconds_left` is at the present speed."""
    if not rules.evict or straggler.step_seconds <= rules.slower_by * state.tolerated_seconds:
        return False
    gain = share_left * straggler.step_seconds / straggler.expected_seconds
    return gain > _LEAST_GAIN and (seconds_left is None or seconds_left * (1 - 1 / gain) > restart_seconds)


def after_eviction(rules: Stragglers, state: SpeedState, straggler: Straggler, now: float) -> SpeedState:
    until = now + eviction_seconds(rules, state, straggler.slice)
    return replace(
        state,
        evicted=(*state.evicted, exclusion(straggler.slice, until)),
        seconds_before_eviction=straggler.step_seconds,
        next_to_evict=straggler.other_slices,
        earlier_evictions=(*state.earlier_evictions, straggler.slice)[-_EVICTIONS_REMEMBERED:],
    )


def eviction_seconds(rules: Stragglers, state: SpeedState, index: int) -> float:
    """Each return of a slice that is still slow costs two restarts, so it stays out twice as long each time."""
    return rules.avoid_for * 2.0 ** state.earlier_evictions.count(index)


def eviction_failed(state: SpeedState, step_seconds: float, straggler: Straggler | None) -> bool:
    if straggler and straggler.slice in state.next_to_evict:
        return False
    before = state.seconds_before_eviction
    return before is not None and step_seconds * _LEAST_GAIN > before


def after_readmission(state: SpeedState) -> SpeedState:
    tolerated = state.seconds_before_eviction or 0.0
    return replace(state, evicted=state.evicted[:-1], seconds_before_eviction=None, tolerated_seconds=tolerated)
