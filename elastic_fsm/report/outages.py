"""A run's journal as a trace: what the world did, with the policy's answers left out."""

import bisect
import itertools
from operator import itemgetter

from elastic_fsm.machine import events
from elastic_fsm.policy.quantities import NEVER, format_duration, parse_duration
from elastic_fsm.policy.vocabulary import LOSSES, Outcome, State, Trigger
from elastic_fsm.runtime.journal import Entry
from elastic_fsm.sim.trace import MAX_SLICES, Change, Kind, Trace


class Outages:
    def __init__(self, first: Entry) -> None:
        self._origin, self._last = first.input.time, first
        self._slices, self._now, self._bugs = 1, 0.0, 0
        self._changes: list[Change] = []
        self._down: set[int] = set()
        self._unexplained: Change | None = None  # an error that the next poll may put down to a slice
        self._patience = self._alive_at = self._signalled = 0.0
        self._gaps: list[tuple[float, float]] = []  # between two calls
        self._just_lost: dict[int | None, float] = {}  # since the last poll, and when

    def add(self, entry: Entry) -> None:
        event, before = entry.input, self._now
        self._now = now = max(before, event.time - self._origin)
        match event:
            case events.Started():
                self._between_calls(before)
                self._slices = min(MAX_SLICES, max(self._slices, event.total_slices))
                self._patience = _step_limit(entry)
            case events.Faulted(kind=Trigger.HANG):
                self._changes.append(Change(max(self._alive_at, now - self._patience), None, Kind.HANG))
            case events.Faulted() if event.kind in LOSSES:
                self._settle()
                self._unexplained = Change(now, None, Kind.ERROR, str(event.message), event.kind)
            case events.Faulted():
                self._bugs += 1
            case events.Noticed():
                self._changes += [Change(now, index, Kind.NOTICE) for index in sorted(event.slices)]
            case events.Replaced():  # one that no poll has missed kept nobody waiting
                self._down -= event.slices
                self._changes += [Change(self._just_lost.pop(i, now), i, Kind.UP) for i in sorted(event.slices)]
            case events.Signalled():
                self._signalled = now
            case events.Resumed() | events.Stepped() | events.Committed():
                self._alive_at = now
        if isinstance(event, events.Polled | events.Faulted) and event.healthy is not None:
            lost = set(range(self._slices)) - event.healthy - self._down
            self._just_lost = dict.fromkeys(lost, now) if isinstance(event, events.Faulted) else {}
            self._see(event.healthy)
        if entry.state is State.RESUMING:
            self._settle()
        self._last = entry

    def trace(self, duration: float) -> Trace:
        pending = [self._unexplained] if self._unexplained else []
        changes = [change for change in self._changes + pending if (change.slice or 0) < self._slices]
        notes = ["a run's journal; time 0 is its first start"]
        notes += [f"left out {self._bugs} fatal or out-of-memory errors, which no policy mends"] * bool(self._bugs)
        return Trace(self._slices, sorted(changes, key=itemgetter(0)), duration, notes)

    def without_gaps(self, duration: float) -> Trace:
        """Between two calls there was no job, so no policy could have waited or worked."""
        trace, starts = self.trace(duration), [start for start, _ in self._gaps]
        skipped = [0.0, *itertools.accumulate(end - start for start, end in self._gaps)]

        def shift(time: float) -> float:
            count = bisect.bisect_left(starts, time)
            return max(time, self._gaps[count - 1][1]) - skipped[count] if count else time

        changes = sorted((change._replace(time=shift(change.time)) for change in trace.changes), key=itemgetter(0))
        note = f"left out the {format_duration(skipped[-1])} between its calls, which its report counts as stopped"
        return Trace(trace.slices, changes, shift(duration), [*trace.notes, note] if self._gaps else trace.notes)

    def _see(self, healthy: frozenset[int]) -> None:
        down, cause = set(range(self._slices)) - healthy, Change(self._now, None, Kind.DOWN)
        if self._unexplained and down - self._down:
            cause, self._unexplained = self._unexplained, None
        self._changes += [Change(cause.time, index, Kind.DOWN, cause.message) for index in sorted(down - self._down)]
        self._changes += [Change(self._now, index, Kind.UP) for index in sorted(self._down - down)]
        self._down = down

    def _settle(self) -> None:
        self._changes += [self._unexplained] if self._unexplained else []
        self._unexplained = None

    def _between_calls(self, ended: float) -> None:
        """Being sent away is a notice on every slice, and a death is the loss of them all."""
        if ended == self._now:
            return
        self._gaps.append((ended, self._now))
        if self._last.outcome not in (Outcome.COMPLETED, Outcome.FAILED):
            time, kind = (
                (self._signalled, Kind.NOTICE) if self._last.outcome is Outcome.PREEMPTED else (ended, Kind.DOWN)
            )
            up = sorted(set(range(self._slices)) - self._down)
            self._changes += [Change(time, index, each) for each in (kind, Kind.UP) for index in up]


def _step_limit(entry: Entry) -> float:
    try:
        return parse_duration(entry.line["policy"]["timeouts"]["step"])
    except (AttributeError, KeyError, TypeError, ValueError):
        return NEVER
