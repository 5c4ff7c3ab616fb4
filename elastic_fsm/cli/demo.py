"""The `demo` command."""

from pathlib import Path

import click

from elastic_fsm.policy.bundled import DEFAULT_POLICY
from elastic_fsm.policy.loader import load_policy


@click.command()
@click.option("--policy", default=DEFAULT_POLICY, show_default=True, help="A policy file, or a bundled name.")
@click.option(
    "--run-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="A new directory in which to keep the journal and the checkpoints.",
)
def demo(policy: str, run_dir: Path | None) -> None:
    """Train a small model, kill its processes, and check that it recovers.

    Under a policy that watches the loss, such as unattended, the faults are bad numbers and a slow host.
    """
    if run_dir and any(run_dir.glob("*")):
        raise click.BadParameter(f"{run_dir} is not empty; name a new directory", param_hint="--run-dir")
    from elastic_fsm.demo.runner import run_demo

    if not run_demo(load_policy(policy), run_dir and run_dir.resolve()):
        raise SystemExit(1)
