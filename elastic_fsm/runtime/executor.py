"""Carries out the machine's actions in one process, without ever blocking the driver."""

import threading
from collections.abc import Callable
from typing import Protocol

from elastic_fsm.machine import events, schedule
from elastic_fsm.machine.actions import Abort, Action, Close, Poll, Save
from elastic_fsm.machine.state import Decision
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.runtime.driver import Postbox
from elastic_fsm.runtime.hand import Hand
from elastic_fsm.runtime.health import Health
from elastic_fsm.runtime.orders import Orders

COURTESY_SECONDS = 1.0
"""How long a step may take to end by itself before an exception is thrown into it."""


class Writer(Protocol):
    """Gets the newest snapshot onto disk."""

    def begin_write(self) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


class _NoWriter:
    """For a function that keeps its own checkpoints."""

    def begin_write(self) -> None:
        pass

    flush = close = begin_write


class InProcess:
    def __init__(self, hand: Hand, orders: Orders, inbox: Postbox, health: Health, saves: Writer | None = None) -> None:
        self._hand, self._orders, self._inbox, self._health = hand, orders, inbox, health
        self._saves = saves or _NoWriter()
        self._hung = self._saving = False
        self._timer: threading.Timer | None = None

    @property
    def step(self) -> int:
        return self._hand.step

    def carry_out(self, action: Action, time_left: float) -> None:
        if not isinstance(action, Decision | Poll):
            self._saving = isinstance(action, Save)
        match action:
            case Decision():
                self._hung = action.trigger is Trigger.HANG
                if action.trigger is Trigger.TERMINATE and self._saving:
                    self._plan_fallback_write(time_left)
            case Poll():
                self._health.answer(action)
            case Abort():
                self._stop_attempt(action.attempt, time_left)
                self._orders.give(action)
            case Close():
                self._close(action, time_left)
            case Save(to_disk=True):
                self._plan_fallback_write(time_left)
                self._orders.give(action)
            case _:
                self._cancel_timer()
                self._orders.give(action)

    def stand_down(self) -> None:
        """The driver has stopped, perhaps with no `Close`."""
        self._cancel_timer()
        self._orders.give(Close(0, salvage=False, patience=0))
        self._saves.close()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _plan_fallback_write(self, time_left: float) -> None:
        self._after(schedule.fallback_write(time_left), self._saves.begin_write)

    def _stop_attempt(self, attempt: int, time_left: float) -> None:
        self._hand.cancel(attempt)
        self._interrupt_after(0 if self._hung else min(COURTESY_SECONDS, time_left / 2), attempt)

    def _close(self, close: Close, time_left: float) -> None:
        patience = min(close.patience, time_left)
        if close.salvage and not self._hung:
            courtesy = max(COURTESY_SECONDS, 3 * self._hand.step_seconds)
            self._interrupt_after(min(courtesy, patience / 2), close.attempt, spare=Save)
            self._orders.give(Save(close.attempt, to_disk=False))
        else:
            self._stop_attempt(close.attempt, patience)
        self._orders.give(close)
        if time_left > 0:
            arguments = (close.salvage, patience)
            threading.Thread(target=self._wind_up, args=arguments, name="elastic-fsm close", daemon=True).start()

    def _wind_up(self, salvage: bool, patience: float) -> None:
        if not salvage:
            self._saves.begin_write()
        self._hand.stopped.wait(min(patience, threading.TIMEOUT_MAX))
        self._saves.flush()
        self._inbox.post(events.Closed())

    def _interrupt_after(self, seconds: float, attempt: int, spare: type = Abort) -> None:
        def interrupt() -> None:
            order = self._hand.order
            if order and order.attempt <= attempt and not isinstance(order, spare):
                self._hand.interrupter.interrupt(order)

        self._after(seconds, interrupt)

    def _after(self, seconds: float, work: Callable[[], None]) -> None:
        self._cancel_timer()
        if seconds != NEVER:
            self._timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), work)
            self._timer.name, self._timer.daemon = "elastic-fsm timer", True
            self._timer.start()
