"""The `lint` and `replay` commands."""

from pathlib import Path

import click

from elastic_fsm.cli.common import echo_lines
from elastic_fsm.lint import counterexample, linter
from elastic_fsm.lint.formats import FORMATS
from elastic_fsm.policy.findings import Finding


@click.command()
@click.option("--format", "format_", type=click.Choice(list(FORMATS)), default="text", show_default=True)
@click.option(
    "--counterexamples", type=click.Path(file_okay=False, path_type=Path), help="Write each to this directory."
)
@click.argument("policies", nargs=-1, required=True)
def lint(format_: str, counterexamples: Path | None, policies: tuple[str, ...]) -> None:
    """Check and prove policies. Exits 1 on any finding."""
    waived: list[Finding] = []
    findings = list(dict.fromkeys(found for policy in policies for found in linter.lint(policy, waived)))
    click.echo(FORMATS[format_](findings), nl=False)
    if counterexamples:
        _write(findings, counterexamples)
    if findings:
        raise SystemExit(1)
    if format_ == "text":
        names = ", ".join(sorted({found.rule for found in waived}))
        verdict = f"clean, apart from what is waived and so not proved: {names}" if waived else "clean and proved"
        click.echo(f"{len(policies)} {'policy is' if len(policies) == 1 else 'policies are'} {verdict}", err=True)


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def replay(file: Path) -> None:
    """Feed a counterexample from `lint` to the machine. Exits 1 unless it shows its fault."""
    try:
        example = counterexample.replay(file)
    except counterexample.ReplayError as error:
        raise click.ClickException(str(error)) from None
    shown = example.shows_its_fault()
    echo_lines([*str(example).split("\n"), f"This {'shows' if shown else 'does not show'} {example.rule}."])
    if not shown:
        raise SystemExit(1)


def _write(findings: list[Finding], directory: Path) -> None:
    for number, found in enumerate((found for found in findings if found.proof), start=1):
        try:
            directory.mkdir(parents=True, exist_ok=True)
            found.proof.write(path := directory / f"{number}-{found.rule}.json")
        except OSError as error:
            raise click.ClickException(f"cannot write to {directory}: {error.strerror}") from None
        click.echo(f"wrote {path}; see it again with `elastic-fsm replay`", err=True)
