"""Messages between the supervisor and a worker or a checkpoint writer. The host's agent relays them."""

from collections.abc import Mapping
from dataclasses import field

from elastic_fsm.machine import events
from elastic_fsm.machine.blame import ErrorTrait
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.machine.transition import Transition
from elastic_fsm.policy.vocabulary import Outcome, Trigger
from elastic_fsm.rpc.codec import Message, record
from elastic_fsm.rpc.shared_file import SharedFile

# What a process is started with.


@record
class AttemptSpec:
    """What all the workers of an attempt are told."""

    number: int
    command: tuple[str, ...]  # the script, then its arguments
    slices: tuple[int, ...]  # in the order of their ranks
    workers_per_slice: int
    total_slices: int
    coordinator_host: str
    coordinator_port: int
    cpu_devices: int | None  # for each worker; None leaves the count to the script

    @property
    def workers(self) -> int:
        return len(self.slices) * self.workers_per_slice

    def slice_of(self, rank: int) -> int:
        return self.slices[rank // self.workers_per_slice]


@record
class WorkerSpec(Message):
    attempt: AttemptSpec
    rank: int
    gpus: tuple[int, ...]
    variables: Mapping[str, str]  # to add to the environment
    host: str  # the address to listen on
    compile_cache: str


@record
class WriterSpec(Message):
    run_dir: str
    location: str | None  # of the checkpoints, if they are not in the run directory
    stored_step: int  # the newest checkpoint that the journal knows of


# Files, which go no further than the agent. The supervisor knows them only by name.


@record
class FileInfo:
    """Describes one file of a snapshot."""

    name: str
    size: int
    contents: frozenset[str]  # a snapshot is whole while each of its content names is in some file


@record
class KeepFiles(Message):
    """Process to agent: keep these files under these names, then pass `message` on."""

    names: tuple[str, ...]
    files: tuple[SharedFile, ...]
    message: Message


@record
class WithFiles(Message):
    """Agent to process: a message of the supervisor's, with the files that it is about."""

    files: tuple[SharedFile, ...]
    message: Message


# Worker to supervisor.


@record
class WorkerReport(Message):
    progress: tuple[int, ...] = field(default=(), kw_only=True)  # the step first; it changes whenever work finishes


@record
class Heartbeat(WorkerReport):
    location: str  # the function and line that the main thread is at


@record
class Joined(WorkerReport):
    """The script has called `run_with_policy`."""

    process_index: int  # JAX's, which on a TPU need not be the rank
    has_probe: bool
    num_steps: int | None


@record
class EventPosted(WorkerReport):
    """An event for the machine. Most count only once every rank has posted them."""

    event: events.Event


@record
class ErrorRaised(WorkerReport):
    """An exception, classified. A checkpoint writer sends it too."""

    kind: Trigger
    message: str
    rule: str = ""
    traits: frozenset[ErrorTrait] = frozenset()
    traceback: str = ""
    exit_code: int | None = None  # what the script gave `sys.exit` before its run began, as argparse does


@record
class TimeLimitSet(WorkerReport):
    """The work from now on must finish within this time. None says that this worker only waits for others."""

    seconds: float | None
    description: str = ""


@record
class SnapshotTaken(WorkerReport):
    """The first file is all of this worker's shards. A second is those that only its slice has, for another to keep."""

    at: Progress
    digest: str  # of the values that may differ between workers
    files: tuple[FileInfo, ...]


@record
class CheckpointDue(WorkerReport):
    """From rank 0: write the snapshot that was just committed. The answer is `CheckpointBegun`."""

    at: Progress


@record
class ImportsListed(WorkerReport):
    modules: Mapping[str, str]  # each module's name, and its file


@record
class ReadyToExit(WorkerReport):
    """The script is over and its files are flushed, so a kill loses nothing."""


@record
class ScriptFailed(WorkerReport):
    """The script raised, or exited non-zero, after the run was complete."""

    exit_code: int


# Supervisor to worker.


@record
class Restore(Message):
    """Comes with the files of the snapshot to restore; with none, the job starts from `init_fn`."""

    digests: tuple[str, ...]  # by process index, or one for all
    saved_at: int | None  # the step at which the last attempt stopped and saved, if it did
    last_checkpoint: Progress
    data_end: int | None


@record
class AllJoined(Message):
    rank_of_process: tuple[int, ...]  # by JAX's process index; empty if each index is the rank


@record
class StartStepping(Message):
    pass


@record
class StopStepping(Message):
    """Stop after this step, without a save."""


@record
class SnapshotCommitted(Message):
    may_reuse: bool  # whether the buffers of the snapshot before it may be overwritten


@record
class CheckpointBegun(Message):
    """No earlier write is in the way of the checkpoint that is due, so the steps can go on."""


@record
class RunProbe(Message):
    """Call the script's probe, and post `Polled`."""


@record
class ListImports(Message):
    pass


@record
class TransitionTaken(Message):
    transition: Transition


@record
class EndAttempt(Message):
    outcome: Outcome | None  # None if the run goes on in new workers


# Between the supervisor and a checkpoint writer.


@record
class WriteCheckpoint(Message):
    """Comes with the snapshot's files."""

    digests: tuple[str, ...]


@record
class CheckpointWritten(Message):
    pass


@record
class ReadCheckpoint(Message):
    """Read the newest whole checkpoint into a file in memory."""


@record
class CheckpointRead(Message):
    step: int
    digest: str
    file: FileInfo | None  # None if there has never been a checkpoint
