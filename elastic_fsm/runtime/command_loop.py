"""Executes the driver's commands on the caller's own thread, where the user's code expects to run."""

import functools
import threading
from abc import ABC, abstractmethod

from elastic_fsm.machine.actions import Abort, Close, Resume, Run, Save
from elastic_fsm.runtime.commands import Command, CommandQueue
from elastic_fsm.runtime.interrupter import Interrupted, Interrupter


class CommandLoop(ABC):
    """Takes commands off the queue one at a time, and executes each so that another thread can interrupt it.

    A subclass says what each command does. Create it on the thread that will call `run_until_closed`.
    """

    def __init__(self, commands: CommandQueue) -> None:
        self.interrupter = Interrupter()
        self.command: Command | None = None  # the one being executed, or the last one
        self.stopped = threading.Event()  # the subclass sets it once the user's code has returned
        self._commands = commands
        self._cancelled_attempt = 0  # queued commands of this attempt and earlier ones are skipped

    @property
    @abstractmethod
    def step(self) -> int:
        """The number of steps completed. Other threads read it."""

    @property
    @abstractmethod
    def step_seconds(self) -> float:
        """How long a step has recently taken, which sets how long a last step may take to finish."""

    def cancel(self, attempt: int) -> None:
        """Makes the loop skip this attempt's queued commands, except `Abort`. Any thread may call it."""
        self._cancelled_attempt = attempt

    def checkpoint_now(self) -> None:  # noqa: B027 (optional: some loops write their own checkpoints)
        """Has a checkpoint written after the step that is under way. Any thread may call it."""

    def run_until_closed(self) -> None:
        """Executes commands until `Close` arrives."""
        while self.run_next_command():
            pass

    def run_next_command(self) -> bool:
        """Waits for one, and executes it. Returns False if it is `Close`."""
        if isinstance(command := self._commands.get(), Close):
            return False
        self.command = command
        if isinstance(command, Abort) or command.attempt > self._cancelled_attempt:
            self._execute_interruptibly(command)
        return True

    def _execute_interruptibly(self, command: Resume | Run | Save | Abort) -> None:
        try:
            self.interrupter.run(command, functools.partial(self._execute, command))
        except Interrupted:
            if self.interrupter.target is not command:  # calls are nested, and it is meant for an outer one
                raise
            self._drop_attempt()
        except BaseException as error:
            self._report_error(command, error)

    def _drop_attempt(self) -> None:  # noqa: B027 (optional: some loops hold nothing for an attempt)
        """Frees whatever the current attempt holds, after one of its commands was interrupted."""

    @abstractmethod
    def _execute(self, command: Resume | Run | Save | Abort) -> None:
        """Does what the command says, and posts the event that answers it."""

    @abstractmethod
    def _report_error(self, command: Command, error: BaseException) -> None:
        """Posts a `Faulted` event for an error that `_execute` raised."""
