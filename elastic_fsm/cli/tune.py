"""`elastic-fsm tune`: searches for better settings on a trace, and writes them as a policy."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import click
import yaml

from elastic_fsm.cli.common import OUTPUT, Decorator, echo_lines, require_replaceable, write_output
from elastic_fsm.cli.scenario import Scenario, describe_results, scenario_options
from elastic_fsm.lint import linter, settings
from elastic_fsm.policy.bundled import bundled_policies
from elastic_fsm.policy.loader import load_policy
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER, format_duration, parse_duration
from elastic_fsm.report import text
from elastic_fsm.sim.replay import simulate
from elastic_fsm.sim.tuning import Range, SearchBounds, Tuner, as_changes, format_setting

_HEADING = "# Written by `elastic-fsm tune`"


def _range(flag: str, parse: Callable[[str], float], example: str, meaning: str, least: float = 0) -> Decorator:
    """An option that takes `LOW..HIGH`, or one value for both."""

    def read(context: click.Context, option: click.Parameter, word: str | None) -> Range | None:
        if word is None:
            return None
        with contextlib.suppress(ValueError):
            ends = [0 if end.strip() == "0" else parse(end) for end in word.split("..")]
            if len(ends) <= 2 and least <= ends[0] <= ends[-1]:
                return ends[0], ends[-1]
        raise click.BadParameter(f"write LOW..HIGH, such as {example}, or one value to hold it there")

    return click.option(flag, callback=read, metavar="LOW..HIGH", help=meaning)


@click.command()
@click.argument("policy")
@scenario_options
@_range(
    "--snapshot-every",
    parse_duration,
    "5s..10m",
    "For snapshot.every.  [default: from 1s to half the longest checkpoint interval, if it has any]",
    1e-3,
)
@_range(
    "--checkpoint-every",
    parse_duration,
    "1m..2h",
    "For checkpoint.every.  [default: 1s..1d; with snapshots, up to the policy's own]",
    1e-3,
)
@_range("--min-slices", int, "32..48", "For slices.min.  [default: the policy's own]", 1)
@_range("--spares", int, "0..4", "Slices beyond slices.max.  [default: the policy's, or more that leave its minimum]")
@_range("--wait", parse_duration, "1h..2d", "For timeouts.wait.  [default: the policy's own..7d]", 1e-3)
@_range("--stable-for", parse_duration, "0s..1h", "For slices.stable_for.  [default: 0s..6h]")
@click.option(
    "--holdout",
    type=click.FloatRange(0.05, 0.9),
    default=0.3,
    help="The share of the trace to check on.  [default: 0.3]",
)
@click.option("-o", "--output", type=OUTPUT, default="tuned.yaml", show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print one object.")
def tune(policy: str, scenario: Scenario, holdout: float, output: Path, as_json: bool, **bounds: Range | None) -> None:
    """Search for better settings on the start of a trace, and check them on the rest."""
    original = load_policy(policy)
    trace = scenario.trace
    costs = scenario.costs
    original.sizes(trace.slices)  # refuses a policy that this job can never satisfy
    _require_safe_output(output, original)
    split = trace.duration * (1 - holdout)
    tuned_on = dataclasses.replace(trace, duration=split)
    held_out = trace.after(split)
    echo_lines(scenario.summary, err=as_json)
    tuner = Tuner(original, tuned_on, costs, SearchBounds(**bounds), accepts=_adds_no_finding_to(original))
    searched = (
        f"{name} {format_setting(name, low)}..{format_setting(name, high)}"
        for name, (low, high) in tuner.ranges.items()
    )
    click.echo(f"searching {', '.join(searched) or 'nothing'}; see --help to set the bounds", err=as_json)
    with _progress_bar() as progress:
        found = tuner.search(progress)
    child = {"version": 1, "extends": _parent_name(original, output), **as_changes(found)}
    body = yaml.safe_dump(child, sort_keys=False, default_flow_style=None if found else False, allow_unicode=True)
    write_output(output, f"{_HEADING} for {trace.slices} slices, with these costs:\n# {costs}\n{body}", (_HEADING,))
    pairs = {
        name: [simulate(policy, original, part, costs), simulate(str(output), load_policy(output), part, costs)]
        for name, part in (("tuned_on", tuned_on), ("held_out", held_out))
    }
    gain = pairs["held_out"][1].goodput - pairs["held_out"][0].goodput
    if as_json:
        figures = {name: [*map(text.as_data, pair)] for name, pair in pairs.items()}
        summary = {"output": str(output), "changes": as_changes(found), "gain": gain, "costs": vars(costs)}
        click.echo(json.dumps(summary | figures, indent=2))
    else:
        before, after = (f"{result.goodput:.2%}" for result in pairs["tuned_on"])
        echo_lines(["", *body.splitlines(), ""])
        echo_lines([f"On the first {format_duration(split)}, goodput went from {before} to {after}."])
        echo_lines([f"On the last {format_duration(held_out.duration)}, which the search did not use:", ""])
        echo_lines([*describe_results(pairs["held_out"]), "", _verdict(gain, bool(found))])
        if edges := [
            name for name in found if name.endswith("every") and found[name] == tuner.ranges[name][1] != NEVER
        ]:
            click.echo(f"These reached the top of their range, so a wider range may gain more: {', '.join(edges)}.")
        if "slices.max" not in tuner.ranges and trace.slices > 1:
            click.echo("The job's size was left alone. To search it too, give --min-slices or --spares.")
    if findings := linter.lint(output):
        echo_lines([*(line for item in findings for line in str(item).split("\n"))], err=True)
        raise click.ClickException(f"{output} does not pass the linter; mend that in {policy}, and tune again")


def _adds_no_finding_to(original: Policy) -> Callable[[Policy], bool]:
    """A check that a candidate's settings break no lint rule that the original's do not."""
    known = {finding.rule for finding in settings.check(original)}
    return lambda candidate: all(finding.rule in known for finding in settings.check(candidate))


def _verdict(gain: float, changed: bool) -> str:
    if not changed:
        return "Nothing within these bounds does better than the policy as it is."
    if gain <= 0:
        return f"The tuned policy gains nothing there ({100 * gain:+.2f} points), so do not rely on these changes."
    return f"The tuned policy gains {100 * gain:.2f} points there."


def _require_safe_output(output: Path, original: Policy) -> None:
    """Refuses to overwrite the policy, one that it extends, or any file that `tune` did not write."""
    ancestors = {original.file, *(setting.position.file for setting in original.settings.values())}
    if os.path.realpath(output) in map(os.path.realpath, ancestors):
        raise click.BadParameter("a policy cannot extend itself; name another file", param_hint="--output")
    require_replaceable(output, (_HEADING,))


def _parent_name(original: Policy, output: Path) -> str:
    """What the tuned policy's `extends` says: a bundled policy's name, or a path relative to `output`."""
    path = Path(original.file).resolve()
    if bundled_policies().get(path.stem) == path:
        return path.stem
    relative = os.path.relpath(path, output.parent.resolve())
    return f"./{relative}" if relative in bundled_policies() else relative


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[float], object]]:
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns()[:3], TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("tuning", total=1)
        yield lambda share: bar.update(task, completed=share)
