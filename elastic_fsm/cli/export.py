import posixpath
import re
from collections.abc import Callable

import click

from elastic_fsm.api import bucket_url, checkpoint_location, local_folder
from elastic_fsm.cli.common import checked, echo_lines
from elastic_fsm.export.jobset import manifest
from elastic_fsm.export.request import MAX_NAME, JobFile, Request
from elastic_fsm.export.slurm import batch_script
from elastic_fsm.policy.loader import load_policy

_COUNT = click.IntRange(1, 100_000)


@click.group()
def export() -> None:
    """Print a job file for a scheduler, which agrees with a policy."""


def _job_command(function: Callable[..., None]) -> click.Command:
    for option in (
        click.argument("args", nargs=-1, type=click.UNPROCESSED),
        click.argument("script"),
        click.option("--workers-per-slice", type=_COUNT, default=1, show_default=True, help="Hosts in each slice."),
        click.option("--checkpoint-dir", help="A shared folder or a gs:// URL. Overrides the script's."),
        click.option("--run-dir", required=True, help="A folder that all hosts share. Overrides the script's."),
        click.option("--slices", required=True, type=_COUNT, help="How many slices the job has."),
        click.option("--policy", required=True, help="A policy file, or a bundled name. Overrides the script's."),
    ):
        function = option(function)
    return export.command(context_settings={"allow_interspersed_args": False})(function)


@_job_command
@click.option("--image", hidden=True)  # taken, so that one command line serves both; a note says that it is not used
def slurm(
    policy: str,
    slices: int,
    run_dir: str,
    checkpoint_dir: str | None,
    workers_per_slice: int,
    image: str | None,
    script: str,
    args: tuple[str, ...],
) -> None:
    """A script for sbatch. It runs this Python, in this folder."""
    folder = checked(local_folder, run_dir, "--run-dir")
    location = None if checkpoint_dir is None else checked(checkpoint_location, checkpoint_dir, "--checkpoint-dir")
    request = Request(load_policy(policy), slices, workers_per_slice, str(folder), (script, *args), location)
    _print(batch_script(request, image))


@_job_command
@click.option("--image", required=True, help="Holds SCRIPT, and a python3 that has elastic-fsm.")
@click.option("--name", help="The JobSet's. By default, from the script and the run folder.")
@click.option("--claim", help="The PersistentVolumeClaim for the run folder. By default, the JobSet's name.")
def jobset(
    policy: str,
    slices: int,
    run_dir: str,
    checkpoint_dir: str | None,
    workers_per_slice: int,
    image: str,
    name: str | None,
    claim: str | None,
    script: str,
    args: tuple[str, ...],
) -> None:
    """A JobSet for kubectl apply. SCRIPT and the run folder are paths in the container."""
    _require("--image", image, r"\S+", "an image, such as registry.example/train:1")
    _require("--name", name, rf"[a-z][a-z0-9-]{{0,{MAX_NAME - 1}}}(?<!-)", f"up to {MAX_NAME} of a-z, 0-9 and -")
    _require("--claim", claim, r"[a-z0-9][a-z0-9.-]{0,252}(?<![.-])", "a claim's name, of a-z, 0-9, . and -")
    mount = posixpath.normpath(posixpath.join("/", run_dir))
    _require("--run-dir", mount, "/+[^:/][^:]*", "a folder in the container, such as /runs/a, with no colon")
    # Any other folder would go with its pod.
    bucket = None if checkpoint_dir is None else checked(bucket_url, checkpoint_dir, "--checkpoint-dir")
    text = " ".join((run_dir, bucket or "", script, *args))
    _require("SCRIPT", text, "[^\ud800-\udfff]*", "paths and arguments in UTF-8")
    request = Request(load_policy(policy), slices, workers_per_slice, mount, (script, *args), bucket)
    _print(manifest(request, image, name, claim))


def _require(flag: str, value: str | None, pattern: str, wanted: str) -> None:
    if value is not None and not re.fullmatch(pattern, value):
        raise click.BadParameter(f"Kubernetes needs {wanted}", param_hint=flag)


def _print(file: JobFile) -> None:
    echo_lines((f"note: {note}" for note in file.notes), err=True)
    click.echo(file.body.encode(), nl=False)
