"""Notices when work stops finishing. The work itself pays nothing: the watchdog comes to look."""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from elastic_fsm.policy.quantities import NEVER

_LOOKS_PER_LIMIT = 10
_LONGEST_NAP = 1.0


@dataclass(frozen=True)
class TimeLimit:
    attempt: int
    seconds: float
    description: str  # names the limit, for the message


class Watchdog:
    def __init__(self, progress: Callable[[], object], bark: Callable[[TimeLimit], None]) -> None:
        """Calls `bark` when `progress()` has stood still for as long as the current watch allows."""
        self._progress = progress
        self._bark = bark
        self._watch: TimeLimit | None = None
        self._since = 0.0
        self._stopped = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._patrol, name="elastic-fsm watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()
        self._thread.join()

    def watch(self, watch: TimeLimit | None) -> None:
        """Starts the clock afresh under this limit. None turns it off."""
        with self._changed:
            self._watch, self._since = watch, time.monotonic()
            self._changed.notify()

    def _patrol(self) -> None:
        seen = self._progress()
        with self._changed:
            while not self._stopped:
                now, progress = time.monotonic(), self._progress()
                if progress != seen:
                    seen, self._since = progress, now
                if self._watch and now - self._since >= self._watch.seconds:
                    self._bark(self._watch)
                    self._since = now
                limit = self._watch.seconds if self._watch else NEVER
                self._changed.wait(min(limit / _LOOKS_PER_LIMIT, _LONGEST_NAP))
                if time.monotonic() - now > 2 * _LONGEST_NAP:  # this process was paused, which is no hang
                    self._since = time.monotonic()


def format_stacks(first: int) -> str:
    """The stack of every thread but our own helpers, that of the thread `first` at the top."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sorted(sys._current_frames().items(), key=lambda entry: entry[0] != first)
    return "".join(
        f"Thread {names.get(ident, ident)} (most recent call last):\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in frames
        if not names.get(ident, "").startswith("elastic-fsm")
    )
