"""A training process's end of the state path: it takes this process's part of each snapshot, and reads it back.

The coordinator does the rest. It runs in the supervisor or, without one, on a thread of process 0.
"""

import contextlib
import functools
import queue
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import TypeVar

import jax

from elastic_fsm.checkpoint import serialization, sources, transfer
from elastic_fsm.checkpoint.chunks import DamageError
from elastic_fsm.checkpoint.local_shards import LocalShards
from elastic_fsm.checkpoint.serialization import SavedState
from elastic_fsm.checkpoint.snapshot import StateSnapshot
from elastic_fsm.checkpoint.snapshot_buffers import SnapshotBuffers
from elastic_fsm.checkpoint.snapshot_files import SnapshotReader
from elastic_fsm.machine import events
from elastic_fsm.machine.actions import StepPlan
from elastic_fsm.machine.replicas import ReplicaChecksum
from elastic_fsm.machine.schedule import SMALL_STATE_BYTES, Progress, snapshot_generations
from elastic_fsm.machine.timing import INTERRUPTIBLE_WAIT_SECONDS
from elastic_fsm.policy.model import Policy
from elastic_fsm.rpc import snapshot_messages as wire
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.file_messages import KeepFiles, WithFiles
from elastic_fsm.rpc.server import RangeClient
from elastic_fsm.runtime.background import in_background, lower_thread_priority
from elastic_fsm.runtime.error_to_event import describe_fault, one_line
from elastic_fsm.runtime.errors import ElasticRuntimeError, StorageError
from elastic_fsm.runtime.event_queue import EventSink
from elastic_fsm.runtime.listeners import ListenerDispatcher
from elastic_fsm.runtime.memory import free_memory
from elastic_fsm.training.source_finder import SourceFinder

_Read = TypeVar("_Read")


class BadNumbersError(ElasticRuntimeError):
    """Ends an attempt whose results are wrong."""

    def __init__(self, event: events.NumbersBad) -> None:
        super().__init__(event.fault.message)
        self.event = event


@dataclass(frozen=True)
class SnapshotNotes:
    """What the coordinator is told of a snapshot, besides its files."""

    scores: Mapping[str, float]
    checksums: tuple[ReplicaChecksum, ...] = ()
    nan_error: Callable[[str], BadNumbersError] | None = None  # if set, new NaN in a leaf keeps it from being committed


@dataclass(frozen=True)
class _Taken:
    buffers: SnapshotBuffers
    outline: StateSnapshot  # has the state's classes and functions, for a restore in this same process


class SnapshotStore:
    """Every process makes the same calls at the same steps, on its training thread.

    The coordinator's messages wait in a queue for that thread, so an interrupted step leaves no lock held.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        send: Callable[[Message], None],
        token: str,
        has_disk: bool,
        listeners: ListenerDispatcher,
        event_queue: EventSink,
        before_commit: Callable[[], None] = lambda: None,
    ) -> None:
        """`send` leads to the coordinator, through this host's agent. `before_commit` may block the commit."""
        self.has_disk = has_disk
        self.last_checkpoint = Progress()  # of the newest checkpoint, even if it is still being written
        self.stored_step = 0  # of the newest checkpoint that is known to be on disk
        self._policy = policy
        self._send = send
        self._token = token
        self._listeners = listeners
        self._event_queue = event_queue
        self._before_commit = before_commit
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._finder = SourceFinder(send, policy.timeouts.resume)
        self._attempt = 0
        self._saved: Progress | None = None  # of the newest saved state
        self._uncommitted: int | None = None  # the step of a snapshot that has been taken, and awaits its commit
        self._unchecked: int | None = None  # the step of the newest snapshot, until it is known to be good
        self._held: tuple[int, ...] = ()
        self._taken: dict[int, _Taken] = {}  # by step
        self._free: list[SnapshotBuffers] = []
        self._file_bytes: Mapping[str, int] = {}
        self._total_bytes = 0
        self._reporting: Future[None] | None = None

    def on_message(self, message: Message) -> None:
        """For the thread that hears from the agent."""
        if isinstance(message, WithFiles):
            assert isinstance(message.message, wire.SourcesFound)
            self._finder.on_answer(message.message, dict(zip(message.names, message.files, strict=True)))
            return
        if isinstance(message, wire.SnapshotCommitted) and message.at.step:
            if not self._policy.numerics.watch:
                self._listeners.dispatch("on_commit", message.at.step)
            self._event_queue.post(events.Committed(self._attempt, message.at.step, message.at.seconds))
        elif isinstance(message, wire.SaveChecked):
            self._listeners.dispatch("on_commit", message.step)
            self._event_queue.post(events.Checked(message.step))
        elif isinstance(message, wire.CheckpointStored):
            self._listeners.dispatch("on_checkpoint", message.step, message.path)
            self._event_queue.post(message.event())
            self.stored_step = message.step
        elif isinstance(message, wire.Restore):  # here, so that it keeps its order with the news of a write
            self.stored_step = message.checkpoint.step if message.checkpoint else message.stored_step
        self._messages.put(message)

    # Restoring.

    def restore(
        self, attempt: int, plan: StepPlan, read: Callable[[SavedState | StateSnapshot], _Read]
    ) -> _Read | None:
        """Calls `read` with the newest saved state, and with older ones for as long as any process finds damage.

        Returns what it gave for the one that counts, or None if nothing is saved. A snapshot that this process took
        comes with its classes, as a `StateSnapshot`.
        """
        self.wait_until_reported()
        self._send(wire.RestoreWanted(attempt, plan))
        result = None
        while True:
            match self._receive():
                case wire.Restore() as order if order.attempt == attempt:
                    self._begin(order)
                    if not (order.snapshot or order.checkpoint):
                        return None
                    result = None  # frees the devices for the next read
                    result = self._read(order, read)
                case wire.RestoreAccepted(accepted) if accepted == attempt:
                    return result
                case wire.RestoreFailed(failed, failure) if failed == attempt:
                    raise StorageError(failure)

    def _begin(self, order: wire.Restore) -> None:
        self._attempt = order.attempt
        self.last_checkpoint = order.last_checkpoint
        self._saved = None
        self._uncommitted = None
        self._unchecked = None
        self._file_bytes = {}
        self._release_all_but(order.held)

    def _read(self, order: wire.Restore, read: Callable[[SavedState | StateSnapshot], _Read]) -> _Read | None:
        try:
            with contextlib.closing(RangeClient(self._token, self._policy.slices.lease)) as client:
                if order.snapshot:
                    saved = self._open_snapshot(order.snapshot, client)
                else:
                    assert order.checkpoint
                    saved = sources.open_checkpoint(order.checkpoint, client, self._policy)
                saved = serialization.for_this_process(saved)
                taken = order.snapshot and self._taken.get(order.snapshot.step)
                result = read(serialization.with_outline(saved, taken.outline) if taken else saved)
        except DamageError as error:
            self._send(wire.RestoreRead(damage=one_line(str(error))))
            return None
        self._saved = saved.metadata.progress
        self._send(wire.RestoreRead())
        return result

    def _open_snapshot(self, source: wire.SnapshotSource, client: RangeClient) -> SavedState:
        reader = SnapshotReader(functools.partial(self._finder.find, source.name), client)
        if not (digests := source.digests):
            digests = tuple(header.info.content for header, _ in self._finder.find(source.name, None)[:1])
        if not digests:
            raise ConnectionError("every host that held this process's values has been lost")
        return sources.open_snapshot(source.step, digests, reader)

    # Saving.

    def prepare(self, flattened: StateSnapshot, steps_left: int | None) -> None:
        """Before an attempt's first step: tells the coordinator the state's size, and starts to allocate a buffer."""
        shards = self._measure(flattened)
        self._send(wire.StateSized(shards.total_bytes, shards.file_bytes.total(), free_memory(), steps_left))
        self._release_all_but(self._held)

    def leaves_with_nan(self, flattened: StateSnapshot) -> list[str]:
        """Reads this process's shards of a live state, one at a time."""
        if not self._looks_for_nan:
            return []
        return self._measure(flattened).leaves_with_nan(lambda _, shard: transfer.on_host(shard.data_in(flattened)))

    @property
    def _looks_for_nan(self) -> bool:
        return self.has_disk or bool(self._policy.numerics.watch)

    @property
    def has_saved(self) -> bool:
        return self._saved is not None

    def holds(self, step: int) -> bool:
        """Whether the newest saved state is of this step. It may still await its commit."""
        return self._saved is not None and self._saved.step == step

    @property
    def is_small(self) -> bool:
        """Whether the steps wait for each commit. Every process gives the same answer."""
        return self._total_bytes <= SMALL_STATE_BYTES

    def would_wait(self) -> bool:
        """Whether a snapshot had better be put off: it would wait for a buffer, or replace one that is not checked."""
        while not self._messages.empty():
            self._receive()
        if self.is_small:
            return False
        return self._unchecked is not None or not self.has_room() or any(each.is_allocating for each in self._free)

    def has_room(self) -> bool:
        return self._uncommitted is None and len(self._held) < snapshot_generations(self._policy, self._total_bytes)

    def wait_for_room(self) -> None:
        while not self.has_room():
            self._receive()

    def take(self, flattened: StateSnapshot, notes: SnapshotNotes) -> None:
        """Copies this process's shards. For a large state, the checksums follow behind the steps."""
        self.wait_for_room()
        shards = self._measure(flattened)
        buffers = self._free.pop() if self._free else SnapshotBuffers()
        buffers.fill(shards, flattened)
        self._taken[flattened.step] = _Taken(buffers, shards.outline)
        self._uncommitted = flattened.step
        self._saved = flattened.metadata.progress
        self._unchecked = flattened.step if self._policy.numerics.watch and flattened.step else None
        if self.is_small:
            self._report(buffers, shards, notes)
        else:
            self._reporting = in_background(functools.partial(self._report_or_post_error, buffers, shards, notes))

    def report_passed(self, step: int) -> None:
        self._send(wire.ReadingsPassed(step))

    def wait_for_commit(self) -> None:
        """Returns once the newest snapshot is committed, and the state machine has heard of it."""
        while self._uncommitted is not None:
            self._receive()
        self._event_queue.deliver()

    def wait_until_reported(self) -> None:
        """Returns once the coordinator has been sent every snapshot that was taken. Any thread may call it."""
        if self._reporting:
            wait([self._reporting])

    def ask_for_checkpoint(self, at: Progress) -> None:
        """Has the snapshot of this step written once it is committed. Call it before `take`."""
        self.last_checkpoint = at
        if jax.process_index() == 0:
            self._send(wire.CheckpointDue(at))

    def write_and_wait(self, give_up: Callable[[], bool]) -> None:
        """Returns once the newest snapshot is on disk, through any retries, or once `give_up()` is true."""
        if self.has_disk and self._saved:
            self._send(wire.WriteWanted())
            while self.stored_step < self._saved.step and not give_up():
                self._receive()

    def close(self) -> None:
        """Frees the buffers at once, even if something still refers to this object."""
        self._taken = {}
        self._free = []

    def _measure(self, flattened: StateSnapshot) -> LocalShards:
        shards = LocalShards(flattened, jax.process_index())
        self._file_bytes = shards.file_bytes
        self._total_bytes = shards.total_bytes
        return shards

    def _report(self, buffers: SnapshotBuffers, shards: LocalShards, notes: SnapshotNotes) -> None:
        metadata = shards.outline.metadata
        with_nan = shards.leaves_with_nan(buffers.view) if self._looks_for_nan else []
        at_start = set(metadata.nan_at_start or ())
        path = next((path for path in with_nan if path not in at_start), "")
        if path and notes.nan_error:
            raise notes.nan_error(path)
        infos, files = zip(*buffers.finish(shards), strict=True)
        self._before_commit()
        taken = wire.SnapshotTaken(metadata.progress, jax.process_index(), infos, notes.scores, path, notes.checksums)
        self._send(KeepFiles(tuple(info.name for info in infos), files, taken))

    def _report_or_post_error(self, buffers: SnapshotBuffers, shards: LocalShards, notes: SnapshotNotes) -> None:
        try:
            lower_thread_priority()
            self._report(buffers, shards, notes)
        except BadNumbersError as error:
            self._event_queue.post(error.event, error)
        except Exception as error:
            self._event_queue.post(describe_fault(self._policy, error, self._attempt), error)

    def _receive(self) -> Message | None:
        """Waits a moment for the coordinator's next message, and notes which buffers it frees."""
        try:
            message = self._messages.get(timeout=INTERRUPTIBLE_WAIT_SECONDS)
        except queue.Empty:
            return None
        if isinstance(message, wire.SnapshotCommitted):
            self._uncommitted = None
        if isinstance(message, wire.SaveChecked) and message.step == self._unchecked:
            self._unchecked = None
        if isinstance(message, wire.SnapshotCommitted | wire.SnapshotsReleased):
            self._release_all_but(message.held)
        return message

    def _release_all_but(self, held: tuple[int, ...]) -> None:
        self._held = held
        for step in self._taken.keys() - {*held, self._uncommitted}:
            self._free.append(self._taken.pop(step).buffers)
        if self._policy.snapshot.every.never:  # memory is then used only while a checkpoint is written
            self._free.clear()
        elif self._file_bytes and not self._free and self.has_room() and not self.is_small:
            self._free.append(SnapshotBuffers())
            self._free[0].allocate_in_background(self._file_bytes)
