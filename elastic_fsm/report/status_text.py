"""Shows a run's status as lines of text, or as data for JSON."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from elastic_fsm.machine.narration import name_slices
from elastic_fsm.policy.quantities import format_duration
from elastic_fsm.policy.vocabulary import State
from elastic_fsm.report.text import aligned
from elastic_fsm.runtime.status_file import (
    RUNNING,
    UNRESPONSIVE,
    Health,
    LastSave,
    RetriesLeft,
    RunStatus,
    SliceRow,
    WorkerRow,
)

MAX_ROWS = 32

_MAX_MESSAGE = 300
_MAX_HOSTS = 3


def seconds_left(status: RunStatus) -> float | None:
    """Until the last step, at the present speed."""
    if status.outcome != RUNNING or status.state is not State.RUNNING or not (status.num_steps and status.step_seconds):
        return None
    return max(0, status.num_steps - status.step) * status.step_seconds


def status_as_data(status: RunStatus, now: float) -> dict[str, Any]:
    def with_age(save: LastSave | None) -> dict[str, Any] | None:
        return None if save is None else vars(save) | {"age": _age(save.time, now)}

    return vars(status) | {
        "seconds_left": seconds_left(status),
        "snapshot": with_age(status.snapshot),
        "checkpoint": with_age(status.checkpoint),
        "retries_left": status.retries_left and vars(status.retries_left),
        "slices": [*map(vars, status.slices)],
        "workers": [*map(vars, status.workers)],
    }


def describe_status(name: str, status: RunStatus, now: float) -> Iterator[str]:
    yield f"{name}: {_headline(status, now)}"
    facts = {
        "speed": _speed(status),
        "snapshot": _save(status.snapshot, now) if status.live else "",
        "checkpoint": _save(status.checkpoint, now),
        "retries left": _retries(status.retries_left),
        "drained": name_slices(status.drained) if status.drained else "",
        "process": f"{status.pid} on {status.host}" if status.pid else "",
        "last decision": status.message[:_MAX_MESSAGE],
    }
    yield from aligned([[label, text] for label, text in facts.items() if text])
    if any(row.health is not Health.STOPPED for row in status.slices):
        cells = [
            [str(row.slice), row.name or "", row.health, _time(row.step_seconds), _hosts(row.hosts)]
            for row in status.slices
        ]
        yield from _table("slices", ["slice", "name", "health", "step time", "hosts"], status.slices, cells)
    if status.workers:
        headings = ["rank", "slice", "host", "pid", "health", "step", "step time", "at"]
        yield from _table("workers", headings, status.workers, [*map(_worker_cells, status.workers)])


def _headline(status: RunStatus, now: float) -> str:
    step = f"step {status.step:,}" + (f" of {status.num_steps:,}" if status.num_steps else "")
    silence = _ago(status.updated_at, now)
    if status.outcome == RUNNING:
        return f"{status.state}{' (paused)' * status.paused} at {step}, attempt {status.attempt}"
    if status.outcome == UNRESPONSIVE:
        return f"unresponsive; it holds the lock, and was {status.state} at {step} {silence}"
    return f"{status.outcome} at {step}" + ("" if status.live else f", {silence}")


def _speed(status: RunStatus) -> str:
    if not (seconds := status.step_seconds):
        return ""
    rate = f" ({1 / seconds:,.1f} steps/s)" if seconds < 1 else ""
    left = seconds_left(status)
    return f"{format_duration(seconds)} a step{rate}" + ("" if left is None else f", {format_duration(left)} left")


def _age(time: float | None, now: float) -> float | None:
    return None if time is None else max(0.0, now - time)


def _ago(time: float, now: float) -> str:
    return f"{format_duration(round(max(0.0, now - time)))} ago"


def _save(save: LastSave | None, now: float) -> str:
    if save is None:
        return "none"
    return f"step {save.step:,}" + ("" if save.time is None else f", {_ago(save.time, now)}")


def _retries(left: RetriesLeft | None) -> str:
    if left is None:
        return ""
    limits = ((left.in_a_row, "in a row"), (left.total, "in all"))
    return ", ".join(f"{count} {kind}" for count, kind in limits if count is not None) or "no limit"


def _time(seconds: float | None) -> str:
    return format_duration(seconds) if seconds else ""


def _hosts(hosts: tuple[str, ...]) -> str:
    more = len(hosts) - _MAX_HOSTS
    return ", ".join(hosts[:_MAX_HOSTS]) + (f" and {more} more" if more > 0 else "")


def _worker_cells(row: WorkerRow) -> list[str]:
    step = "" if row.step is None else str(row.step)
    cells = (row.rank, row.slice, row.host, row.pid, row.health, step, _time(row.step_seconds), row.location)
    return [*map(str, cells)]


def _table(
    noun: str, headings: list[str], rows: Sequence[SliceRow | WorkerRow], cells: list[list[str]]
) -> Iterator[str]:
    """A long table is cut to the rows of the rarest healths, since those are the ones that need a look."""
    yield ""
    if len(rows) > MAX_ROWS:
        counts = collections.Counter(row.health for row in rows)
        summary = ", ".join(f"{count:,} {health}" for health, count in counts.most_common())
        yield f"{len(rows):,} {noun}: {summary}. Showing {MAX_ROWS}; --json has them all."
        rarest_first = sorted(range(len(rows)), key=lambda index: counts[rows[index].health])
        cells = [cells[index] for index in rarest_first[:MAX_ROWS]]
    filled = [column for column in range(len(headings)) if any(row[column] for row in cells)]
    yield from aligned([[row[column] for column in filled] for row in (headings, *cells)])
