"""Renders results for a terminal, and as data for JSON."""

import collections
import re
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from elastic_fsm.policy.quantities import format_duration
from elastic_fsm.report.silent_faults import ReportTable
from elastic_fsm.sim.costs import Costs, ReturnDetection, SnapshotSurvival
from elastic_fsm.sim.results import BreakdownPart, GoodputResult, Incident
from elastic_fsm.sim.trace import Trace

MAX_INCIDENTS = 50

_MEASURED_TIMES = ("step", "snapshot", "save", "write", "restore", "restart", "compile", "cold_start")
_SNAPSHOT_SURVIVAL = {
    SnapshotSurvival.ALWAYS: "the in-memory snapshot survives the loss of any slice",
    SnapshotSurvival.PEERS: "the in-memory snapshot survives the loss of a slice, as long as another slice is left",
    SnapshotSurvival.NEVER: "the in-memory snapshot is lost with any slice, so the run goes back to a checkpoint",
}
_RETURN_DETECTION = {
    ReturnDetection.POLLED: "a slice that comes back is noticed at the next poll",
    ReturnDetection.ANNOUNCED: "a slice that comes back is noticed at once, without waiting for a poll",
}


def count_slices(count: int) -> str:
    return f"{count} slice{'s' * (count != 1)}"


def describe_trace(name: str, trace: Trace) -> list[str]:
    """A summary of how a trace was read, for the user to check."""
    kinds = collections.Counter(change.kind for change in trace.changes if change.time <= trace.duration)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items()) or "no events"
    fewest = min(count for _, count in trace.healthy())
    return [
        f"{name}: {count_slices(trace.slices)} over {format_duration(trace.duration)}; {counts}; at worst {fewest} up",
        *(f"  {note}" for note in trace.notes),
    ]


def describe_costs(costs: Costs, assumptions: Sequence[str]) -> list[str]:
    """A run's measured costs. `detect` and `notice` are left out, since they are defaults and not measurements."""
    times = (f"{name.replace('_', ' ')} {format_duration(getattr(costs, name))}" for name in _MEASURED_TIMES)
    notes = [*assumptions, _SNAPSHOT_SURVIVAL[costs.snapshot_survives], _RETURN_DETECTION[costs.returns]]
    return [f"costs (measured): {', '.join(times)}", *(f"  {note}" for note in notes)]


def describe_detection(times: Sequence[float]) -> str:
    mean_of = f" (mean of {len(times):,})" if len(times) > 1 else ""
    return f"time to detect a hang or a silent host: {format_duration(fmean(times))}{mean_of}, the whole timeout"


def breakdown(results: Sequence[GoodputResult]) -> Iterator[str]:
    """A table with a row for each part and a column for each policy, then the reason of each that stopped."""
    rows = [
        ["", *(result.policy for result in results)],
        ["outcome", *(result.outcome for result in results)],
        *([part.label, *(f"{result.shares[part]:.2%}" for result in results)] for part in BreakdownPart),
        ["attempts", *(f"{result.attempts:,}" for result in results)],
        ["retries", *(f"{result.retries:,}" for result in results)],
    ]
    yield from aligned(rows, "<" + ">" * len(results))
    if stopped := [result for result in results if result.ended_at is not None]:
        yield ""
    for result in stopped:
        yield f"{result.policy}: {result.outcome} after {format_duration(result.ended_at or 0)}: {result.reason}"


def list_incidents(incidents: Sequence[Incident]) -> Iterator[str]:
    if len(incidents) > MAX_INCIDENTS:
        yield f"The last {MAX_INCIDENTS} of {len(incidents):,} incidents; --json has them all."
    rows = [["after", "step", "event", "recovery", "steps lost", "retries", "cause"]]
    for item in incidents[-MAX_INCIDENTS:]:
        recovery = "none" if item.recovery is None else format_duration(item.recovery)
        counts = str(item.lost_steps), str(item.retries)
        cause = short_cause(item)[:200]
        rows.append([format_duration(item.time), str(item.step), item.event, recovery, *counts, cause])
    yield from aligned(rows, ">><>>><") if incidents else ["No incidents."]


def list_table(table: ReportTable) -> Iterator[str]:
    yield f"{table.title}:"
    rows = [[cell[:200] for cell in row] for row in (table.headings, *table.rows)]
    yield from aligned(rows, "".join("<" if heading in table.words else ">" for heading in table.headings))


def short_cause(incident: Incident) -> str:
    """The cause without the event's name, which has a column of its own: `hang (why)` becomes `why`."""
    match = re.fullmatch(rf"{re.escape(incident.event)} \((.*)\)(, with [^()]* down)?", incident.cause, re.DOTALL)
    return "".join(match.groups("")).removeprefix(", ") if match else incident.cause


def as_data(result: GoodputResult) -> dict[str, Any]:
    return {
        "policy": result.policy,
        "outcome": result.outcome,
        "goodput": result.goodput,
        "breakdown": dict(result.shares),
        "slices": result.slices,
        "duration": result.duration,
        "attempts": result.attempts,
        "retries": result.retries,
        "ended_at": result.ended_at,
        "reason": result.reason or None,
    }


def aligned(rows: list[list[str]], sides: str = "") -> Iterator[str]:
    """Pads the columns. `sides` has `<` or `>` for each, to align it left (the default) or right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = sides or "<" * len(widths)
    for row in rows:
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)).rstrip()
