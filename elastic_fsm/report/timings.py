"""Measures the simulator's costs from a real run's journal."""

from statistics import fmean

from elastic_fsm.machine import events
from elastic_fsm.policy.vocabulary import State
from elastic_fsm.report.survival import Survivals
from elastic_fsm.runtime.journal import Entry
from elastic_fsm.sim.costs import Costs, Returns


class Timings:
    """Each cost is a mean, because goodput is a sum."""

    def __init__(self) -> None:
        self._steps, self._stepping = 0, 0.0
        self._holds: list[float] = []
        self._writes: list[float] = []
        self._clean_ups: list[float] = []
        self._starts: list[tuple[float, float]] = []  # each call's time to resume, and for its first step
        self._recoveries: list[tuple[float, float]] = []  # the same for its later attempts
        self._cold = True
        self._since = self._resuming = 0.0
        self._committed: dict[int, float] = {}
        self._supervised, self._survivals = False, Survivals()

    @property
    def step(self) -> float | None:
        return self._stepping / self._steps if self._steps else None

    def add_stretch(self, steps: int, stepping: float, held: float) -> None:
        """Some steps, and the save after them."""
        self._steps, self._stepping = self._steps + max(0, steps), self._stepping + stepping
        self._holds.append(held)

    def add(self, entry: Entry) -> None:
        event, length = entry.input, max(0.0, entry.input.time - self._since)
        self._survivals.add(entry)
        match event:
            case events.Started():
                self._supervised, self._cold = bool(event.supervised), True
            case events.Resumed():
                self._resuming = length
            case events.Stepped():
                (self._starts if self._cold else self._recoveries).append((self._resuming, length))
                self._cold = False
            case events.Committed():
                self._committed[event.step] = event.time
            case events.Stored() if event.step in self._committed:
                self._writes.append(max(0.0, event.time - self._committed[event.step]))
            case events.Drained(saved=False):
                self._clean_ups.append(length)
        if "to" in entry.line and not (entry.state is State.DRAINING and entry.slices):
            self._since = event.time

    def costs(self) -> Costs | None:
        """None until a save has followed an attempt's second step."""
        if not (step := self.step) or not self._starts:
            return None
        first = self._starts[0]
        restore, first_step = (fmean(times) for times in zip(*self._recoveries or [first], strict=True))
        compile_ = max(0.0, first_step - step)
        restart, hold = fmean(self._clean_ups or [0.0]), fmean(self._holds)
        return Costs(
            step=step,
            snapshot=hold,
            save=hold,
            write=fmean(self._writes or [0.0]),
            restore=restore,
            restart=restart,
            compile=compile_,
            cold_start=max(0.0, sum(first) - step - compile_ - restart),
            snapshot_survives=self._survivals.verdict(),
            returns=Returns.ANNOUNCED if self._supervised else Returns.POLLED,
        )

    def doubts(self) -> list[str]:
        """What the run gave no chance to measure."""
        unseen = {
            "it never recovered, so a recovery is taken to cost what its start did": not self._recoveries,
            "it wrote no checkpoint, so writing one is taken to be free": not self._writes,
        }
        return [doubt for doubt, holds in unseen.items() if holds]
