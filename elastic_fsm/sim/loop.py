"""Where an undisturbed step loop is at any time, however many saves lie before it.

Times here are whole microseconds, so that a jump lands exactly where going save by save would.
"""

import math
from typing import NamedTuple

from elastic_fsm.machine.schedule import Progress, next_save
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER, Interval
from elastic_fsm.sim.costs import Costs
from elastic_fsm.sim.ledger import ticks

_OUT_OF_REACH = 10**18


class Cadence:
    """One kind of save, counted in steps."""

    def __init__(self, every: Interval, step: int) -> None:
        self._every = every
        self.counted = every.steps != NEVER
        steps, seconds = next_save(every, Progress())
        self.period = int(min(steps, _OUT_OF_REACH) if seconds == NEVER else max(1, -(-ticks(seconds) // step)))

    def after(self, last: int) -> int:
        return int(next_save(self._every, Progress(last))[0]) if self.counted else last + self.period


class Pace:
    def __init__(self, policy: Policy, costs: Costs) -> None:
        self.step = max(1, ticks(costs.step))
        self.snapshots = Cadence(policy.snapshot.every, self.step)
        self.checkpoints = Cadence(policy.checkpoint.every, self.step)
        self.snapshot_hold = ticks(costs.snapshot)
        self.checkpoint_hold = ticks(costs.save)
        self.write_wait = max(0, ticks(costs.write) - self.checkpoints.period * self.step)  # for the one before
        holds = self.snapshot_hold / self.snapshots.period
        holds += (self.checkpoint_hold + self.write_wait) / self.checkpoints.period
        self.mean_step = self.step + holds


class Position(NamedTuple):
    step: int  # completed
    saved: int  # the step of the newest whole save, or where the loop began
    stored: int  # the step of this loop's newest whole checkpoint, or 0
    stepping: int  # time spent on steps; the rest went on saves
    free_in: int  # until the step or the save under way is over


class Loop:
    def __init__(self, pace: Pace, start: int, last_checkpoint: int) -> None:
        self._pace = pace
        self._start = start
        self.first_checkpoint = max(start + 1, pace.checkpoints.after(last_checkpoint))
        self._second_checkpoint = pace.checkpoints.after(self.first_checkpoint)

    def at(self, elapsed: int) -> Position:
        pace = self._pace
        low, high = self._start, self._start + elapsed // pace.step
        step, guessing = min(high, self._start + int(elapsed / pace.mean_step)), True
        while True:  # looks for the last step after which the loop had been released
            released, saved, stored = self.after(step)
            reach = step + (elapsed - released) // pace.step
            low, high = (step, min(high, reach)) if released <= elapsed else (max(low, reach), step - 1)
            if step == low == high:
                break
            step = max(low, min(high, reach)) if guessing else (low + high + 1) // 2
            guessing = False
        rest, stepping = elapsed - released, (step - self._start) * pace.step
        if rest < pace.step:
            return Position(step, saved, stored, stepping + rest, rest and pace.step - rest)
        return Position(step + 1, saved, stored, stepping + pace.step, self.after(step + 1)[0] - elapsed)

    def after(self, step: int) -> tuple[int, int, int]:
        """When this step and any save after it are over, and the newest save and checkpoint by then."""
        pace, start, first, second = self._pace, self._start, self.first_checkpoint, self._second_checkpoint
        every, cycle = pace.snapshots.period, pace.checkpoints.period
        if step < second:
            checkpoints, stored = (0, 0) if step < first else (1, first)
        else:
            checkpoints, stored = 2 + (step - second) // cycle, step - (step - second) % cycle
        base = stored or start
        if pace.snapshots.counted:
            snapshots = step // every - start // every - self._checkpoints_on_multiples(checkpoints, every)
            saved = max(base, step - step % every)
        else:  # each checkpoint sets the snapshots' timer back
            snapshots, saved = (step - base) // every, step - (step - base) % every
            if checkpoints:
                snapshots += (first - start - 1) // every + (checkpoints > 1) * ((second - first - 1) // every)
                snapshots += max(0, checkpoints - 2) * ((cycle - 1) // every)
        held = snapshots * pace.snapshot_hold + checkpoints * pace.checkpoint_hold
        held += (checkpoints - 1) * pace.write_wait if checkpoints else 0
        return (step - start) * pace.step + held, saved, stored

    def next_save(self, step: int) -> int:
        """The step of the first save after this one."""
        pace, (_, saved, stored) = self._pace, self.after(step)
        return min(pace.snapshots.after(saved), pace.checkpoints.after(stored) if stored else self.first_checkpoint)

    def _checkpoints_on_multiples(self, checkpoints: int, every: int) -> int:
        """How many of the first so many checkpoints take the place of a counted snapshot."""
        count = int(checkpoints > 0 and self.first_checkpoint % every == 0)
        cycle, second = self._pace.checkpoints.period, self._second_checkpoint
        if checkpoints < 2 or second % (shared := math.gcd(cycle, every)):
            return count
        repeat = every // shared
        earliest = -(second // shared) * pow(cycle // shared, -1, repeat) % repeat
        return count + (checkpoints - 2 - earliest) // repeat + 1
