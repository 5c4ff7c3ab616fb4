"""Option types and output helpers that several commands share."""

import contextlib
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click

from elastic_fsm.api import checkpoint_location
from elastic_fsm.lint.formats import printable
from elastic_fsm.policy.quantities import parse_duration
from elastic_fsm.runtime.logs import StderrHandler
from elastic_fsm.sim.trace import MAX_DURATION

_Value = TypeVar("_Value")

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

OUTPUT = click.Path(dir_okay=False, path_type=Path)


class _Duration(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            seconds = 0.0 if value == "0" else parse_duration(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)
        if seconds > MAX_DURATION:
            self.fail("write a duration of at most 20 years", param, ctx)
        return seconds


DURATION = _Duration()


def log_to_stderr() -> None:
    logger = logging.getLogger("elastic_fsm")
    logger.addHandler(StderrHandler())
    logger.setLevel(logging.INFO)


def checked(check: Callable[[str], _Value], text: str, flag: str) -> _Value:
    """Returns `check(text)`, and turns its `ValueError` into a usage error that names the flag."""
    try:
        return check(text)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=flag) from None


def optional_location(text: str | None, flag: str) -> str | None:
    """The directory or `gs://` URL that the flag names, if it was given."""
    return None if text is None else checked(checkpoint_location, text, flag)


def echo_lines(lines: Iterable[str], err: bool = False) -> None:
    for line in lines:
        click.echo(printable(line), err=err)


def require_replaceable(path: Path, begins: tuple[str, ...]) -> None:
    """Refuses to overwrite a file unless it starts with one of `begins`, as this command's own output does.

    A mistyped path could otherwise destroy a trace, a policy or a journal.
    """
    with contextlib.suppress(OSError):  # the write that follows reports it
        if path.is_file():
            with path.open(errors="replace") as file:
                if (start := file.read(100)) and not start.startswith(begins):
                    raise click.ClickException(f"{path} holds something else; name another file, or delete it")


def write_output(path: Path, text: str, begins: tuple[str, ...]) -> None:
    require_replaceable(path, begins)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None
    click.echo(f"wrote {path}", err=True)


def write_page(path: Path, page: str) -> None:
    write_output(path, page, begins=(page[:5],))
