"""What several commands take, or do with their output."""

import contextlib
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click

from elastic_fsm.lint.formats import printable
from elastic_fsm.policy.quantities import parse_duration
from elastic_fsm.runtime.logs import StderrHandler
from elastic_fsm.sim.trace import MAX_DURATION

_Place = TypeVar("_Place")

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


def checked(check: Callable[[str], _Place], text: str, flag: str) -> _Place:
    try:
        return check(text)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=flag) from None


def echo_lines(lines: Iterable[str], err: bool = False) -> None:
    for line in lines:
        click.echo(printable(line), err=err)


def require_replaceable(path: Path, begins: tuple[str, ...]) -> None:
    """Only a file that begins as ours do may be replaced, so that a slip cannot cost a trace, policy or journal."""
    with contextlib.suppress(OSError):  # the write will say so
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
