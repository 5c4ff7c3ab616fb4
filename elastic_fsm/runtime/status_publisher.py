"""Keeps `status.json` fresh from a thread of its own, so that a stuck run directory holds up nothing else."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from elastic_fsm.machine.state import MachineState
from elastic_fsm.policy.vocabulary import State
from elastic_fsm.runtime.driver import Driver
from elastic_fsm.runtime.journal import Line
from elastic_fsm.runtime.lock import lock_inode
from elastic_fsm.runtime.status_facts import RecentHistory, is_news, retries_left, slice_health
from elastic_fsm.runtime.status_file import RUNNING, RunStatus, SliceRow, write_status_file

AddWorkers = Callable[[RunStatus, MachineState], None]
"""Fills in the step and the workers, which the machine does not know. It is called on the publisher's thread."""

_LEAST_GAP = 0.05  # between two writes, as a share of the usual interval
_RESUMING_GAP = 0.2  # likewise, while workers are starting and their process ids are coming in
_LAST_WRITE_SECONDS = 1.0  # without the last write, a reader learns of the ending from the journal


@contextlib.contextmanager
def publishing(run_dir: Path, driver: Driver, add_workers: AddWorkers) -> Iterator[None]:
    """Publishes from the driver's first journal line to the end of the block. Hold the run directory's lock."""
    publisher = _StatusPublisher(run_dir.absolute(), driver, add_workers)
    driver.observers.append(publisher.on_line)
    thread = threading.Thread(target=publisher.run, name="elastic-fsm status", daemon=True)
    thread.start()
    try:
        yield
    finally:
        publisher.close()
        thread.join(_LAST_WRITE_SECONDS)


class _StatusPublisher:
    def __init__(self, run_dir: Path, driver: Driver, add_workers: AddWorkers) -> None:
        self._run_dir = run_dir
        self._driver = driver
        self._add_workers = add_workers
        self._history = RecentHistory()
        self._news = threading.Event()
        self._closed = threading.Event()

    def on_line(self, line: Line) -> None:
        self._history.add(line)
        if is_news(line):
            self._news.set()

    def close(self) -> None:
        self._closed.set()
        self._news.set()

    def run(self) -> None:
        own_lock = self._lock_inode()
        self._news.wait()
        while self._history.time:  # else the run was stopped before it began
            self._news.clear()
            status = self._status()
            if self._lock_inode() == own_lock:  # else the directory was deleted, and may be another run's now
                write_status_file(self._run_dir, status)
            if not status.live:
                return
            interval = status.refresh_seconds
            self._closed.wait(interval * _LEAST_GAP)
            if not self._closed.is_set():
                self._news.wait(interval * (_RESUMING_GAP if status.state is State.RESUMING else 1 - _LEAST_GAP))

    def _lock_inode(self) -> int | None:
        with contextlib.suppress(OSError):
            return lock_inode(self._run_dir)
        return None

    def _status(self) -> RunStatus:
        # In this order, so that the state is never older than what the first two say of it.
        is_live = not self._closed.is_set()
        journal_time = self._history.time
        state, now, history = self._driver.state, self._driver.now(), self._history
        status = RunStatus(
            state=state.phase,
            step=0,
            outcome=(state.ending and state.ending.outcome) or RUNNING,
            live=is_live,
            updated_at=now,
            journal_time=journal_time,
            host=socket.gethostname(),
            pid=os.getpid(),
            attempt=state.budget.attempt,
            step_seconds=history.step_seconds,
            snapshot=history.snapshot,
            checkpoint=history.checkpoint(state.budget.stored_step),
            retries_left=retries_left(self._driver.policy.retries, state.budget),
            paused=state.control.paused,
            drained=state.control.drained,
            message=history.message,
            active_slices=state.slices_in_use,
            slices=tuple(SliceRow(index, health) for index, health in slice_health(state, now).items()),
        )
        self._add_workers(status, state)
        if not is_live:
            status.workers = ()
        return status
