"""The queue from the driver to the thread that trains."""

import queue
from dataclasses import dataclass

from elastic_fsm.machine.actions import Abort, Close, Resume, Run, Save

Order = Resume | Run | Save | Abort | Close


@dataclass(slots=True)
class Bell:
    """Rung to make the step loop look up. Reading it is all that a healthy step pays for being stoppable."""

    rung: bool = False


class Orders:
    def __init__(self) -> None:
        self.bell = Bell()
        self._queue: queue.SimpleQueue[Order] = queue.SimpleQueue()

    @property
    def pending(self) -> bool:
        return not self._queue.empty()

    def give(self, order: Order) -> None:
        self._queue.put(order)
        self.bell.rung = True

    def take(self) -> Order:
        return self._queue.get()
