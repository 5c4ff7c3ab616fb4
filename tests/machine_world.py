"""A model of all that surrounds the machine: slices, a clock, a worker, a probe and a disk.

`World` takes any policy. It keeps its own counts, and raises `AssertionError` at the event that breaks an invariant.
"""

import math
from collections import deque
from dataclasses import dataclass, replace

from elastic_fsm.machine import events, schedule
from elastic_fsm.machine.actions import Abort, Close, Resume, Run, Save, Write
from elastic_fsm.machine.engine import Machine
from elastic_fsm.machine.state import Decision, MachineState
from elastic_fsm.policy.vocabulary import LOSSES, Outcome, State, Trigger

_ENDLESS = 10_000  # moves


@dataclass
class Attempt:
    number: int
    slices: tuple[int, ...]
    step: int
    last_step: int
    stepping: bool = False
    over: bool = False
    noticed: bool = False
    progressed: bool = False


class World:
    def __init__(self, policy, total_slices=4, num_steps=20, misfits=frozenset()):
        """`misfits` are the numbers of slices that do not divide the state."""
        self.policy, self.total_slices, self.num_steps, self.misfits = policy, total_slices, num_steps, misfits
        self.machine, self.state = Machine(policy), MachineState()
        self.now = self.first_start = 1000.0
        self.up = set(range(total_slices))
        self.attempt = Attempt(0, (), 0, 0, over=True)
        self.disk = self.best = 0
        self.losses_in_a_row = self.losses_in_all = 0
        self.decisions = []
        self.data_end = None  # as the last `DataEnded` gave it
        self._call(events.Started(total_slices))

    @property
    def outcome(self):
        return self.state.ending and self.state.ending.outcome

    # What goes right

    def work(self, steps=1, save=False):
        """Steps, if the machine allows it; then, with `save`, takes a scheduled checkpoint."""
        attempt = self.attempt
        if not attempt.stepping:
            return
        fewest, most = self.policy.bounds(self.total_slices)
        size = len(attempt.slices)
        assert fewest <= size <= most, f"a step ran on {size} slices"
        assert size in (self.policy.slices.sizes or [size]) and size not in self.misfits, f"{size} is not allowed"
        if attempt.step < attempt.last_step:
            assert self.now < self.first_start + self.policy.timeouts.job, "a step ran after the job limit"
        attempt.step = min(attempt.step + steps, attempt.last_step)
        if attempt.step == attempt.last_step:
            attempt.stepping = False
            self.from_worker.append(events.Finished(attempt.number))
        elif save:
            self._save(to_disk=True)

    def answer(self, channel):
        """Delivers the oldest answer in `from_worker`, `from_probe` or `from_disk`."""
        if channel:
            self.send(channel.popleft())

    def poll(self):
        """Waits for the next scheduled poll, and probes. The answer is left in `from_probe`."""
        due = self._poll_due()
        if due < math.inf:
            self.wait(max(0, min(due, self.state.next_deadline) - self.now))
        if self._poll_due() <= self.now:
            asked, self._last_poll = schedule.poll(self.state), self.now
            self.from_probe.append(events.Polled(asked.attempt, asked.phase, frozenset(self.up)))

    def wait(self, seconds):
        """Time passes, and nobody answers."""
        end = self.now + seconds
        for _ in range(_ENDLESS):
            if self.state.next_deadline > end:
                self.now = end
                assert self.state.closed or end < self._leave_by, "the run outstayed its grace time"
                return
            self.now = max(self.now, self.state.next_deadline)
            self.send(events.Tick())
        raise AssertionError("the deadlines never end")

    def proceed(self):
        """The next thing that a world without faults would do."""
        if channel := self.from_worker or self.from_disk or self.from_probe:
            self.answer(channel)
        elif self.attempt.stepping:
            self.work(save=True)
        else:
            self.poll()

    # What goes wrong

    def fail(self, kind, lost=frozenset(), reports=1):
        """One incident, which `reports` workers tell of."""
        self.up -= lost
        if not self.attempt.over:
            healthy = frozenset(self.up) if kind is Trigger.UNKNOWN else None
            for _ in range(reports):
                self.send(events.Faulted(self.attempt.number, kind, healthy=healthy))

    def fail_write(self):
        """A checkpoint write fails. The disk works again for the write that the machine then asks for."""
        is_heard = not self.state.ending
        self.send(events.WriteFailed(Trigger.TRANSIENT))
        if is_heard and not self.state.ending:
            assert self.state.write_again_at < math.inf or self.from_disk, "a failed write is never retried"

    def end_data(self):
        """The data runs out inside the next step, which makes the step before it the run's last."""
        attempt = self.attempt
        if attempt.stepping and attempt.step < attempt.last_step:
            self.num_steps = self.data_end = attempt.step
            self.send(events.DataEnded(attempt.number, attempt.step))

    def notice(self, slices):
        self.attempt.noticed |= not slices.isdisjoint(self.attempt.slices)
        self.send(events.Noticed(frozenset(slices)))

    def signal(self, name):
        self._told_to_leave |= not self.state.ending
        if name != "SIGINT":
            self._leave_by = min(self._leave_by, self.now + self.policy.timeouts.drain)
        self.send(events.Signalled(name))

    def late_events(self):
        """All that the last attempts to be over might still say."""
        newest, far = self.attempt.number, self.num_steps + 1
        for number in range(max(1, newest - 1), newest + self.attempt.over):
            yield from (events.Faulted(number, kind) for kind in (*LOSSES, Trigger.FATAL))
            yield from (events.Resumed(number, far), events.Finished(number), events.Drained(number, saved=True))
            yield from (
                events.Measured(number, frozenset({1})),
                events.DataEnded(number, 0),
                events.ProgramStale(number),
            )
            yield events.Polled(number, State.RUNNING, frozenset())
            if number < newest or not self.state.ending:
                yield events.Committed(number, far)
            if number < newest:
                yield events.Drained(number, saved=False)

    def call_again(self):
        """The process ends, by itself or not, and another continues from the run directory."""
        if self.outcome is Outcome.FAILED:
            self.losses_in_a_row = self.losses_in_all = 0
        crashed, work_left = not self.attempt.over, self.disk < self.num_steps
        known = {"data_end": self.data_end, "numerics": self.state.numerics}
        self._call(events.Started(self.total_slices, self.state.budget, self.outcome, crashed, work_left, **known))

    def settle(self):
        """Stops the faults and demands an ending: completion, unless a signal or a limit on time rules it out."""
        while self.from_probe:  # what a probe has already seen is a fault still under way
            self.answer(self.from_probe)
        self.up = set(range(self.total_slices))
        ended, slices = self.outcome, self.policy.slices
        faults_end = max(self.now, self.state.backoff_until)
        by = faults_end + self.policy.preemption.grace + slices.stable_for + 2 * slices.poll_interval
        for _ in range(_ENDLESS):
            if self.state.closed or self.now > by:
                break
            self.proceed()
        assert self.state.closed, f"the run stands still in {self.state.phase}"
        if not ended and not self._told_to_leave and self.outcome is not Outcome.COMPLETED:
            assert self.state.ending.limits in [("timeouts.job",), ("timeouts.wait",)], f"{self.state.ending}"

    # The driver

    def send(self, event):
        before, late = self.state, self._is_late(event)
        costly = not late and self._is_costly(event)
        self.state, actions = self.machine.step(before, replace(event, time=self.now))
        if late:
            assert (self.state, actions) == (before, ()), f"{event} was late, but was not ignored"
            return
        self._update_expectations(event, costly)
        self._check(before, actions)
        if self.state.phase is not before.phase:
            self._last_poll = None
        for action in actions:
            self._carry_out(action)
        if self.state.next_deadline <= self.now and not isinstance(event, events.Tick):
            self.wait(0)

    def _call(self, started):
        self.from_worker, self.from_probe, self.from_disk = deque(), deque(), deque()
        self.state, self.memory = MachineState(), 0
        self.failed_writes = 0
        self.attempt.over, self.attempt.stepping = True, False
        self._last_poll, self._told_to_leave, self._leave_by = None, False, math.inf
        self.send(started)

    def _poll_due(self):
        return schedule.next_poll(self.policy, self.state, self._last_poll)

    def _carry_out(self, action):
        attempt = self.attempt
        match action:
            case Decision():
                self.decisions.append(action)
            case Resume(number, slices, plan):
                assert attempt.over and number == attempt.number + 1, "two attempts overlap or share a number"
                assert plan.data_end == self.data_end, "the attempt would step past the end of the data"
                self.attempt = Attempt(number, slices, max(self.memory, self.disk), self.num_steps)
                self.from_worker += [events.Measured(number, self.misfits), events.Resumed(number, self.attempt.step)]
            case Run():
                attempt.stepping = True
            case Save(number, to_disk):
                attempt.stepping = False
                self._save(to_disk)
                self.from_worker.append(events.Drained(number, saved=True))
            case Abort(number):
                attempt.over, attempt.stepping = True, False
                self.from_worker.append(events.Drained(number, saved=False))
            case Write():
                self.disk = max(self.disk, self.memory)
                self.from_disk.append(events.Stored(self.disk))
            case Close(_, salvage):
                attempt.over, attempt.stepping = True, False
                if salvage:
                    self._save(to_disk=False)
                self.disk = max(self.disk, self.memory)
                self.from_worker.append(events.Closed())

    def _save(self, to_disk):
        self.memory = self.attempt.step
        self.from_worker.append(events.Committed(self.attempt.number, self.memory))
        if self.policy.numerics.watch:
            self.from_worker.append(events.Checked(self.memory))
        if to_disk:
            self.disk = self.memory
            self.from_disk.append(events.Stored(self.disk))

    # The invariants

    def _is_late(self, event):
        number = getattr(event, "attempt", None)
        if self.state.closed or number not in (None, self.attempt.number):
            return True
        match event:
            case events.Polled():
                return event.phase is not self.state.phase or bool(self.state.ending)
            case events.Drained(saved=False):
                return False
            case events.Committed() if self.state.ending:
                return False
        return number is not None and self.attempt.over

    def _is_costly(self, event):
        """Whether a run that goes on after this event has used a retry."""
        match event:
            case events.Started():
                return event.mid_attempt and event.work_left
            case events.Polled():
                return not self.attempt.over and not event.healthy.issuperset(self.attempt.slices)
            case events.Faulted(kind=Trigger.PREEMPTED):
                return not (self.attempt.noticed or self.attempt.progressed)
            case events.Faulted(kind=Trigger.SLICE_DOWN):
                return not self.attempt.noticed
        return isinstance(event, events.Faulted)

    def _update_expectations(self, event, costly):
        if costly and not self.state.ending:
            self.losses_in_a_row += 1
            self.losses_in_all += 1
        if isinstance(event, events.WriteFailed):
            self.failed_writes += 1
        if isinstance(event, events.Stored):
            self.failed_writes = 0
        is_watched = self.policy.numerics.watch  # a save is then progress only once it is checked
        progress = events.Checked if is_watched else events.Committed | events.Stored
        if isinstance(event, progress) and event.step > self.best:
            self.attempt.progressed = True
            if not self.failed_writes:
                self.losses_in_a_row = 0
        if isinstance(event, progress) or (isinstance(event, events.Resumed) and not is_watched):
            self.best = max(self.best, event.step)
        if isinstance(event, events.Drained) and self.state.phase is not State.DRAINING:
            self.attempt.over = True

    def _check(self, before, actions):
        state, budget, limits = self.state, self.state.budget, self.policy.retries
        assert self.losses_in_a_row <= budget.retries <= limits.max, "retries.max is not kept"
        assert self.losses_in_all <= budget.total_retries <= limits.total, "retries.total is not kept"
        assert budget.unexplained_retries <= limits.unexplained, "retries.unexplained is not kept"
        assert self.failed_writes <= limits.max or state.ending or self._told_to_leave, "too many writes were retried"
        assert budget.best_step == self.best, "committed progress was lost or made up"
        if before.ending:
            assert (state.phase, state.ending, actions) == (before.phase, before.ending, ()), "an ending is final"
        assert (state.phase is State.FAILED) == (self.outcome is Outcome.FAILED)
        if self.outcome is Outcome.COMPLETED:
            assert self.attempt.step == self.num_steps, "the run completed with steps left"
        if self._told_to_leave:
            assert self.outcome in (None, Outcome.PREEMPTED), "the run did not end as preempted after a signal"
            assert not any(isinstance(action, Resume | Run) for action in actions), "work began after a signal"
