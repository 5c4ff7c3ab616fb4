"""What lets a snapshot outlive its supervisor. `coordinator/handover.py` explains how."""

from elastic_fsm.rpc.codec import Message, record
from elastic_fsm.rpc.file_messages import Address, FileInfo
from elastic_fsm.rpc.storage_messages import RetentionNotes, RunIdentity


@record
class HeldFile:
    info: FileInfo
    slice: int
    origin: tuple[int, int]  # as in `ShardFile`
    processes: tuple[int, ...]  # those that have this header; empty for the commonest header, and for shards


@record
class SnapshotRecord:
    """One host's part of a snapshot, with what is needed to tell when the parts are complete."""

    lineage: str
    attempt: int
    step: int
    name: str
    content_count: int
    digest_count: int
    notes: RetentionNotes
    files: tuple[HeldFile, ...]


@record
class RescuePlan:
    """How the agents get the newest snapshot into storage if no supervisor comes."""

    lineage: str
    run_dir: str
    location: str | None
    run: RunIdentity
    rescuers: tuple[Address, ...]  # the agents to ask, in order
    holders: tuple[Address, ...]  # of the snapshot's files; only a rescuer is told


@record
class KeepRecord(Message):
    """Supervisor to agent: keep the record for as long as any of its files."""

    record: SnapshotRecord
    plan: RescuePlan


@record
class RescueWanted(Message):
    """From an agent that is about to exit, to a rescuer's port. The answer is `RescueEnded`."""


@record
class RescueEnded(Message):
    is_settled: bool  # false if another rescuer might do better
    outcome: str  # for the log
