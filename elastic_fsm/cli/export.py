"""`elastic-fsm export`: checks the flags, and prints a job file for Slurm or Kubernetes."""

import functools
from collections.abc import Callable
from typing import Any

import click

from elastic_fsm.api import local_folder
from elastic_fsm.cli.common import checked, echo_lines, optional_location
from elastic_fsm.cli.script_options import refuse_two_locations, script_command, script_options
from elastic_fsm.export.exported_job import ExportedJob
from elastic_fsm.export.job_file import JobFile
from elastic_fsm.export.slurm import batch_script
from elastic_fsm.policy.loader import load_policy
from elastic_fsm.supervisor.job import MAX_HOSTS

_COUNT = click.IntRange(min=1)


@click.group()
def export() -> None:
    """Print a scheduler's job file that runs a script under a supervisor, which recovers it as a policy says."""


def export_command(function: Callable[..., None]) -> click.Command:
    """Makes `function` a subcommand of `export`, with the flags that all schedulers share.

    It gets the script and its arguments as one, `command`.
    """

    @functools.wraps(function)
    def check(is_module: bool, script: str, args: tuple[str, ...], **flags: Any) -> None:
        if (hosts := flags["slices"] * flags["workers_per_slice"]) > MAX_HOSTS:
            raise click.UsageError(f"--slices times --workers-per-slice is {hosts:,} hosts; the most is {MAX_HOSTS:,}")
        refuse_two_locations(flags["progress_from"], flags["checkpoint_dir"])
        function(command=script_command(is_module, script, args), **flags)

    command: Callable[..., None] = script_options(check)
    for option in (
        click.option("--on-event", metavar="COMMAND", multiple=True, help="As for `run`, on the supervisor's host."),
        click.option("--workers-per-slice", type=_COUNT, default=1, show_default=True, help="Hosts in each slice."),
        click.option("--checkpoint-dir", help="A shared directory or a gs:// URL. Overrides the script's."),
        click.option("--run-dir", required=True, help="A directory that all hosts share. Overrides the script's."),
        click.option("--slices", required=True, type=_COUNT, help="How many slices the job has, spares included."),
        click.option("--policy", required=True, help="A policy file, or a bundled name. Overrides the script's."),
    ):
        command = option(command)
    return export.command(context_settings={"allow_interspersed_args": False})(command)


@export_command
@click.option("--image", hidden=True)  # accepted so that one command line serves both schedulers; a note says so
def slurm(
    policy: str,
    slices: int,
    run_dir: str,
    checkpoint_dir: str | None,
    workers_per_slice: int,
    image: str | None,
    on_event: tuple[str, ...],
    progress_from: str | None,
    progress_timeout: str | None,
    command: tuple[str, ...],
) -> None:
    """Print a script for sbatch. The job runs the current Python, in the current directory."""
    directory = checked(local_folder, run_dir, "--run-dir")
    location = optional_location(checkpoint_dir, "--checkpoint-dir")
    watched = optional_location(progress_from, "--progress-from")
    job = ExportedJob(
        policy=load_policy(policy),
        offered_slices=slices,
        workers_per_slice=workers_per_slice,
        run_dir=str(directory),
        command=command,
        checkpoint_dir=location,
        progress_from=watched,
        progress_timeout=progress_timeout,
        on_event=on_event,
    )
    print_job_file(batch_script(job, image))


def print_job_file(file: JobFile) -> None:
    echo_lines((f"note: {note}" for note in file.notes), err=True)
    click.echo(file.text.encode(), nl=False)
