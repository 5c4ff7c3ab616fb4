"""Runs a function that has its own training loop under the state machine. Each attempt calls it from the start."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elastic_fsm.control.server import ControlTarget, serving_requests
from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Abort, Resume, Run, Save
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.machine.observation import CTRL_C
from elastic_fsm.machine.state import MachineState
from elastic_fsm.policy.loader import override
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Outcome, Trigger
from elastic_fsm.runtime import signals
from elastic_fsm.runtime.command_loop import CommandLoop
from elastic_fsm.runtime.commands import Command, CommandQueue
from elastic_fsm.runtime.driver import Driver
from elastic_fsm.runtime.driver_thread import DriverThread
from elastic_fsm.runtime.error_to_event import describe_fault
from elastic_fsm.runtime.event_queue import EventQueue
from elastic_fsm.runtime.history import History, open_run_dir
from elastic_fsm.runtime.in_process_executor import InProcessExecutor
from elastic_fsm.runtime.logs import logging_in_background
from elastic_fsm.runtime.probe_runner import ProbeRunner
from elastic_fsm.training.status import publishing_status


class ScaleUpSignalError(Exception):
    """Raise it from a decorated function to end the attempt, and start the next one on more slices."""


@dataclass(frozen=True)
class AttemptCallbacks:
    """The functions through which `FunctionCall` prepares, runs and cleans up each attempt."""

    probe: Callable[[Collection[int]], frozenset[int]]  # given the busy slices, returns the healthy ones
    begin: Callable[[tuple[int, ...]], object]  # prepares an attempt on these slices
    run: Callable[[], Any] = lambda: None  # the user's function
    # Cleans up after a failed attempt, and returns whether to retry.
    after_event: Callable[[int, Any], bool] = lambda attempt, error: True
    # If given, an unclear error that it rejects is a bug, unless the probe finds that a slice is down.
    may_be_a_loss: Callable[[BaseException], bool] | None = None


_NO_CALLBACKS = AttemptCallbacks(probe=frozenset, begin=lambda slices: None)


class FunctionCall(CommandLoop):
    """One call of a decorated function, with all of its retries. `total` is the job's number of slices.

    The function saves and restores its own checkpoints, so `Save` only waits for it to return.
    """

    def __init__(self, policy: Policy, total: int, callbacks: AttemptCallbacks) -> None:
        super().__init__(CommandQueue())
        # The function has no `ctx.log`, so no readings could ever show one of its checkpoints to be good.
        self._policy = override(policy, {"numerics": {"watch": []}}, "with_policy") if policy.numerics.watch else policy
        self._total = total
        self._callbacks = callbacks
        self._event_queue = EventQueue()
        self._probe_runner = ProbeRunner(policy, self._probe, self._event_queue)
        self._attempt = 0
        self._step = 0
        self._active = frozenset[int]()
        self._checks_should_stop = False  # the function has called `should_stop` at least once
        self._told_to_stop = False  # `should_stop` has returned True in this attempt
        self._result: list[Any] = []  # a list, so that returning the result can also drop our reference to it
        self._error: BaseException | None = None

    @property
    def step(self) -> int:
        return self._step

    @property
    def step_seconds(self) -> float:
        return NEVER  # unknown, so the function gets as long to save as the policy allows

    def run(self, explain: Callable[[MachineState, BaseException], BaseException]) -> Any:
        """Returns the function's result. No journal is kept, and no signal handler is installed.

        If the run ends in an error, `explain` turns that into the exception to raise.
        """
        driver = Driver(self._policy)
        with logging_in_background():
            error = self._serve(driver, events.Started(self._total))
        if error:
            raise explain(driver.state, error) if driver.state.ending else error
        return self._result.pop()

    def run_in(self, run_dir: Path | None) -> Any:
        """Returns the function's result. Signals are handled, and a journal is kept in `run_dir` if it is given."""
        with logging_in_background(), contextlib.ExitStack() as stack:
            history = History()
            journal_writer = None
            if run_dir:
                history, journal_writer = stack.enter_context(open_run_dir(run_dir))
            self._step = history.stored_step
            work_left = history.outcome is not Outcome.COMPLETED
            stack.enter_context(signals.report_signals((*self._policy.preemption.signals, CTRL_C), self._on_signal))
            stack.enter_context(self.interrupter.installed())
            driver = Driver(self._policy, record=journal_writer.append if journal_writer else None)
            if run_dir:
                stack.enter_context(publishing_status(run_dir, driver, self, num_steps=None))
                target = ControlTarget(self._event_queue.post, self._obstacle, total_slices=self._total)
                stack.enter_context(serving_requests(run_dir, driver, target))
            if error := self._serve(driver, history.started(self._total, work_left)):
                raise error
            return self._result.pop()

    def report_progress(self, step: int) -> None:
        """Tells the state machine that the function has saved a checkpoint of this step."""
        self._step = step
        self._event_queue.post(events.Committed(self._attempt, step))
        self._event_queue.deliver(events.Stored(step))

    def should_stop(self) -> bool:
        """Whether the function should save and return now, because the state machine has another command for it."""
        self._checks_should_stop = True
        self._told_to_stop |= self._commands.pending
        return self._told_to_stop

    def _obstacle(self, kind: Trigger) -> str | None:
        """Why the function cannot be asked that by `elastic-fsm ctl`, if it cannot."""
        if kind is Trigger.CTL_CHECKPOINT:
            return "this function writes its own checkpoints, so it cannot be asked for one"
        if kind in (Trigger.CTL_RELOAD, Trigger.CTL_RESTART):
            return "for `with_policy`, only a supervisor can do that; stop this run, and launch it again"
        if kind in (Trigger.CTL_PAUSE, Trigger.CTL_DRAIN) and not self._checks_should_stop:
            return "this function has not called `should_stop`, so it cannot be asked to save and return"
        return None

    def _serve(self, driver: Driver, started: events.Started) -> BaseException | None:
        """Runs the driver on its thread and the commands on this one. Returns the error to raise, if any."""
        executor = InProcessExecutor(self, self._commands, self._event_queue, self._probe_runner)
        driver_thread = DriverThread(self._policy, driver, self._event_queue, executor, self)
        driver_thread.start(started)
        try:
            self.run_until_closed()
        except BaseException as error:  # Ctrl-C between commands, when no signal handler is installed
            self._event_queue.post(replace(describe_fault(self._policy, error, None), kind=Trigger.FATAL), error)
            raise
        finally:
            self.stopped.set()
            driver_thread.join()
            # This object is in a reference cycle, which must not keep the caller's arrays alive until it is collected.
            self._callbacks = _NO_CALLBACKS
            self._error = None
        return driver_thread.error

    def _execute(self, command: Resume | Run | Save | Abort) -> None:
        match command:
            case Resume():
                self._attempt = command.attempt
                self._active = frozenset(command.slices)
                self._told_to_stop = False
                self._error = None
                self._callbacks.begin(command.slices)
                self._event_queue.post(events.Resumed(command.attempt, self._step))
            case Run():
                self._run_function(command.attempt)
            case Save() if not self._commands.pending:  # else the machine is waiting for the answer to a later command
                self._event_queue.post(events.Drained(command.attempt, saved=True))
            case Abort():
                wanted = self._callbacks.after_event(command.attempt, self._error)
                self._event_queue.post(events.Drained(command.attempt, saved=False, retry_refused=not wanted))

    def _run_function(self, attempt: int) -> None:
        try:
            self._result[:] = [self._callbacks.run()]
        except Exception as error:
            if not (self._told_to_stop and asks_to_grow(error)):
                raise
        if self._told_to_stop:
            self._result[:] = [None]
        else:
            self._event_queue.post(events.Committed(attempt, self._step))  # the work since the last report counts too
            self._event_queue.deliver(events.Finished(attempt))

    def _report_error(self, command: Command, error: BaseException) -> None:
        self._error = error
        fault = describe_fault(self._policy, error, command.attempt)
        may_be_a_loss = self._callbacks.may_be_a_loss
        if isinstance(command, Abort) or not isinstance(error, Exception):
            fault = replace(fault, attempt=None, kind=Trigger.FATAL)
        elif asks_to_grow(error):
            fault = replace(fault, kind=Trigger.TRANSIENT, rule="scale-up")
        elif fault.kind is Trigger.UNKNOWN or (fault.kind is Trigger.TRANSIENT and may_be_a_loss):
            healthy = self._probe_runner.probe_now()
            is_bug = may_be_a_loss and not may_be_a_loss(error) and self._active <= (healthy or frozenset())
            fault = replace(fault, kind=Trigger.FATAL if is_bug else Trigger.UNKNOWN, healthy=healthy)
        self._event_queue.post(fault, error)

    def _probe(self, busy: Collection[int]) -> frozenset[int]:
        healthy = self._callbacks.probe(busy)
        # A function that never calls `should_stop` cannot be stopped for growth, so returning slices stay hidden.
        return healthy.intersection(busy) if busy and not self._checks_should_stop else healthy

    def _on_signal(self, name: str) -> None:
        self._event_queue.post(events.Signalled(name))


def asks_to_grow(error: BaseException) -> bool:
    """Whether this is a `ScaleUpSignalError`. It goes by name, so that pathwaysutils' own class counts too."""
    return any(kind.__name__ == ScaleUpSignalError.__name__ for kind in type(error).__mro__)
