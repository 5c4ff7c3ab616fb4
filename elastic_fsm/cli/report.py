"""`elastic-fsm report`: shows where a real run's time went, from its journal."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from elastic_fsm.cli.common import OUTPUT, echo_lines, write_page
from elastic_fsm.machine.narration import describe_new_nan
from elastic_fsm.machine.skips import merged
from elastic_fsm.machine.state import NO_NUMERICS
from elastic_fsm.policy.quantities import format_duration
from elastic_fsm.report import page, silent_faults, text
from elastic_fsm.report.curves import CurveLog
from elastic_fsm.report.run import RecordedRun
from elastic_fsm.report.verify import verify
from elastic_fsm.runtime import hosts_file
from elastic_fsm.runtime.status_file import CRASHED, RUNNING
from elastic_fsm.sim.results import GoodputResult


@click.command()
@click.argument("run_dir", type=click.Path(exists=True, path_type=Path))
@click.option("--verify", "check", is_flag=True, help="Replay the journal through the machine. Exit 1 if it differs.")
@click.option("--json", "as_json", is_flag=True, help="Print one object, with every incident.")
@click.option("--html", type=OUTPUT, help="Write an offline page with the timeline and the breakdown.")
def report(run_dir: Path, check: bool, as_json: bool, html: Path | None) -> None:
    """Show where a real run's time went, and each incident. The run may be live."""
    curves = CurveLog()
    run = RecordedRun(run_dir, curves if html else None)
    result = run.catch_up()
    shown = replace(result, outcome="interrupted") if run.was_interrupted else result  # JSON keeps `preempted`
    stored_step = _stored_step(run, result)
    summary = _summary(run, shown, stored_step)
    verified = verify(run.path) if check else None
    if check:
        summary.append(f"verified: replaying the journal gives the same {verified:,} decisions")
    if as_json:
        last = run.breakdown.last
        costs = run.breakdown.cost_measurer.costs()
        details = {
            "state": last.state,
            "step": last.step,
            "stored_step": stored_step,
            "costs": costs and vars(costs),
            "incidents": [*map(vars, run.incidents)],
            "failed_writes": run.failed_writes,
            "verified": verified,
        }
        click.echo(json.dumps(text.as_data(result) | details | _silent_faults_as_data(run), indent=2))
    else:
        echo_lines([*summary, "", *text.breakdown([shown]), *_findings(run)])
    if html:
        write_page(html, _page(run, shown, summary, curves))


def _findings(run: RecordedRun) -> Iterator[str]:
    """The tables below the breakdown."""
    tables = silent_faults.tables(run.verdict_log.verdicts, run.breakdown.slow_hosts, text.MAX_INCIDENTS)
    for table in tables:
        yield from ("", *text.list_table(table))
    if run.incidents or not (tables or run.breakdown.new_nan):
        yield ""
        if tables:
            yield "Incidents:"
        yield from text.list_incidents(run.incidents)


def _page(run: RecordedRun, result: GoodputResult, summary: list[str], curves: CurveLog) -> str:
    verdicts = run.verdict_log.verdicts
    rollbacks = [each.good_step for each in verdicts if each.is_rollback and each.good_step is not None]
    return page.render_page(
        title=f"The run in {run.path.parent}",
        facts=summary,
        results=[result],
        healthy=[*run.trace_builder.trace(result.duration).healthy()],
        incidents=run.incidents,
        plots=page.Plots(curves, rollbacks, (run.breakdown.last.numerics or NO_NUMERICS).skips),
        tables=silent_faults.tables(verdicts, run.breakdown.slow_hosts, page.MAX_INCIDENTS),
    )


def _silent_faults_as_data(run: RecordedRun) -> dict[str, Any]:
    breakdown = run.breakdown
    known = breakdown.last.numerics or NO_NUMERICS
    new_nan = None
    if stored := breakdown.new_nan:
        new_nan = {
            "step": stored.step,
            "leaf": stored.new_nan,
            "step_without_nan": stored.step_without_nan,
            "warning": describe_new_nan(stored, str(run.path.parent)),
        }
    return {
        "new_nan": new_nan,
        "good_step": known.good_step,
        "skipped": [*map(asdict, merged(known.skips))],
        "quarantined": sorted({each.slice for each in known.quarantined}),
        "verdicts": [*map(asdict, run.verdict_log.verdicts)],
        "slow_workers": [*map(asdict, breakdown.slow_hosts.spells)],
        "evictions": [*map(asdict, breakdown.slow_hosts.evictions)],
        "slow_seconds": breakdown.slow_seconds,
    }


def _stored_step(run: RecordedRun, result: GoodputResult) -> int:
    """The agents of a supervisor that has died may have written a checkpoint since the journal's last line."""
    steps, run_dir = [run.breakdown.last.budget.stored_step], run.path.parent
    if result.outcome == CRASHED and (run_dir / hosts_file.FILE_NAME).exists():
        from elastic_fsm.checkpoint.catalog import find_storage

        with contextlib.suppress(Exception):  # a report needs only the journal, and may be made far from the storage
            steps += find_storage(str(run_dir)).steps()
    return max(steps)


def _summary(run: RecordedRun, result: GoodputResult, stored_step: int) -> list[str]:
    """The lines above the breakdown: where the run stands, and its measured costs."""
    last = run.breakdown.last
    measurer = run.breakdown.cost_measurer
    status = last.state if result.outcome == RUNNING else result.outcome
    saved = f"step {stored_step} on disk" if stored_step else "no steps saved to disk"
    lines = [
        f"{run.path}: {text.count_slices(result.slices)} over {format_duration(result.duration)}; "
        f"{status} at step {last.step}, with {saved}"
    ]
    if run.breakdown.new_nan:
        lines.append(describe_new_nan(run.breakdown.new_nan, str(run.path.parent)))
    lines += silent_faults.describe_numerics(last.numerics or NO_NUMERICS)
    if run.breakdown.slow_hosts.spells:
        lines.append(silent_faults.describe_slow_time(run.breakdown.slow_seconds))
    if run.failed_writes:
        lines.append(f"failed checkpoint writes: {run.failed_writes:,}; the last: {run.last_write_error}")
    if run.detection_times:
        lines.append(text.describe_detection(run.detection_times))
    if costs := measurer.costs():
        lines += text.describe_costs(costs, measurer.assumptions())
    else:
        lines.append("no costs yet: measuring them needs two timed steps and then a save")
    return lines
