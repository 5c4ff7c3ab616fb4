"""Measures whether a run's in-memory snapshots survive the loss of a slice."""

from elastic_fsm.machine import events
from elastic_fsm.policy.vocabulary import Outcome
from elastic_fsm.report.verdicts import newest_usable_step
from elastic_fsm.runtime.journal import Entry
from elastic_fsm.sim.costs import SnapshotSurvival


class SurvivalMeasurer:
    """Counts how often a recovery restored the newest commit, and how often it had to go further back.

    Only the loss of one slice among several counts. Losing two at once may take both copies of a snapshot even where
    snapshots normally survive.
    """

    def __init__(self) -> None:
        self._survived = 0
        self._did_not_survive = 0
        self._supervised = False
        self._process_lost = False
        self._newest_commit = 0
        self._active = frozenset[int]()
        self._lost = frozenset[int]()

    def add(self, entry: Entry) -> None:
        match event := entry.input:
            case events.Started():
                self._supervised = bool(event.supervised)
                self._lost = frozenset()
                # With no supervisor, a lost slice may end the process that holds the snapshot, so that counts too.
                was_cut_off = bool(event.mid_attempt) or event.outcome is Outcome.RESTART
                self._process_lost = not self._supervised and (self._process_lost or was_cut_off)
            case events.Resumed():
                if self._newest_commit and (self._process_lost or len(self._lost) == 1 < len(self._active)):
                    self._survived += event.step >= self._newest_commit
                    self._did_not_survive += event.step < self._newest_commit
                self._newest_commit = event.step
                self._process_lost = False
                self._active = frozenset(entry.slices)
                self._lost = frozenset()
            case events.Committed():
                self._newest_commit = event.step
            case events.Faulted(healthy=frozenset() as healthy) | events.Polled(healthy=frozenset() as healthy):
                self._lost |= self._active - healthy
        self._newest_commit = newest_usable_step(entry, self._newest_commit)  # a rollback is not a lost snapshot

    def verdict(self) -> SnapshotSurvival:
        if self._did_not_survive > self._survived:
            return SnapshotSurvival.NEVER
        return SnapshotSurvival.PEERS if self._supervised else SnapshotSurvival.ALWAYS
