"""The faults that leave a simulated job stepping: slow slices, corrupt slices, bad batches and passing NaNs."""

import bisect
from collections.abc import Sequence

from elastic_fsm.machine.numerics import NumericFault
from elastic_fsm.machine.readings import SuspectSteps
from elastic_fsm.machine.skips import SkippedRange
from elastic_fsm.sim.trace import Change, ChangeKind


class SilentFaults:
    """Knows which of them stand, and so how fast an attempt steps and at which step its numbers go bad."""

    def __init__(self) -> None:
        self.slow: dict[int, float] = {}  # each slow slice's factor
        self.corrupt: set[int] = set()
        self._poisoned: list[int] = []  # data steps, in ascending order
        self._waiting: list[Change] = []  # bad batches and NaNs that came while no step was being run

    def add(self, change: Change, step: int | None, active: Sequence[int], skips: Sequence[SkippedRange]) -> bool:
        """`step` is the one being run, if any. Returns whether the fault spoils it."""
        if change.kind is ChangeKind.SLOW and change.slice is not None:
            self.slow[change.slice] = change.factor
            return False
        if change.kind is ChangeKind.CORRUPT and change.slice is not None:
            self.corrupt.add(change.slice)
            return change.slice in active
        if step is None:
            self._waiting.append(change)
        elif change.kind is ChangeKind.BAD_BATCH:
            bisect.insort(self._poisoned, _data_step(step, skips))
        return True

    def repair(self, index: int) -> None:
        self.slow.pop(index, None)
        self.corrupt.discard(index)

    def slowdown(self, active: Sequence[int]) -> float:
        """Every slice of an attempt waits for the slowest."""
        return max(self.slow.get(index, 1.0) for index in active) if self.slow else 1.0

    def begin_attempt(self, start: int, active: Sequence[int], skips: Sequence[SkippedRange]) -> int | None:
        """Returns the first step that will go bad in an attempt from `start`, by the faults so far."""
        if self._waiting:
            for change in self._waiting:
                self.add(change, start, active, skips)
            self._waiting.clear()
            return start
        if self.corrupt and not self.corrupt.isdisjoint(active):
            return start
        if not self._poisoned:
            return None
        ahead = self._poisoned[bisect.bisect_left(self._poisoned, _data_step(start, skips)) :]
        for poisoned in ahead:
            if not any(each.start <= poisoned < each.stop for each in skips):
                return poisoned - sum(each.stop - each.start for each in skips if each.stop <= poisoned)
        return None


def evidence(step: int, skips: Sequence[SkippedRange]) -> NumericFault:
    """What a watched job sees of a spoiled step. It is the same for every cause, which the machine must find out."""
    steps = SuspectSteps(since=max(0, step - 1), first=step, last=step)
    return NumericFault(steps, f"a watched value is nan at step {step}", _data_step(step, skips))


def _data_step(step: int, skips: Sequence[SkippedRange]) -> int:
    """`skips` are in ascending order."""
    for each in skips:
        if each.start <= step:
            step += each.stop - each.start
    return step
