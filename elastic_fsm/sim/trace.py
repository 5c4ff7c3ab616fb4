"""A trace: when a cluster's slices went down and came back, independent of any file format."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from operator import itemgetter
from typing import NamedTuple

from elastic_fsm.policy.vocabulary import Trigger

MAX_SLICES = 10_000
DEFAULT_FACTOR = 3.0
MAX_FACTOR = 999.0
MAX_DURATION = 20 * 365 * 86400.0  # within this, a float still tells microseconds apart


class TraceError(ValueError):
    """A trace cannot be read or simulated. The message says where, why and what to do."""


class ChangeKind(StrEnum):
    DOWN = auto()
    UP = auto()
    NOTICE = auto()
    HANG = auto()
    ERROR = auto()
    SLOW = auto()  # every step with this slice takes `factor` times as long, until its next `up`
    CORRUPT = auto()  # the slice corrupts the results of any attempt that it is in, until its next `up`
    BAD_BATCH = auto()  # the data of the step being run is poisoned, in every replay too, until it is skipped
    NAN = auto()  # a passing fault, which is gone in the replay


SILENT_FAULTS = frozenset({ChangeKind.SLOW, ChangeKind.CORRUPT, ChangeKind.BAD_BATCH, ChangeKind.NAN})
"""The job goes on stepping through these."""

_UNTIL_UP = (ChangeKind.DOWN, ChangeKind.SLOW, ChangeKind.CORRUPT)


class Change(NamedTuple):
    """One event of a trace. `time` is in seconds from its start."""

    time: float
    slice: int | None  # None for an event that names no slice
    kind: ChangeKind
    message: str = ""
    fault: Trigger | None = None  # an error's kind, if known; otherwise the policy classifies its message
    factor: float = DEFAULT_FACTOR  # of a slow slice


@dataclass(frozen=True)
class Trace:
    """All slices are up at time 0. A slice never goes down twice with no `up` between."""

    slices: int
    changes: Sequence[Change]  # in order of time
    duration: float
    notes: Sequence[str] = ()  # how the file was understood, printed so that the user can spot a misreading

    def healthy(self) -> Iterator[tuple[float, int]]:
        """Pairs of a time and the number of slices that are up from then on."""
        down: set[int | None] = set()
        yield 0.0, self.slices
        for time, index, kind, _, _, _ in self.changes:
            if time >= self.duration:
                return
            if kind is ChangeKind.DOWN or kind is ChangeKind.UP:
                (down.add if kind is ChangeKind.DOWN else down.discard)(index)
                yield time, self.slices - len(down)

    def availability(self) -> float:
        """The share of slice-seconds that were up, which is the upper bound on any policy's goodput."""
        total = 0.0
        since = 0.0
        count = self.slices
        for time, healthy in self.healthy():
            total += (time - since) * count
            since = time
            count = healthy
        return (total + (self.duration - since) * count) / (self.slices * self.duration)

    def after(self, start: float) -> "Trace":
        """The part from `start` on, as a trace of its own. Slices that are down, slow or corrupt begin so."""
        first = bisect.bisect_left(self.changes, start, key=itemgetter(0))
        faults: dict[int | None, dict[ChangeKind, Change]] = {}
        for change in self.changes[:first]:
            if change.kind is ChangeKind.UP:
                faults[change.slice] = {}
            elif change.kind in _UNTIL_UP:
                faults.setdefault(change.slice, {})[change.kind] = change
        standing = [change._replace(time=0.0) for by_kind in faults.values() for change in by_kind.values()]
        rest = [change._replace(time=change.time - start) for change in self.changes[first:]]
        return replace(self, changes=standing + rest, duration=self.duration - start)

    def with_notice(self, notice_time: float) -> "Trace":
        """Adds a notice `notice_time` before each `down` that has none, but never before that slice came up."""
        if not notice_time:
            return self
        last: dict[int | None, Change] = {}
        notices = []
        for change in self.changes:
            before = last.get(change.slice)
            if change.kind is ChangeKind.DOWN and not (before and before.kind is ChangeKind.NOTICE):
                up_since = before.time if before else 0.0
                if (time := max(up_since, change.time - notice_time)) < change.time:
                    notices.append(Change(time, change.slice, ChangeKind.NOTICE))
            if change.kind in (ChangeKind.DOWN, ChangeKind.UP, ChangeKind.NOTICE):
                last[change.slice] = change
        return replace(self, changes=sorted([*self.changes, *notices], key=itemgetter(0)))
