"""How threads and signal handlers reach a machine that runs on a thread of its own."""

import queue
import threading
from dataclasses import dataclass
from typing import Protocol

from elastic_fsm.machine import events
from elastic_fsm.runtime.driver import Driver, Executor


class EventSink(Protocol):
    """An `EventQueue`, or a supervised worker's channel to the machine in the supervisor."""

    def post(self, event: events.Event, cause: BaseException | None = None) -> None: ...
    def deliver(self, event: events.Event | None = None) -> None: ...


@dataclass(frozen=True)
class _QueuedEvent:
    event: events.Event | None
    cause: BaseException | None = None
    handled: "threading.Event | None" = None


class EventQueue:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[_QueuedEvent] = queue.SimpleQueue()
        self._is_open = True

    def post(self, event: events.Event, cause: BaseException | None = None) -> None:
        """Takes no lock, so a signal handler may call it. `cause` is the error behind the event."""
        self._queue.put(_QueuedEvent(event, cause))

    def deliver(self, event: events.Event | None = None) -> None:
        """Posts the event, and waits until the machine has answered it and all before it."""
        handled = threading.Event()
        self._queue.put(_QueuedEvent(event, handled=handled))
        if self._is_open:
            handled.wait()

    def feed(self, driver: Driver, executor: Executor, started: events.Started) -> None:
        """Gives the driver `started` and then each queued event, until the run has ended and closed."""
        try:
            driver.handle(executor, started)
            while not driver.state.closed:
                if (wait := driver.seconds_until_due()) <= 0:
                    driver.do_what_is_due(executor)
                elif queued := self._get(wait):
                    try:
                        if queued.event:
                            driver.handle(executor, queued.event, queued.cause)
                    finally:
                        if queued.handled:
                            queued.handled.set()
        finally:
            self._close()

    def _get(self, seconds: float) -> _QueuedEvent | None:
        try:
            return self._queue.get(timeout=min(seconds, threading.TIMEOUT_MAX))
        except queue.Empty:
            return None

    def _close(self) -> None:
        self._is_open = False
        while queued := self._get(0):
            if queued.handled:
                queued.handled.set()
