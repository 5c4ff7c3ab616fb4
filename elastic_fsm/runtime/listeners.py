"""Tells the user's listeners what happens, in order, from a thread that training never waits for."""

import logging
import queue
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

logger = logging.getLogger("elastic_fsm")


@dataclass(frozen=True)
class Transition:
    time: float
    event: str
    source: str
    to: str
    step: int
    outcome: str | None
    message: str


class Listener:
    """Override what you need. An exception in a listener is logged, and the run goes on."""

    def on_log(self, step: int, attempt: int, values: Mapping[str, Any]) -> None:
        """What a step gave to `ctx.log`, now on the host."""

    def on_commit(self, step: int) -> None:
        """The first `step` steps are saved."""

    def on_rollback(self, step: int) -> None:
        """The steps from `step` on will run again: forget what they logged."""

    def on_transition(self, transition: Transition) -> None:
        """The machine took a row of its table."""


_METHODS = [name for name in vars(Listener) if name.startswith("on_")]


class ListenerDispatcher:
    def __init__(self, listeners: Iterable[Listener]) -> None:
        self._listeners = list(listeners) if isinstance(listeners, Iterable) else [listeners]
        for listener in self._listeners:
            if isinstance(listener, type) or not any(hasattr(listener, name) for name in _METHODS):
                raise TypeError(f"{listener!r} is not a listener; pass an object with any of {', '.join(_METHODS)}")
        self._calls: queue.SimpleQueue[tuple[str, tuple[Any, ...]] | threading.Event | None] = queue.SimpleQueue()
        self._failed: set[tuple[int, str]] = set()
        self._thread = threading.Thread(target=self._deliver, name="elastic-fsm listeners", daemon=True)

    def __bool__(self) -> bool:
        return bool(self._listeners)

    def start(self) -> None:
        self._thread.start()

    def dispatch(self, method: str, *arguments: Any) -> None:
        if self._listeners:
            self._calls.put((method, arguments))

    def flush(self, timeout: float) -> None:
        """Waits up to `patience` seconds for the listeners to hear all that they have been told so far."""
        if self._listeners:
            self._calls.put(heard := threading.Event())
            heard.wait(timeout)

    def close(self, timeout: float) -> None:
        """As `catch_up`, for the last time."""
        self._calls.put(None)
        self._thread.join(min(timeout, threading.TIMEOUT_MAX))
        if self._thread.is_alive():
            logger.warning("the listeners are out of time, with about %d calls unheard", self._calls.qsize())

    def _deliver(self) -> None:
        for call in iter(self._calls.get, None):
            if isinstance(call, threading.Event):
                call.set()
            else:
                self._call_each(*call)

    def _call_each(self, method: str, arguments: tuple[Any, ...]) -> None:
        for listener in self._listeners:
            try:
                if hasattr(listener, method):
                    getattr(listener, method)(*arguments)
            except Exception:
                if (id(listener), method) not in self._failed:
                    logger.exception("%s.%s failed; it is reported only once", type(listener).__name__, method)
                self._failed.add((id(listener), method))
