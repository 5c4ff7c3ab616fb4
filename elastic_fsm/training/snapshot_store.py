"""The newest snapshot, the buffers for the next, and the checkpoint being written from one of them."""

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
from elastic_fsm.runtime.driver import EventQueue
from elastic_fsm.runtime.faults import summarize

if TYPE_CHECKING:
    from elastic_fsm.checkpoint.store import CheckpointStore

SMALL_STATE_BYTES = 128 * 2**20
"""Up to this size, a third host copy is cheaper than a snapshot put off."""

logger = logging.getLogger("elastic_fsm")


@dataclass
class _Write:
    snapshot: StateSnapshot
    deadline: float
    done: threading.Event = field(default_factory=threading.Event)
    cancelled: threading.Event = field(default_factory=threading.Event)


class LocalSnapshotStore:
    def __init__(self, policy: Policy, checkpoints: "CheckpointStore | None", event_queue: EventQueue) -> None:
        self.newest: StateSnapshot | None = None
        self.last_checkpoint = Progress()
        self._policy = policy
        self._checkpoints = checkpoints
        self._event_queue = event_queue
        self._lock = threading.Lock()
        self._spare: StateSnapshot | None = None  # the one before the newest, kept for its buffers
        self._write: _Write | None = None
        self._abandoned: list[threading.Event] = []
        self.stored_step: int | None = None
        self._error: Exception | None = None
        self._owes_checkpoint = False
        self._closed = False

    @property
    def has_disk(self) -> bool:
        return self._checkpoints is not None

    @property
    def wants_start(self) -> bool:
        """Whether to keep the state that `init_fn` has just given."""
        return self.newest is None and self.stored_step is None and not self._policy.snapshot.every.never

    @property
    def would_wait(self) -> bool:
        """Whether a snapshot that is due had better be put off."""
        return not self._has_room

    @property
    def _has_room(self) -> bool:
        """False while the only buffers for another snapshot are being written to disk."""
        write = self._write
        return not write or write.snapshot is not self._spare or write.snapshot.nbytes <= SMALL_STATE_BYTES

    def is_stuck(self) -> bool:
        """Whether a write that was given up still holds its threads."""
        return not all(done.is_set() for done in self._abandoned)

    def load(self, learn_template: Callable[[], Template | None]) -> StateSnapshot | None:
        """The newest whole copy: from memory, else from disk."""
        snapshot = self.newest
        if snapshot is None and self._checkpoints and (serialized := self._read(self._checkpoints)):
            name = f"the checkpoint {self._checkpoints.folder(serialized.metadata.progress.step)}"
            snapshot = deserialize(serialized, learn_template(), name)
            self.stored_step, self.last_checkpoint = snapshot.step, snapshot.metadata.progress
            self.newest = None if self._policy.snapshot.every.never else snapshot
        if self._owes_checkpoint:
            self.begin_write()
        return snapshot

    def holds(self, step: int) -> bool:
        newest = self.newest
        return step == (newest.step if newest else self.stored_step)

    def take(self, flattened: StateSnapshot) -> None:
        """Makes a copy the newest snapshot. The one before stays whole until then."""
        if not self._has_room:
            self.wait()
        with self._lock:
            reusable, self._spare = self._spare, None
            if self._write and self._write.snapshot is reusable:
                reusable = None
        snapshot = self._capture(flattened, reusable)
        with self._lock:
            self._spare, self.newest = self.newest, snapshot

    def begin_write(self) -> None:
        """Starts writing the newest snapshot, unless it is on disk or another is being written."""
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
            self.last_checkpoint, self._owes_checkpoint = snapshot.metadata.progress, False
            write = self._write = _Write(snapshot, time.monotonic() + self._policy.timeouts.save)
            threading.Thread(target=self._store, args=(write,), name="elastic-fsm checkpoint", daemon=True).start()

    def wait(self) -> None:
        """Waits for the write under way, if any, then does as `check`."""
        if write := self._write:
            write.done.wait(min(write.deadline - time.monotonic(), threading.TIMEOUT_MAX))
        self.check()

    def check(self) -> None:
        """Raises, once, what a write has failed of. The policy then decides; the next `load` writes again."""
        with self._lock:
            if self._write and time.monotonic() >= self._write.deadline:
                step, limit = self._write.snapshot.step, self._policy.cite("timeouts.save")
                self._error = TimeoutError(f"the checkpoint of step {step} was not written in time ({limit})")
                self._give_up()
            error, self._error = self._error, None
        if error:
            self._owes_checkpoint = True
            raise error

    def flush(self) -> None:
        """At the end of a run: gets the newest snapshot onto disk, or says why not."""
        for _ in ("the write under way", "the newest snapshot"):
            self.begin_write()
            try:
                self.wait()
            except Exception as error:
                logger.error("a last checkpoint could not be written: %s", summarize(error))

    def close(self) -> None:
        with self._lock:
            if self._write:
                step = self._write.snapshot.step
                logger.warning("gave up the checkpoint of step %d for lack of time; the one before stands", step)
                self._give_up()
            self._closed, self.newest, self._spare = True, None, None

    def _read(self, checkpoints: "CheckpointStore") -> SerializedSnapshot | None:
        return checkpoints.restore()

    def _capture(self, flattened: StateSnapshot, reusable: StateSnapshot | None) -> StateSnapshot:
        return capture(flattened, reusable)

    def _put_on_disk(self, checkpoints: "CheckpointStore", snapshot: StateSnapshot, cancelled: threading.Event) -> None:
        checkpoints.write(SerializedSnapshot.of(snapshot), cancelled)

    def _give_up(self) -> None:
        assert self._write
        self._write.cancelled.set()
        self._abandoned.append(self._write.done)
        self._write = None

    def _store(self, write: _Write) -> None:
        assert self._checkpoints
        failure = None
        try:
            self._put_on_disk(self._checkpoints, write.snapshot, write.cancelled)
        except Exception as error:
            failure = error
        with self._lock:
            if self._write is write:
                self._write, self._error = None, failure
                if failure is None:
                    self._note_stored(write.snapshot)
        write.done.set()

    def _note_stored(self, snapshot: StateSnapshot) -> None:
        self.stored_step = snapshot.step
        self._event_queue.post(events.Stored(snapshot.step))
        if self._policy.snapshot.every.never and self.newest is snapshot:
            self.newest = self._spare = None
