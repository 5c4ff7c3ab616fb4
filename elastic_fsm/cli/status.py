"""`elastic-fsm status`: shows where a run stands now."""

import contextlib
import json
import time
from pathlib import Path

import click

from elastic_fsm.cli.common import echo_lines
from elastic_fsm.report.status import read_status
from elastic_fsm.report.status_text import describe_status, status_as_data
from elastic_fsm.runtime.status_file import RunStatus


@click.command()
@click.argument("run_dir", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print one object; with --watch, one on each line.")
@click.option("--watch", is_flag=True, help="Keep it fresh until the run ends, or until Ctrl-C.")
def status(run_dir: Path, as_json: bool, watch: bool) -> None:
    """Show where a run stands: its step, speed, saves, slices and workers. The run may be live, or over."""
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(run_dir, as_json)
    elif as_json:
        click.echo(json.dumps(status_as_data(_read(run_dir), time.time()), indent=2))
    else:
        echo_lines(describe_status(str(run_dir), _read(run_dir), time.time()))


def _watch(run_dir: Path, as_json: bool) -> None:
    while True:
        current = _read(run_dir)
        if as_json:
            click.echo(json.dumps(status_as_data(current, time.time())))
        else:
            click.clear()  # it does nothing to a pipe, where an empty line ends each showing
            echo_lines([*describe_status(str(run_dir), current, time.time()), ""])
        if not current.live:
            return
        time.sleep(current.refresh_seconds)


def _read(run_dir: Path) -> RunStatus:
    try:
        return read_status(run_dir)
    except OSError as error:
        raise click.ClickException(f"cannot read {run_dir}: {error.strerror}") from None
