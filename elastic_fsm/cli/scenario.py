"""The options for the trace and the costs, which `simulate` and `tune` share."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from elastic_fsm.cli.common import DURATION, Decorator
from elastic_fsm.cli.trace_options import read_options
from elastic_fsm.report import text
from elastic_fsm.report.run import RecordedRun, is_journal
from elastic_fsm.sim.costs import Costs, ReturnDetection, SnapshotSurvival
from elastic_fsm.sim.readers import ReadOptions, read_trace
from elastic_fsm.sim.results import GoodputResult
from elastic_fsm.sim.trace import MAX_SLICES, Trace, TraceError

_SHORTEST_TIME = 1e-6
_COSTS = {
    "step": ("--step-time", "How long one step takes."),
    "snapshot": ("--snapshot-cost", "How long a snapshot pauses the step loop."),
    "save": ("--save-cost", "How long a checkpoint pauses the step loop."),
    "write": ("--write-cost", "How long a checkpoint is then written in the background."),
    "restore": ("--restore-cost", "Loading the state, in each attempt but the first."),
    "restart": ("--restart-cost", "Starting an attempt."),
    "compile": ("--compile-cost", "What an attempt's first step takes beyond a step."),
    "cold_start": ("--cold-start-cost", "What the first attempt takes beyond a restart."),
    "detect": ("--detect-time", "From a loss until the job finds out."),
    "notice": ("--notice-time", "The warning before each `down` that has no notice in the trace."),
}


@dataclass(frozen=True)
class Scenario:
    trace: Trace
    costs: Costs
    summary: list[str]  # lines for the user on what was read and assumed


def scenario_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options to a command, and passes it one `scenario` argument in their place."""

    @functools.wraps(command)
    def with_scenario(
        trace: Path, slices: int | None, duration: float | None, costs_from: Path | None, **rest: Any
    ) -> None:
        given = {field.name: rest.pop(field.name) for field in dataclasses.fields(Costs)}
        read_as = {
            field.name: rest.pop(field.name) for field in dataclasses.fields(ReadOptions) if field.name != "slices"
        }
        history = _with_duration(_read(trace, slices, read_as), duration, trace)
        costs, assumptions = _costs(costs_from, {name: amount for name, amount in given.items() if amount is not None})
        command(scenario=Scenario(history, costs, [*text.describe_trace(str(trace), history), *assumptions]), **rest)

    path = click.Path(exists=True, path_type=Path)
    options = [
        click.option("--trace", required=True, type=path, help="A failure trace, or a run directory or its journal."),
        click.option("--slices", type=click.IntRange(1, MAX_SLICES), help="The job's slices; optional for a journal."),
        click.option("--duration", type=DURATION, help="How long to simulate.  [default: until the last event]"),
        read_options,
        click.option("--costs-from", type=path, metavar="RUN_DIR", help="Measure from a run the costs not given."),
        *(
            click.option(flag, name, type=DURATION, help=f"{meaning}  [default: {getattr(Costs, name):g}s]")
            for name, (flag, meaning) in _COSTS.items()
        ),
        _choice("--snapshot-survives", SnapshotSurvival, "After a slice is lost; peers: if any slice is left."),
        _choice("--returns", ReturnDetection, "Whether a slice's return waits for a poll, or is known at once."),
    ]
    decorated: Callable[..., None] = with_scenario
    for option in reversed(options):
        decorated = option(decorated)
    return decorated


def describe_results(results: Sequence[GoodputResult]) -> list[str]:
    """The breakdown, and a line for each run that kept going with bad numbers."""
    unseen = [f"{result.policy}: {result.reason}" for result in results if result.reason and result.ended_at is None]
    return [*text.breakdown(results), *(["", *unseen] if unseen else [])]


def _choice(flag: str, kind: type[SnapshotSurvival | ReturnDetection], meaning: str) -> Decorator:
    words = [member.value for member in kind]
    return click.option(
        flag,
        type=click.Choice(words, case_sensitive=False),
        callback=lambda context, option, word: word and kind(word),
        help=f"{meaning}  [default: {words[0]}]",
    )


def _read(path: Path, slices: int | None, read_as: dict[str, Any]) -> Trace:
    if not is_journal(path):
        if slices is None:
            raise click.UsageError("give --slices: a trace does not show the slices that never failed")
        return read_trace(path, ReadOptions(slices=slices, **read_as))
    if read_as["where"] or read_as["skip_bad_rows"]:
        raise click.UsageError("--where and --skip-bad-rows apply to a trace file, not to a run's journal")
    run = RecordedRun(path)
    trace = run.trace_builder.without_gaps(run.catch_up().duration)
    if slices and slices < trace.slices:
        raise TraceError(f"{run.path}: this run had {trace.slices} slices; give --slices {trace.slices} or more")
    return dataclasses.replace(trace, slices=slices or trace.slices)


def _with_duration(trace: Trace, duration: float | None, path: Path) -> Trace:
    if (length := trace.duration if duration is None else duration) < _SHORTEST_TIME:
        raise TraceError(f"{path}: there is no time to simulate; give a --duration above 0, such as 7d")
    quiet = ["--duration goes past the trace's end; nothing more happens there"] * (length > trace.duration > 0)
    return dataclasses.replace(trace, duration=length, notes=[*trace.notes, *quiet])


def _costs(run_dir: Path | None, given: dict[str, Any]) -> tuple[Costs, list[str]]:
    """The costs to simulate with, and the lines that state them. Flags override what is measured from `run_dir`."""
    base = Costs()
    source = "defaults where not given"
    assumptions = list[str]()
    if run_dir:
        run = RecordedRun(run_dir)
        run.catch_up()
        if not (measured := run.breakdown.cost_measurer.costs()):
            raise TraceError(f"{run.path}: measuring costs needs two timed steps and then a save; measure a longer run")
        base = measured
        source = f"measured from {run_dir} where not given"
        assumptions = run.breakdown.cost_measurer.assumptions()
    costs = dataclasses.replace(base, **given)
    if "step" in given and costs.step < _SHORTEST_TIME:
        raise click.BadParameter("a step takes at least 0.001ms", param_hint="--step-time")
    return costs, [f"costs ({source}): {costs}", *(f"  {assumption}" for assumption in assumptions)]
