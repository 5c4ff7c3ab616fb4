"""One call of a function that keeps its own loop. Each attempt that the machine starts runs it from its top."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Abort, Resume, Run, Save
from elastic_fsm.machine.observation import CTRL_C
from elastic_fsm.machine.state import MachineState
from elastic_fsm.machine.values import replace
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Outcome, Trigger
from elastic_fsm.runtime import journal, signals
from elastic_fsm.runtime.command_loop import CommandLoop
from elastic_fsm.runtime.commands import Command, CommandQueue
from elastic_fsm.runtime.driver import Driver, EventQueue
from elastic_fsm.runtime.driver_thread import DriverThread
from elastic_fsm.runtime.executor import InProcessExecutor
from elastic_fsm.runtime.faults import describe_fault
from elastic_fsm.runtime.listeners import ListenerDispatcher
from elastic_fsm.runtime.probe_runner import ProbeRunner


class ScaleUpSignalError(Exception):
    """Raise it from a decorated function to leave the attempt, and start the next on more slices."""


@dataclass(frozen=True)
class AttemptCallbacks:
    """The caller's side of an attempt."""

    probe: Callable[[Collection[int]], frozenset[int]]  # given the busy slices, names the healthy ones
    begin: Callable[[tuple[int, ...]], object]
    run: Callable[[], Any] = lambda: None
    after_event: Callable[[int, Any], bool] = lambda attempt, error: True  # says whether a retry is wanted
    may_be_a_loss: Callable[[BaseException], bool] | None = None  # if given, no other error is retried in doubt


_NO_WORK = AttemptCallbacks(probe=frozenset, begin=lambda slices: None)


class FunctionCall(CommandLoop):
    def __init__(self, policy: Policy, total: int, work: AttemptCallbacks) -> None:
        super().__init__(CommandQueue())
        self._policy, self._total, self._work, self._event_queue = policy, total, work, EventQueue()
        self._probe_runner = ProbeRunner(policy, self._probe, self._event_queue)
        self._attempt = self._step = 0
        self._active = frozenset[int]()
        self._listens = self._told_to_stop = False
        self._result: list[Any] = []
        self._error: BaseException | None = None

    @property
    def step(self) -> int:
        return self._step

    @property
    def step_seconds(self) -> float:
        return NEVER  # so the function has all the time to save in that the policy allows

    def run(self, explain: Callable[[MachineState, BaseException], BaseException]) -> Any:
        """With no journal, and no signal handler of ours."""
        driver = Driver(self._policy, self._event_queue, ListenerDispatcher(()), None)
        if error := self._serve(driver, events.Started(self._total)):
            raise explain(driver.state, error) if driver.state.ending else error
        return self._result.pop()

    def run_in(self, run_dir: Path | None) -> Any:
        with contextlib.ExitStack() as stack:
            history, journal_writer = (
                stack.enter_context(journal.open_run_dir(run_dir)) if run_dir else (journal.History(), None)
            )
            self._step, work_left = history.stored_step, history.outcome is not Outcome.COMPLETED
            stack.enter_context(signals.report_signals((*self._policy.preemption.signals, CTRL_C), self._on_signal))
            stack.enter_context(self.interrupter.installed())
            started = events.Started(self._total, history.budget, history.outcome, history.mid_attempt, work_left)
            if error := self._serve(
                Driver(self._policy, self._event_queue, ListenerDispatcher(()), journal_writer), started
            ):
                raise error
            return self._result.pop()

    def report_progress(self, step: int) -> None:
        self._step = step
        self._event_queue.post(events.Committed(self._attempt, step))
        self._event_queue.deliver(events.Stored(step))

    def should_stop(self) -> bool:
        self._listens = True
        self._told_to_stop |= self._commands.pending
        return self._told_to_stop

    def _serve(self, driver: Driver, started: events.Started) -> BaseException | None:
        driver_thread = DriverThread(
            self._policy, driver, InProcessExecutor(self, self._commands, self._event_queue, self._probe_runner), self
        )
        driver_thread.start(started)
        try:
            self.run_until_closed()
        except BaseException as error:  # Ctrl-C while waiting, where it is not handled
            self._event_queue.post(replace(describe_fault(self._policy, error, None), kind=Trigger.FATAL), error)
            raise
        finally:
            self.stopped.set()
            driver_thread.join()
            # This object lies in a cycle, and must not keep the caller's arrays until that is collected.
            self._work, self._error = _NO_WORK, None
        return driver_thread.error

    def _execute(self, command: Resume | Run | Save | Abort) -> None:
        match command:
            case Resume():
                self._attempt, self._active, self._told_to_stop = command.attempt, frozenset(command.slices), False
                self._error = None
                self._work.begin(command.slices)
                self._event_queue.post(events.Resumed(command.attempt, self._step))
            case Run():
                self._run(command.attempt)
            case Save() if not self._commands.pending:  # else the machine waits for the answer to a later order
                self._event_queue.post(events.Drained(command.attempt, saved=True))
            case Abort():
                wanted = self._work.after_event(command.attempt, self._error)
                self._event_queue.post(events.Drained(command.attempt, saved=False, retry_refused=not wanted))

    def _run(self, attempt: int) -> None:
        try:
            self._result[:] = [self._work.run()]
        except Exception as error:
            if not (self._told_to_stop and _asks_to_grow(error)):
                raise
        if self._told_to_stop:
            self._result[:] = [None]
        else:
            self._event_queue.post(events.Committed(attempt, self._step))  # the work since the last report counts too
            self._event_queue.deliver(events.Finished(attempt))

    def _report_error(self, command: Command, error: BaseException) -> None:
        self._error, fault = error, describe_fault(self._policy, error, command.attempt)
        may_be_a_loss = self._work.may_be_a_loss
        if isinstance(command, Abort) or not isinstance(error, Exception):
            fault = replace(fault, attempt=None, kind=Trigger.FATAL)
        elif _asks_to_grow(error):
            fault = replace(fault, kind=Trigger.TRANSIENT, rule="scale-up")
        elif fault.kind is Trigger.UNKNOWN or (fault.kind is Trigger.TRANSIENT and may_be_a_loss):
            healthy = self._probe_runner.probe_now()
            is_bug = may_be_a_loss and not may_be_a_loss(error) and self._active <= (healthy or frozenset())
            fault = replace(fault, kind=Trigger.FATAL if is_bug else Trigger.UNKNOWN, healthy=healthy)
        self._event_queue.post(fault, error)

    def _probe(self, busy: Collection[int]) -> frozenset[int]:
        healthy = self._work.probe(busy)
        # A function that has never asked whether to stop would not stop to grow.
        return healthy.intersection(busy) if busy and not self._listens else healthy

    def _on_signal(self, name: str) -> None:
        self._event_queue.post(events.Signalled(name))


def _asks_to_grow(error: BaseException) -> bool:
    """By name, for a module that still imports pathwaysutils' own class."""
    return any(kind.__name__ == ScaleUpSignalError.__name__ for kind in type(error).__mro__)
