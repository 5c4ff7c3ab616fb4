"""A simulated training job: does what the machine orders, at the given costs, and books where the time goes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Abort, Action, Close, Resume, Run, Save
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.sim.costs import Costs, Survival
from elastic_fsm.sim.ledger import TICKS, Ledger, ticks
from elastic_fsm.sim.loop import Loop, Pace, Position
from elastic_fsm.sim.results import Part

_Script = Iterator[events.Event | tuple[float, Part]]
"""What the job does for one order: it reports an event, or spends the time until then on that part."""


class _Mark(NamedTuple):
    step: int
    work: int  # the slice-microseconds that went into it


class Job:
    def __init__(self, policy: Policy, costs: Costs, slices: int) -> None:
        self.due = NEVER  # when to call `go_on`
        self._policy, self._costs, self._ledger = policy, costs, Ledger(slices)
        self._pace = Pace(policy, costs)
        longest = max(self._pace.snapshot_hold, self._pace.checkpoint_hold) / TICKS + costs.compile + costs.step
        self._may_overrun = longest >= min(policy.timeouts.first_step, policy.timeouts.step, policy.timeouts.save)
        self._script: _Script = iter(())
        self._now = 0.0
        self._attempt, self._active = 0, tuple[int, ...]()
        self._stalled = False

        self._in_hand: _Mark | None = None  # where the loop began, or ended
        self._snapshot = self._checkpoint = _Mark(0, 0)
        self._holders = self._active  # of the snapshot

        self._loop: Loop | None = None
        self._began = self._origin = 0  # when it began, and when it had compiled
        self._position: tuple[float, Position] | None = None

    def carry_out(self, action: Action, now: float) -> None:
        if type(action) is Run:
            self._script = self._run()
        elif type(action) is Resume:
            self._drop_attempt(now)
            self._attempt, self._active, self._stalled = action.attempt, action.slices, False
            self._script = self._resume()
        elif type(action) is Abort:
            self._drop_attempt(now)
            self._script = iter([events.Drained(action.attempt, False, time=now)])
        elif type(action) is Close:
            self._close(action.salvage, now)
        elif type(action) is Save and not self._stalled:
            self._script = self._save(action.to_disk)
        else:
            return
        self.due = now

    def go_on(self, now: float) -> events.Event | None:
        """Does the next thing that is due, which may be to report an event."""
        self._now = now
        for task in self._script:
            if not isinstance(task, tuple):
                return task
            if task[0] > now:
                self._ledger.turn_to(task[1], len(self._active), now)
                self.due = task[0]
                return None
        self._ledger.turn_to(Part.WAITING, 0, now)
        self.due = NEVER
        return None

    def newest_commit(self, now: float) -> events.Committed | None:
        """If the loop has saved since it was last asked. Only the newest save tells the machine anything."""
        if not (self._loop and self._in_hand):
            return None
        position = self._locate(self._loop, now)
        if position.stored > self._checkpoint.step:
            self._checkpoint = self._mark(self._in_hand, position.stored)
        if position.saved <= self._snapshot.step:
            return None
        self._snapshot = self._mark(self._in_hand, position.saved)
        return events.Committed(self._attempt, position.saved, time=now)

    def first_commit_beyond(self, step: int) -> float:
        if not (self._loop and self._in_hand):
            return NEVER
        return (self._origin + self._loop.after(self._loop.next_save(max(step, self._in_hand.step)))[0]) / TICKS

    def lose(self, index: int) -> None:
        """A slice has gone, and its memory with it."""
        survives = self._costs.snapshot_survives
        if survives is not Survival.ALWAYS and index in self._holders:
            self._holders = tuple(other for other in self._holders if other != index)
            if survives is Survival.NEVER or not self._holders:
                self._snapshot = self._checkpoint

    def stall(self, now: float, delay: float, fault: Callable[[float], events.Event]) -> None:
        """Work stops now, and that is found out after `delay`."""
        if not self._stalled or now + delay < self.due:
            self._drop_attempt(now)
            self._stalled = True
            self._script, self.due = self._stand_still(now + delay, fault), now

    def hang(self, now: float) -> None:
        timeouts, attempt = self._policy.timeouts, self._attempt
        if self._in_hand is None:
            limit = NEVER  # the machine times a resume itself
        elif self._loop and self._locate(self._loop, now).step == self._in_hand.step:
            limit = timeouts.first_step
        else:
            limit = timeouts.step
        self.stall(now, limit, lambda time: _hang(attempt, time))

    def shares(self, end: float) -> dict[Part, float]:
        self._leave_loop(end)
        return self._ledger.shares(end, kept=(self._in_hand or self._snapshot).work)

    def _resume(self) -> _Script:
        costs, first = self._costs, self._attempt == 1
        yield self._now + costs.restart + first * costs.cold_start, Part.RESTARTING
        if not first:
            yield self._now + costs.restore, Part.RESTORING
        yield events.Resumed(self._attempt, self._snapshot.step, time=self._now)

    def _run(self) -> _Script:
        self._in_hand, self._holders, step = self._snapshot, self._active, self._snapshot.step
        self._began = ticks(self._now)
        self._origin = self._began + ticks(self._costs.compile)
        self._loop, self._position = Loop(self._pace, step, self._checkpoint.step), None
        yield self._overrun(self._loop, step) if self._may_overrun else NEVER, Part.GOODPUT
        if commit := self.newest_commit(self._now):
            yield commit
        self._drop_attempt(self._now)
        self._stalled = True
        yield from self._stand_still(self._now, lambda time: _hang(self._attempt, time))

    def _overrun(self, loop: Loop, start: int) -> float:
        """When the watchdog takes honest work for a hang, because it costs more than the policy allows."""
        pace, timeouts, times = self._pace, self._policy.timeouts, [NEVER]
        if self._origin - self._began + pace.step > timeouts.first_step * TICKS:
            times.append(self._now + timeouts.first_step)
        if pace.step > timeouts.step * TICKS:
            times.append((self._origin + loop.after(start + 1)[0]) / TICKS + timeouts.step)
        for hold, step in (pace.snapshot_hold, loop.next_save), (pace.checkpoint_hold, lambda _: loop.first_checkpoint):
            if hold > timeouts.save * TICKS:
                times.append((self._origin + loop.after(step(start) - 1)[0] + pace.step) / TICKS + timeouts.save)
        return min(times)

    def _save(self, to_disk: bool) -> _Script:
        costs = self._costs
        if self._loop:
            compiling = self._origin > ticks(self._now)
            left = self._pace.step if compiling else self._locate(self._loop, self._now).free_in
            if commit := self.newest_commit(self._now):
                yield commit
            yield (max(self._origin, ticks(self._now)) + left) / TICKS, Part.GOODPUT
            if commit := self.newest_commit(self._now):
                yield commit
            self._leave_loop(self._now)
        reached = self._in_hand or self._snapshot
        held = reached.step == self._snapshot.step
        if to_disk and reached.step != self._checkpoint.step:
            yield self._now + max(0.0, costs.save - held * costs.snapshot), Part.SAVING
            self._snapshot = reached
            yield events.Committed(self._attempt, reached.step, time=self._now)
            yield self._now + costs.write, Part.SAVING
            self._checkpoint = reached
        elif not held:
            yield self._now + costs.snapshot, Part.SAVING
            self._snapshot = reached
            yield events.Committed(self._attempt, reached.step, time=self._now)
        self._in_hand = None
        yield events.Drained(self._attempt, saved=True, time=self._now)

    def _stand_still(self, until: float, fault: Callable[[float], events.Event]) -> _Script:
        yield until, Part.LOST_WORK
        yield fault(self._now)
        yield NEVER, Part.LOST_WORK

    def _close(self, salvage: bool, now: float) -> None:
        self._leave_loop(now)
        if not salvage:
            self._in_hand = None
        self._ledger.turn_to(Part.STOPPED, 0, now)

    def _drop_attempt(self, now: float) -> None:
        self._leave_loop(now)
        self._in_hand = None

    def _leave_loop(self, now: float) -> None:
        if self._loop and self._in_hand:
            position, size = self._locate(self._loop, now), len(self._active)
            compiling = min(self._origin, ticks(now)) - self._began
            self._ledger.rebook(compiling * size, Part.RESTARTING)
            self._ledger.rebook((ticks(now) - self._began - compiling - position.stepping) * size, Part.SAVING)
            self._in_hand, self._loop = _Mark(position.step, self._in_hand.work + position.stepping * size), None

    def _locate(self, loop: Loop, now: float) -> Position:
        if not self._position or self._position[0] != now:
            self._position = now, loop.at(max(0, ticks(now) - self._origin))
        return self._position[1]

    def _mark(self, start: _Mark, step: int) -> _Mark:
        return _Mark(step, start.work + (step - start.step) * self._pace.step * len(self._active))


def _hang(attempt: int, time: float) -> events.Faulted:
    return events.Faulted(attempt, Trigger.HANG, "no work finished in time", time=time)
