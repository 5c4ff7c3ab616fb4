"""Measures whether a run's snapshots outlive the loss of a slice."""

import collections

from elastic_fsm.machine import events
from elastic_fsm.policy.vocabulary import Outcome
from elastic_fsm.runtime.journal import Entry
from elastic_fsm.sim.costs import Survival


class Survivals:
    """Each loss of one slice among several has a vote. Two at once may take both copies, and so prove nothing."""

    def __init__(self) -> None:
        self._votes = collections.Counter[bool]()
        self._supervised = self._process_lost = False
        self._newest = 0
        self._active = self._lost = frozenset[int]()

    def add(self, entry: Entry) -> None:
        match event := entry.input:
            case events.Started():
                # With no supervisor, a lost slice may end the very process that holds the snapshot.
                self._supervised, self._lost = bool(event.supervised), frozenset()
                cut_off = bool(event.mid_attempt) or event.outcome is Outcome.RESTART
                self._process_lost = not self._supervised and (self._process_lost or cut_off)
            case events.Resumed():
                if self._newest and (self._process_lost or len(self._lost) == 1 < len(self._active)):
                    self._votes[event.step >= self._newest] += 1
                self._newest, self._process_lost = event.step, False
                self._active, self._lost = frozenset(entry.slices), frozenset()
            case events.Committed():
                self._newest = event.step
            case events.Faulted(healthy=frozenset() as healthy) | events.Polled(healthy=frozenset() as healthy):
                self._lost |= self._active - healthy

    def verdict(self) -> Survival:
        if self._votes[False] > self._votes[True]:
            return Survival.NEVER
        return Survival.PEERS if self._supervised else Survival.ALWAYS
