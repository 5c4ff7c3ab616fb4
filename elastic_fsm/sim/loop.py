"""Computes where an undisturbed step loop is at any time, without visiting each step or save before it.

Times here are whole microseconds, so that the result is exactly what going save by save would give.
"""

import math
from typing import NamedTuple

from elastic_fsm.machine.schedule import Progress, next_save
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER, Interval
from elastic_fsm.sim.costs import Costs
from elastic_fsm.sim.time_accounting import to_microseconds

_NEVER_STEPS = 10**18  # an interval of `never`, as an integer
_NO_SAVES = Interval(seconds=NEVER, steps=NEVER)


class SaveInterval:
    """`snapshot.every` or `checkpoint.every`, converted to a number of steps."""

    def __init__(self, every: Interval, step_time: int) -> None:
        self._every = every
        self.in_steps = every.steps != NEVER  # such saves fall on multiples; timed ones count from the last save
        steps, seconds = next_save(every, Progress())
        if seconds == NEVER:
            self.period = int(min(steps, _NEVER_STEPS))
        else:
            self.period = max(1, -(-to_microseconds(seconds) // step_time))  # rounded up

    def after(self, last: int) -> int:
        """The step of the next save, given that of the last."""
        return int(next_save(self._every, Progress(last))[0]) if self.in_steps else last + self.period


class LoopTiming:
    """How long a step and each kind of save take, and how often saves come, under one policy and costs."""

    def __init__(self, policy: Policy, costs: Costs, slowdown: float = 1.0, saves: bool = True) -> None:
        self.slowdown = slowdown
        self.step = max(1, to_microseconds(costs.step * slowdown))
        self.snapshots = SaveInterval(policy.snapshot.every if saves else _NO_SAVES, self.step)
        self.checkpoints = SaveInterval(policy.checkpoint.every if saves else _NO_SAVES, self.step)
        self.snapshot_pause = to_microseconds(costs.snapshot)
        self.checkpoint_pause = to_microseconds(costs.save)
        # How long a checkpoint waits for the background write of the one before.
        self.write_wait = max(0, to_microseconds(costs.write) - self.checkpoints.period * self.step)
        pauses = self.snapshot_pause / self.snapshots.period
        pauses += (self.checkpoint_pause + self.write_wait) / self.checkpoints.period
        self.mean_step = self.step + pauses  # with its share of the saves


class LoopPosition(NamedTuple):
    """Where a step loop is at one moment."""

    step: int  # steps completed
    saved: int  # the step of the newest whole save, or where the loop began
    stored: int  # the step of this loop's newest whole checkpoint, or 0
    stepping: int  # time spent on steps; the rest went on saves
    time_left: int  # until the step or the save under way is over


class StepLoop:
    """The step loop of one attempt. Its times count from the end of compilation."""

    def __init__(self, timing: LoopTiming, start: int, last_checkpoint: int) -> None:
        self._timing = timing
        self._start = start
        self.first_checkpoint = max(start + 1, timing.checkpoints.after(last_checkpoint))
        self._second_checkpoint = timing.checkpoints.after(self.first_checkpoint)

    def at(self, elapsed: int) -> LoopPosition:
        timing = self._timing
        low = self._start
        high = self._start + elapsed // timing.step
        step = min(high, self._start + int(elapsed / timing.mean_step))
        guessing = True
        # Bisects for the last step that was over, with its save, by then. The first guess is usually right.
        while True:
            over_at, saved, stored = self.after(step)
            reach = step + (elapsed - over_at) // timing.step
            low, high = (step, min(high, reach)) if over_at <= elapsed else (max(low, reach), step - 1)
            if step == low == high:
                break
            step = max(low, min(high, reach)) if guessing else (low + high + 1) // 2
            guessing = False
        rest = elapsed - over_at
        stepping = (step - self._start) * timing.step
        if rest < timing.step:
            return LoopPosition(step, saved, stored, stepping + rest, rest and timing.step - rest)
        return LoopPosition(step + 1, saved, stored, stepping + timing.step, self.after(step + 1)[0] - elapsed)

    def after(self, step: int) -> tuple[int, int, int]:
        """The time at which this step and any save after it are over, and the newest save and checkpoint by then."""
        timing = self._timing
        start = self._start
        first = self.first_checkpoint
        second = self._second_checkpoint
        every = timing.snapshots.period
        cycle = timing.checkpoints.period
        if step < second:
            checkpoints, stored = (0, 0) if step < first else (1, first)
        else:
            checkpoints = 2 + (step - second) // cycle
            stored = step - (step - second) % cycle
        base = stored or start
        if timing.snapshots.in_steps:
            snapshots = step // every - start // every - self._checkpoints_on_multiples(checkpoints, every)
            saved = max(base, step - step % every)
        else:  # each checkpoint restarts the timer for snapshots
            snapshots = (step - base) // every
            saved = step - (step - base) % every
            if checkpoints:
                snapshots += (first - start - 1) // every + (checkpoints > 1) * ((second - first - 1) // every)
                snapshots += max(0, checkpoints - 2) * ((cycle - 1) // every)
        paused = snapshots * timing.snapshot_pause + checkpoints * timing.checkpoint_pause
        paused += (checkpoints - 1) * timing.write_wait if checkpoints else 0
        return (step - start) * timing.step + paused, saved, stored

    def next_save(self, step: int) -> int:
        """The step of the first save after this one."""
        timing = self._timing
        _, saved, stored = self.after(step)
        return min(timing.snapshots.after(saved), timing.checkpoints.after(stored) if stored else self.first_checkpoint)

    def _checkpoints_on_multiples(self, checkpoints: int, every: int) -> int:
        """How many of the first `checkpoints` fall on a multiple of `every`, and so replace a snapshot."""
        count = int(checkpoints > 0 and self.first_checkpoint % every == 0)
        cycle = self._timing.checkpoints.period
        second = self._second_checkpoint
        if checkpoints < 2 or second % (shared := math.gcd(cycle, every)):
            return count
        # Solves (second + k * cycle) % every == 0 for k. The solutions are `earliest` and each `repeat` after it.
        repeat = every // shared
        earliest = -(second // shared) * pow(cycle // shared, -1, repeat) % repeat
        return count + (checkpoints - 2 - earliest) // repeat + 1
