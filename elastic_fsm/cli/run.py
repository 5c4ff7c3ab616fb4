"""The `run` command."""

import contextlib
import dataclasses
import importlib.util
import logging
import os
from pathlib import Path

import click

from elastic_fsm.api import local_folder
from elastic_fsm.cli.common import checked, log_to_stderr, optional_location
from elastic_fsm.cli.exported import has_this_job_completed, read_packed_policy, verdict_as_exit_code
from elastic_fsm.cli.hooks import hook_options, read_hooks
from elastic_fsm.cli.joining import ADDRESS, take_token, token_file_option
from elastic_fsm.cli.script_options import refuse_two_locations, script_command, script_options, timeout_seconds
from elastic_fsm.policy.loader import load_policy
from elastic_fsm.policy.model import Policy
from elastic_fsm.report.metrics import serve_metrics
from elastic_fsm.rpc.file_messages import Address
from elastic_fsm.supervisor.job import MAX_HOSTS, JobSpec

MAX_LOCAL_WORKERS = 1024

_COUNT = click.IntRange(1, MAX_HOSTS)

logger = logging.getLogger("elastic_fsm")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--policy", required=True, help="A policy file, or a bundled name. Overrides the script's.")
@click.option("--slices", required=True, type=_COUNT, help="How many slices the job has.")
@click.option("--run-dir", required=True, help="For the journal, checkpoints and logs. Overrides the script's.")
@click.option("--checkpoint-dir", help="A folder or a gs:// URL for the checkpoints.  [default: in the run directory]")
@click.option("--devices-per-slice", type=_COUNT, help="By default, a share of the GPUs, or the script's CPU devices.")
@click.option(
    "--workers-per-slice", type=_COUNT, help="Processes, or hosts, in each slice.  [default: 1; on Ray, its nodes]"
)
@click.option("--listen", type=ADDRESS, help="Run the workers on the hosts whose `elastic-fsm agent` joins here.")
@token_file_option
@click.option("--exported", type=click.Choice(["slurm", "kubernetes"]), hidden=True)  # --policy is then a packed policy
@click.option("--ray", metavar="ADDRESS", help="Run the workers on a Ray cluster: its head's HOST:PORT, or `auto`.")
@click.option("--slice-label", metavar="KEY", help="On Ray, the node label that names each node's slice.")
@click.option(
    "--working-dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="On Ray, the folder that each worker runs in a copy of.  [default: the script's; with -m, this one]",
)
@click.option("--env", metavar="NAME", multiple=True, help="On Ray, pass this variable on to the workers. Repeatable.")
@click.option("--metrics", metavar="[HOST:]PORT", help="Serve Prometheus metrics, on loopback unless a host is named.")
@hook_options
@script_options
def run(
    policy: str,
    slices: int,
    run_dir: str,
    checkpoint_dir: str | None,
    devices_per_slice: int | None,
    workers_per_slice: int | None,
    listen: Address | None,
    token_file: Path | None,
    exported: str | None,
    ray: str | None,
    slice_label: str | None,
    working_dir: Path | None,
    env: tuple[str, ...],
    metrics: str | None,
    on_event: tuple[str, ...],
    notify: tuple[str, ...],
    progress_from: str | None,
    progress_timeout: str | None,
    is_module: bool,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run a training script in several processes, and keep it alive when they die."""
    if devices_per_slice and devices_per_slice % (workers_per_slice or 1):
        raise click.UsageError("--devices-per-slice must be a multiple of --workers-per-slice")
    if slices * (workers_per_slice or 1) > (most := MAX_HOSTS if listen or ray else MAX_LOCAL_WORKERS):
        raise click.UsageError(
            f"one supervisor can run at most {most} workers{'' if listen or ray else ' on one host'}"
        )
    if listen and ray:
        raise click.UsageError("give --listen or --ray, and not both")
    if (token_file or exported) and not listen:
        raise click.UsageError("--token-file is for --listen")
    refuse_two_locations(progress_from, checkpoint_dir)
    if not is_module and os.path.isdir(script):  # noqa: PTH112 (Path's methods raise on an overlong name)
        raise click.BadParameter(f"File {script!r} is a directory.", param_hint="'SCRIPT'")
    if not (exported or is_module or os.path.exists(script)):  # noqa: PTH110
        raise click.BadParameter(f"File {script!r} does not exist.", param_hint="'SCRIPT'")
    token = take_token(token_file) if listen else ""
    if (slice_label or working_dir or env) and ray is None:
        raise click.UsageError("--slice-label, --working-dir and --env are for --ray")
    if unset := [name.partition("=")[0] for name in env if name not in os.environ]:
        raise click.UsageError(f"set {unset[0]} in this shell, and give --env only its name")
    from elastic_fsm.cluster.local import LocalCluster
    from elastic_fsm.supervisor.main import supervise

    folder = checked(local_folder, run_dir, "--run-dir")
    location = optional_location(checkpoint_dir, "--checkpoint-dir")
    watched = optional_location(progress_from, "--progress-from")
    job = JobSpec(
        script_command(is_module, script, args),
        folder,
        slices,
        workers_per_slice,
        devices_per_slice,
        checkpoint_dir=location,
        hooks=read_hooks(on_event, notify),
        progress_from=watched,
        progress_timeout=timeout_seconds(progress_timeout),
    )
    loaded = read_packed_policy(policy) if exported else load_policy(policy)
    log_to_stderr()
    if exported and has_this_job_completed(folder):
        logger.info("this job has completed the run already")
        return
    with serve_metrics(job.run_dir, metrics), verdict_as_exit_code(folder) if exported else contextlib.nullcontext():
        if listen:
            _supervise_joined_hosts(job, loaded, token, listen, exported)
        elif ray is None:
            supervise(job, loaded, LocalCluster(job, loaded))
        else:
            _supervise_on_ray(job, loaded, ray, slice_label, working_dir, env)


def _supervise_joined_hosts(job: JobSpec, policy: Policy, token: str, address: Address, exported: str | None) -> None:
    from elastic_fsm.cluster.joins import JoinedCluster
    from elastic_fsm.cluster.slurm import SlurmCluster
    from elastic_fsm.supervisor.main import supervise

    script, *arguments = job.command
    command = job.command if script == "-m" else (str(Path(script).absolute()), *arguments)
    job = dataclasses.replace(job, command=command, working_dir=str(Path.cwd()), is_scheduled=True)
    supervise(job, policy, (SlurmCluster if exported == "slurm" else JoinedCluster)(job, policy, token, address))


def _supervise_on_ray(
    job: JobSpec, policy: Policy, address: str, label: str | None, folder: Path | None, variables: tuple[str, ...]
) -> None:
    if not importlib.util.find_spec("ray"):
        raise click.ClickException("--ray needs Ray; install this package's `ray` extra, here and on every node")
    from elastic_fsm.cluster import ray
    from elastic_fsm.cluster.nodes import NodeCluster
    from elastic_fsm.cluster.project import find_project
    from elastic_fsm.supervisor.main import supervise

    if submitted := ray.submitted_folder():
        if folder and folder.resolve() != submitted:
            raise click.UsageError(
                "`ray job submit --working-dir` has named the project already; leave --working-dir out"
            )
        if submitted in job.run_dir.parents:
            logger.warning(
                "%s is in Ray's copy of the project, which Ray may delete; give an absolute path", job.run_dir
            )
        folder = submitted
    checkpoints = Path(job.checkpoint_dir or job.progress_from or job.run_dir)
    project = find_project(job.command, folder, outputs=[job.run_dir, checkpoints])
    with ray.connect(address, project) as nodes:
        job = dataclasses.replace(job, command=project.command)
        supervise(job, policy, NodeCluster(nodes, job, policy, label, variables))
