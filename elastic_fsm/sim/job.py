"""A simulated training job, which stands in for the real executor during a replay."""

from collections.abc import Callable, Iterator

from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Abort, Action, Close, Discard, Resume, Run, Save, StepPlan
from elastic_fsm.machine.step_limit import LearnedLimit
from elastic_fsm.machine.stragglers import BURSTS_TO_NOTICE, SETTLING_STEPS
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.sim import speed
from elastic_fsm.sim.costs import Costs
from elastic_fsm.sim.loop import LoopPosition, LoopTiming, StepLoop
from elastic_fsm.sim.results import BreakdownPart
from elastic_fsm.sim.saves import Saves, WorkDone
from elastic_fsm.sim.silent_faults import SilentFaults, evidence
from elastic_fsm.sim.time_accounting import MICROSECONDS_PER_SECOND, TimeLedger, to_microseconds, to_seconds
from elastic_fsm.sim.trace import Change, ChangeKind

_Activity = Iterator[events.Event | tuple[float, BreakdownPart]]
"""What the job does for one action. Each item is an event to report, or a time and the part to spend until then."""


class SimulatedJob:
    """Carries out the machine's actions at the given costs, and records where the time goes."""

    def __init__(self, policy: Policy, costs: Costs, slices: int) -> None:
        self.due = NEVER  # when to call `advance`
        self._policy = policy
        self._costs = costs
        self._ledger = TimeLedger(slices)
        self._usual_timing = LoopTiming(policy, costs)
        self._timing = self._usual_timing  # of the newest loop
        longest_pause = to_seconds(max(self._timing.snapshot_pause, self._timing.checkpoint_pause))
        shortest_timeout = min(policy.timeouts.first_step, policy.timeouts.step, policy.timeouts.save)
        self._may_exceed_timeouts = longest_pause + costs.compile + costs.step >= shortest_timeout
        self._activity: _Activity = iter(())
        self._now = 0.0
        self._attempt = 0
        self._active: tuple[int, ...] = ()
        self._plan = StepPlan()
        self._stalled = False  # by a fault, so that the attempt does no more work
        self._draining = False

        self._is_watched = bool(policy.numerics.watch)
        self._saves = Saves(costs.snapshot_survives, self._is_watched)
        self._on_devices: WorkDone | None = None  # as of the loop's start while it runs, and of its end after that
        self._restored_step = 0
        self._good_step = 0  # the newest that the machine knows to be good

        self._faults = SilentFaults()
        self._bad_step: int | None = None  # the first whose numbers are bad, in this attempt
        self._timed_step: int | None = None  # the workers have been timed once this step is over
        self._learned: LearnedLimit | None = None  # under `timeouts.step: auto`

        # An attempt has one loop, and another for each change of its speed.
        self._loop: StepLoop | None = None  # None unless the job is stepping
        self._loop_started_at = 0  # in microseconds, as is the next
        self._compiled_at = 0
        self._false_hang_at = NEVER
        self._position: tuple[float, LoopPosition] | None = None  # the last answer of `_locate`, and its time

    def carry_out(self, action: Action, now: float) -> None:
        """Replaces the current activity with the one for this action. `advance` then performs it."""
        if type(action) is Run:
            self._activity = self._run()
        elif type(action) is Resume:
            self._drop_attempt(now)
            self._attempt = action.attempt
            self._active = action.slices
            self._plan = action.plan
            self._stalled = False
            self._draining = False
            self._activity = self._resume()
        elif type(action) is Abort:
            self._drop_attempt(now)
            self._activity = iter([events.Drained(action.attempt, False, time=now)])
        elif type(action) is Close:
            self._close(action.salvage, now)
        elif type(action) is Save and not self._stalled:
            self._draining = True
            self._activity = self._save(action.to_disk)
        else:
            if type(action) is Discard:
                self._saves.discard_after(action.after)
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

    def newest_commit(self, now: float) -> events.Committed | events.Checked | None:
        """The loop's newest save that is progress, unless it has been reported. Older ones tell the machine no more."""
        if not (self._loop and self._on_devices):
            return None
        position = self._locate(self._loop, now)
        if self._is_watched:
            return self._newest_checked(self._loop, self._on_devices, position, now)
        saves = self._saves
        if position.stored > saves.checkpoint.step:
            saves.add_checkpoint(self._work_at(self._on_devices, position.stored))
        if position.saved <= saves.snapshot.step or position.saved == self._on_devices.step:
            return None
        saves.add_snapshot(self._work_at(self._on_devices, position.saved))
        return events.Committed(self._attempt, position.saved, time=now)

    def first_commit_beyond(self, step: int) -> float:
        """A time before which the loop, if undisturbed, reports no save later than this step."""
        if not (self._loop and self._on_devices):
            return NEVER
        if self._saves.snapshot.step > step or self._has_new_speed:  # one awaits its check, or the loop is to end
            return self._now
        return self._time_after(self._loop, self._loop.next_save(max(step, self._on_devices.step)))

    def lose_slice(self, index: int) -> None:
        self._saves.lose_slice(index)

    def add_silent_fault(self, change: Change, now: float) -> None:
        step = self._locate(self._loop, now).step if self._loop else None
        if self._faults.add(change, step, self._active, self._plan.skips) and step is not None:
            self._bad_step = step if self._bad_step is None else min(step, self._bad_step)
            self._plan_again(now)
        elif change.kind is ChangeKind.SLOW and change.slice in self._active:
            self.time_again(now)

    def repair(self, index: int, now: float) -> None:
        """The slice is no longer slow or corrupt, if it was."""
        was_slow = index in self._faults.slow
        self._faults.repair(index)
        if was_slow and index in self._active:
            self.time_again(now)

    def time_again(self, now: float) -> None:
        """Has the workers timed, as a real job does when its speed changes, and while it keeps a slow slice."""
        if self._loop:
            self._plan_timing(self._locate(self._loop, now).step + BURSTS_TO_NOTICE)
            self._plan_again(now)

    def stall(self, now: float, delay: float, fault: Callable[[float], events.Event]) -> None:
        """Stops all work now, and reports `fault` after `delay`. Of two faults, the one found first counts."""
        if not self._stalled or now + delay < self.due:
            self._drop_attempt(now)
            self._stalled = True
            self._activity = self._report_after_stall(now + delay, fault)
            self.due = now

    def hang(self, now: float) -> None:
        """Stops all work now, and reports a hang when the watchdog would."""
        attempt = self._attempt
        is_stepping = self._loop is not None
        self._leave_loop(now)
        if self._on_devices is None:
            step, limit = 0, NEVER  # the machine times a resume itself
        else:
            step = self._on_devices.step
            limit = self._step_limit(step, is_first=is_stepping and step == self._restored_step)
        self.stall(now, limit, lambda time: _hang(attempt, step, time))

    def finish(self, end: float) -> tuple[dict[BreakdownPart, float], int | None]:
        """The breakdown at the end of the replay, and the step at which bad numbers went unseen, if any did.

        Work that is still on the devices counts as kept.
        """
        self._leave_loop(end)
        kept = self._on_devices or self._saves.snapshot
        return self._ledger.shares(end, kept=kept.work), None if self._is_watched else kept.spoiled_at

    def _resume(self) -> _Activity:
        costs = self._costs
        if self._attempt == 1:
            yield self._now + costs.restart + costs.cold_start, BreakdownPart.START_UP
        else:
            yield self._now + costs.restart, BreakdownPart.RESTARTING
            yield self._now + costs.restore, BreakdownPart.RESTORING
        yield events.Resumed(self._attempt, self._saves.snapshot.step, time=self._now)

    def _run(self) -> _Activity:
        start = self._saves.snapshot
        plan = self._plan
        self._on_devices = start
        self._saves.holders = self._active
        self._restored_step = start.step
        self._good_step = min(start.step, plan.good_step or 0)
        bad_step = self._faults.begin_attempt(start.step, self._active, plan.skips)
        self._bad_step = bad_step if start.spoiled_at is None else start.spoiled_at
        if self._policy.timeouts.learns_step:
            longest = self._learned.longest if self._learned else 0.0
            self._learned = LearnedLimit(self._policy.timeouts, start.step, longest, plan.hung_at)
        self._timed_step = None
        if self._faults.slow or self._policy.stragglers.evict:  # otherwise a timing could change nothing
            self._plan_timing(start.step + SETTLING_STEPS)
        self._start_loop(start.step, self._costs.compile)
        yield from self._step()

    def _start_loop(self, step: int, compile_time: float) -> None:
        slowdown = self._faults.slowdown(self._active)
        is_trial = self._plan.trial_end is not None
        self._timing = self._usual_timing
        if slowdown != 1 or is_trial:
            self._timing = LoopTiming(self._policy, self._costs, slowdown, saves=not is_trial)
        self._loop_started_at = to_microseconds(self._now)
        self._compiled_at = self._loop_started_at + to_microseconds(compile_time)
        self._loop = StepLoop(self._timing, step, self._saves.checkpoint.step)
        self._position = None
        may_hang = self._may_exceed_timeouts or slowdown != 1
        self._false_hang_at = self._false_hang_time(self._loop, step) if may_hang else NEVER

    def _step(self) -> _Activity:
        """Steps from one thing to report to the next. The machine replaces this activity at its next action."""
        trial_end = self._plan.trial_end
        while loop := self._loop:
            bad = passed = timed = NEVER
            if self._is_watched and self._bad_step is not None:
                bad = self._end_of_step(loop, self._bad_step)
            if trial_end is not None:
                passed = self._end_of_step(loop, trial_end - 1)
            if self._timed_step is not None:
                timed = self._end_of_step(loop, self._timed_step)
            new_speed = self._next_step_time(loop) if self._has_new_speed else NEVER
            until = min(bad, self._false_hang_at, passed, timed, new_speed)
            yield until, BreakdownPart.GOODPUT
            if commit := self.newest_commit(self._now):
                yield commit
            step = self._locate(loop, self._now).step
            if until == bad:
                yield from self._stop_with(self._numbers_bad())
            elif until == self._false_hang_at:
                yield from self._stop_with(_hang(self._attempt, step, self._now))
            elif until == passed:
                yield from self._stop_with(events.TrialPassed(self._attempt, time=self._now))
            elif until == timed:
                self._timed_step = None
                rules = self._policy.stragglers
                yield speed.timed(rules, self._costs, self._attempt, self._active, self._faults.slow, self._now)
            else:
                self._leave_loop(self._now)
                self._start_loop(step, compile_time=0.0)

    @property
    def _has_new_speed(self) -> bool:
        return self._faults.slowdown(self._active) != self._timing.slowdown

    def _plan_again(self, now: float) -> None:
        """Works out anew what the loop will report next."""
        if not self._draining:
            self._activity = self._step()
            self.due = now

    def _plan_timing(self, first_step: int) -> None:
        if self._plan.trial_end is None and self._policy.stragglers.slower_by != NEVER:
            self._timed_step = first_step + speed.steps_to_time(self._faults.slowdown(self._active) > 1) - 1

    def _newest_checked(
        self, loop: StepLoop, start: WorkDone, position: LoopPosition, now: float
    ) -> events.Checked | None:
        """A save is good once `spike.in_a_row` steps after it have passed, all in one attempt."""
        passed = position.step if self._bad_step is None else min(position.step, self._bad_step)
        good = passed - self._policy.numerics.spike.in_a_row
        # Records the loop's saves from the newest back to a good one, since a rollback may need any of them.
        saved = position.saved
        while saved > start.step:
            self._saves.add_snapshot(self._work_at(start, saved))
            if stored := loop.after(saved)[2]:
                self._saves.add_checkpoint(self._work_at(start, stored))
            if saved <= good:
                break
            saved = loop.after(saved - 1)[1]
        if good < self._restored_step or self._plan.trial_end is not None:
            return None
        if (step := self._saves.mark_good(good)) <= self._good_step:
            return None
        self._good_step = step
        return events.Checked(step, time=now)

    def _numbers_bad(self) -> events.NumbersBad:
        assert self._bad_step is not None
        return events.NumbersBad(self._attempt, evidence(self._bad_step, self._plan.skips), time=self._now)

    def _step_limit(self, step: int, is_first: bool) -> float:
        """How long the watchdog gives this step."""
        timeouts = self._policy.timeouts
        if self._learned:
            return self._learned.seconds if self._learned.applies_at(step) else timeouts.first_step
        return timeouts.first_step if is_first else timeouts.step

    def _false_hang_time(self, loop: StepLoop, start: int) -> float:
        """When the watchdog reports a hang because a healthy step or save takes longer than its timeout."""
        timing = self._timing
        timeouts = self._policy.timeouts
        times = [NEVER]
        limit = self._step_limit(start, is_first=start == self._restored_step)
        if self._compiled_at - self._loop_started_at + timing.step > limit * MICROSECONDS_PER_SECOND:
            times.append(self._now + limit)
        # A learned limit grows to fit any step that has once been allowed to finish.
        if not self._learned and timing.step > timeouts.step * MICROSECONDS_PER_SECOND:
            times.append(self._time_after(loop, start + 1) + timeouts.step)
        if timing.snapshot_pause > timeouts.save * MICROSECONDS_PER_SECOND:
            times.append(self._end_of_step(loop, loop.next_save(start) - 1) + timeouts.save)
        if timing.checkpoint_pause > timeouts.save * MICROSECONDS_PER_SECOND:
            times.append(self._end_of_step(loop, loop.first_checkpoint - 1) + timeouts.save)
        return min(times)

    def _time_after(self, loop: StepLoop, step: int) -> float:
        """The time at which this many steps and any save after them are over."""
        return to_seconds(self._compiled_at + loop.after(step)[0])

    def _end_of_step(self, loop: StepLoop, step: int) -> float:
        """The time at which the step that starts from this one is over, before any save after it."""
        return to_seconds(self._compiled_at + loop.after(step)[0] + self._timing.step)

    def _next_step_time(self, loop: StepLoop) -> float:
        """When the next step begins, which may be now."""
        step = self._locate(loop, self._now).step
        has_begun = to_microseconds(self._time_after(loop, step)) < to_microseconds(self._now)
        return self._time_after(loop, step + has_begun)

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
        saves = self._saves
        reached = self._on_devices or saves.snapshot
        if self._is_watched and reached.spoiled_at is not None:
            yield from self._stop_with(self._numbers_bad())
        if self._plan.trial_end is None:  # a trial saves nothing
            has_snapshot = reached.step == saves.snapshot.step
            if to_disk and reached.step != saves.checkpoint.step:
                yield self._now + max(0.0, costs.save - has_snapshot * costs.snapshot), BreakdownPart.SAVING
                saves.add_snapshot(reached)
                yield events.Committed(self._attempt, reached.step, time=self._now)
                yield self._now + costs.write, BreakdownPart.SAVING
                saves.add_checkpoint(reached)
            elif not has_snapshot:
                yield self._now + costs.snapshot, BreakdownPart.SAVING
                saves.add_snapshot(reached)
                yield events.Committed(self._attempt, reached.step, time=self._now)
        self._on_devices = None
        yield events.Drained(self._attempt, saved=True, time=self._now)

    def _stop_with(self, event: events.Event) -> _Activity:
        """Gives up the attempt, and reports why. It never returns: the machine's next action replaces it."""
        self._drop_attempt(self._now)
        self._stalled = True
        yield from self._report_after_stall(self._now, lambda time: event)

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
        if self._learned and position.step > self._on_devices.step:
            self._learned.learn(position.step - 1, to_seconds(self._timing.step))
        self._on_devices = self._work_at(self._on_devices, position.step, position.stepping)
        self._loop = None

    def _locate(self, loop: StepLoop, now: float) -> LoopPosition:
        if not self._position or self._position[0] != now:
            self._position = now, loop.at(max(0, to_microseconds(now) - self._compiled_at))
        return self._position[1]

    def _work_at(self, start: WorkDone, step: int, stepping: int | None = None) -> WorkDone:
        """The state at this step of the loop. Give the time spent `stepping` if it includes a part of the next step.

        Trials, spoiled steps and the wait for a slow slice are no useful work, so the ledger counts them as lost.
        """
        length = self._timing.step
        if stepping is None:
            stepping = (step - start.step) * length
        spoiled_at = None
        if (bad := self._bad_step) is not None:
            stepping = min(stepping, max(0, bad - start.step) * length)
            spoiled_at = bad if step > bad else None
        if self._timing is not self._usual_timing:
            stepping = stepping * self._usual_timing.step // length if self._plan.trial_end is None else 0
        return WorkDone(step, start.work + stepping * len(self._active), spoiled_at)


def _hang(attempt: int, step: int, time: float) -> events.Faulted:
    return events.Faulted(attempt, Trigger.HANG, "no work finished in time", step=step, time=time)
