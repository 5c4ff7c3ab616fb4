"""`elastic-fsm checkpoints`: lists a run's checkpoints, goes back to one, or starts a new run from one."""

import json
import time
from pathlib import Path
from typing import Any

import click

from elastic_fsm.api import checkpoint_location, local_folder
from elastic_fsm.cli.common import checked, echo_lines, optional_location
from elastic_fsm.machine import events
from elastic_fsm.machine.narration import describe_new_nan
from elastic_fsm.policy.quantities import format_bytes
from elastic_fsm.runtime import journal

_STEP = click.IntRange(min=0)
_checkpoint_dir = click.option("--checkpoint-dir", help="The new run's checkpoint_dir, if it is to have one.")


class _StorageCommands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except OSError as error:  # such as a full disk, or no permission
            raise click.ClickException(str(error)) from error


@click.group(cls=_StorageCommands)
def checkpoints() -> None:
    """List a run's checkpoints, go back to one, or start a new run from one."""


@checkpoints.command("list")
@click.argument("run_dir")
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
def list_(run_dir: str, as_json: bool) -> None:
    """Show each checkpoint, oldest first. RUN_DIR may also be a checkpoint location. The run may be live."""
    from elastic_fsm.checkpoint import catalog
    from elastic_fsm.checkpoint.manifest import Summary
    from elastic_fsm.checkpoint.retention import newest_good_step

    storage = catalog.find_storage(checked(checkpoint_location, run_dir, "RUN_DIR"))
    listed = catalog.list_checkpoints(storage)
    good_step = newest_good_step({found.step: found.summary for found in listed if found.summary})
    to_rewind = run_dir if Path(run_dir, journal.FILE_NAME).exists() else "RUN_DIR"  # a location cannot be rewound
    rows: list[dict[str, Any]] = []
    for found in listed:
        summary = found.summary or Summary()
        details = {"time": summary.time, "bytes": summary.nbytes, "permanent": summary.permanent}
        warning = None
        if summary.new_nan and found.step > good_step:
            warning = describe_new_nan(events.Stored(found.step, summary.new_nan, good_step), to_rewind)
        marks = {"damaged": not found.summary, "new_nan": summary.new_nan or None, "warning": warning}
        rows.append({"step": found.step, "path": found.path, **details, "scores": summary.scores, **marks})
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    elif rows:
        echo_lines([f"{'step':>10}  {'written':19}  {'size':>10}  notes", *map(_format_row, rows)])
        if warnings := [row["warning"] for row in rows if row["warning"]]:
            echo_lines(["", warnings[0]])
    else:
        echo_lines([f"there is no checkpoint in {storage.root}"])


@checkpoints.command()
@click.argument("run_dir")
@click.argument("step", type=_STEP)
def rewind(run_dir: str, step: int) -> None:
    """Have the next launch continue from STEP. Newer checkpoints are set aside, not deleted."""
    from elastic_fsm.checkpoint import catalog

    moved = catalog.rewind(checked(local_folder, run_dir, "RUN_DIR"), step)
    echo_lines([*(f"set aside {path}" for path in moved), f"the next launch continues from step {step}"])


@checkpoints.command()
@click.argument("run_dir")
@click.argument("new_run_dir")
@click.option("--step", type=_STEP, help="The checkpoint to start from; by default, the newest.")
@_checkpoint_dir
def fork(run_dir: str, new_run_dir: str, step: int | None, checkpoint_dir: str | None) -> None:
    """Start a new run from a copy of one of this run's checkpoints. The run may be live."""
    from elastic_fsm.checkpoint import catalog

    source = checked(checkpoint_location, run_dir, "RUN_DIR")
    folder = checked(local_folder, new_run_dir, "NEW_RUN_DIR")
    copy = catalog.fork(source, step, folder, optional_location(checkpoint_dir, "--checkpoint-dir"))
    echo_lines([f"wrote {copy}; {_next_launch(new_run_dir, checkpoint_dir)} continues from it"])


@checkpoints.command("import")
@click.argument("orbax_dir")
@click.argument("run_dir")
@click.option("--step", type=_STEP, help="The step to take; by default, the newest.")
@click.option("--item", help="The item that holds the state, if the step has several.")
@_checkpoint_dir
def import_(orbax_dir: str, run_dir: str, step: int | None, item: str | None, checkpoint_dir: str | None) -> None:
    """Start a new run from a plain Orbax checkpoint, at its step."""
    from elastic_fsm.checkpoint.orbax_import import import_checkpoint

    source = checked(checkpoint_location, orbax_dir, "ORBAX_DIR")
    new_run_dir = checked(local_folder, run_dir, "RUN_DIR")
    location = optional_location(checkpoint_dir, "--checkpoint-dir")
    folder, step = import_checkpoint(source, step, item, new_run_dir, location)
    echo_lines([f"imported {folder}; {_next_launch(run_dir, checkpoint_dir)} continues from step {step}"])


def _next_launch(run_dir: str, checkpoint_dir: str | None) -> str:
    return f"a launch with the run directory {run_dir} and {'that' if checkpoint_dir else 'no'} checkpoint_dir"


def _format_row(row: dict[str, Any]) -> str:
    written = "" if row["time"] is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(row["time"]))
    size = "" if row["bytes"] is None else format_bytes(row["bytes"])
    notes = [f"{name} {score:.6g}" for name, score in row["scores"].items()]
    notes += ["kept for good"] * row["permanent"] + ["its manifest is missing or damaged"] * row["damaged"]
    if row["new_nan"]:
        notes.append(f"NaN in {row['new_nan']}")
    return f"{row['step']:>10}  {written:19}  {size:>10}  {'; '.join(notes)}".rstrip()
