"""Keeps the newest snapshot in this process's memory, and writes checkpoints from it in the background."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from elastic_fsm.checkpoint.serialization import SerializedSnapshot, deserialize
from elastic_fsm.checkpoint.snapshot import StateSnapshot, capture
from elastic_fsm.checkpoint.tree_structure import Template
from elastic_fsm.machine import events
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime.error_to_event import describe_fault, summarize
from elastic_fsm.runtime.event_queue import EventQueue

if TYPE_CHECKING:
    from elastic_fsm.checkpoint.store import CheckpointStore

SMALL_STATE_BYTES = 128 * 2**20
"""Up to this size, a third copy of the state in host memory costs less than delaying a snapshot."""

_WAIT_SECONDS = 0.05

logger = logging.getLogger("elastic_fsm")


@dataclass
class _CheckpointWrite:
    """A checkpoint that a background thread is writing."""

    snapshot: StateSnapshot
    deadline: float
    done: threading.Event = field(default_factory=threading.Event)
    cancelled: threading.Event = field(default_factory=threading.Event)


class LocalSnapshotStore:
    """The `SnapshotStore` of a run with no supervisor.

    It holds two copies of the state in host memory. A new snapshot overwrites the buffers of the older one, so a
    failure in the middle of a copy leaves the newest intact. One checkpoint at most is written at a time.
    """

    def __init__(self, policy: Policy, checkpoints: "CheckpointStore | None", event_queue: EventQueue) -> None:
        self.newest: StateSnapshot | None = None
        self.last_checkpoint = Progress()  # of the newest checkpoint, even if it is still being written
        self._policy = policy
        self._checkpoints = checkpoints
        self._event_queue = event_queue
        self._lock = threading.Lock()
        self._spare: StateSnapshot | None = None  # the one before the newest, kept for its buffers
        self._write: _CheckpointWrite | None = None
        self._cancelled_writes: list[threading.Event] = []  # each is set once its write's thread has returned
        self.stored_step: int | None = None  # of the newest checkpoint known to be on disk
        self._error: Exception | None = None  # of the newest write, if it failed
        self._awaits_retry = False  # a write has failed, and the state machine has not yet asked for it again
        self._closed = False

    @property
    def has_disk(self) -> bool:
        """Whether the run has anywhere to write checkpoints."""
        return self._checkpoints is not None

    @property
    def wants_start(self) -> bool:
        """Whether to snapshot the state fresh from `init_fn`: snapshots are on, and nothing is saved yet."""
        return self.newest is None and self.stored_step is None and not self._policy.snapshot.every.never

    @property
    def would_wait(self) -> bool:
        """Whether `take` would first have to wait for a checkpoint write."""
        return not self._has_room

    @property
    def _has_room(self) -> bool:
        """False while the only buffers for another snapshot are being written to disk."""
        write = self._write
        return not write or write.snapshot is not self._spare or write.snapshot.nbytes <= SMALL_STATE_BYTES

    def is_stuck(self) -> bool:
        """Whether a cancelled write is still blocked on storage, which would stop the process from exiting."""
        return not all(done.is_set() for done in self._cancelled_writes)

    def load(self, learn_template: Callable[[], Template | None]) -> StateSnapshot | None:
        """Returns the newest saved state, from memory or else from disk, or None if there is none.

        `learn_template` is called only for a state from disk, which has to be given its classes back.
        """
        snapshot = self.newest
        if snapshot is None and self._checkpoints and (serialized := self._read(self._checkpoints)):
            name = f"the checkpoint {self._checkpoints.folder(serialized.metadata.progress.step)}"
            snapshot = deserialize(serialized, learn_template(), name)
            self.stored_step = snapshot.step
            self.last_checkpoint = snapshot.metadata.progress
            self.newest = None if self._policy.snapshot.every.never else snapshot
        return snapshot

    def holds(self, step: int) -> bool:
        """Whether the newest saved state is of this step."""
        newest = self.newest
        return step == (newest.step if newest else self.stored_step)

    def take(self, flattened: StateSnapshot) -> None:
        """Copies the arrays from the devices. The copy becomes the newest snapshot only once it is complete."""
        if not self._has_room:
            self._wait_for_write()
        with self._lock:
            reusable = self._spare
            self._spare = None
            if self._write and self._write.snapshot is reusable:
                reusable = None
        snapshot = self._capture(flattened, reusable)
        with self._lock:
            self._spare = self.newest
            self.newest = snapshot

    def begin_write(self) -> None:
        """Starts writing the newest snapshot as a checkpoint, unless it is on disk or another write is running."""
        with self._lock:
            snapshot = self.newest
            if (
                self._closed
                or self._write
                or not self.has_disk
                or not snapshot
                or snapshot.step in (0, self.stored_step)
            ):
                return
            self.last_checkpoint = snapshot.metadata.progress
            write = _CheckpointWrite(snapshot, deadline=time.monotonic() + self._policy.timeouts.save)
            self._write = write
            threading.Thread(target=self._run_write, args=(write,), name="elastic-fsm checkpoint", daemon=True).start()

    def write_as_scheduled(self) -> None:
        """Starts writing the newest snapshot, after waiting for the write before it."""
        self._wait_for_write()
        if self.newest:
            self.last_checkpoint = self.newest.metadata.progress
        if not self._awaits_retry:  # the retry will write whatever is the newest then
            self.begin_write()

    def write_again(self) -> None:
        """The state machine's answer to a failed write."""
        self._awaits_retry = False
        self.begin_write()

    def write_and_wait(self, give_up: Callable[[], bool]) -> None:
        """Returns once the newest snapshot is on disk, through any retries, or once `give_up()` is true."""
        self._wait_for_write()
        self.begin_write()
        while self.has_disk and self.newest and self.newest.step not in (0, self.stored_step):
            if write := self._write:
                write.done.wait(_WAIT_SECONDS)
                self.check_deadline()
            elif give_up() or self._closed:
                return
            else:
                time.sleep(_WAIT_SECONDS)

    def check_deadline(self) -> None:
        """Gives up a write that has taken longer than `timeouts.save`, and reports it as failed."""
        with self._lock:
            if self._write and time.monotonic() >= self._write.deadline:
                step = self._write.snapshot.step
                limit = self._policy.cite("timeouts.save")
                self._cancel_write()
                self._note_failed(TimeoutError(f"the checkpoint of step {step} was not written in time ({limit})"))

    def flush(self) -> None:
        """At the end of a run, writes the newest snapshot to disk and waits for it. A failure is only logged."""
        self._wait_for_write()  # it may be of an older snapshot
        self.begin_write()
        self._wait_for_write()
        if error := self._error:
            logger.error("the run is ending, and its last checkpoint could not be written: %s", summarize(error))

    def close(self) -> None:
        """Cancels any running write, and frees the snapshots."""
        with self._lock:
            if self._write:
                step = self._write.snapshot.step
                logger.warning("gave up the checkpoint of step %d: time ran out; earlier ones are intact", step)
                self._cancel_write()
            self._closed = True
            self.newest = None
            self._spare = None

    def _wait_for_write(self) -> None:
        if write := self._write:
            write.done.wait(min(write.deadline - time.monotonic(), threading.TIMEOUT_MAX))
            self.check_deadline()

    def _read(self, checkpoints: "CheckpointStore") -> SerializedSnapshot | None:
        return checkpoints.restore()

    def _capture(self, flattened: StateSnapshot, reusable: StateSnapshot | None) -> StateSnapshot:
        return capture(flattened, reusable)

    def _put_on_disk(self, checkpoints: "CheckpointStore", snapshot: StateSnapshot, cancelled: threading.Event) -> None:
        checkpoints.write(SerializedSnapshot.of(snapshot), cancelled)

    def _cancel_write(self) -> None:
        assert self._write
        self._write.cancelled.set()
        self._cancelled_writes.append(self._write.done)
        self._write = None

    def _run_write(self, write: _CheckpointWrite) -> None:
        """The body of the writing thread. The result of a write that was cancelled is ignored."""
        assert self._checkpoints
        failure = None
        try:
            self._put_on_disk(self._checkpoints, write.snapshot, write.cancelled)
        except Exception as error:
            failure = error
        with self._lock:
            if self._write is write:
                self._write = None
                if failure is None:
                    self._note_stored(write.snapshot)
                else:
                    self._note_failed(failure)
        write.done.set()

    def _note_failed(self, error: Exception) -> None:
        self._error = error
        self._awaits_retry = True
        fault = describe_fault(self._policy, error, attempt=None)
        self._event_queue.post(events.WriteFailed(fault.kind, fault.message, fault.rule), error)

    def _note_stored(self, snapshot: StateSnapshot) -> None:
        self._error = None
        self._awaits_retry = False
        self.stored_step = snapshot.step
        self._event_queue.post(events.Stored(snapshot.step))
        if self._policy.snapshot.every.never and self.newest is snapshot:
            # With snapshots turned off, the copy was only needed for this write.
            self.newest = None
            self._spare = None
