"""Carries out the machine's actions in one process, without ever blocking the driver."""

import threading
from collections.abc import Callable

from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Abort, Action, Close, Poll, Save
from elastic_fsm.machine.state import Decision
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.training.saves import Saves
from elastic_fsm.training.worker import Worker
from elastic_fsm.training.workshop import Workshop

COURTESY_SECONDS = 1.0
"""How long a step may take to end by itself before an exception is thrown into it."""


class InProcess:
    def __init__(self, shop: Workshop, saves: Saves, worker: Worker) -> None:
        self._shop = shop
        self._saves = saves
        self._worker = worker
        self._hung = self._saving = False
        self._timer: threading.Timer | None = None

    @property
    def step(self) -> int:
        return self._worker.step

    def carry_out(self, action: Action, time_left: float) -> None:
        if not isinstance(action, Decision | Poll):
            self._saving = isinstance(action, Save)
        match action:
            case Decision():
                self._hung = action.trigger is Trigger.HANG
                if action.trigger is Trigger.TERMINATE and self._saving:
                    self._write_at_half_time(time_left)
            case Poll():
                self._shop.health.answer(action)
            case Abort():
                self._stop_attempt(action.attempt, time_left)
                self._shop.orders.give(action)
            case Close():
                self._close(action, time_left)
            case Save(to_disk=True):
                self._write_at_half_time(time_left)
                self._shop.orders.give(action)
            case _:
                self.cancel_timer()
                self._shop.orders.give(action)

    def cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _write_at_half_time(self, time_left: float) -> None:
        """If the step is still not over by then, an older snapshot on disk beats none."""
        self._after(time_left / 2, self._saves.begin_write)

    def _stop_attempt(self, attempt: int, time_left: float) -> None:
        self._worker.cancelled = attempt
        self._shop.watchdog.watch(None)
        self._interrupt_after(0 if self._hung else min(COURTESY_SECONDS, time_left / 2), attempt)

    def _close(self, close: Close, time_left: float) -> None:
        patience = min(close.patience, time_left)
        if close.salvage and not self._hung:
            courtesy = max(COURTESY_SECONDS, 3 * self._worker.step_seconds)
            self._interrupt_after(min(courtesy, patience / 2), close.attempt, spare=Save)
            self._shop.orders.give(Save(close.attempt, to_disk=False))
        else:
            self._stop_attempt(close.attempt, patience)
        self._shop.orders.give(close)
        if time_left > 0:
            arguments = (close.salvage, patience)
            threading.Thread(target=self._wind_up, args=arguments, name="elastic-fsm close", daemon=True).start()

    def _wind_up(self, salvage: bool, patience: float) -> None:
        if not salvage:
            self._saves.begin_write()
        self._worker.stopped.wait(min(patience, threading.TIMEOUT_MAX))
        self._saves.flush()
        self._shop.inbox.post(events.Closed())

    def _interrupt_after(self, seconds: float, attempt: int, spare: type = Abort) -> None:
        def interrupt() -> None:
            order = self._worker.order
            if order and order.attempt <= attempt and not isinstance(order, spare):
                self._worker.interrupter.interrupt(order)

        self._after(seconds, interrupt)

    def _after(self, seconds: float, work: Callable[[], None]) -> None:
        self.cancel_timer()
        if seconds != NEVER:
            self._timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), work)
            self._timer.name, self._timer.daemon = "elastic-fsm timer", True
            self._timer.start()
