"""The saves that a simulated job could go back to."""

import bisect
from operator import itemgetter
from typing import NamedTuple

from elastic_fsm.sim.costs import SnapshotSurvival


class WorkDone(NamedTuple):
    """A copy of the training state."""

    step: int
    work: int  # slice-microseconds of useful stepping, from step 0 up to this one
    spoiled_at: int | None = None  # the step whose bad numbers are in this state


_START = WorkDone(0, 0)


class Saves:
    """The newest snapshot and checkpoint. Under `numerics.watch`, also the older ones back to the last good one."""

    def __init__(self, survives: SnapshotSurvival, is_watched: bool) -> None:
        self.snapshot = _START
        self.checkpoint = _START
        self.holders: tuple[int, ...] = ()  # the slices whose memory holds the snapshots
        self._survives = survives
        self._is_watched = is_watched
        self._snapshots = [_START]  # in order of step, as is the next
        self._checkpoints = [_START]

    def add_snapshot(self, save: WorkDone) -> None:
        self.snapshot = _insert(self._snapshots, save) if self._is_watched else save

    def add_checkpoint(self, save: WorkDone) -> None:
        self.checkpoint = _insert(self._checkpoints, save) if self._is_watched else save

    def mark_good(self, step: int) -> int:
        """The states up to this step are good. Returns the step of the newest save among them, or 0."""
        for saves in (self._snapshots, self._checkpoints):
            del saves[: max(0, _count_through(saves, step) - 1)]
        return oldest if (oldest := self._snapshots[0].step) <= step else 0

    def discard_after(self, step: int) -> None:
        del self._checkpoints[_count_through(self._checkpoints, step) :]
        del self._snapshots[_count_through(self._snapshots, step) :]
        self.checkpoint = self._checkpoints[-1]
        self.add_snapshot(self.checkpoint)  # the run goes on from whichever is newer

    def lose_slice(self, index: int) -> None:
        """The snapshots go with the slice, if the costs say so."""
        if self._survives is not SnapshotSurvival.ALWAYS and index in self.holders:
            self.holders = tuple(other for other in self.holders if other != index)
            if self._survives is SnapshotSurvival.NEVER or not self.holders:
                self.snapshot = self.checkpoint
                self._snapshots = [self.checkpoint]


def _count_through(saves: list[WorkDone], step: int) -> int:
    return bisect.bisect_right(saves, step, key=itemgetter(0))


def _insert(saves: list[WorkDone], save: WorkDone) -> WorkDone:
    """Returns the newest of them."""
    place = _count_through(saves, save.step)
    if not place or saves[place - 1].step != save.step:
        saves.insert(place, save)
    return saves[-1]
