from pathlib import Path

import click

from elastic_fsm.api import local_folder
from elastic_fsm.cli.common import log_to_stderr
from elastic_fsm.policy.loader import load_policy
from elastic_fsm.report.metrics import serve_metrics

MAX_WORKERS = 1024

_COUNT = click.IntRange(1, MAX_WORKERS)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--policy", required=True, help="A policy file, or a bundled name. Overrides the script's.")
@click.option("--slices", required=True, type=_COUNT, help="How many slices the job has.")
@click.option("--run-dir", required=True, help="For the journal, checkpoints and logs. Overrides the script's.")
@click.option("--devices-per-slice", type=_COUNT, help="By default, a share of the GPUs, or the script's CPU devices.")
@click.option("--workers-per-slice", type=_COUNT, default=1, show_default=True, help="Processes in each slice.")
@click.option("--metrics", metavar="[HOST:]PORT", help="Serve Prometheus metrics, on loopback unless a host is named.")
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    policy: str,
    slices: int,
    run_dir: str,
    devices_per_slice: int | None,
    workers_per_slice: int,
    metrics: str | None,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run a script's run_with_policy job in several processes, and keep it alive when they die."""
    if devices_per_slice and devices_per_slice % workers_per_slice:
        raise click.UsageError("--devices-per-slice must be a multiple of --workers-per-slice")
    if slices * workers_per_slice > MAX_WORKERS:
        raise click.UsageError(f"one host can run at most {MAX_WORKERS} workers")
    from elastic_fsm.launch.local import Plan
    from elastic_fsm.launch.supervisor import supervise

    plan = Plan((script, *args), _folder(run_dir), slices, workers_per_slice, devices_per_slice)
    loaded = load_policy(policy)
    log_to_stderr()
    with serve_metrics(plan.run_dir, metrics):
        supervise(plan, loaded)


def _folder(run_dir: str) -> Path:
    try:
        return local_folder(run_dir)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--run-dir") from None
