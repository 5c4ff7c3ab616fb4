"""Carries out orders on the caller's own thread, where the user's code expects to run."""

import functools
import threading
from abc import ABC, abstractmethod

from elastic_fsm.machine.actions import Abort, Close, Resume, Run, Save
from elastic_fsm.runtime.interrupter import Interrupted, Interrupter
from elastic_fsm.runtime.orders import Order, Orders


class Hand(ABC):
    def __init__(self, orders: Orders) -> None:
        self.interrupter = Interrupter()
        self.order: Order | None = None
        self.stopped = threading.Event()
        self._orders = orders
        self._cancelled = 0  # the newest attempt whose remaining orders are void

    @property
    @abstractmethod
    def step(self) -> int: ...

    @property
    @abstractmethod
    def step_seconds(self) -> float: ...

    def cancel(self, attempt: int) -> None:
        self._cancelled = attempt

    def obey_until_closed(self) -> None:
        while not isinstance(order := self._orders.take(), Close):
            self.order = order
            if isinstance(order, Abort) or order.attempt > self._cancelled:
                self._carry_out(order)

    def _carry_out(self, order: Resume | Run | Save | Abort) -> None:
        try:
            self.interrupter.run(order, functools.partial(self._obey, order))
        except Interrupted:
            if self.interrupter.target is not order:  # it is for a call that this one lies within
                raise
            self._drop_attempt()
        except BaseException as error:
            self._report(order, error)

    def _drop_attempt(self) -> None:  # noqa: B027 (not all have something to let go of)
        pass

    @abstractmethod
    def _obey(self, order: Resume | Run | Save | Abort) -> None: ...

    @abstractmethod
    def _report(self, order: Order, error: BaseException) -> None: ...
