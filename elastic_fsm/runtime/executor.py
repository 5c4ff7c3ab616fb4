"""Carries out the machine's actions in one process, without ever blocking the driver."""

import threading
from collections.abc import Callable
from typing import Protocol

from elastic_fsm.machine import events, schedule
from elastic_fsm.machine.actions import Abort, Action, Close, Poll, Save
from elastic_fsm.machine.state import Decision
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.runtime.command_loop import CommandLoop
from elastic_fsm.runtime.commands import CommandQueue
from elastic_fsm.runtime.driver import EventSink
from elastic_fsm.runtime.probe_runner import ProbeRunner

GRACE_PERIOD_SECONDS = 1.0
"""How long a step may take to end by itself before an exception is thrown into it."""


class CheckpointFlusher(Protocol):
    """Gets the newest snapshot onto disk."""

    def begin_write(self) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


class _NoCheckpoints:
    """For a function that keeps its own checkpoints."""

    def begin_write(self) -> None:
        pass

    flush = close = begin_write


class InProcessExecutor:
    def __init__(
        self,
        command_loop: CommandLoop,
        commands: CommandQueue,
        event_queue: EventSink,
        probe_runner: ProbeRunner,
        snapshot_store: CheckpointFlusher | None = None,
    ) -> None:
        self._command_loop, self._commands, self._event_queue, self._probe_runner = (
            command_loop,
            commands,
            event_queue,
            probe_runner,
        )
        self._snapshot_store = snapshot_store or _NoCheckpoints()
        self._hung = self._saving = False
        self._timer: threading.Timer | None = None

    @property
    def step(self) -> int:
        return self._command_loop.step

    def carry_out(self, action: Action, time_left: float) -> None:
        if not isinstance(action, Decision | Poll):
            self._saving = isinstance(action, Save)
        match action:
            case Decision():
                self._hung = action.trigger is Trigger.HANG
                if action.trigger is Trigger.TERMINATE and self._saving:
                    self._plan_fallback_write(time_left)
            case Poll():
                self._probe_runner.start_poll(action)
            case Abort():
                self._stop_attempt(action.attempt, time_left)
                self._commands.put(action)
            case Close():
                self._close(action, time_left)
            case Save(to_disk=True):
                self._plan_fallback_write(time_left)
                self._commands.put(action)
            case _:
                self._cancel_timer()
                self._commands.put(action)

    def stop(self) -> None:
        """The driver has stopped, perhaps with no `Close`."""
        self._cancel_timer()
        self._commands.put(Close(0, salvage=False, patience=0))
        self._snapshot_store.close()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _plan_fallback_write(self, time_left: float) -> None:
        self._after(schedule.fallback_write(time_left), self._snapshot_store.begin_write)

    def _stop_attempt(self, attempt: int, time_left: float) -> None:
        self._command_loop.cancel(attempt)
        self._interrupt_after(0 if self._hung else min(GRACE_PERIOD_SECONDS, time_left / 2), attempt)

    def _close(self, close: Close, time_left: float) -> None:
        timeout = min(close.patience, time_left)
        if close.salvage and not self._hung:
            grace_period = max(GRACE_PERIOD_SECONDS, 3 * self._command_loop.step_seconds)
            self._interrupt_after(min(grace_period, timeout / 2), close.attempt, spare=Save)
            self._commands.put(Save(close.attempt, to_disk=False))
        else:
            self._stop_attempt(close.attempt, timeout)
        self._commands.put(close)
        if time_left > 0:
            arguments = (close.salvage, timeout)
            threading.Thread(target=self._wind_up, args=arguments, name="elastic-fsm close", daemon=True).start()

    def _wind_up(self, salvage: bool, timeout: float) -> None:
        if not salvage:
            self._snapshot_store.begin_write()
        self._command_loop.stopped.wait(min(timeout, threading.TIMEOUT_MAX))
        self._snapshot_store.flush()
        self._event_queue.post(events.Closed())

    def _interrupt_after(self, seconds: float, attempt: int, spare: type = Abort) -> None:
        def interrupt() -> None:
            command = self._command_loop.command
            if command and command.attempt <= attempt and not isinstance(command, spare):
                self._command_loop.interrupter.interrupt(command)

        self._after(seconds, interrupt)

    def _after(self, seconds: float, work: Callable[[], None]) -> None:
        self._cancel_timer()
        if seconds != NEVER:
            self._timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), work)
            self._timer.name, self._timer.daemon = "elastic-fsm timer", True
            self._timer.start()
