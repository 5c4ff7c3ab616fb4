"""Finds the spells in which a slow worker held a run up, and the evictions that followed."""

import bisect
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

from elastic_fsm.machine import events
from elastic_fsm.machine.state import NO_SPEED
from elastic_fsm.machine.stragglers import Straggler
from elastic_fsm.policy.vocabulary import State
from elastic_fsm.runtime.journal import Entry

_LARGEST_SHARE_LOST = 0.999999  # so that no step is left with no time at all


@dataclass(frozen=True)
class SlowSpell:
    """One worker's slowness in one attempt. The figures are those of its first timing."""

    time: float  # of its beginning, since the first start
    duration: float  # so far, if it has not ended
    step: int  # at which the worker was named
    rank: int
    slice: int
    step_seconds: float
    expected_seconds: float
    evidence: str
    other_slices: tuple[int, ...] = ()


@dataclass(frozen=True)
class Eviction:
    time: float  # since the first start
    step: int
    slice: int
    step_seconds: float
    undone_at: float | None = None  # when the slice was taken back, because the steps were no faster without it


class _SlowdownChange(NamedTuple):
    time: float
    share_lost: float  # of the time from here to the next change
    seconds_lost_before: float


class SlowHostLog:
    """Reads a journal's lines in order."""

    def __init__(self, first: Entry) -> None:
        self.spells: list[SlowSpell] = []
        self.evictions: list[Eviction] = []
        self.current: SlowSpell | None = None  # the last of `spells`, until it ends
        self._origin = first.input.time
        self._now = 0.0
        self._speed = NO_SPEED
        self._changes = [_SlowdownChange(0.0, 0.0, 0.0)]
        self._earliest = 0.0  # a spell cannot begin before its attempt's steps, or inside another spell

    def add(self, entry: Entry) -> None:
        event = entry.input
        if isinstance(event, events.Started):  # a spell that a crash cut short ends at the last line before it
            self._end_spell()
        self._now = max(self._now, event.time - self._origin)
        if self.current:
            self.current = self.spells[-1] = replace(self.current, duration=self._now - self.current.time)
        if isinstance(event, events.Timed):
            self._add_timing(entry.step, event)
            self._add_eviction(entry, event)
        if not entry.slices or entry.state is State.RESUMING or isinstance(event, events.Resumed):
            self._end_spell()
            self._earliest = self._now
        self._speed = entry.speed or NO_SPEED

    def share_lost(self, start: float, end: float) -> float:
        """Of the time between these two, to slow workers."""
        if not self.spells or end <= start:
            return 0.0
        lost = self._seconds_lost_before(end) - self._seconds_lost_before(start)
        return min(_LARGEST_SHARE_LOST, max(0.0, lost / (end - start)))

    def _add_timing(self, step: int, timed: events.Timed) -> None:
        slow = timed.straggler
        if self.current and not (slow and (slow.rank, slow.slice) == (self.current.rank, self.current.slice)):
            self._end_spell()
        if slow is None:
            return
        began = self._now if self.current else max(self._earliest, self._now - timed.slow_for)
        self._change_slowdown(began, _share_lost_to(slow))
        if not self.current:
            self.current = SlowSpell(time=began, duration=self._now - began, step=step, **vars(slow))
            self.spells.append(self.current)

    def _add_eviction(self, entry: Entry, timed: events.Timed) -> None:
        before, after = self._speed.evicted, (entry.speed or NO_SPEED).evicted
        if len(after) > len(before):
            self.evictions.append(Eviction(self._now, entry.step, after[-1].slice, timed.step_seconds))
        elif len(after) < len(before) and self.evictions:
            self.evictions[-1] = replace(self.evictions[-1], undone_at=self._now)

    def _end_spell(self) -> None:
        if self.current:
            self.current = None
            self._earliest = self._now
            self._change_slowdown(self._now, 0.0)

    def _change_slowdown(self, time: float, share_lost: float) -> None:
        self._changes.append(_SlowdownChange(time, share_lost, self._seconds_lost_before(time)))

    def _seconds_lost_before(self, time: float) -> float:
        change = self._changes[bisect.bisect_right(self._changes, time, key=attrgetter("time")) - 1]
        return change.seconds_lost_before + (time - change.time) * change.share_lost


def _share_lost_to(slow: Straggler) -> float:
    return max(0.0, 1 - slow.expected_seconds / slow.step_seconds)
