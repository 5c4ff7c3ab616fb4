"""Stops the running healers before the process ends, so that it leaves no cell suspended."""

import atexit
import signal
from collections.abc import Callable

from elastic_fsm.runtime.signals import on_main_thread

_stop_functions: list[Callable[[], object]] = []


def register(stop: Callable[[], object]) -> None:
    """Calls `stop` when Python exits, and at a SIGTERM that the program does not handle, which skips `atexit`."""
    _stop_functions.append(stop)
    atexit.register(stop)
    if on_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _stop_and_terminate)


def unregister(stop: Callable[[], object]) -> None:
    if stop in _stop_functions:
        _stop_functions.remove(stop)
    atexit.unregister(stop)
    if not _stop_functions and on_main_thread() and signal.getsignal(signal.SIGTERM) is _stop_and_terminate:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _stop_and_terminate(number: int, frame: object) -> None:
    if signal.getsignal(signal.SIGTERM) is not _stop_and_terminate:
        return  # the program has since installed a handler that calls the earlier one, and it decides when to exit
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second SIGTERM ends the process at once
    try:
        for stop in _stop_functions.copy():
            stop()
    finally:
        signal.raise_signal(signal.SIGTERM)
