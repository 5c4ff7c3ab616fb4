"""Carries out the state machine's actions when it shares a process with the training loop."""

import threading
from collections.abc import Callable
from typing import Protocol

from elastic_fsm.machine import events, timing
from elastic_fsm.machine.actions import Abort, Action, Close, Discard, Poll, Save, SaveNow, Write
from elastic_fsm.machine.state import Decision
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.runtime.command_loop import CommandLoop
from elastic_fsm.runtime.commands import CommandQueue
from elastic_fsm.runtime.event_queue import EventSink
from elastic_fsm.runtime.probe_runner import ProbeRunner


class CheckpointFlusher(Protocol):
    """Gets the newest snapshot onto disk, without the training thread's help."""

    def begin_write(self) -> None: ...
    def write_again(self) -> None: ...
    def discard_after(self, step: int) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


class _NoCheckpoints:
    """Takes the flusher's place for a function that writes its own checkpoints."""

    def begin_write(self) -> None:
        pass

    def discard_after(self, step: int) -> None:
        pass

    write_again = flush = close = begin_write


class InProcessExecutor:
    """Queues the driver's actions as commands for the training thread, and interrupts that thread if it is late.

    No method blocks the driver: whatever has to wait runs on a timer or a thread of its own.
    """

    def __init__(
        self,
        command_loop: CommandLoop,
        commands: CommandQueue,
        event_queue: EventSink,
        probe_runner: ProbeRunner,
        flusher: CheckpointFlusher | None = None,
        can_retry: bool = True,
    ) -> None:
        """Without `can_retry`, only a new process can go on after an `Abort`, and the answer to one is `Stranded`."""
        self._can_retry = can_retry
        self._command_loop = command_loop
        self._commands = commands
        self._event_queue = event_queue
        self._probe_runner = probe_runner
        self._flusher = flusher or _NoCheckpoints()
        self._hung = False  # the last decision was about a hang, so the step will not end by itself
        self._saving = False  # the last command was a `Save`
        self._timer: threading.Timer | None = None  # the one pending interrupt or fallback write

    @property
    def step(self) -> int:
        return self._command_loop.step

    def carry_out(self, action: Action, time_left: float) -> None:
        """Starts the action. `time_left` is the seconds until the state machine's current timeout."""
        if not isinstance(action, Decision | Poll | Write | SaveNow | Discard):
            self._saving = isinstance(action, Save)
        match action:
            case Decision():
                self._hung = action.trigger is Trigger.HANG
                if action.trigger is Trigger.TERMINATE and self._saving:
                    self._plan_fallback_write(time_left)
            case Poll():
                self._probe_runner.start_poll(action)
            case Write():
                self._flusher.write_again()
            case SaveNow(is_stepping=True):
                self._command_loop.checkpoint_now()
            case SaveNow():
                self._flusher.begin_write()
            case Discard():
                self._flusher.discard_after(action.after)
            case Abort() if not self._can_retry:
                self._event_queue.post(events.Stranded(action.attempt))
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
        """Releases the training thread after the driver has stopped, even if the driver never sent `Close`."""
        self._cancel_timer()
        self._commands.put(Close(0, salvage=False, timeout=0))
        self._flusher.close()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _plan_fallback_write(self, time_left: float) -> None:
        """If the step is slow to finish, writes the previous snapshot while there is still time to."""
        self._after(timing.fallback_write_delay(time_left), self._flusher.begin_write)

    def _stop_attempt(self, attempt: int, time_left: float) -> None:
        """Interrupts the attempt: at once if it hangs, else after a grace period."""
        self._command_loop.cancel(attempt)
        self._interrupt_after(timing.interrupt_delay(self._hung, time_left), attempt)

    def _close(self, close: Close, time_left: float) -> None:
        """Ends the training thread's work. With `close.salvage`, lets it finish its step and take a last snapshot."""
        timeout = min(close.timeout, time_left)
        if close.salvage and not self._hung:
            delay = timing.salvage_interrupt_delay(self._command_loop.step_seconds, timeout)
            self._interrupt_after(delay, close.attempt, unless=Save)
            self._commands.put(Save(close.attempt, to_disk=False))
        else:
            self._stop_attempt(close.attempt, timeout)
        self._commands.put(close)
        if time_left > 0:
            arguments = (close.salvage, timeout)
            threading.Thread(target=self._finish_closing, args=arguments, name="elastic-fsm close", daemon=True).start()

    def _finish_closing(self, salvage: bool, timeout: float) -> None:
        """Waits for the training thread to stop, writes the newest snapshot to disk, and posts `Closed`."""
        if not salvage:
            self._flusher.begin_write()
        self._command_loop.stopped.wait(min(timeout, threading.TIMEOUT_MAX))
        self._flusher.flush()
        self._event_queue.post(events.Closed())

    def _interrupt_after(self, seconds: float, attempt: int, unless: type = Abort) -> None:
        """After `seconds`, interrupts this attempt's current command, unless that is of the type `unless`."""

        def interrupt() -> None:
            command = self._command_loop.command
            if command and command.attempt <= attempt and not isinstance(command, unless):
                self._command_loop.interrupter.interrupt(command)

        self._after(seconds, interrupt)

    def _after(self, seconds: float, work: Callable[[], None]) -> None:
        """Calls `work` after `seconds`, in place of whatever was scheduled before."""
        self._cancel_timer()
        if seconds != NEVER:
            self._timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), work)
            self._timer.name, self._timer.daemon = "elastic-fsm timer", True
            self._timer.start()
