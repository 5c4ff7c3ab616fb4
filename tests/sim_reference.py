"""The simulator with its jumps taken out: every poll and every save goes to the machine, in turn."""

from elastic_fsm.machine import schedule
from elastic_fsm.machine.schedule import Progress, next_save
from elastic_fsm.sim.job import Job
from elastic_fsm.sim.ledger import TICKS, ticks
from elastic_fsm.sim.loop import Position
from elastic_fsm.sim.replay import Replay


class WalkedLoop:
    """Asks the schedule after every step, as the live loop does."""

    def __init__(self, policy, pace, start, last_checkpoint):
        self.policy, self.pace, self.start = policy, pace, start
        self.first_checkpoint = None
        self._last_checkpoint = last_checkpoint
        self._rows = [(0, start, 0)]  # after each step: the time, the newest save and the newest checkpoint

    def is_due(self, every, last, step):
        due_step, due_seconds = next_save(every, Progress(last))
        return step >= due_step or (step - last) * self.pace.step >= round(min(due_seconds, 1e9) * TICKS)

    def after(self, step):
        while len(self._rows) <= step - self.start:
            (time, saved, stored), done = self._rows[-1], self.start + len(self._rows)
            time += self.pace.step
            if self.is_due(self.policy.checkpoint.every, stored or self._last_checkpoint, done):
                time, saved, stored = time + self.pace.checkpoint_hold + bool(stored) * self.pace.write_wait, done, done
            elif self.is_due(self.policy.snapshot.every, saved, done):
                time, saved = time + self.pace.snapshot_hold, done
            self._rows.append((time, saved, stored))
        return self._rows[step - self.start]

    def at(self, elapsed):
        step, length = self.start, self.pace.step
        while self.after(step + 1)[0] <= elapsed:
            step += 1
        released, saved, stored = self.after(step)
        rest, before = elapsed - released, (step - self.start) * length
        if rest < length:
            return Position(step, saved, stored, before + rest, length - rest if rest else 0)
        return Position(step + 1, saved, stored, before + length, self.after(step + 1)[0] - elapsed)


class PloddingJob(Job):
    def _run(self):
        script = super()._run()
        until, part = next(script)
        step = self._in_hand.step
        walked = WalkedLoop(self._policy, self._pace, step, self._checkpoint.step)
        self._loop.at = walked.at
        while (released := (self._origin + walked.after(step := step + 1)[0]) / TICKS) < until:
            yield released, part
            assert ticks(self._now) == ticks(released)
            if commit := self.newest_commit(self._now):
                yield commit
        yield until, part
        yield from script


class PloddingReplay(Replay):
    def __init__(self, policy, trace, costs):
        super().__init__("p", policy, trace.with_notice(costs.notice), costs, timeline=True)
        self._job = PloddingJob(policy, costs, trace.slices)

    def _next_poll(self):
        return schedule.next_poll(self._policy, self._state, self._last_poll)
