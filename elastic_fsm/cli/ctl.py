"""`elastic-fsm ctl`: asks a live run to do something, and waits until it has."""

from pathlib import Path

import click

from elastic_fsm.cli.common import echo_lines
from elastic_fsm.control.client import ask
from elastic_fsm.control.files import ControlRequest
from elastic_fsm.policy.vocabulary import REQUESTS

_COMMANDS = [request.removeprefix("ctl_") for request in REQUESTS]
_NEED_A_SLICE = ("drain", "undrain")


@click.command()
@click.argument("run_dir", type=click.Path(path_type=Path))
@click.argument("command", type=click.Choice(_COMMANDS, case_sensitive=False), metavar="COMMAND")
@click.argument("argument", required=False, metavar="[SLICE|POLICY]")
def ctl(run_dir: Path, command: str, argument: str | None) -> None:
    """Control a live run, from any host that may write to its run directory. Exit 0 once it is done, else 1.

    \b
    checkpoint       Save now, with no restart.
    pause, resume    Save and wait, with the workers gone; go on.
    drain SLICE      Take a slice out for maintenance, across restarts too.
    undrain SLICE    Put it back.
    reload [POLICY]  Lint the edited policy, show what changes, and apply it.
    restart          Start new workers on the edited script, from memory.
    stop             Save, and exit 130.
    """
    if command in _NEED_A_SLICE and argument is None:
        raise click.UsageError(f"name the slice, as in: ctl {run_dir} {command} 2")
    if argument is not None and command not in (*_NEED_A_SLICE, "reload"):
        raise click.UsageError(f"{command} takes no argument")
    if command == "reload" and argument and Path(argument).is_file():
        argument = str(Path(argument).resolve())  # the run has another working directory
    answer = ask(run_dir.expanduser(), ControlRequest(command, argument or ""))
    echo_lines(answer.message.splitlines(), err=not answer.is_done)
    if not answer.is_done:
        raise SystemExit(1)
