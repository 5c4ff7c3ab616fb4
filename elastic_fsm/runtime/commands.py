"""The queue from the driver to the thread that trains."""

import queue
from dataclasses import dataclass

from elastic_fsm.machine.actions import Abort, Close, Resume, Run, Save

Command = Resume | Run | Save | Abort | Close


@dataclass(slots=True)
class InterruptFlag:
    """Rung to make the step loop look up. Reading it is all that a healthy step pays for being stoppable."""

    is_set: bool = False


class CommandQueue:
    def __init__(self) -> None:
        self.interrupt = InterruptFlag()
        self._queue: queue.SimpleQueue[Command] = queue.SimpleQueue()

    @property
    def pending(self) -> bool:
        return not self._queue.empty()

    def put(self, command: Command) -> None:
        self._queue.put(command)
        self.interrupt.is_set = True

    def get(self) -> Command:
        return self._queue.get()
