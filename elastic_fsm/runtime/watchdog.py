"""Detects hangs. A thread polls a progress counter, so the steps themselves do no extra work."""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from elastic_fsm.machine.timing import hang_check_interval
from elastic_fsm.policy.quantities import NEVER

_PAUSE_SECONDS = 2 * hang_check_interval(NEVER)  # twice the longest wait between two checks


@dataclass(frozen=True)
class TimeLimit:
    """How long an attempt may go without progress before it counts as hung."""

    attempt: int
    seconds: float
    description: str  # for messages, such as "timeouts.step is 10m"
    waits_for_peers: bool = False  # if so, a supervisor goes by the limits of the workers that are still at work


class Watchdog:
    """Calls `on_timeout` when the value of `progress()` has not changed for as long as the current limit.

    Use it as a context manager, which starts and stops its thread.
    """

    def __init__(self, progress: Callable[[], object], on_timeout: Callable[[TimeLimit], None]) -> None:
        self._progress = progress
        self._on_timeout = on_timeout
        self._limit: TimeLimit | None = None
        self._since = 0.0
        self._stopped = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._check_until_stopped, name="elastic-fsm watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()
        self._thread.join()

    def watch(self, limit: TimeLimit | None) -> None:
        """Restarts the clock under this limit. With None, nothing times out until the next call."""
        with self._changed:
            self._limit = limit
            self._since = time.monotonic()
            self._changed.notify()

    def _check_until_stopped(self) -> None:
        seen = self._progress()
        with self._changed:
            while not self._stopped:
                now = time.monotonic()
                progress = self._progress()
                if progress != seen:
                    seen = progress
                    self._since = now
                if self._limit and now - self._since >= self._limit.seconds:
                    self._on_timeout(self._limit)
                    self._since = now
                seconds = self._limit.seconds if self._limit else NEVER
                self._changed.wait(hang_check_interval(seconds))
                if time.monotonic() - now > _PAUSE_SECONDS:  # the whole process was paused: not a hang
                    self._since = time.monotonic()


def format_stacks(first: int) -> str:
    """Returns the stack of every thread except this library's own, starting with the thread whose id is `first`."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sorted(sys._current_frames().items(), key=lambda entry: entry[0] != first)
    return "".join(
        f"Thread {names.get(ident, ident)} (most recent call last):\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in frames
        if not names.get(ident, "").startswith("elastic-fsm")
    )
