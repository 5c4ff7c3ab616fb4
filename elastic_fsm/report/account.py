"""Books a real run's time, line by line, in the parts that the simulator uses."""

from dataclasses import dataclass
from pathlib import PurePath

from elastic_fsm.machine import events
from elastic_fsm.policy.vocabulary import Outcome, State
from elastic_fsm.report.timings import Timings
from elastic_fsm.runtime.journal import Entry
from elastic_fsm.sim.ledger import Ledger, ticks
from elastic_fsm.sim.results import Part, Result, Span

RUNNING, CRASHED = "running", "crashed"
"""The outcomes of a journal that records no ending."""


@dataclass(frozen=True)
class _Lap:
    """The last point up to which an attempt's time has been told apart."""

    time: float
    step: int
    seconds: float | None = None  # on the loop's own clock, which stands still during a save


class Account:
    def __init__(self, first: Entry) -> None:
        self.origin, self.last = first.input.time, first
        self.timings = Timings()
        self._ledger = Ledger(1)
        self._timeline: list[Span] = []
        self._now = 0.0
        self._size = self._retries = 0
        self._lap: _Lap | None = None
        self._first_step = 0.0  # its whole length, until we know how much of that is a plain step
        self._kept = [(0, 0)]  # each commit's step, and the slice-microseconds of work in it
        self._ending: tuple[float, str] | None = None
        self._policy = ""

    def add(self, entry: Entry) -> None:
        event, before = entry.input, self.last
        if isinstance(event, events.Started):
            self._begin_call(entry, event)
        self._now = max(self._now, event.time - self.origin)
        self._retries += max(0, entry.budget.total_retries - before.budget.total_retries)
        self.timings.add(entry)
        match event:
            case events.Stepped() if self._lap:
                self._first_step = self._now - self._lap.time
                self._rebook(self._first_step, Part.RESTARTING)
                self._lap = _Lap(self._now, event.step, event.seconds)
            case events.Committed() if self._lap:
                self._commit(self._lap, event)
            case events.Resumed():
                while self._kept[-1][0] > event.step:
                    self._kept.pop()
        if "to" in entry.line or isinstance(event, events.Started | events.Closed):
            self._change_state(entry)
        self.last = entry

    def result(self, now: float | None) -> Result:
        """`now` is None unless the run is live."""
        last, (ended_at, reason) = self.last, self._ending or (self._now, "the journal records no ending")
        outcome = last.outcome or (CRASHED if now is None else RUNNING)
        end = max(self._now, now - self.origin) if now and outcome == RUNNING else self._now
        if outcome in (RUNNING, Outcome.COMPLETED):
            kept = self._kept[-1][1] + ((ticks(end) - ticks(self._lap.time)) * self._size if self._lap else 0)
        else:
            kept = max(work for step, work in self._kept if step <= last.budget.stored_step)
        stopped = outcome not in (RUNNING, Outcome.COMPLETED)
        return Result(
            policy=self._policy,
            outcome=outcome,
            slices=self._ledger.slices,
            duration=end,
            shares=self._ledger.shares(end, kept),
            attempts=last.budget.attempt,
            retries=self._retries,
            ended_at=ended_at if stopped else None,
            reason=reason if stopped else "",
            timeline=self._timeline,
        )

    def _begin_call(self, entry: Entry, event: events.Started) -> None:
        if self._timeline and not isinstance(self.last.input, events.Closed):  # the process died, at some later time
            self._timeline.append(Span(self._now, None, 0))
            self._ledger.turn_to(Part.STOPPED, 0, self._now)
        self._ledger.turn_to(Part.STOPPED, 0, max(self._now, event.time - self.origin))
        self._ledger.slices, self._lap, self._ending = max(1, event.total_slices), None, None
        self._policy = PurePath(str(entry.line.get("policy_file", "its policy"))).name

    def _commit(self, lap: _Lap, event: events.Committed) -> None:
        stepping = wall = self._now - lap.time
        if event.seconds is not None and lap.seconds is not None:
            stepping = min(wall, max(0.0, event.seconds - lap.seconds))
            self.timings.add_stretch(event.step - lap.step, stepping, held=wall - stepping)
        work = min(ticks(stepping), whole := ticks(self._now) - ticks(lap.time))
        self._ledger.rebook((whole - work) * self._size, Part.SAVING)
        if step := self.timings.step:
            plain, self._first_step = max(0, ticks(min(self._first_step, step)) - 1), 0.0
            self._ledger.rebook(-plain * self._size, Part.RESTARTING)
            work += plain
        self._kept.append((event.step, self._kept[-1][1] + work * self._size))
        self._lap = _Lap(self._now, event.step, event.seconds)

    def _change_state(self, entry: Entry) -> None:
        event, lap = entry.input, self._lap
        if entry.outcome and not self._ending:
            self._ending = self._now, f"at step {entry.step}: {entry.line.get('message')}"
        # A save, and an ending's last snapshot, are part of the attempt that they follow.
        if lap and entry.state is not State.RESUMING and (entry.slices or entry.outcome) and not _ends_work(event):
            self._timeline.append(Span(self._now, entry.state, self._size))
            return
        if lap and _ends_work(event) and self._kept[-1][0] >= entry.step:
            self._rebook(self._now - lap.time, Part.SAVING)
        elif lap and lap.seconds is None and entry.step == lap.step:
            self._rebook(self._now - lap.time, Part.RESTARTING)
        self._size = len(entry.slices) or self._size
        self._lap = _Lap(self._now, entry.step) if entry.state is State.RUNNING else None
        self._ledger.turn_to(_part(entry), self._size, self._now)
        self._ledger.slices = max(self._ledger.slices, self._size)  # in case the call's first line is lost
        shown = None if isinstance(event, events.Closed) else entry.state
        self._timeline.append(Span(self._now, shown, len(entry.slices)))

    def _rebook(self, seconds: float, part: Part) -> None:
        self._ledger.rebook((ticks(self._now) - ticks(self._now - seconds)) * self._size, part)


def _ends_work(event: events.Event) -> bool:
    return isinstance(event, events.Closed) or (isinstance(event, events.Drained) and event.saved)


def _part(entry: Entry) -> Part:
    if entry.outcome:
        return Part.STOPPED
    if entry.state is State.RESUMING:
        return Part.RESTORING if entry.budget.attempt > 1 else Part.RESTARTING
    return {State.RUNNING: Part.GOODPUT, State.DRAINING: Part.RESTARTING}.get(entry.state, Part.WAITING)
