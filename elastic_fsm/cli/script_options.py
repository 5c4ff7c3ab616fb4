"""The flags with which `run` and `export` name the script, and follow one that has its own checkpoints."""

from collections.abc import Callable

import click

from elastic_fsm.policy.quantities import NEVER, parse_duration


def script_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the arguments `progress_from`, `progress_timeout`, `is_module`, `script` and `args`."""
    for option in (
        click.argument("args", nargs=-1, type=click.UNPROCESSED),
        click.argument("script"),
        click.option("-m", "is_module", is_flag=True, help="SCRIPT names a module, as for `python -m`."),
        click.option(
            "--progress-timeout",
            metavar="DURATION",
            callback=_check_timeout,
            help="A script with its own checkpoints has hung after this long without a new one.  [default: never]",
        ),
        click.option(
            "--progress-from",
            metavar="ORBAX_DIR",
            help="Supervise an unchanged script: each new Orbax checkpoint in this folder or gs:// URL is progress.",
        ),
    ):
        command = option(command)
    return command


def script_command(is_module: bool, script: str, args: tuple[str, ...]) -> tuple[str, ...]:
    """For `JobSpec.command`."""
    if not is_module:
        return "./-m" if script == "-m" else script, *args
    if script.endswith(".py") or "/" in script or not all(script.split(".")):
        raise click.BadParameter(f"name a module, such as package.train, and not {script!r}", param_hint="-m")
    return "-m", script, *args


def refuse_two_locations(progress_from: str | None, checkpoint_dir: str | None) -> None:
    if progress_from is not None and checkpoint_dir is not None:
        raise click.UsageError("with --progress-from the script writes the checkpoints; leave --checkpoint-dir out")


def timeout_seconds(progress_timeout: str | None) -> float:
    return NEVER if progress_timeout is None else parse_duration(progress_timeout)


def _check_timeout(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    """It stays text, for a job file."""
    try:
        if timeout_seconds(text) <= 0:
            raise ValueError("write a duration above 0, or `never`")
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return text
