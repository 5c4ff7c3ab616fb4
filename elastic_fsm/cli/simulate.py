"""`elastic-fsm simulate`: replays a trace under each policy, and compares where the time goes."""

import dataclasses
import json
from pathlib import Path

import click

from elastic_fsm.cli.common import OUTPUT, echo_lines, write_page
from elastic_fsm.cli.scenario import Scenario, describe_results, scenario_options
from elastic_fsm.lint.linter import require_sound
from elastic_fsm.policy.findings import PolicyError
from elastic_fsm.policy.loader import load_policy
from elastic_fsm.policy.model import Policy
from elastic_fsm.report import charts, page, text
from elastic_fsm.sim import replay


def _parse_share(context: click.Context, option: click.Parameter, word: str | None) -> float | None:
    if word is None:
        return None
    try:
        share = float(word.removesuffix("%")) / (100 if word.endswith("%") else 1)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise click.BadParameter("write a share such as 0.85, or 85%")
    return share


@click.command()
@click.argument("policies", nargs=-1, required=True)
@scenario_options
@click.option(
    "--min-goodput", callback=_parse_share, metavar="SHARE", help="Exit 1 if any policy gets less, as 0.85 or 85%."
)
@click.option("--json", "as_json", is_flag=True, help="Print a list, with an object for each policy.")
@click.option("--html", type=OUTPUT, help="Write an offline page with the timeline and the breakdown.")
@click.option("--svg", type=OUTPUT, help="Write the same as a picture.")
def simulate(
    policies: tuple[str, ...],
    scenario: Scenario,
    min_goodput: float | None,
    as_json: bool,
    html: Path | None,
    svg: Path | None,
) -> None:
    """Replay a failure trace under each policy, and show where the time goes."""
    trace = scenario.trace
    costs = scenario.costs
    upper_bound = scenario.trace.availability()
    loaded = [(name, _load(name)) for name in policies]
    echo_lines(scenario.summary, err=as_json)
    results = [replay.simulate(name, policy, trace, costs, timeline=bool(html or svg)) for name, policy in loaded]
    if as_json:
        common = {"upper_bound": upper_bound, "costs": dataclasses.asdict(costs)}
        click.echo(json.dumps([text.as_data(result) | common for result in results], indent=2))
    else:
        echo_lines(
            [
                "",
                *describe_results(results),
                "",
                f"Upper bound: {upper_bound:.2%}, the share of time that the slices were up.",
            ]
        )
    if html:
        write_page(
            html, page.render_page("Simulated goodput", scenario.summary, results, [*trace.healthy()], (), upper_bound)
        )
    if svg:
        write_page(svg, charts.picture(results, [*trace.healthy()], upper_bound))
    if short := [result for result in results if result.goodput < (min_goodput or 0)]:
        figures = ", ".join(f"{result.policy} has {result.goodput:.4%}" for result in short)
        raise click.ClickException(f"goodput is under {min_goodput:.4%}: {figures}")


def _load(name: str) -> Policy:
    policy = load_policy(name)
    try:
        require_sound(policy)
    except PolicyError as error:  # simulated anyway, so that the user can see what the mistake would do
        echo_lines([*str(error).split("\n"), f"A real run would refuse {name}."], err=True)
    return policy
