"""Where an undisturbed step loop is at any time, however many saves lie before it.

ParsedTimes here are whole microseconds, so that a jump lands exactly where going save by save would.
"""

import math
from typing import NamedTuple

from elastic_fsm.machine.schedule import Progress, next_save
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER, Interval
from elastic_fsm.sim.costs import Costs
from elastic_fsm.sim.ledger import to_microseconds

_NEVER_STEPS = 10**18


class SaveInterval:
    """One kind of save, in_steps in steps."""

    def __init__(self, every: Interval, step: int) -> None:
        self._every = every
        self.in_steps = every.steps != NEVER
        steps, seconds = next_save(every, Progress())
        self.period = int(
            min(steps, _NEVER_STEPS) if seconds == NEVER else max(1, -(-to_microseconds(seconds) // step))
        )

    def after(self, last: int) -> int:
        return int(next_save(self._every, Progress(last))[0]) if self.in_steps else last + self.period


class LoopTiming:
    def __init__(self, policy: Policy, costs: Costs) -> None:
        self.step = max(1, to_microseconds(costs.step))
        self.snapshots = SaveInterval(policy.snapshot.every, self.step)
        self.checkpoints = SaveInterval(policy.checkpoint.every, self.step)
        self.snapshot_pause = to_microseconds(costs.snapshot)
        self.checkpoint_pause = to_microseconds(costs.save)
        self.write_wait = max(
            0, to_microseconds(costs.write) - self.checkpoints.period * self.step
        )  # for the one before
        pauses = self.snapshot_pause / self.snapshots.period
        pauses += (self.checkpoint_pause + self.write_wait) / self.checkpoints.period
        self.mean_step = self.step + pauses


class LoopPosition(NamedTuple):
    step: int  # completed
    saved: int  # the step of the newest whole save, or where the loop began
    stored: int  # the step of this loop's newest whole checkpoint, or 0
    stepping: int  # time spent on steps; the rest went on saves
    free_in: int  # until the step or the save under way is over


class StepLoop:
    def __init__(self, timing: LoopTiming, start: int, last_checkpoint: int) -> None:
        self._timing = timing
        self._start = start
        self.first_checkpoint = max(start + 1, timing.checkpoints.after(last_checkpoint))
        self._second_checkpoint = timing.checkpoints.after(self.first_checkpoint)

    def at(self, elapsed: int) -> LoopPosition:
        timing = self._timing
        low, high = self._start, self._start + elapsed // timing.step
        step, guessing = min(high, self._start + int(elapsed / timing.mean_step)), True
        while True:  # looks for the last step after which the loop had been released
            released, saved, stored = self.after(step)
            reach = step + (elapsed - released) // timing.step
            low, high = (step, min(high, reach)) if released <= elapsed else (max(low, reach), step - 1)
            if step == low == high:
                break
            step = max(low, min(high, reach)) if guessing else (low + high + 1) // 2
            guessing = False
        rest, stepping = elapsed - released, (step - self._start) * timing.step
        if rest < timing.step:
            return LoopPosition(step, saved, stored, stepping + rest, rest and timing.step - rest)
        return LoopPosition(step + 1, saved, stored, stepping + timing.step, self.after(step + 1)[0] - elapsed)

    def after(self, step: int) -> tuple[int, int, int]:
        """When this step and any save after it are over, and the newest save and checkpoint by then."""
        timing, start, first, second = self._timing, self._start, self.first_checkpoint, self._second_checkpoint
        every, cycle = timing.snapshots.period, timing.checkpoints.period
        if step < second:
            checkpoints, stored = (0, 0) if step < first else (1, first)
        else:
            checkpoints, stored = 2 + (step - second) // cycle, step - (step - second) % cycle
        base = stored or start
        if timing.snapshots.in_steps:
            snapshots = step // every - start // every - self._checkpoints_on_multiples(checkpoints, every)
            saved = max(base, step - step % every)
        else:  # each checkpoint sets the snapshots' timer back
            snapshots, saved = (step - base) // every, step - (step - base) % every
            if checkpoints:
                snapshots += (first - start - 1) // every + (checkpoints > 1) * ((second - first - 1) // every)
                snapshots += max(0, checkpoints - 2) * ((cycle - 1) // every)
        held = snapshots * timing.snapshot_pause + checkpoints * timing.checkpoint_pause
        held += (checkpoints - 1) * timing.write_wait if checkpoints else 0
        return (step - start) * timing.step + held, saved, stored

    def next_save(self, step: int) -> int:
        """The step of the first save after this one."""
        timing, (_, saved, stored) = self._timing, self.after(step)
        return min(timing.snapshots.after(saved), timing.checkpoints.after(stored) if stored else self.first_checkpoint)

    def _checkpoints_on_multiples(self, checkpoints: int, every: int) -> int:
        """How many of the first so many checkpoints take the place of a in_steps snapshot."""
        count = int(checkpoints > 0 and self.first_checkpoint % every == 0)
        cycle, second = self._timing.checkpoints.period, self._second_checkpoint
        if checkpoints < 2 or second % (shared := math.gcd(cycle, every)):
            return count
        repeat = every // shared
        earliest = -(second // shared) * pow(cycle // shared, -1, repeat) % repeat
        return count + (checkpoints - 2 - earliest) // repeat + 1
