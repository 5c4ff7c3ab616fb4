"""Works out where a real run's time went from its journal, in the same parts as the simulator."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from elastic_fsm.machine import events
from elastic_fsm.policy.vocabulary import Outcome, State
from elastic_fsm.report.costs import CostMeasurer
from elastic_fsm.report.new_nan import first_checkpoint_with_nan
from elastic_fsm.report.slow_hosts import SlowHostLog
from elastic_fsm.report.verdicts import is_in_trial, newest_usable_step
from elastic_fsm.runtime.journal import Entry
from elastic_fsm.runtime.status_file import CRASHED, RUNNING
from elastic_fsm.sim.results import BreakdownPart, GoodputResult, TimelineSpan
from elastic_fsm.sim.time_accounting import TimeLedger, to_microseconds, to_seconds

_UNSAVED = 2**63  # stands for the step of the work since the last commit; no real step is as high


@dataclass(frozen=True)
class _Milestone:
    """The newest of an attempt's start, first step and commits. The time before it has been sorted into parts."""

    time: float
    step: int
    stepping_time: float | None = None  # the loop's own clock, which stops during a save; None if not recorded
    is_last_save: bool = False  # a commit that was made after the attempt had been told to stop


class _CommittedWork(NamedTuple):
    """The stepping between one commit and the milestone before it."""

    step: int
    start: float = 0.0
    end: float = 0.0
    microseconds: int = 0
    slices: int = 0


class RunBreakdown:
    """Reads a journal's lines in order, and assigns the time between them to the parts of the breakdown.

    Time in RUNNING goes to goodput at first. It moves to another part when a later line shows that it was spent on
    compiling or saving. Whatever is left in goodput but is in no surviving commit becomes lost work, and so
    does the time that slow workers added to the rest.
    """

    def __init__(self, first: Entry) -> None:
        self.last = first
        self.slow_hosts = SlowHostLog(first)
        self.cost_measurer = CostMeasurer(self.slow_hosts)
        self.new_nan: events.Stored | None = None  # the first checkpoint with NaN, while the run stands on it
        self.slow_seconds = 0.0  # that slow workers added to the kept steps, as of the last `result`
        self._origin = first.input.time
        self._ledger = TimeLedger(1)
        self._timeline: list[TimelineSpan] = []
        self._now = 0.0
        self._active_slices = 0
        self._retries = 0
        self._milestone: _Milestone | None = None  # None between attempts
        self._first_step_time = 0.0  # with compilation; kept until a commit shows how long a normal step takes
        self._commits = [_CommittedWork(0)]
        self._finished = False  # the attempt has done the last step
        self._has_own_loop = False  # a `with_policy` function, which reports only the steps that it has saved
        self._ending: tuple[float, str] | None = None  # when and why
        self._policy = ""

    def add(self, entry: Entry) -> None:
        event = entry.input
        if isinstance(event, events.Started):
            self._begin_launch(entry, event)
        self._now = max(self._now, event.time - self._origin)
        self._retries += max(0, entry.budget.total_retries - self.last.budget.total_retries)
        self.cost_measurer.add(entry)
        self.slow_hosts.add(entry)
        self.new_nan = first_checkpoint_with_nan(self.new_nan, entry)
        match event:
            case events.Stepped() if self._milestone and is_in_trial(entry):  # all of it stays to become lost work
                self._milestone = _Milestone(self._now, event.step, event.seconds)
            case events.Stepped() if self._milestone:
                self._first_step_time = self._now - self._milestone.time
                self._reassign_since(self._milestone, _starting_part(entry))
                self._milestone = _Milestone(self._now, event.step, event.seconds)
            case events.Committed() if self._milestone:
                self._commit(self._milestone, entry, event)
            case events.Resumed():
                self._finished = False
                while self._commits[-1].step > event.step:
                    self._commits.pop()
            case events.Finished():
                self._finished = True
        if "to" in entry.line or isinstance(event, events.Started | events.Closed):
            self._change_state(entry)
        self.last = entry

    def result(self, now: float | None) -> GoodputResult:
        """The breakdown so far. `now` is the Unix time if the run is live, and None otherwise."""
        outcome = self.last.outcome or (CRASHED if now is None else RUNNING)
        end = max(self._now, now - self._origin) if now and outcome == RUNNING else self._now
        stopped_short = outcome not in (RUNNING, Outcome.COMPLETED)
        kept = 0
        self.slow_seconds = 0.0
        for work in self._kept_work(end, stopped_short):
            slow = round(work.microseconds * self.slow_hosts.share_lost(work.start, work.end))
            kept += (work.microseconds - slow) * work.slices
            self.slow_seconds += to_seconds(slow)
        ended_at, reason = self._ending or (self._now, "the journal records no ending")
        return GoodputResult(
            policy=self._policy,
            outcome=outcome,
            slices=self._ledger.slices,
            duration=end,
            shares=self._ledger.shares(end, kept),
            attempts=self.last.budget.attempt,
            retries=self._retries,
            ended_at=ended_at if stopped_short else None,
            reason=reason if stopped_short else "",
            timeline=self._timeline,
        )

    def _kept_work(self, end: float, stopped_short: bool) -> list[_CommittedWork]:
        """The work that has not been lost, and that the run will not have to go back on."""
        last_step = newest_usable_step(self.last, self.last.budget.stored_step if stopped_short else _UNSAVED)
        if self.new_nan:
            last_step = min(last_step, self.new_nan.step_without_nan)
        works = list(self._commits)
        if since := self._milestone:
            elapsed = to_microseconds(end) - to_microseconds(since.time)
            works.append(_CommittedWork(_UNSAVED, since.time, end, elapsed, self._active_slices))
        return [work for work in works if work.step <= last_step]

    def _begin_launch(self, entry: Entry, event: events.Started) -> None:
        if self._timeline and not isinstance(self.last.input, events.Closed):
            # The last process died at an unknown time, so the run counts as stopped from its last line.
            self._timeline.append(TimelineSpan(self._now, None, 0))
            self._ledger.switch_to(BreakdownPart.STOPPED, 0, self._now)
        self._ledger.switch_to(BreakdownPart.STOPPED, 0, max(self._now, event.time - self._origin))
        self._ledger.slices = max(1, event.total_slices)
        self._milestone = None
        self._ending = None
        self._policy = PurePath(str(entry.line.get("policy_file", "its policy"))).name

    def _commit(self, since: _Milestone, entry: Entry, event: events.Committed) -> None:
        """Splits the time since the last milestone into stepping and saving."""
        self._has_own_loop = event.seconds is None
        elapsed = self._now - since.time
        stepping = elapsed
        if event.seconds is not None and since.stepping_time is not None:
            stepping = min(elapsed, max(0.0, event.seconds - since.stepping_time))
            self.cost_measurer.add_steps_and_save(event.step - since.step, stepping, start=since.time, end=self._now)
        total = to_microseconds(self._now) - to_microseconds(since.time)
        work = min(to_microseconds(stepping), total)
        self._ledger.reassign((total - work) * self._active_slices, BreakdownPart.SAVING)
        if step_time := self.cost_measurer.step_time:
            # The first step also did a normal step's work. One microsecond less keeps rounding from going negative.
            useful = max(0, to_microseconds(min(self._first_step_time, step_time)) - 1)
            self._ledger.reassign(-useful * self._active_slices, _starting_part(entry))
            self._first_step_time = 0.0
            work += useful
        self._commits.append(_CommittedWork(event.step, since.time, self._now, work, self._active_slices))
        is_last_save = entry.state is not State.RUNNING
        self._milestone = _Milestone(self._now, event.step, event.seconds, is_last_save)

    def _change_state(self, entry: Entry) -> None:
        if entry.outcome and not self._ending:
            self._ending = self._now, f"at step {entry.step}: {self._ending_message(entry)}"
        if self._milestone and _attempt_goes_on(entry):
            self._timeline.append(TimelineSpan(self._now, entry.state, self._active_slices))
            return
        if self._milestone:
            self._end_attempt(self._milestone, entry)
        self._active_slices = len(entry.slices) or self._active_slices
        self._milestone = _Milestone(self._now, entry.step) if entry.state is State.RUNNING else None
        self._first_step_time = 0.0
        self._ledger.switch_to(_part_of_state(entry), self._active_slices, self._now)
        self._ledger.slices = max(self._ledger.slices, self._active_slices)  # in case the launch's first line is lost
        shown = None if isinstance(entry.input, events.Closed) else entry.state
        self._timeline.append(TimelineSpan(self._now, shown, len(entry.slices)))

    def _end_attempt(self, since: _Milestone, entry: Entry) -> None:
        """Sorts the attempt's time since its last milestone. Time that is not moved here becomes lost work."""
        if is_in_trial(self.last):
            return
        if _obeyed_save(entry):
            was_saving = self._has_saved(since)
        else:
            was_saving = since.is_last_save and isinstance(entry.input, events.Closed)
        was_in_first_step = since.stepping_time is None and entry.step == since.step and not self._has_own_loop
        if was_saving and self._commits[-1].step >= entry.step:
            self._reassign_since(since, BreakdownPart.SAVING)
        elif was_in_first_step and not _obeyed_save(entry):
            self._reassign_since(since, _starting_part(self.last))

    def _has_saved(self, since: _Milestone) -> bool:
        """Whether an attempt that obeyed an order to save really saved its steps.

        Our own loop, which times its steps, always does. A `with_policy` function may return without saving.
        """
        return since.stepping_time is not None or since.is_last_save or self._finished

    def _ending_message(self, entry: Entry) -> str:
        message = str(entry.line.get("message"))
        if self._milestone and _obeyed_save(entry) and not self._has_saved(self._milestone):
            return f"the attempt stopped with no new save; {message.partition('; ')[2]}"
        return message

    def _reassign_since(self, since: _Milestone, part: BreakdownPart) -> None:
        elapsed = to_microseconds(self._now) - to_microseconds(since.time)
        self._ledger.reassign(elapsed * self._active_slices, part)


def _obeyed_save(entry: Entry) -> bool:
    """Whether this line is the attempt's answer to an order to save and stop."""
    return isinstance(entry.input, events.Drained) and entry.input.saved


def _attempt_goes_on(entry: Entry) -> bool:
    """Whether the attempt may still step or save after this change of state, as in a drain or at an ending."""
    if _obeyed_save(entry) or isinstance(entry.input, events.Closed) or entry.state is State.RESUMING:
        return False
    return bool(entry.slices or entry.outcome)


def _starting_part(entry: Entry) -> BreakdownPart:
    return BreakdownPart.START_UP if entry.budget.attempt <= 1 else BreakdownPart.RESTARTING


def _part_of_state(entry: Entry) -> BreakdownPart:
    """The part that the time after this line goes to."""
    if entry.outcome:
        return BreakdownPart.STOPPED
    match entry.state:
        case State.RESUMING:
            return BreakdownPart.START_UP if entry.budget.attempt <= 1 else BreakdownPart.RESTORING
        case State.RUNNING:
            return BreakdownPart.GOODPUT
        case State.DRAINING:
            return BreakdownPart.RESTARTING
    return BreakdownPart.WAITING
