import json
from pathlib import Path

import click

from elastic_fsm.cli.common import OUTPUT, echo_lines, write_page
from elastic_fsm.policy.quantities import format_duration
from elastic_fsm.report import page, text
from elastic_fsm.report.account import RUNNING
from elastic_fsm.report.run import RecordedRun
from elastic_fsm.report.verify import verify


@click.command()
@click.argument("run_dir", type=click.Path(exists=True, path_type=Path))
@click.option("--verify", "check", is_flag=True, help="Replay the journal through the machine. Exit 1 if it differs.")
@click.option("--json", "as_json", is_flag=True, help="Print one object, with every incident.")
@click.option("--html", type=OUTPUT, help="Write an offline page with the timeline and the breakdown.")
def report(run_dir: Path, check: bool, as_json: bool, html: Path | None) -> None:
    """Show where a real run's time went, and each incident. The run may be live."""
    run = RecordedRun(run_dir)
    result, incidents, last = run.catch_up(), run.incidents.all, run.account.last
    costs, length = run.account.timings.costs(), format_duration(result.duration)
    where = last.state if result.outcome == RUNNING else result.outcome
    facts = [
        f"{run.path}: {text.count_slices(result.slices)} over {length}; {where} at step {last.step}, "
        f"with step {last.budget.stored_step} on disk",
        f"costs (measured): {costs}" if costs else "no costs yet: no save in this journal follows two timed steps",
    ]
    confirmed = verify(run.path) if check else None
    facts += [f"the machine repeats all {confirmed:,} decisions"] if check else []
    if as_json:
        details = {"state": last.state, "step": last.step, "stored_step": last.budget.stored_step}
        details |= {"costs": costs and vars(costs), "incidents": [*map(vars, incidents)], "verified": confirmed}
        click.echo(json.dumps(text.as_data(result) | details, indent=2))
    else:
        echo_lines([*facts, "", *text.breakdown([result]), "", *text.list_incidents(incidents)])
    if html:
        healthy = [*run.outages.trace(result.duration).healthy()]
        write_page(html, page.render_page(f"The run in {run.path.parent}", facts, [result], healthy, incidents))
