"""Measures the simulator's costs from a real run's journal."""

from statistics import fmean
from typing import NamedTuple

from elastic_fsm.machine import events
from elastic_fsm.policy.vocabulary import State
from elastic_fsm.report.slow_hosts import SlowHostLog
from elastic_fsm.report.snapshot_survival import SurvivalMeasurer
from elastic_fsm.report.verdicts import is_in_trial
from elastic_fsm.runtime.journal import Entry
from elastic_fsm.sim.costs import Costs, ReturnDetection


class _AttemptStart(NamedTuple):
    resume_time: float
    first_step_time: float


class _Stepping(NamedTuple):
    """The time spent in steps between two commits."""

    seconds: float
    start: float
    end: float


class CostMeasurer:
    """Collects samples of each cost. It reports their means, because goodput depends on their sums."""

    def __init__(self, slow_hosts: SlowHostLog) -> None:
        self._slow_hosts = slow_hosts
        self._steppings: list[_Stepping] = []
        self._steps = 0
        self._stepping_time = 0.0
        self._save_times: list[float] = []
        self._clean_up_times: list[float] = []
        self._cold_starts: list[_AttemptStart] = []  # each launch's first attempt
        self._recoveries: list[_AttemptStart] = []  # its later attempts
        self._is_cold = True
        self._has_restarted = False
        self._state_since = 0.0
        self._resume_time = 0.0
        self._supervised = False
        self._writes = _WriteTimer()
        self._survival = SurvivalMeasurer()

    @property
    def step_time(self) -> float | None:
        return self._stepping_time / self._steps if self._steps else None

    def add_steps_and_save(self, steps: int, stepping_time: float, start: float, end: float) -> None:
        """Records the steps between two commits. For the rest of that time, the second commit paused the loop."""
        self._steps += max(0, steps)
        self._stepping_time += stepping_time
        self._steppings.append(_Stepping(stepping_time, start, end))
        self._save_times.append(end - start - stepping_time)

    def add(self, entry: Entry) -> None:
        event = entry.input
        time_in_state = max(0.0, event.time - self._state_since)
        self._writes.add(entry)
        self._survival.add(entry)
        self._has_restarted = entry.budget.attempt > 1
        match event:
            case events.Started():
                self._supervised = bool(event.supervised)
                self._is_cold = True
            case events.Resumed():
                self._resume_time = time_in_state
            case events.Stepped() if not is_in_trial(entry):  # a trial compiles for a size that the job does not have
                samples = self._cold_starts if self._is_cold else self._recoveries
                samples.append(_AttemptStart(self._resume_time, time_in_state))
                self._is_cold = False
            case events.Drained(saved=False):
                self._clean_up_times.append(time_in_state)
        is_saving = entry.state is State.DRAINING and entry.slices  # the first step may still be under way
        if "to" in entry.line and not is_saving:
            self._state_since = event.time

    def costs(self) -> Costs | None:
        """None until a save has followed an attempt's second step."""
        if not self.step_time or not self._cold_starts:
            return None
        step = self.step_time - self._slow_time() / self._steps  # a trace has the slow hosts, so costs must not too
        first = self._cold_starts[0]
        recoveries = self._recoveries or [first]
        compile_time = max(0.0, fmean(start.first_step_time for start in recoveries) - step)
        restart = fmean(self._clean_up_times or [0.0])
        save = fmean(self._save_times)
        return Costs(
            step=step,
            snapshot=save,
            save=save,
            write=fmean(self._writes.samples or [0.0]),
            restore=fmean(start.resume_time for start in recoveries),
            restart=restart,
            compile=compile_time,
            cold_start=max(0.0, first.resume_time + first.first_step_time - step - compile_time - restart),
            snapshot_survives=self._survival.verdict(),
            returns=ReturnDetection.ANNOUNCED if self._supervised else ReturnDetection.POLLED,
        )

    def _slow_time(self) -> float:
        return sum(each.seconds * self._slow_hosts.share_lost(each.start, each.end) for each in self._steppings)

    def assumptions(self) -> list[str]:
        """A sentence for each cost that the run gave no chance to measure."""
        why = "no restart of this run could be timed" if self._has_restarted else "the run never restarted"
        unmeasured = {
            f"{why}, so restore and compile are taken from its start-up": not self._recoveries,
            "the run wrote no checkpoint, so write is taken to be 0s": not self._writes.samples,
        }
        return [assumption for assumption, applies in unmeasured.items() if applies]


class _WriteTimer:
    """Times checkpoint writes. The journal records when a write ends, but not when it began.

    A scheduled write begins at its commit, or when the write before it ends. But a snapshot may also be written long
    after its commit: when the run ends after a wait for slices, after a restart, or when a failed write is repeated.
    Such a write is timed from the decision before it. That is only an estimate, since the write may have been under
    way by then, so it is used only if the run has no scheduled write to go by.
    """

    def __init__(self) -> None:
        self._measured: list[float] = []
        self._estimated: list[float] = []
        self._commit_times: dict[int, float] = {}  # by step, for the commits since the last decision
        self._decided_at = 0.0
        self._stored_at = 0.0

    @property
    def samples(self) -> list[float]:
        return self._measured or self._estimated

    def add(self, entry: Entry) -> None:
        event = entry.input
        if isinstance(event, events.Committed):
            self._commit_times[event.step] = event.time
        elif isinstance(event, events.Stored):
            if entry.state is State.RESUMING and event.step not in self._commit_times:  # it may only have been found
                return
            samples = self._measured if event.step in self._commit_times else self._estimated
            began = max(self._commit_times.get(event.step, self._decided_at), self._stored_at)
            samples.append(max(0.0, event.time - began))
            self._stored_at = event.time
        elif "to" in entry.line or isinstance(event, events.Started | events.Tick):  # a `Tick` repeats a failed write
            self._commit_times.clear()
            self._decided_at = event.time
