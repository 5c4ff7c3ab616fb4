"""Turns signals into events, and hands the earlier handlers back afterwards."""

import collections
import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

logger = logging.getLogger("elastic_fsm")

_undo_in_child: list[Callable[[], None]] = []
_notice_receivers: list[Callable[[str], object]] = []  # the innermost run's is the last


def _after_fork() -> None:
    # A data loader's worker must die of SIGTERM as usual, and must not report that as our own.
    while _undo_in_child:
        _undo_in_child.pop()()


os.register_at_fork(after_in_child=_after_fork)


def give_notice() -> bool:
    """Tells the run in this process that its host is about to be taken away, as SIGTERM would. Any thread may call it.

    Under a supervisor, the slice saves and stays out for `preemption.grace`. Otherwise the run saves, and raises
    `Preempted`. Returns False, and does nothing, if no run is under way in this process.
    """
    for receive in _notice_receivers[-1:]:
        receive("a preemption notice")
        return True
    return False


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def hang_up() -> tuple[str, ...]:
    """The signal of a closed terminal, unless under nohup."""
    return () if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else ("SIGHUP",)


@contextlib.contextmanager
def handlers(new: Mapping[int, Callable[[int, Any], None]]) -> Iterator[None]:
    earlier = {number: signal.signal(number, handler) for number, handler in new.items()}

    def restore() -> None:
        for number, handler in earlier.items():
            # None stands for a handler that native code installed, which Python cannot put back.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    with _undone(restore):
        yield


@contextlib.contextmanager
def _undone(undo: Callable[[], None]) -> Iterator[None]:
    _undo_in_child.append(undo)
    try:
        yield
    finally:
        if undo in _undo_in_child:
            _undo_in_child.remove(undo)
            undo()


@contextlib.contextmanager
def report_signals(names: tuple[str, ...], report: Callable[[str], object]) -> Iterator[None]:
    """Calls `report` with the name of each of these signals, once, even while the main thread is in native code.

    `report` may interrupt any code, so it must only enqueue: `SimpleQueue.put` and `call_soon_threadsafe` are safe,
    and whatever takes a lock, such as a send, a log call or `Event.set`, can deadlock. It also hears `give_notice`.
    """
    _notice_receivers.append(report)
    with _undone(lambda: _notice_receivers.remove(report)), _reporting(names, report):
        yield


@contextlib.contextmanager
def _reporting(names: tuple[str, ...], report: Callable[[str], object]) -> Iterator[None]:
    if not on_main_thread():
        logger.warning("not on the main thread, so signals are not handled: SIGTERM and Ctrl-C will not save")
        yield
        return
    counter = _SignalCounter({signal.Signals[name] for name in names}, report)
    # Python's handlers wait for the main thread, which may be compiling for minutes; the wake-up byte does not.
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    listener = threading.Thread(target=counter.listen, args=(reader,), name="elastic-fsm signals", daemon=True)
    listener.start()
    earlier_fd = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)

    def restore_fd() -> None:
        signal.set_wakeup_fd(earlier_fd)

    try:
        with _undone(restore_fd), handlers(dict.fromkeys(counter.numbers, counter.handle)):
            yield
    finally:
        reader.shutdown(socket.SHUT_RD)
        listener.join()
        reader.close()
        writer.close()


class _SignalCounter:
    """Each signal arrives twice, by Python's handler and by the wake-up socket. The first of the two is reported."""

    def __init__(self, numbers: set[int], report: Callable[[str], object]) -> None:
        self.numbers = numbers
        self._report = report
        self._seen: collections.Counter[tuple[str, int]] = collections.Counter()
        self._lock = threading.RLock()  # reentrant, since a handler can interrupt a handler; nothing waits under it

    def handle(self, number: int, frame: object) -> None:
        self._count(number, "handler", "socket")

    def listen(self, reader: socket.socket) -> None:
        while numbers := reader.recv(64):
            for number in numbers:
                if number in self.numbers:
                    self._count(number, "socket", "handler")

    def _count(self, number: int, route: str, other_route: str) -> None:
        with self._lock:
            self._seen[route, number] += 1
            if self._seen[route, number] > self._seen[other_route, number]:
                self._report(signal.Signals(number).name)
