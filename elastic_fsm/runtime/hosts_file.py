"""Reads and writes `hosts.json`, in which a supervisor tells the next one what it knew of the hosts that joined it.

Its `lineage` is a random name that every in-memory snapshot of the run carries. A rewind changes it, which makes
the snapshots that agents still hold void.
"""

import json
import logging
import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from elastic_fsm.machine.healing import HealStage, SliceStatus
from elastic_fsm.runtime.errors import ElasticRuntimeError

VERSION = 1
FILE_NAME = "hosts.json"

logger = logging.getLogger("elastic_fsm")


@dataclass(frozen=True)
class HostRecord:
    """What is held against a host. Its times are Unix times."""

    status: SliceStatus = field(default_factory=SliceStatus)
    suspect_until: float = 0.0


@dataclass(frozen=True)
class KnownHosts:
    lineage: str = field(default_factory=lambda: secrets.token_hex(8))
    slices: Mapping[str, int] = field(default_factory=dict)  # the index that each slice's name last had
    records: Mapping[str, HostRecord] = field(default_factory=dict)  # by the host's name


def read_hosts(run_dir: Path) -> KnownHosts | None:
    """None if there is no such file, or it is damaged."""
    path = run_dir / FILE_NAME
    try:
        data = json.loads(path.read_bytes())
        if data["version"] > VERSION:
            raise ElasticRuntimeError(
                f"{path} has format version {data['version']}, and this release reads version {VERSION}; "
                "upgrade elastic-fsm, or delete the file"
            )
        slices = {name: int(index) for name, index in data["slices"].items()}
        return KnownHosts(str(data["lineage"]), slices, {name: _record(each) for name, each in data["hosts"].items()})
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except (ArithmeticError, AttributeError, KeyError, OSError, RecursionError, TypeError, ValueError) as error:
        logger.warning("%s is damaged (%r); going on without what it says of the hosts", path, error)
        return None


def write_hosts(run_dir: Path, known: KnownHosts) -> None:
    """Replaces the file whole. A failure is only logged."""
    hosts = {name: _fields(record) for name, record in known.records.items()}
    data = {"version": VERSION, "lineage": known.lineage, "slices": known.slices, "hosts": hosts}
    try:
        (draft := run_dir / f"{FILE_NAME}.new").write_text(json.dumps(data, indent=1) + "\n")
        draft.replace(run_dir / FILE_NAME)
    except OSError as error:
        logger.warning("cannot write %s (%s); a new supervisor would know less of the hosts", FILE_NAME, error)


def void_snapshots(run_dir: Path) -> None:
    """Keeps any later supervisor from restoring what agents now hold in memory. Call it with the lock held."""
    known = read_hosts(run_dir)
    (run_dir / FILE_NAME).unlink(missing_ok=True)  # unlike the write, this must not fail in silence
    if known:
        write_hosts(run_dir, replace(known, lineage=KnownHosts().lineage))


def _fields(record: HostRecord) -> dict[str, Any]:
    status = record.status
    return {
        "stage": status.stage,
        "since": max(status.since, 0.0),
        "until": _unless_never(status.until),
        "backoff_level": status.backoff_level,
        "failed_heals": status.failed_heals,
        "failed_starts": status.failed_starts,
        "suspect_until": _unless_never(record.suspect_until),
    }


def _record(fields: Mapping[str, Any]) -> HostRecord:
    status = SliceStatus(
        stage=HealStage(fields["stage"]),
        since=float(fields["since"]),
        until=_time(fields["until"]),
        backoff_level=int(fields["backoff_level"]),
        failed_heals=int(fields["failed_heals"]),
        failed_starts=int(fields["failed_starts"]),
    )
    return HostRecord(status, _time(fields["suspect_until"]))


def _unless_never(time: float) -> float | None:
    return None if time == math.inf else time


def _time(value: Any) -> float:
    return math.inf if value is None else float(value)
