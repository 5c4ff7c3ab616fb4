"""Turns a run's bad numbers and slow workers into the changes of a trace: one for each fault, however often seen."""

from elastic_fsm.machine import events
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.report.slow_hosts import SlowSpell
from elastic_fsm.report.verdicts import RecordedVerdict, Remedy
from elastic_fsm.runtime.journal import Entry
from elastic_fsm.sim.trace import Change, ChangeKind


class NumericChanges:
    """A fault is taken to be passing, until a verdict blames the data or a slice."""

    def __init__(self) -> None:
        self._settled: list[Change] = []
        self._open: list[Change] = []  # the faults that no good save is past yet

    @property
    def changes(self) -> list[Change]:
        return self._settled + self._open

    def add(self, entry: Entry, verdict: RecordedVerdict | None) -> None:
        known = entry.numerics
        if verdict:
            self._add_verdict(verdict, has_repeated=bool(known and known.has_repeated))
        if not (known and known.fault):
            self._settled += self._open
            self._open = []

    def _add_verdict(self, verdict: RecordedVerdict, has_repeated: bool) -> None:
        if not self._open or (verdict.event is Trigger.BAD_NUMBERS and not has_repeated):
            self._open.append(Change(verdict.time, None, ChangeKind.NAN, verdict.evidence))
        if verdict.quarantined:
            # A faulty slice strikes at any step, so it also explains the faults before this one that seemed to pass.
            *earlier, newest = self._open
            first = next((change for change in earlier if change.kind is ChangeKind.NAN), newest)
            self._open = [change for change in earlier if change.kind is not ChangeKind.NAN]
            self._open += [first._replace(slice=index, kind=ChangeKind.CORRUPT) for index in verdict.quarantined]
        elif verdict.skipped or (verdict.decision is Remedy.FAIL and has_repeated):
            self._open[-1] = self._open[-1]._replace(kind=ChangeKind.BAD_BATCH)


class SlowChanges:
    """A slice stays slow across restarts and while it is evicted, until it is seen to have recovered."""

    def __init__(self) -> None:
        self._settled: list[Change] = []
        self._slow: set[int] = set()
        # A timing that finds nobody slow leaves no line, unless it ends a spell. So a slow slice that joins a new
        # attempt is taken to have recovered, until that attempt names it again.
        self._presumed: dict[int, Change] = {}

    @property
    def changes(self) -> list[Change]:
        return [*self._settled, *self._presumed.values()]

    def add(self, entry: Entry, now: float, spell: SlowSpell | None) -> None:
        """`spell` is the one that is under way after this line."""
        match event := entry.input:
            case events.Started():
                self._recover(set(self._slow), now)
            case events.Resumed():
                self._forget(set(self._presumed))
                rejoined = sorted(self._slow.intersection(entry.slices))
                self._presumed = {index: Change(now, index, ChangeKind.UP) for index in rejoined}
            case events.Timed():
                self._recover(self._slow.intersection(entry.slices) - {spell and spell.slice}, now)
                if spell:
                    self._slow_down(spell)
            # The trace has its own `up` for these two, which ends the slowness.
            case events.Replaced():
                self._forget(self._slow & event.slices)
            case events.Polled(healthy=frozenset() as healthy) | events.Faulted(healthy=frozenset() as healthy):
                self._forget(self._slow - healthy)

    def _slow_down(self, spell: SlowSpell) -> None:
        self._presumed.pop(spell.slice, None)
        if spell.slice not in self._slow:
            self._slow.add(spell.slice)
            factor = max(1.0, spell.step_seconds / spell.expected_seconds)
            self._settled.append(Change(spell.time, spell.slice, ChangeKind.SLOW, spell.evidence, factor=factor))

    def _recover(self, slices: set[int], now: float) -> None:
        self._settled += [Change(now, index, ChangeKind.UP) for index in sorted(slices - self._presumed.keys())]
        self._forget(slices)

    def _forget(self, slices: set[int]) -> None:
        self._settled += [self._presumed.pop(index) for index in sorted(slices & self._presumed.keys())]
        self._slow -= slices
