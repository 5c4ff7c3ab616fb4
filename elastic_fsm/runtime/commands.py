"""The queue of commands from the driver to the thread that trains."""

import contextlib
import queue
from dataclasses import dataclass

from elastic_fsm.machine.actions import Abort, Close, Resume, Run, Save
from elastic_fsm.machine.timing import INTERRUPTIBLE_WAIT_SECONDS

Command = Resume | Run | Save | Abort | Close
"""Those of the state machine's actions that the training thread executes."""


@dataclass(slots=True)
class InterruptFlag:
    """Set to make the step loop pause after the current step and check for commands and signals.

    It is a plain attribute and not a `threading.Event`, because the loop reads it after every step.
    """

    is_set: bool = False


class CommandQueue:
    """Commands waiting for the training thread. Any thread may put one."""

    def __init__(self) -> None:
        self.interrupt = InterruptFlag()
        self._queue: queue.SimpleQueue[Command] = queue.SimpleQueue()

    @property
    def pending(self) -> bool:
        """Whether a command is waiting."""
        return not self._queue.empty()

    def put(self, command: Command) -> None:
        """Queues the command, and makes the step loop check for it after the current step."""
        self._queue.put(command)
        self.interrupt.is_set = True

    def get(self) -> Command:
        """Waits for the next command. It wakes now and then, because Ctrl-C may not wake the main thread."""
        while True:
            with contextlib.suppress(queue.Empty):
                return self._queue.get(timeout=INTERRUPTIBLE_WAIT_SECONDS)
