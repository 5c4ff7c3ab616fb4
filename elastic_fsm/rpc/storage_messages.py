"""The tasks that the coordinator gives to a checkpoint writer, and their answers. A writer carries out one task."""

from collections.abc import Mapping

from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.rpc.codec import Message, record
from elastic_fsm.rpc.file_messages import Address, FileSource


@record
class StorageSpec:
    """Where a run keeps its checkpoints, with what shows that it is still the same place as at the launch."""

    run_dir: str
    location: str | None  # None for the run directory
    lock_inode: int | None = None
    mount_point: str | None = None  # of `location`, if that is a directory


@record
class RunIdentity:
    """Tells a run's own checkpoints from those of another run in the same location."""

    started: float  # when the run was first launched
    inherited_step: int | None  # the step that it first restored, whoever wrote it; None until it has restored


@record
class CheckpointSource:
    step: int
    folder: str
    manifest_crc: int  # tells a reader whether it sees the same checkpoint there
    proxy: Address | None  # serves the checkpoint to a reader that does not


@record
class WritePart:
    """Of the chunks of one content, taken in order, the `number`th of `out_of` equal runs."""

    content: str
    number: int
    out_of: int


@record
class RetentionNotes:
    """What decides how long the checkpoint of a snapshot, and those before it, are kept."""

    scores: Mapping[str, float]  # for `checkpoint.keep_best`
    new_nan: str = ""  # the path of a leaf in which NaN has newly appeared
    good_step: int | None = None  # under `numerics.watch`, the saves up to this step were good at its commit


# Tasks.


@record
class FindCheckpoint(Message):
    """Find the newest checkpoint with a good manifest. If `serves`, stay to serve it to other hosts until killed."""

    storage: StorageSpec
    run: RunIdentity
    stored_step: int  # of the newest checkpoint that the journal knows of
    damaged: Mapping[str, str]  # the steps to pass over, each with what is wrong
    serves: bool
    last_location: str | None = None  # the `checkpoint_dir` that the journal records


@record
class SetAsideDamaged(Message):
    storage: StorageSpec
    damaged: Mapping[str, str]
    restored_step: int


@record
class SetAsideNewer(Message):
    """Set aside the checkpoints after `step`, as a rewind does. The answer is `NewerSetAside`."""

    storage: StorageSpec
    run: RunIdentity
    step: int
    stored_step: int


@record
class BeginCheckpoint(Message):
    storage: StorageSpec
    run: RunIdentity
    step: int
    snapshot: str  # a name that no other snapshot has


@record
class Draft(Message):
    """The answer to `BeginCheckpoint`: the folder to write into."""

    folder: str
    token: str  # names an empty file there, which a host looks for to learn whether it sees that folder
    is_published: bool = False  # an earlier write of this snapshot got that far, though its answer was lost


@record
class WriteShards(Message):
    draft: Draft
    parts: tuple[WritePart, ...]
    files: tuple[FileSource, ...]  # those of the parts, and a header


@record
class PublishCheckpoint(Message):
    """Write the manifest, publish the draft, and delete the checkpoints that are no longer to be kept."""

    begun: BeginCheckpoint
    draft: Draft
    stores: tuple[str, ...]  # from each `ShardsWritten`
    digests: tuple[str, ...]
    headers: tuple[FileSource, ...]
    notes: RetentionNotes


@record
class DiscardDraft(Message):
    storage: StorageSpec
    draft: Draft


# Answers.


@record
class CheckpointFound(Message):
    checkpoint: CheckpointSource | None  # None if the run has never had one
    damaged: Mapping[str, str]  # those of the task, and those whose manifests are bad
    count: int = 0  # of the checkpoints that are there
    free_bytes: int | None = None  # None for a bucket
    was_rewound: bool = False  # `elastic-fsm checkpoints rewind` has set aside the task's `stored_step`


@record
class ShardsWritten(Message):
    stores: tuple[str, ...] | None  # the draft's folders that hold them; None if this host does not see the draft


@record
class CheckpointPublished(Message):
    path: str
    step_without_nan: int = 0  # of the newest checkpoint in which no NaN has newly appeared


@record
class NewerSetAside(Message):
    paths: tuple[str, ...]
    stored_step: int  # of the newest checkpoint that is left


@record
class TaskDone(Message):
    warnings: tuple[str, ...] = ()


@record
class TaskFailed(Message):
    """An error, classified where it was raised."""

    kind: Trigger
    message: str
    rule: str = ""
    traceback: str = ""
    errno: int | None = None  # of an `OSError`
