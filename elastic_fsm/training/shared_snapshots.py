"""A supervised worker's snapshots. They go into shared memory that the host's agent keeps, and outlive the worker."""

import queue
import secrets
import threading
from collections.abc import Callable, Sequence

import jax

from elastic_fsm.checkpoint import shared_memory
from elastic_fsm.checkpoint.serialization import SerializedSnapshot, deserialize
from elastic_fsm.checkpoint.shared_memory import LocalShards, SharedMemoryBuffer
from elastic_fsm.checkpoint.snapshot import StateSnapshot
from elastic_fsm.checkpoint.tree_structure import Template
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.rpc import process_messages as wire
from elastic_fsm.rpc.shared_file import SharedFile
from elastic_fsm.runtime.listeners import ListenerDispatcher
from elastic_fsm.runtime.supervisor_client import SupervisorClient

LISTENER_SECONDS = 2.0
"""How long a commit waits for the listeners. What they have not heard by the worker's death is lost."""


class SharedSnapshotStore:
    """The `SnapshotStore` of a supervised worker. The supervisor commits a snapshot once every rank has taken it."""

    has_disk = True
    wants_start = False  # a retry runs the script, and so `init_fn`, in a new process
    would_wait = False

    def __init__(self, supervisor: SupervisorClient, listeners: ListenerDispatcher) -> None:
        self.last_checkpoint = Progress()
        self.files_to_restore: Sequence[SharedFile] = ()
        self.slice_of_process: Sequence[int] = ()  # by JAX's process index
        self._supervisor = supervisor
        self._listeners = listeners
        self._digests: Sequence[str] = ()
        self._held: Progress | None = None  # of the newest saved state
        self._newest: list[SharedMemoryBuffer] = []
        self._reusable: list[SharedMemoryBuffer] = []
        self._commits: queue.SimpleQueue[wire.SnapshotCommitted] = queue.SimpleQueue()
        self._checkpoint_begun = threading.Event()

    def on_message(self, message: wire.Restore | wire.SnapshotCommitted | wire.CheckpointBegun) -> None:
        match message:
            case wire.Restore():
                self._digests = message.digests
                self.last_checkpoint = message.last_checkpoint
            case wire.SnapshotCommitted():
                self._commits.put(message)
            case wire.CheckpointBegun():
                self._checkpoint_begun.set()

    def load(self, learn_template: Callable[[], Template | None]) -> StateSnapshot | None:
        files, self.files_to_restore = self.files_to_restore, ()
        if not files:
            return None
        serialized = shared_memory.read(files, self._digests)
        self._held = serialized.metadata.progress
        return deserialize(serialized, learn_template(), f"the saved state of step {self._held.step}")

    def holds(self, step: int) -> bool:
        return self._held is not None and self._held.step == step

    def take(self, flattened: StateSnapshot) -> None:
        """Returns once the supervisor has committed the snapshot."""
        parts = self._split(LocalShards.of(SerializedSnapshot.of(flattened)))
        buffers = self._reusable or [SharedMemoryBuffer() for _ in parts]
        described = []
        for buffer, part in zip(buffers, parts, strict=True):
            buffer.write(part)
            described.append(wire.FileInfo(secrets.token_hex(8), buffer.file.size, frozenset(part.contents())))
        self._listeners.flush(LISTENER_SECONDS)
        report = wire.SnapshotTaken(flattened.metadata.progress, parts[0].digest, tuple(described))
        names, files = tuple(info.name for info in described), tuple(buffer.file for buffer in buffers)
        self._supervisor.channel.send(wire.KeepFiles(names, files, self._supervisor.with_progress(report)))
        committed = self._commits.get()
        self._held = flattened.metadata.progress
        self._reusable = self._newest if committed.may_reuse else []
        self._newest = [] if self._supervisor.policy.snapshot.every.never else buffers

    def write_as_scheduled(self) -> None:
        """Rank 0 asks the supervisor for the write, and waits until the one before it has ended."""
        assert self._held
        self.last_checkpoint = self._held
        if self._supervisor.rank == 0:
            self._checkpoint_begun.clear()
            self._supervisor.report(wire.CheckpointDue(self._held))
            self._checkpoint_begun.wait()

    def write_and_wait(self, give_up: Callable[[], bool]) -> None:
        """The supervisor itself has the last checkpoint of an attempt written, and waits for it."""

    def check_deadline(self) -> None:
        """The supervisor times the writes."""

    def _split(self, own: LocalShards) -> list[LocalShards]:
        """This process's shards and, for another slice to keep, those that would be lost with this slice."""
        own_slice = self.slice_of_process[jax.process_index()]
        neighbours = frozenset(process for process, index in enumerate(self.slice_of_process) if index == own_slice)
        return [own] if len(neighbours) == len(self.slice_of_process) else [own, own.held_only_by(neighbours)]
