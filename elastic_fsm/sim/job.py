"""A simulated training job, which stands in for the real executor during a replay."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Abort, Action, Close, Resume, Run, Save
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.sim.costs import Costs, SnapshotSurvival
from elastic_fsm.sim.loop import LoopPosition, LoopTiming, StepLoop
from elastic_fsm.sim.results import BreakdownPart
from elastic_fsm.sim.time_accounting import MICROSECONDS_PER_SECOND, TimeLedger, to_microseconds, to_seconds

_Activity = Iterator[events.Event | tuple[float, BreakdownPart]]
"""What the job does for one action. Each item is an event to report, or a time and the part to spend until then."""


class _WorkDone(NamedTuple):
    step: int
    work: int  # slice-microseconds of stepping, from step 0 up to this one


class SimulatedJob:
    """Carries out the machine's actions at the given costs, and records where the time goes."""

    def __init__(self, policy: Policy, costs: Costs, slices: int) -> None:
        self.due = NEVER  # when to call `advance`
        self._policy = policy
        self._costs = costs
        self._ledger = TimeLedger(slices)
        self._timing = LoopTiming(policy, costs)
        longest_pause = to_seconds(max(self._timing.snapshot_pause, self._timing.checkpoint_pause))
        shortest_timeout = min(policy.timeouts.first_step, policy.timeouts.step, policy.timeouts.save)
        self._may_exceed_timeouts = longest_pause + costs.compile + costs.step >= shortest_timeout
        self._activity: _Activity = iter(())
        self._now = 0.0
        self._attempt = 0
        self._active: tuple[int, ...] = ()
        self._stalled = False  # by a fault, so that the attempt does no more work

        # The three copies of the training state.
        self._on_devices: _WorkDone | None = None  # as of the loop's start while it runs, and of its end after that
        self._snapshot = _WorkDone(0, 0)
        self._checkpoint = _WorkDone(0, 0)
        self._snapshot_slices: tuple[int, ...] = ()  # those whose memory holds the snapshot

        self._loop: StepLoop | None = None  # None unless the job is stepping
        self._loop_started_at = 0  # in microseconds, as is the next
        self._compiled_at = 0
        self._position: tuple[float, LoopPosition] | None = None  # the last answer of `_locate`, and its time

    def carry_out(self, action: Action, now: float) -> None:
        """Replaces the current activity with the one for this action. `advance` then performs it."""
        if type(action) is Run:
            self._activity = self._run()
        elif type(action) is Resume:
            self._drop_attempt(now)
            self._attempt = action.attempt
            self._active = action.slices
            self._stalled = False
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
        """Continues the current activity, until it has an event to report or must wait for `due`."""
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
        """The loop's newest save, if it has not been reported yet. Older ones tell the machine nothing more."""
        if not (self._loop and self._on_devices):
            return None
        position = self._locate(self._loop, now)
        if position.stored > self._checkpoint.step:
            self._checkpoint = self._work_at(self._on_devices, position.stored)
        if position.saved <= self._snapshot.step:
            return None
        self._snapshot = self._work_at(self._on_devices, position.saved)
        return events.Committed(self._attempt, position.saved, time=now)

    def first_commit_beyond(self, step: int) -> float:
        """The time at which the loop, if undisturbed, first saves a step later than this one."""
        if not (self._loop and self._on_devices):
            return NEVER
        return self._time_after(self._loop, self._loop.next_save(max(step, self._on_devices.step)))

    def lose_slice(self, index: int) -> None:
        """Records that a slice is gone. The snapshot goes with it if `costs.snapshot_survives` says so."""
        survives = self._costs.snapshot_survives
        if survives is not SnapshotSurvival.ALWAYS and index in self._snapshot_slices:
            self._snapshot_slices = tuple(other for other in self._snapshot_slices if other != index)
            if survives is SnapshotSurvival.NEVER or not self._snapshot_slices:
                self._snapshot = self._checkpoint

    def stall(self, now: float, delay: float, fault: Callable[[float], events.Event]) -> None:
        """Stops all work now, and reports `fault` after `delay`. Of two faults, the one found first counts."""
        if not self._stalled or now + delay < self.due:
            self._drop_attempt(now)
            self._stalled = True
            self._activity = self._report_after_stall(now + delay, fault)
            self.due = now

    def hang(self, now: float) -> None:
        """Stops all work now, and reports a hang when the watchdog would."""
        timeouts = self._policy.timeouts
        attempt = self._attempt
        if self._on_devices is None:
            limit = NEVER  # the machine times a resume itself
        elif self._loop and self._locate(self._loop, now).step == self._on_devices.step:
            limit = timeouts.first_step
        else:
            limit = timeouts.step
        self.stall(now, limit, lambda time: _hang(attempt, time))

    def shares(self, end: float) -> dict[BreakdownPart, float]:
        """The breakdown at the end of the replay. Work that is still on the devices counts as kept."""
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
        self._on_devices = self._snapshot
        self._snapshot_slices = self._active
        step = self._snapshot.step
        self._loop_started_at = to_microseconds(self._now)
        self._compiled_at = self._loop_started_at + to_microseconds(self._costs.compile)
        self._loop = StepLoop(self._timing, step, self._checkpoint.step)
        self._position = None
        yield self._false_hang_time(self._loop, step) if self._may_exceed_timeouts else NEVER, BreakdownPart.GOODPUT
        # The machine replaces this activity at its next action, so only a false hang gets this far.
        if commit := self.newest_commit(self._now):
            yield commit
        self._drop_attempt(self._now)
        self._stalled = True
        yield from self._report_after_stall(self._now, lambda time: _hang(self._attempt, time))

    def _false_hang_time(self, loop: StepLoop, start: int) -> float:
        """When the watchdog reports a hang because a healthy step or save takes longer than its timeout."""
        timing = self._timing
        timeouts = self._policy.timeouts
        times = [NEVER]
        if self._compiled_at - self._loop_started_at + timing.step > timeouts.first_step * MICROSECONDS_PER_SECOND:
            times.append(self._now + timeouts.first_step)
        if timing.step > timeouts.step * MICROSECONDS_PER_SECOND:
            times.append(self._time_after(loop, start + 1) + timeouts.step)
        if timing.snapshot_pause > timeouts.save * MICROSECONDS_PER_SECOND:
            times.append(self._time_after(loop, loop.next_save(start) - 1, extra=timing.step) + timeouts.save)
        if timing.checkpoint_pause > timeouts.save * MICROSECONDS_PER_SECOND:
            times.append(self._time_after(loop, loop.first_checkpoint - 1, extra=timing.step) + timeouts.save)
        return min(times)

    def _time_after(self, loop: StepLoop, step: int, extra: int = 0) -> float:
        """The time at which this step and any save after it are over, plus `extra` microseconds."""
        return to_seconds(self._compiled_at + loop.after(step)[0] + extra)

    def _save(self, to_disk: bool) -> _Activity:
        """Finishes the step or save that is under way, then saves what is not saved yet."""
        costs = self._costs
        if self._loop:
            compiling = self._compiled_at > to_microseconds(self._now)
            left = self._timing.step if compiling else self._locate(self._loop, self._now).time_left
            if commit := self.newest_commit(self._now):
                yield commit
            yield to_seconds(max(self._compiled_at, to_microseconds(self._now)) + left), BreakdownPart.GOODPUT
            if commit := self.newest_commit(self._now):
                yield commit
            self._leave_loop(self._now)
        reached = self._on_devices or self._snapshot
        has_snapshot = reached.step == self._snapshot.step
        if to_disk and reached.step != self._checkpoint.step:
            yield self._now + max(0.0, costs.save - has_snapshot * costs.snapshot), BreakdownPart.SAVING
            self._snapshot = reached
            yield events.Committed(self._attempt, reached.step, time=self._now)
            yield self._now + costs.write, BreakdownPart.SAVING
            self._checkpoint = reached
        elif not has_snapshot:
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
        """Stops stepping, and discards the state on the devices."""
        self._leave_loop(now)
        self._on_devices = None

    def _leave_loop(self, now: float) -> None:
        """Stops stepping, and moves the loop's time on compiling and saving out of goodput."""
        if not (self._loop and self._on_devices):
            return
        position = self._locate(self._loop, now)
        size = len(self._active)
        elapsed = to_microseconds(now) - self._loop_started_at
        compiling = min(elapsed, self._compiled_at - self._loop_started_at)
        starting = BreakdownPart.START_UP if self._attempt == 1 else BreakdownPart.RESTARTING
        self._ledger.reassign(compiling * size, starting)
        self._ledger.reassign((elapsed - compiling - position.stepping) * size, BreakdownPart.SAVING)
        self._on_devices = _WorkDone(position.step, self._on_devices.work + position.stepping * size)
        self._loop = None

    def _locate(self, loop: StepLoop, now: float) -> LoopPosition:
        if not self._position or self._position[0] != now:
            self._position = now, loop.at(max(0, to_microseconds(now) - self._compiled_at))
        return self._position[1]

    def _work_at(self, start: _WorkDone, step: int) -> _WorkDone:
        return _WorkDone(step, start.work + (step - start.step) * self._timing.step * len(self._active))


def _hang(attempt: int, time: float) -> events.Faulted:
    return events.Faulted(attempt, Trigger.HANG, "no work finished in time", time=time)
