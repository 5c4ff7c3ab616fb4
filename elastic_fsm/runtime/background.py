"""Threads for work that may never return. Unlike a thread pool's, they cannot keep the process from exiting."""

import asyncio
import collections
import contextlib
import logging
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

MAX_BACKLOG_BYTES = 64 * 2**20
STALL_SECONDS = 3.0
"""A write that takes this long counts as stuck, and is no longer waited for."""
FLUSH_SECONDS = 10.0
LOW_PRIORITY = 10
"""The niceness of work that goes on behind the steps."""

_BYTES_PER_WRITE = 256  # roughly what a queued write costs beyond its data

_Result = TypeVar("_Result")

logger = logging.getLogger("elastic_fsm")

_writers: "weakref.WeakSet[BackgroundWriter]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_writers.clear)  # a fork does not copy their threads


def in_background(work: Callable[[], _Result]) -> Future[_Result]:
    future: Future[_Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="elastic-fsm background", daemon=True).start()
    return future


def lower_thread_priority() -> None:
    if sys.platform == "linux":  # elsewhere, niceness belongs to the whole process
        os.nice(LOW_PRIORITY)


def in_parallel(jobs: Sequence[Callable[[], object]], threads: int) -> None:
    """Does the jobs on up to that many threads, this one among them. After an error, it begins no more of them."""
    waiting = collections.deque(jobs)

    def work() -> None:
        try:
            while True:
                try:
                    job = waiting.popleft()
                except IndexError:
                    return
                job()
        finally:
            waiting.clear()

    helpers = [in_background(work) for _ in range(min(threads, len(jobs)) - 1)]
    work()
    for helper in helpers:
        helper.result()


async def off_loop(work: Callable[[], _Result]) -> _Result:
    """Awaits a blocking call without blocking the event loop."""
    return await asyncio.wrap_future(in_background(work))


class BackgroundWriter:
    """Carries out writes in order, so that a full pipe or a stalled disk holds up nobody else.

    Once `MAX_BACKLOG_BYTES` are waiting, further writes are dropped, and a warning later says how many.
    """

    def __init__(self, target: str) -> None:
        """`target` names what is written to, for that warning."""
        self._target = target
        self._queue: queue.SimpleQueue[tuple[Callable[[], object], int] | None] = queue.SimpleQueue()
        self._counting = threading.RLock()  # never held during a write; reentrant for a signal handler that logs
        self._backlog_bytes = 0
        self._dropped = 0
        self._busy_since: float | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name=f"elastic-fsm writer of {target}", daemon=True)
        self._thread.start()
        _writers.add(self)

    @property
    def is_stuck(self) -> bool:
        busy_since = self._busy_since
        return busy_since is not None and time.monotonic() - busy_since > STALL_SECONDS

    def submit(self, write: Callable[[], object], size: int) -> None:
        with self._counting:
            if self._backlog_bytes > MAX_BACKLOG_BYTES:
                self._dropped += 1
                return
            self._backlog_bytes += size + _BYTES_PER_WRITE
        self._queue.put((write, size + _BYTES_PER_WRITE))

    def flush(self) -> bool:
        """Waits a bounded time for all writes so far, and says whether they are done."""
        if self._is_closed:  # it has been waited for already
            return not self._thread.is_alive()
        done, deadline = threading.Event(), time.monotonic() + FLUSH_SECONDS
        self._queue.put((done.set, 0))
        while not done.wait(0.01):
            if self.is_stuck or time.monotonic() > deadline:
                return False
        return True

    def close(self) -> bool:
        """As `flush`, for the last time."""
        is_flushed = self.flush()
        self._is_closed = True
        self._queue.put(None)
        if is_flushed:
            _writers.discard(self)
            self._thread.join()
        return is_flushed

    def _run(self) -> None:
        for write, size in iter(self._queue.get, None):
            self._busy_since = time.monotonic()
            with contextlib.suppress(Exception):  # each write reports its own errors, if it has anywhere to
                write()
            self._busy_since = None
            with self._counting:
                self._backlog_bytes -= size
                dropped = 0 if self._backlog_bytes else self._dropped
                self._dropped -= dropped
            if dropped:
                logger.warning("%s did not keep up, so %d writes to it were dropped", self._target, dropped)


def flush_all() -> bool:
    """Flushes every writer of this process, and says whether none is left behind."""
    return all([writer.flush() for writer in list(_writers)])  # noqa: C419 (one that is stuck must not skip the rest)
