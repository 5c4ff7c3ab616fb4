"""Breaks a thread out of the user's code."""

import contextlib
import ctypes
import signal
import threading
import time
from collections.abc import Callable, Iterator

from elastic_fsm.runtime import signals

# Ignored by default, so a late one is harmless; and schedulers and profilers leave it alone.
_SIGNAL = signal.SIGURG


class Interrupted(BaseException):
    """Raised inside a step that must stop. Not an `Exception`, so that `except Exception` lets it out."""


class Interrupter:
    """Made on the thread that it will interrupt.

    The main thread is reached by a signal, which also ends sleeps and waits on devices. Any other
    thread is reached only while it runs Python code.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._by_signal = signals.on_main_thread()
        self._lock = threading.Lock()
        self._task: object | None = None
        self.target: object | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with signals.handlers({_SIGNAL: self._on_signal} if self._by_signal else {}):
            yield

    def run(self, task: object, work: Callable[[], None]) -> None:
        """Calls `work`, which `interrupt(task)` may end with `Interrupted`, once."""
        try:
            self._task = task
            work()
        finally:
            self._task = None
            if not self._by_signal:
                # One that is on its way arrives here. Withdrawing it would leave Python 3.11 spinning under a tracer.
                with self._lock:
                    time.sleep(0)

    def interrupt(self, task: object) -> None:
        """Does nothing unless `task` is being run."""
        with self._lock:
            if task is None or self._task is not task:
                return
            self.target = task
            if self._by_signal:
                signal.pthread_kill(self._thread, _SIGNAL)
            else:
                self._task = None
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), ctypes.py_object(Interrupted))

    def _on_signal(self, number: int, frame: object) -> None:
        if self._task is not None and self._task is self.target:
            self._task = None
            raise Interrupted
