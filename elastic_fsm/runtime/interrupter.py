"""Raises an exception in another thread, to get it out of the user's code."""

import contextlib
import ctypes
import signal
import threading
import time
from collections.abc import Callable, Iterator

from elastic_fsm.runtime import signals

# SIGURG is ignored by default, so one that arrives late is harmless. Schedulers and profilers do not use it.
_SIGNAL = signal.SIGURG


class Interrupted(BaseException):
    """Raised inside a step that must stop. It is no `Exception`, so the user's `except Exception` cannot catch it."""


class Interrupter:
    """Lets other threads raise `Interrupted` in the thread that created this object.

    The main thread is interrupted by a signal, which also ends sleeps and waits on devices. Any other thread can be
    interrupted only while it runs Python code.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._by_signal = signals.on_main_thread()
        self._lock = threading.Lock()
        self._task: object | None = None  # what `run` is running now
        self.target: object | None = None  # the task that was interrupted last

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Installs the signal handler for the length of the block, if this is the main thread."""
        with signals.handlers({_SIGNAL: self._on_signal} if self._by_signal else {}):
            yield

    def run(self, task: object, work: Callable[[], None]) -> None:
        """Calls `work`. Until it returns, `interrupt(task)` raises `Interrupted` inside it, at most once."""
        try:
            self._task = task
            work()
        finally:
            self._task = None
            if not self._by_signal:
                # Let an exception that was already sent arrive here, and not in the caller's later code.
                # Cancelling it instead would leave Python 3.11 spinning when a tracer is installed.
                with self._lock:
                    time.sleep(0)

    def interrupt(self, task: object) -> None:
        """Interrupts `task` if it is running, and otherwise does nothing."""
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
