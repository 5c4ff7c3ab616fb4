"""A simulated training job: does what the machine orders, at the given costs, and books where the time goes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Abort, Action, Close, Resume, Run, Save
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.sim.costs import Costs, SnapshotSurvival
from elastic_fsm.sim.ledger import MICROSECONDS_PER_SECOND, TimeLedger, to_microseconds
from elastic_fsm.sim.loop import LoopPosition, LoopTiming, StepLoop
from elastic_fsm.sim.results import BreakdownPart

_Activity = Iterator[events.Event | tuple[float, BreakdownPart]]
"""What the job does for one order: it reports an event, or spends the time until then on that part."""


class _Progress(NamedTuple):
    step: int
    work: int  # the slice-microseconds that went into it


class SimulatedJob:
    def __init__(self, policy: Policy, costs: Costs, slices: int) -> None:
        self.due = NEVER  # when to call `advance`
        self._policy, self._costs, self._ledger = policy, costs, TimeLedger(slices)
        self._timing = LoopTiming(policy, costs)
        longest = (
            max(self._timing.snapshot_pause, self._timing.checkpoint_pause) / MICROSECONDS_PER_SECOND
            + costs.compile
            + costs.step
        )
        self._may_exceed_timeouts = longest >= min(
            policy.timeouts.first_step, policy.timeouts.step, policy.timeouts.save
        )
        self._activity: _Activity = iter(())
        self._now = 0.0
        self._attempt, self._active = 0, tuple[int, ...]()
        self._stalled = False

        self._on_devices: _Progress | None = None  # where the loop began, or ended
        self._snapshot = self._checkpoint = _Progress(0, 0)
        self._snapshot_slices = self._active  # of the snapshot

        self._loop: StepLoop | None = None
        self._loop_started_at = self._compiled_at = 0  # when it began, and when it had compiled
        self._position: tuple[float, LoopPosition] | None = None

    def carry_out(self, action: Action, now: float) -> None:
        if type(action) is Run:
            self._activity = self._run()
        elif type(action) is Resume:
            self._drop_attempt(now)
            self._attempt, self._active, self._stalled = action.attempt, action.slices, False
            self._activity = self._resume()
        elif type(action) is Abort:
            self._drop_attempt(now)
            self._activity = iter([events.Drained(action.attempt, False, time=now)])
        elif type(action) is Close:
            self._close(action.salvage, now)
        elif type(action) is Save and not self._stalled:
            self._activity = self._save(action.to_disk)
        else:
            return
        self.due = now

    def advance(self, now: float) -> events.Event | None:
        """Does the next thing that is due, which may be to report an event."""
        self._now = now
        for task in self._activity:
            if not isinstance(task, tuple):
                return task
            if task[0] > now:
                self._ledger.switch_to(task[1], len(self._active), now)
                self.due = task[0]
                return None
        self._ledger.switch_to(BreakdownPart.WAITING, 0, now)
        self.due = NEVER
        return None

    def newest_commit(self, now: float) -> events.Committed | None:
        """If the loop has saved since it was last asked. Only the newest save tells the machine anything."""
        if not (self._loop and self._on_devices):
            return None
        position = self._locate(self._loop, now)
        if position.stored > self._checkpoint.step:
            self._checkpoint = self._progress_at(self._on_devices, position.stored)
        if position.saved <= self._snapshot.step:
            return None
        self._snapshot = self._progress_at(self._on_devices, position.saved)
        return events.Committed(self._attempt, position.saved, time=now)

    def first_commit_beyond(self, step: int) -> float:
        if not (self._loop and self._on_devices):
            return NEVER
        return (
            self._compiled_at + self._loop.after(self._loop.next_save(max(step, self._on_devices.step)))[0]
        ) / MICROSECONDS_PER_SECOND

    def lose_slice(self, index: int) -> None:
        """A slice has gone, and its memory with it."""
        survives = self._costs.snapshot_survives
        if survives is not SnapshotSurvival.ALWAYS and index in self._snapshot_slices:
            self._snapshot_slices = tuple(other for other in self._snapshot_slices if other != index)
            if survives is SnapshotSurvival.NEVER or not self._snapshot_slices:
                self._snapshot = self._checkpoint

    def stall(self, now: float, delay: float, fault: Callable[[float], events.Event]) -> None:
        """Work stops now, and that is found out after `delay`."""
        if not self._stalled or now + delay < self.due:
            self._drop_attempt(now)
            self._stalled = True
            self._activity, self.due = self._report_after_stall(now + delay, fault), now

    def hang(self, now: float) -> None:
        timeouts, attempt = self._policy.timeouts, self._attempt
        if self._on_devices is None:
            limit = NEVER  # the machine times a resume itself
        elif self._loop and self._locate(self._loop, now).step == self._on_devices.step:
            limit = timeouts.first_step
        else:
            limit = timeouts.step
        self.stall(now, limit, lambda time: _hang(attempt, time))

    def shares(self, end: float) -> dict[BreakdownPart, float]:
        self._leave_loop(end)
        return self._ledger.shares(end, kept=(self._on_devices or self._snapshot).work)

    def _resume(self) -> _Activity:
        costs = self._costs
        if self._attempt == 1:
            yield self._now + costs.restart + costs.cold_start, BreakdownPart.START_UP
        else:
            yield self._now + costs.restart, BreakdownPart.RESTARTING
            yield self._now + costs.restore, BreakdownPart.RESTORING
        yield events.Resumed(self._attempt, self._snapshot.step, time=self._now)

    def _run(self) -> _Activity:
        self._on_devices, self._snapshot_slices, step = self._snapshot, self._active, self._snapshot.step
        self._loop_started_at = to_microseconds(self._now)
        self._compiled_at = self._loop_started_at + to_microseconds(self._costs.compile)
        self._loop, self._position = StepLoop(self._timing, step, self._checkpoint.step), None
        yield self._false_hang_time(self._loop, step) if self._may_exceed_timeouts else NEVER, BreakdownPart.GOODPUT
        if commit := self.newest_commit(self._now):
            yield commit
        self._drop_attempt(self._now)
        self._stalled = True
        yield from self._report_after_stall(self._now, lambda time: _hang(self._attempt, time))

    def _false_hang_time(self, loop: StepLoop, start: int) -> float:
        """When the watchdog takes honest work for a hang, because it costs more than the policy allows."""
        timing, timeouts, times = self._timing, self._policy.timeouts, [NEVER]
        if self._compiled_at - self._loop_started_at + timing.step > timeouts.first_step * MICROSECONDS_PER_SECOND:
            times.append(self._now + timeouts.first_step)
        if timing.step > timeouts.step * MICROSECONDS_PER_SECOND:
            times.append((self._compiled_at + loop.after(start + 1)[0]) / MICROSECONDS_PER_SECOND + timeouts.step)
        for pause, step in (
            (timing.snapshot_pause, loop.next_save),
            (timing.checkpoint_pause, lambda _: loop.first_checkpoint),
        ):
            if pause > timeouts.save * MICROSECONDS_PER_SECOND:
                times.append(
                    (self._compiled_at + loop.after(step(start) - 1)[0] + timing.step) / MICROSECONDS_PER_SECOND
                    + timeouts.save
                )
        return min(times)

    def _save(self, to_disk: bool) -> _Activity:
        costs = self._costs
        if self._loop:
            compiling = self._compiled_at > to_microseconds(self._now)
            left = self._timing.step if compiling else self._locate(self._loop, self._now).free_in
            if commit := self.newest_commit(self._now):
                yield commit
            yield (
                (max(self._compiled_at, to_microseconds(self._now)) + left) / MICROSECONDS_PER_SECOND,
                BreakdownPart.GOODPUT,
            )
            if commit := self.newest_commit(self._now):
                yield commit
            self._leave_loop(self._now)
        reached = self._on_devices or self._snapshot
        held = reached.step == self._snapshot.step
        if to_disk and reached.step != self._checkpoint.step:
            yield self._now + max(0.0, costs.save - held * costs.snapshot), BreakdownPart.SAVING
            self._snapshot = reached
            yield events.Committed(self._attempt, reached.step, time=self._now)
            yield self._now + costs.write, BreakdownPart.SAVING
            self._checkpoint = reached
        elif not held:
            yield self._now + costs.snapshot, BreakdownPart.SAVING
            self._snapshot = reached
            yield events.Committed(self._attempt, reached.step, time=self._now)
        self._on_devices = None
        yield events.Drained(self._attempt, saved=True, time=self._now)

    def _report_after_stall(self, until: float, fault: Callable[[float], events.Event]) -> _Activity:
        yield until, BreakdownPart.LOST_WORK
        yield fault(self._now)
        yield NEVER, BreakdownPart.LOST_WORK

    def _close(self, salvage: bool, now: float) -> None:
        self._leave_loop(now)
        if not salvage:
            self._on_devices = None
        self._ledger.switch_to(BreakdownPart.STOPPED, 0, now)

    def _drop_attempt(self, now: float) -> None:
        self._leave_loop(now)
        self._on_devices = None

    def _leave_loop(self, now: float) -> None:
        if self._loop and self._on_devices:
            position, size = self._locate(self._loop, now), len(self._active)
            compiling = min(self._compiled_at, to_microseconds(now)) - self._loop_started_at
            starting = BreakdownPart.START_UP if self._attempt == 1 else BreakdownPart.RESTARTING
            self._ledger.reassign(compiling * size, starting)
            self._ledger.reassign(
                (to_microseconds(now) - self._loop_started_at - compiling - position.stepping) * size,
                BreakdownPart.SAVING,
            )
            self._on_devices, self._loop = (
                _Progress(position.step, self._on_devices.work + position.stepping * size),
                None,
            )

    def _locate(self, loop: StepLoop, now: float) -> LoopPosition:
        if not self._position or self._position[0] != now:
            self._position = now, loop.at(max(0, to_microseconds(now) - self._compiled_at))
        return self._position[1]

    def _progress_at(self, start: _Progress, step: int) -> _Progress:
        return _Progress(step, start.work + (step - start.step) * self._timing.step * len(self._active))


def _hang(attempt: int, time: float) -> events.Faulted:
    return events.Faulted(attempt, Trigger.HANG, "no work finished in time", time=time)
