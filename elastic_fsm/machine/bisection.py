"""Plans the trials that look for one slice that corrupts results.

A smaller job has another batch and another order of sums, so only trials of one size are compared. Halving leaves one
suspect. It is blamed only if the fault then goes without it and comes with it, among the same companions.
"""

import math
from collections.abc import Collection, Iterable

from elastic_fsm.machine.frozen_dataclass import value


@value
class Trial:
    slices: tuple[int, ...]
    had_fault: bool


@value
class Bisection:
    suspects: tuple[int, ...]  # the slices of the attempt in which the fault repeated
    trials: tuple[Trial, ...] = ()
    fewest: int = 1  # the job has been seen not to run on fewer slices
    skips_before: int = 0  # that had not helped when it began


@value
class NextMove:
    """At most one field is set. With neither, no slice can be blamed."""

    trial: tuple[int, ...] = ()
    culprit: int | None = None


def next_move(bisection: Bisection, healthy: Collection[int], sizes: Iterable[int]) -> NextMove:
    """`sizes` are the numbers of slices that the job may run on, in ascending order."""
    if not (size := _trial_size(bisection, len(healthy), sizes)):
        return NextMove()
    trials = [trial for trial in bisection.trials if len(trial.slices) == size]
    remaining = set(bisection.suspects).intersection(healthy)
    for trial in trials:
        remaining = remaining.intersection(trial.slices) if trial.had_fault else remaining.difference(trial.slices)
    suspects, others = sorted(remaining), sorted(set(healthy) - remaining)
    if len(suspects) > 1:
        left_out = min(math.ceil(len(suspects) / 2), len(healthy) - size)
        return NextMove(trial=tuple(sorted([*suspects[:-left_out], *others][:size])))
    if not suspects:
        return NextMove()
    without_suspect, with_suspect = tuple(others[:size]), tuple(sorted([*suspects, *others[: size - 1]]))
    for slices in (without_suspect, with_suspect):
        if all(trial.slices != slices for trial in trials):
            return NextMove(trial=slices)
    return NextMove(culprit=suspects[0])


def _trial_size(bisection: Bisection, healthy: int, sizes: Iterable[int]) -> int:
    """The largest that can leave out half of the suspects, or else the one that can leave out the most. 0 if none."""
    allowed = [size for size in sizes if bisection.fewest <= size <= min(len(bisection.suspects), healthy - 1)]
    halving = [size for size in allowed if 2 * (healthy - size) >= len(bisection.suspects)]
    return max(halving, default=min(allowed, default=0))
