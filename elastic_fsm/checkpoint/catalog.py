"""Finds, lists, rewinds and forks checkpoints, given only the path that a user has typed."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from elastic_fsm.checkpoint import array_store, checkpoint_files, manifest
from elastic_fsm.checkpoint.chunks import Bytes, DamageError
from elastic_fsm.checkpoint.description import Description
from elastic_fsm.checkpoint.file_systems import copy_file, file_system_of
from elastic_fsm.checkpoint.manifest import MANIFEST, Summary
from elastic_fsm.checkpoint.storage import Storage
from elastic_fsm.runtime import journal
from elastic_fsm.runtime.error_to_event import summarize
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.history import read_history, seconds_to_wait_for_exit
from elastic_fsm.runtime.hosts_file import void_snapshots
from elastic_fsm.runtime.lock import lock_run_dir

_IMPORT_ADVICE = "one that plain Orbax wrote needs `elastic-fsm checkpoints import` first"


@dataclass(frozen=True)
class ListedCheckpoint:
    step: int
    path: str
    summary: Summary | None  # None if its manifest is missing or damaged


def find_storage(path: str) -> Storage:
    """`path` is a run directory, or a location. A run's journal says whether its checkpoints are elsewhere."""
    files = file_system_of(path)
    if not files.exists(path):
        raise ElasticRuntimeError(f"{path} does not exist")
    if Path(path).is_file():
        raise ElasticRuntimeError(f"{path} is a file; name a run directory or a checkpoint_dir")
    if files.exists(f"{path}/{MANIFEST}"):
        raise ElasticRuntimeError(f"{path} is one checkpoint; name its run directory or its checkpoint_dir")
    if not path.startswith("gs://") and files.exists(f"{path}/{journal.FILE_NAME}"):
        return Storage(path, read_history(Path(path, journal.FILE_NAME)).checkpoint_dir)
    return Storage(path, None if files.exists(f"{path}/checkpoints") else path)


def list_checkpoints(storage: Storage) -> list[ListedCheckpoint]:
    """Oldest first."""
    return [ListedCheckpoint(step, storage.folder(step), storage.summary(step)) for step in reversed(storage.steps())]


def find_checkpoint(path: str, step: int | None) -> str:
    """Returns its folder. `path` is a run directory, a location, or that folder itself."""
    if not file_system_of(path).exists(f"{path}/{MANIFEST}"):
        return _choose(find_storage(path), step)
    if step not in (None, found := _describe(path)["step"]):
        raise ElasticRuntimeError(f"{path} is the checkpoint of step {found}, and not of step {step}")
    return path


def _choose(storage: Storage, step: int | None) -> str:
    """The folder of that step's checkpoint, or of the newest."""
    if not (steps := storage.steps()):
        raise ElasticRuntimeError(f"there is no checkpoint in {storage.root}; {_IMPORT_ADVICE}")
    if step is not None and step not in steps:
        known = ", ".join(map(str, reversed(steps[:20])))
        raise ElasticRuntimeError(f"{storage.root} has no checkpoint of step {step}; its newest are {known}")
    folder = storage.folder(steps[0] if step is None else step)
    if not storage.files.exists(f"{folder}/{MANIFEST}"):
        raise ElasticRuntimeError(f"cannot read the checkpoint {folder}: it has no {MANIFEST}; {_IMPORT_ADVICE}")
    return folder


@contextlib.contextmanager
def reading(folder: str) -> Iterator[None]:
    """Turns what goes wrong with a checkpoint's files into a message for the user."""
    try:
        yield
    except (DamageError, OSError) as error:
        raise ElasticRuntimeError(f"cannot read the checkpoint {folder}: {error}") from error


def key_reader(folder: str) -> checkpoint_files.ReadKey:
    """As `checkpoint_files.key_reader`, but a file that cannot be parsed raises `DamageError`."""
    read_key = checkpoint_files.key_reader(folder)

    def read(key: str) -> Bytes:
        try:
            return read_key(key)
        except ValueError as error:  # TensorStore's, for a file that is cut short or missing
            raise DamageError(f"{key} cannot be read: {summarize(error)}") from error

    return read


def _describe(folder: str) -> Description:
    with reading(folder):
        return manifest.decode(file_system_of(folder).read(f"{folder}/{MANIFEST}"), folder)


def rewind(run_dir: Path, step: int) -> list[str]:
    """Sets aside the checkpoints after `step`, newest first. Returns where they are now."""
    if not (run_dir / journal.FILE_NAME).exists():
        raise ElasticRuntimeError(f"{run_dir} is not a run directory: it has no {journal.FILE_NAME}")
    with lock_run_dir(run_dir, seconds_to_wait_for_exit(run_dir)):
        storage = find_storage(str(run_dir))
        _describe(_choose(storage, step))
        void_snapshots(run_dir)
        return [storage.set_aside(newer, storage.rewound) for newer in storage.steps() if newer > step]


def fork(source: str, step: int | None, run_dir: Path, location: str | None) -> str:
    """Makes a checked copy of a checkpoint the first of a new run, and returns the copy's path."""
    folder = find_checkpoint(source, step)
    if run_dir.parent == Path(folder).parent and run_dir.name.isdecimal():
        raise ElasticRuntimeError(f"{run_dir} would pass for one of the first run's checkpoints; name another place")
    described = _describe(folder)
    with new_checkpoint(run_dir, location, described["step"]) as draft, reading(folder):
        for name in set(file_system_of(folder).files(folder)) - {MANIFEST}:
            copy_file(f"{folder}/{name}", f"{draft}/{name}")
        data = file_system_of(folder).read(f"{folder}/{MANIFEST}")  # raises if a live run has deleted it meanwhile
        read = key_reader(draft)
        for number, entry in enumerate(described["leaves"]):
            if "value" not in entry:
                checkpoint_files.open_array(read, described, number).verify()
        if "summary" in described and (summary := manifest.decode_summary(data)):
            fields = {name: value for name, value in described.items() if name not in ("summary", "version")}
            data = manifest.encode(replace(summary, run=None), fields)
        array_store.write_files(draft, {MANIFEST: data})
    return Storage(str(run_dir), location).folder(described["step"])


@contextlib.contextmanager
def new_checkpoint(run_dir: Path, location: str | None, step: int) -> Iterator[str]:
    """Yields a folder to write into, which then becomes the first checkpoint of a new run."""
    storage = Storage(str(run_dir), location)
    if (run_dir / journal.FILE_NAME).exists() or Storage(str(run_dir), None).steps():
        raise ElasticRuntimeError(f"{run_dir} holds a run already; name a new directory")
    if storage.steps():
        raise ElasticRuntimeError(f"{location} holds checkpoints already; name a new checkpoint_dir")
    with lock_run_dir(run_dir):
        storage.remove_leftovers()
        draft = storage.new_draft(step)
        try:
            yield draft
            storage.publish(draft, step)
        finally:
            storage.discard_draft(draft)
