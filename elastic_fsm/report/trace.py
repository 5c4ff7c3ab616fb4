"""Turns a run's journal into a trace: what happened to the slices, without what the policy did about it."""

import bisect
import itertools
from operator import itemgetter

from elastic_fsm.machine import events
from elastic_fsm.policy.quantities import NEVER, format_duration, parse_duration
from elastic_fsm.policy.vocabulary import LOSSES, Outcome, State, Trigger
from elastic_fsm.report.detection import detection_time
from elastic_fsm.report.fault_changes import NumericChanges, SlowChanges
from elastic_fsm.report.slow_hosts import SlowSpell
from elastic_fsm.report.verdicts import RecordedVerdict
from elastic_fsm.runtime.journal import Entry
from elastic_fsm.sim.trace import MAX_SLICES, Change, ChangeKind, Trace


class TraceBuilder:
    """Reads a journal's lines in order, and collects the changes of a trace."""

    def __init__(self, first: Entry) -> None:
        self._origin = first.input.time
        self._previous = first
        self._slices = 1
        self._now = 0.0
        self._fatal_errors = 0
        self._changes: list[Change] = []
        self._down: set[int] = set()
        self._pending_error: Change | None = None  # the next poll may show that a lost slice caused it
        self._step_timeout = 0.0
        self._last_progress_at = 0.0
        self._signalled_at = 0.0
        self._gaps: list[tuple[float, float]] = []  # from the end of one launch to the start of the next
        self._lost_since_poll: dict[int, float] = {}  # each slice, and when it was lost
        self._numeric = NumericChanges()
        self._slow = SlowChanges()

    def add(self, entry: Entry, verdict: RecordedVerdict | None, spell: SlowSpell | None) -> None:
        """`verdict` is this line's, and `spell` the one that is under way after it."""
        event = entry.input
        before = self._now
        now = max(before, event.time - self._origin)
        self._now = now
        self._numeric.add(entry, verdict)
        self._slow.add(entry, now, spell)
        match event:
            case events.Started():
                self._add_gap_between_launches(before)
                self._slices = min(MAX_SLICES, max(self._slices, event.total_slices))
                self._step_timeout = _step_timeout(entry)
            case events.Faulted(kind=Trigger.HANG):
                # Under `auto`, only the message tells what limit had been learned.
                timeout = self._step_timeout if self._step_timeout != NEVER else detection_time(entry) or NEVER
                began = max(self._last_progress_at, now - timeout)
                self._changes.append(Change(began, None, ChangeKind.HANG))
            case events.Faulted() if event.kind in LOSSES:
                self._keep_pending_error()
                self._pending_error = Change(now, None, ChangeKind.ERROR, str(event.message), event.kind)
            case events.Faulted() if not verdict:  # a trial's error comes of its size, which the policy chose
                self._fatal_errors += 1
            case events.Noticed():
                self._changes += [Change(now, index, ChangeKind.NOTICE) for index in sorted(event.slices)]
            case events.Replaced():
                # A slice that was healed before any poll found it missing delayed nothing, so its outage has no length.
                self._down -= event.slices
                for index in sorted(event.slices):
                    self._changes.append(Change(self._lost_since_poll.pop(index, now), index, ChangeKind.UP))
            case events.Signalled():
                self._signalled_at = now
            case events.Resumed() | events.Stepped() | events.Committed():
                self._last_progress_at = now
        if isinstance(event, events.Polled | events.Faulted) and event.healthy is not None:
            lost = set(range(self._slices)) - event.healthy - self._down
            self._lost_since_poll = dict.fromkeys(lost, now) if isinstance(event, events.Faulted) else {}
            self._update_health(event.healthy)
        if entry.state is State.RESUMING:
            self._keep_pending_error()
        self._previous = entry

    def trace(self, duration: float) -> Trace:
        """The trace on the report's own clock, which includes the time between launches."""
        pending = [self._pending_error] if self._pending_error else []
        found = self._changes + pending + self._numeric.changes + self._slow.changes
        changes = [change for change in found if 0 <= (change.slice or 0) < self._slices]
        notes = ["a run's journal; time 0 is its first start"]
        if self._fatal_errors:
            notes.append(f"left out {self._fatal_errors} fatal or out-of-memory errors, which no policy can mend")
        return Trace(self._slices, sorted(changes, key=itemgetter(0)), duration, notes)

    def without_gaps(self, duration: float) -> Trace:
        """The trace to simulate. The time between launches is cut out, since no policy could have used it."""
        trace = self.trace(duration)
        starts = [start for start, _ in self._gaps]
        skipped = [0.0, *itertools.accumulate(end - start for start, end in self._gaps)]

        def shift(time: float) -> float:
            count = bisect.bisect_left(starts, time)
            return max(time, self._gaps[count - 1][1]) - skipped[count] if count else time

        changes = sorted((change._replace(time=shift(change.time)) for change in trace.changes), key=itemgetter(0))
        note = f"left out the {format_duration(skipped[-1])} between its launches, which its report counts as stopped"
        return Trace(trace.slices, changes, shift(duration), [*trace.notes, note] if self._gaps else trace.notes)

    def _update_health(self, healthy: frozenset[int]) -> None:
        """Adds the changes that a probe's answer shows. A pending error gives its time and message to new losses."""
        down = set(range(self._slices)) - healthy
        lost = sorted(down - self._down)
        cause = Change(self._now, None, ChangeKind.DOWN)
        if self._pending_error and lost:
            cause = self._pending_error
            self._pending_error = None
        self._changes += [Change(cause.time, index, ChangeKind.DOWN, cause.message) for index in lost]
        self._changes += [Change(self._now, index, ChangeKind.UP) for index in sorted(self._down - down)]
        self._down = down

    def _keep_pending_error(self) -> None:
        """No lost slice has explained the pending error, so it enters the trace as an error."""
        if self._pending_error:
            self._changes.append(self._pending_error)
        self._pending_error = None

    def _add_gap_between_launches(self, ended: float) -> None:
        """A launch that was preempted becomes a notice on every slice, and one that died the loss of them all."""
        if ended == self._now:
            return
        self._gaps.append((ended, self._now))
        outcome = self._previous.outcome
        if outcome in (Outcome.COMPLETED, Outcome.FAILED):
            return
        time = self._signalled_at if outcome is Outcome.PREEMPTED else ended
        interruption = ChangeKind.NOTICE if outcome is Outcome.PREEMPTED else ChangeKind.DOWN
        up = sorted(set(range(self._slices)) - self._down)
        self._changes += [Change(time, index, kind) for kind in (interruption, ChangeKind.UP) for index in up]


def _step_timeout(entry: Entry) -> float:
    """`timeouts.step` of the policy that a launch's first line holds. NEVER if it is `auto`."""
    try:
        return parse_duration(entry.line["policy"]["timeouts"]["step"])
    except (AttributeError, KeyError, TypeError, ValueError):
        return NEVER
