"""Carries out orders on the caller's own thread, where the user's code expects to run."""

import functools
import threading
from abc import ABC, abstractmethod

from elastic_fsm.machine.actions import Abort, Close, Resume, Run, Save
from elastic_fsm.runtime.commands import Command, CommandQueue
from elastic_fsm.runtime.interrupter import Interrupted, Interrupter


class CommandLoop(ABC):
    def __init__(self, commands: CommandQueue) -> None:
        self.interrupter = Interrupter()
        self.command: Command | None = None
        self.stopped = threading.Event()
        self._commands = commands
        self._cancelled = 0  # the newest attempt whose remaining orders are void

    @property
    @abstractmethod
    def step(self) -> int: ...

    @property
    @abstractmethod
    def step_seconds(self) -> float: ...

    def cancel(self, attempt: int) -> None:
        self._cancelled = attempt

    def run_until_closed(self) -> None:
        while not isinstance(command := self._commands.get(), Close):
            self.command = command
            if isinstance(command, Abort) or command.attempt > self._cancelled:
                self._execute_interruptibly(command)

    def _execute_interruptibly(self, command: Resume | Run | Save | Abort) -> None:
        try:
            self.interrupter.run(command, functools.partial(self._execute, command))
        except Interrupted:
            if self.interrupter.target is not command:  # it is for a call that this one lies within
                raise
            self._drop_attempt()
        except BaseException as error:
            self._report_error(command, error)

    def _drop_attempt(self) -> None:  # noqa: B027 (not all have something to let go of)
        pass

    @abstractmethod
    def _execute(self, command: Resume | Run | Save | Abort) -> None: ...

    @abstractmethod
    def _report_error(self, command: Command, error: BaseException) -> None: ...
