"""Measures how much of a step's time is this host's own, and not spent blocked in JAX.

A thread is either computing, which its processor time shows, or waiting. A wait in one of Python's built-in functions,
such as a sleep, a read or a lock, is the host's own. Any other is in JAX, whose compiled calls are not built-ins.
"""

import contextlib
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

_JAX_PACKAGES = ("jax", "jaxlib")
_WAIT_FOR_DEVICES = (*_JAX_PACKAGES, "numpy")  # NumPy's functions wait when they are given a JAX array


class HostTimer:
    """It slows Python calls down, so it is only for a few steps at a time."""

    def __init__(self) -> None:
        self.seconds = 0.0  # of the last block that was measured
        self._waited = 0.0
        self._call_began: float | None = None

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        self._waited = 0.0
        self._call_began = None
        computed = time.thread_time()
        is_free = sys.getprofile() is None  # a profiler of the user's stays in place
        if is_free:
            sys.setprofile(self._on_event)
        try:
            yield
        finally:
            if is_free:
                sys.setprofile(None)
        self.seconds = time.thread_time() - computed + max(0.0, self._waited)

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        """Counts only built-ins that call nothing else: `print(loss)` calls into JAX, and waits there."""
        began, self._call_began = self._call_began, None
        if event == "c_call":
            owner = function.__module__ or type(function.__self__).__module__
            if (
                _package(owner) not in _WAIT_FOR_DEVICES
                and _package(frame.f_globals.get("__name__")) not in _JAX_PACKAGES
            ):
                self._call_began = _time_waited()
        elif began is not None and event != "call":
            self._waited += _time_waited() - began


def _time_waited() -> float:
    return time.monotonic() - time.thread_time()


def _package(module: object) -> str:
    return str(module).partition(".")[0]
