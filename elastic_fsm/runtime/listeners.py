"""Calls the user's listeners, in order, from a thread that training never waits for."""

import logging
import queue
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from elastic_fsm.machine.transition import Transition

logger = logging.getLogger("elastic_fsm")


class Listener:
    """Receives a run's events. Override the methods that you need.

    An exception in a listener is logged, and the run goes on.
    """

    def on_log(self, step: int, attempt: int, values: Mapping[str, Any]) -> None:
        """Receives the values that a step gave to `ctx.log`, copied to the host."""

    def on_commit(self, step: int) -> None:
        """Called when the first `step` steps are saved."""

    def on_checkpoint(self, step: int, path: str) -> None:
        """Called when the checkpoint of `step` is whole on disk. `path` is its directory or its URL."""

    def on_rollback(self, step: int) -> None:
        """Called when the steps from `step` on will run again. Discard what they logged before."""

    def on_transition(self, transition: Transition) -> None:
        """Called each time that the state machine makes a transition."""


_METHODS = [name for name in vars(Listener) if name.startswith("on_")]


class ListenerDispatcher:
    """Queues calls to the listeners, and makes them on a background thread. It is falsy if there are no listeners."""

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
        """Queues a call of this method on every listener that has it, and returns at once."""
        if self._listeners:
            self._calls.put((method, arguments))

    def flush(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for all the calls queued so far to be made."""
        if self._listeners:
            delivered = threading.Event()
            self._calls.put(delivered)
            delivered.wait(timeout)

    def close(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for the queued calls, and ends the background thread."""
        self._calls.put(None)
        self._thread.join(min(timeout, threading.TIMEOUT_MAX))
        if self._thread.is_alive():
            logger.warning(
                "the listeners did not finish in time; about %d calls to them may be lost", self._calls.qsize()
            )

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
                    name = type(listener).__name__
                    logger.exception("listener %s.%s failed; the run goes on, and repeats are not logged", name, method)
                self._failed.add((id(listener), method))
