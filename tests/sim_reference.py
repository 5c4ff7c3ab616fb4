"""A slow reference for the simulator, which skips nothing: every poll and every save goes to the machine."""

from elastic_fsm.machine import schedule
from elastic_fsm.machine.schedule import Progress, next_save
from elastic_fsm.sim.job import SimulatedJob
from elastic_fsm.sim.loop import LoopPosition
from elastic_fsm.sim.replay import TraceReplay
from elastic_fsm.sim.time_accounting import MICROSECONDS_PER_SECOND, to_microseconds


class StepByStepLoop:
    """Asks the schedule after every step, as the live loop does."""

    def __init__(self, policy, timing, start, last_checkpoint):
        self.policy = policy
        self.timing = timing
        self.start = start
        self.first_checkpoint = None
        self._last_checkpoint = last_checkpoint
        self._rows = [(0, start, 0)]  # after each step: the time, the newest save and the newest checkpoint

    def is_due(self, every, last, step):
        due_step, due_seconds = next_save(every, Progress(last))
        return step >= due_step or (step - last) * self.timing.step >= round(
            min(due_seconds, 1e9) * MICROSECONDS_PER_SECOND
        )

    def after(self, step):
        while len(self._rows) <= step - self.start:
            (time, saved, stored) = self._rows[-1]
            done = self.start + len(self._rows)
            time += self.timing.step
            if self.is_due(self.policy.checkpoint.every, stored or self._last_checkpoint, done):
                time = time + self.timing.checkpoint_pause + bool(stored) * self.timing.write_wait
                saved = done
                stored = done
            elif self.is_due(self.policy.snapshot.every, saved, done):
                time = time + self.timing.snapshot_pause
                saved = done
            self._rows.append((time, saved, stored))
        return self._rows[step - self.start]

    def at(self, elapsed):
        step = self.start
        length = self.timing.step
        while self.after(step + 1)[0] <= elapsed:
            step += 1
        over_at, saved, stored = self.after(step)
        rest = elapsed - over_at
        before = (step - self.start) * length
        if rest < length:
            return LoopPosition(step, saved, stored, before + rest, length - rest if rest else 0)
        return LoopPosition(step + 1, saved, stored, before + length, self.after(step + 1)[0] - elapsed)


class StepByStepJob(SimulatedJob):
    def _start_loop(self, step, compile_time):
        super()._start_loop(step, compile_time)
        if self._plan.trial_end is None:  # a trial has no saves to skip
            self._loop.at = StepByStepLoop(self._policy, self._timing, step, self._saves.checkpoint.step).at

    def _step(self):
        for task in super()._step():
            if isinstance(task, tuple) and self._loop and self._plan.trial_end is None:
                yield from self._each_step_until(*task)
            yield task

    def _each_step_until(self, until, part):
        reference = self._loop.at.__self__
        step = self._locate(self._loop, self._now).step
        while (over_at := (self._compiled_at + reference.after(step)[0]) / MICROSECONDS_PER_SECOND) < until:
            if over_at > self._now:
                yield over_at, part
                assert to_microseconds(self._now) == to_microseconds(over_at)
                if commit := self.newest_commit(self._now):
                    yield commit
            step += 1


class StepByStepReplay(TraceReplay):
    def __init__(self, policy, trace, costs):
        super().__init__("p", policy, trace.with_notice(costs.notice), costs, timeline=True)
        self._job = StepByStepJob(policy, costs, trace.slices)

    def _next_poll(self):
        return schedule.next_poll(self._policy, self._state, self._last_poll)
