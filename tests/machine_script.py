"""Drives the machine from a test, one event at a time."""

from dataclasses import replace

from elastic_fsm import load_policy
from elastic_fsm.machine import events
from elastic_fsm.machine.engine import Machine
from elastic_fsm.machine.state import Decision, MachineState
from elastic_fsm.policy.loader import override
from elastic_fsm.policy.vocabulary import Trigger

ALL = (0, 1, 2, 3)


class Script:
    """A job of four slices, just started. Each event returns the name of the row that was taken, if any."""

    def __init__(self, name="pause_resume", now=0.0, **changes):
        self.policy = override(load_policy(name), changes, "test.yaml")
        self.machine, self.state, self.now = Machine(self.policy), MachineState(), now
        self.send(events.Started(len(ALL)))

    @property
    def attempt(self):
        return self.state.budget.attempt

    @property
    def retries(self):
        return self.state.budget.retries

    @property
    def ending(self):
        return self.state.ending and (self.state.phase, self.state.ending.outcome, *self.state.ending.limits)

    def send(self, event):
        self.state, actions = self.machine.step(self.state, replace(event, time=self.now))
        self.actions = [action for action in actions if not isinstance(action, Decision)]
        row = next((action.row for action in actions if isinstance(action, Decision)), None)
        return row and row.name

    def poll(self, healthy=ALL, at=None):
        self.now = self.now if at is None else at
        return self.send(events.Polled(self.attempt, self.state.phase, frozenset(healthy)))

    def run(self, healthy=ALL, work_left=True):
        """Ends any draining and backoff, and starts the next attempt."""
        if self.state.phase == "DRAINING":
            self.drained()
        assert self.state.phase == "WAITING_FOR_SLICES"
        self.poll(healthy, at=max(self.now, self.state.backoff_until))
        self.send(events.Resumed(self.attempt, 0, work_left))
        assert self.state.phase == "RUNNING"
        return self

    def fault(self, kind, healthy=None):
        return self.send(events.Faulted(self.attempt, Trigger(kind), healthy=healthy and frozenset(healthy)))

    def commit(self, step):
        return self.send(events.Committed(self.attempt, step))

    def write_fails(self, kind="transient"):
        return self.send(events.WriteFailed(Trigger(kind)))

    def stored(self, step):
        return self.send(events.Stored(step))

    def data_ends(self, step):
        return self.send(events.DataEnded(self.attempt, step))

    def finish(self):
        return self.send(events.Finished(self.attempt))

    def drained(self):
        return self.send(events.Drained(self.attempt, saved=self.state.live))

    def notice(self, *slices):
        return self.send(events.Noticed(frozenset(slices)))

    def signal(self, name="SIGTERM"):
        return self.send(events.Signalled(name))

    def tick(self):
        """Jumps to the machine's next deadline."""
        self.now = max(self.now, self.state.next_deadline)
        return self.send(events.Tick())

    def call_again(self, work_left=True):
        """Starts a new process on the same run directory."""
        last, self.state = self.state, MachineState()
        return self.send(
            events.Started(len(ALL), last.budget, last.ending and last.ending.outcome, last.live, work_left)
        )
