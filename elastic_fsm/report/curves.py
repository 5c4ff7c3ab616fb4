"""Collects the watched values of a run, and tells the readings that it kept from those that it went back on."""

import math
from array import array
from dataclasses import dataclass, field

from elastic_fsm.machine import events
from elastic_fsm.runtime.journal import Entry

MAX_NAMES = 8


@dataclass(frozen=True)
class Readings:
    """In arrays, since a long run has millions. NaN also stands for infinity."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


@dataclass(frozen=True)
class WatchedValue:
    name: str
    kept: Readings = field(default_factory=Readings)
    abandoned: list[Readings] = field(default_factory=list)  # one for each time that the run went back

    def abandon_from(self, step: int) -> None:
        steps, values = self.kept.steps, self.kept.values
        count = len(steps)
        while count and steps[count - 1] >= step:
            count -= 1
        if count < len(steps):
            self.abandoned.append(Readings(steps[count:], values[count:]))
            del steps[count:], values[count:]


class CurveLog:
    """Reads a journal's lines in order. It keeps the first `MAX_NAMES` names."""

    def __init__(self) -> None:
        self.watched: dict[str, WatchedValue] = {}
        self.has_left_out_names = False

    def add(self, entry: Entry) -> None:
        event, known = entry.input, entry.numerics
        if isinstance(event, events.Logged | events.NumbersBad):
            for curve in event.curves:
                self._extend(curve)
        if isinstance(event, events.Resumed):
            self._abandon_from(event.step)
        elif isinstance(event, events.NumbersBad | events.TrialPassed) and known and known.good_step is not None:
            self._abandon_from(known.good_step)  # now, since a run that fails here restores nothing

    def _extend(self, curve: events.Curve) -> None:
        if curve.name not in self.watched:
            if len(self.watched) == MAX_NAMES:
                self.has_left_out_names = True
                return
            self.watched[curve.name] = WatchedValue(curve.name)
        kept = self.watched[curve.name].kept
        kept.steps.extend(curve.steps)
        kept.values.extend(math.nan if value is None else value for value in curve.values)

    def _abandon_from(self, step: int) -> None:
        for watched in self.watched.values():
            watched.abandon_from(step)
