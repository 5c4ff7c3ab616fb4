"""Polls the inactive slices in the background, for a function that decides by itself when to grow."""

import logging
import threading
from collections.abc import Callable

from elastic_fsm.runtime.error_to_event import summarize

_JOIN_SECONDS = 5.0

logger = logging.getLogger("elastic_fsm")


class InactiveSliceMonitor:
    """Calls `check` every `interval` seconds, on a thread of its own, until `close`."""

    def __init__(self, check: Callable[[], None], interval: float) -> None:
        self._check = check
        self._interval = min(max(interval, 0.001), threading.TIMEOUT_MAX)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="elastic-fsm monitor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stops the thread. It waits only briefly for a check under way, which may hang on a lost slice."""
        self._closed.set()
        if self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)

    def _run(self) -> None:
        while not self._closed.wait(self._interval):
            try:
                self._check()
            except Exception as error:
                logger.warning(
                    "the check of the inactive slices failed (%s); checking again in %gs",
                    summarize(error),
                    self._interval,
                )
