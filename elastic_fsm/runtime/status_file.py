"""Reads and writes `status.json`, in which a live run says where it stands. Only `elastic-fsm status` reads it."""

import contextlib
import json
from dataclasses import dataclass
from enum import StrEnum, auto
from pathlib import Path

from elastic_fsm.policy.vocabulary import State
from elastic_fsm.runtime.typed_json import from_json

VERSION = 1
FILE_NAME = "status.json"

# The values of `RunStatus.outcome` besides those of `Outcome`.
STARTING = "starting"
RUNNING = "running"
UNRESPONSIVE = "unresponsive"
CRASHED = "crashed"


class Health(StrEnum):
    """Of a slice or a worker. docs/status.md explains each."""

    ACTIVE = auto()
    STARTING = auto()
    SLOW = auto()
    SILENT = auto()
    NOTICED = auto()
    SPARE = auto()
    STABILIZING = auto()
    SUSPECT = auto()
    HEALING = auto()
    QUARANTINED = auto()
    EVICTED = auto()
    DRAINED = auto()
    ABSENT = auto()
    DOWN = auto()
    STOPPED = auto()
    UNKNOWN = auto()


@dataclass
class SliceRow:
    slice: int
    health: Health
    name: str | None = None  # the one that its agents joined under
    hosts: tuple[str, ...] = ()
    step_seconds: float | None = None


@dataclass
class WorkerRow:
    rank: int
    slice: int
    host: str
    pid: int
    health: Health
    step: int | None = None
    step_seconds: float | None = None
    location: str = ""  # the function and line that its main thread is at


@dataclass
class LastSave:
    step: int
    time: float | None


@dataclass
class RetriesLeft:
    """None stands for no limit."""

    in_a_row: int | None
    total: int | None


@dataclass
class RunStatus:
    state: State
    step: int
    outcome: str
    live: bool  # a process is running it
    updated_at: float
    journal_time: float  # of the newest journal line that this takes in
    host: str | None = None  # of the supervisor, or of the one process
    pid: int | None = None
    attempt: int = 0
    num_steps: int | None = None
    step_seconds: float | None = None
    snapshot: LastSave | None = None
    checkpoint: LastSave | None = None
    retries_left: RetriesLeft | None = None
    paused: bool = False
    drained: tuple[int, ...] = ()
    message: str = ""  # of the newest decision
    active_slices: tuple[int, ...] = ()
    slices: tuple[SliceRow, ...] = ()
    workers: tuple[WorkerRow, ...] = ()

    @property
    def refresh_seconds(self) -> float:
        """How often the file is replaced. Less often in a large job, so that its share of a core stays the same."""
        return max(1.0, max(len(self.slices), len(self.workers)) / 1000)


def write_status_file(run_dir: Path, status: RunStatus) -> None:
    """Replaces the file whole. If that fails it is removed, since its process ids may be out of date."""
    path, draft = run_dir / FILE_NAME, run_dir / f"{FILE_NAME}.new"
    try:
        draft.write_text(json.dumps({"version": VERSION, **vars(status)}, default=vars) + "\n")
        draft.replace(path)
    except FileNotFoundError:  # the directory has been moved, so the file at this path may be another run's
        pass
    except OSError:  # the journal warns of a run directory that cannot be written
        for leftover in (draft, path):
            with contextlib.suppress(OSError):
                leftover.unlink()


def read_status_file(run_dir: Path) -> RunStatus | None:
    """None if there is no such file, or it is damaged or of another version."""
    path = run_dir / FILE_NAME
    try:
        data = json.loads(path.read_bytes()) if path.is_file() else {}
        status: RunStatus | None = from_json(RunStatus, data) if data.pop("version") == VERSION else None
    except (AttributeError, KeyError, OSError, RecursionError, TypeError, ValueError):
        return None
    return status
