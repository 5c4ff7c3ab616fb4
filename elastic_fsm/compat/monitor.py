"""Looks at the idle slices now and then, for a function that decides by itself when to grow."""

import logging
import threading
from collections.abc import Callable

from elastic_fsm.runtime.faults import summarize

_JOIN_SECONDS = 5.0

logger = logging.getLogger("elastic_fsm")


class Monitor:
    def __init__(self, look: Callable[[], None], interval: float) -> None:
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(look, interval), name="elastic-fsm monitor")
        self._thread.daemon = True
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        if self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)

    def _watch(self, look: Callable[[], None], interval: float) -> None:
        while not self._stop.wait(min(max(interval, 0.001), threading.TIMEOUT_MAX)):
            try:
                look()
            except Exception as error:
                logger.warning("the check of the inactive slices failed: %s", summarize(error))
