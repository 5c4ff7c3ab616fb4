"""Messages about saving and restoring, between a worker and the coordinator.

Several name the steps that are `held`: their snapshots are still needed, so their buffers must not be overwritten.
"""

from collections.abc import Mapping

from elastic_fsm.machine import events
from elastic_fsm.machine.actions import StepPlan
from elastic_fsm.machine.replicas import ReplicaChecksum
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.rpc.codec import Message, record
from elastic_fsm.rpc.file_messages import FileInfo, FileSource
from elastic_fsm.rpc.storage_messages import CheckpointSource, TaskFailed


@record
class SnapshotMessage(Message):
    """The base of this module's messages."""


@record
class SnapshotSource:
    """A worker asks where each content is as it needs it, so what it is told does not grow with the job."""

    step: int
    name: str
    digests: tuple[str, ...]  # of the headers to read: one for all, each process's in order, or none if only its own


# Worker to coordinator.


@record
class SourcesWanted(SnapshotMessage):
    """The answer is `SourcesFound`."""

    snapshot: str
    content: str | None  # None for the header of this process
    process_index: int


@record
class RestoreRead(SnapshotMessage):
    """The worker has read its shards. The answer is `RestoreAccepted` or, if any found damage, another `Restore`."""

    damage: str | None = None


@record
class StateSized(SnapshotMessage):
    """What the coordinator needs in order to warn of too little memory or disk."""

    total_bytes: int
    own_bytes: int  # of this worker's shards
    free_memory: int | None  # on its host
    steps_left: int | None


@record
class SnapshotTaken(SnapshotMessage):
    at: Progress
    process_index: int
    files: tuple[FileInfo, ...]  # the header first
    scores: Mapping[str, float]  # the newest logged value that `checkpoint.keep_best` goes by, if there is one
    new_nan: str = ""  # the path of a leaf in which NaN has newly appeared
    checksums: tuple[ReplicaChecksum, ...] = ()  # under `numerics.compare_replicas`


@record
class ReadingsPassed(SnapshotMessage):
    """Under `numerics.watch`: this process's readings after the save of this step have passed."""

    step: int


@record
class CheckpointDue(SnapshotMessage):
    """From process 0: write the snapshot of this step, which it has taken or is about to take."""

    at: Progress


@record
class RestoreWanted(SnapshotMessage):
    """With no supervisor: this process has begun an attempt."""

    attempt: int
    plan: StepPlan


@record
class DiscardWanted(SnapshotMessage):
    """With no supervisor: the machine's `Discard`. Only process 0 is heeded."""

    after: int


@record
class WriteWanted(SnapshotMessage):
    """With no supervisor: write the newest snapshot now. Only process 0 is heeded."""

    is_retry: bool = False  # it is the machine's answer to a failed write


@record
class FlushWanted(SnapshotMessage):
    """With no supervisor: this process is ending. The answer is `FlushEnded`, once its shards are no longer needed."""


# Coordinator to worker.


@record
class Restore(SnapshotMessage):
    """Restore this snapshot, or this checkpoint. With neither, the job starts from `init_fn`."""

    attempt: int
    last_checkpoint: Progress
    held: tuple[int, ...]
    snapshot: SnapshotSource | None = None
    checkpoint: CheckpointSource | None = None
    stored_step: int = 0  # of the newest checkpoint that is known to be on disk


@record
class SourcesFound(SnapshotMessage):
    wanted: SourcesWanted
    sources: tuple[FileSource, ...]  # in the order in which to try them; none if every holder has been lost


@record
class RestoreAccepted(SnapshotMessage):
    attempt: int


@record
class RestoreFailed(SnapshotMessage):
    """With no supervisor, each process has to raise the error for its own state machine."""

    attempt: int
    failure: TaskFailed


@record
class SnapshotCommitted(SnapshotMessage):
    at: Progress
    held: tuple[int, ...]


@record
class SaveChecked(SnapshotMessage):
    """Under `numerics.watch`: the saves up to this step are good."""

    step: int


@record
class SnapshotsReleased(SnapshotMessage):
    held: tuple[int, ...]


@record
class CheckpointStored(SnapshotMessage):
    step: int
    path: str
    new_nan: str = ""
    step_without_nan: int = 0

    def event(self) -> events.Stored:
        return events.Stored(self.step, self.new_nan, self.step_without_nan)


@record
class FlushEnded(SnapshotMessage):
    pass
