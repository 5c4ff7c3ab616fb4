"""The user's options for reading a trace, the limits on a file, and the readers' error."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from elastic_fsm.sim.trace import MAX_SLICES

MAX_BYTES = 256 << 20
MAX_ROWS = 5_000_000  # and the events that they expand to
MAX_LINE = 100_000  # characters in a line of a table; JSON often comes as one line
MAX_NODES = 1_000_000

UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
DATE_ORDERS = ("day-first", "month-first")
DECIMAL_MARKS = ("point", "comma")


class UnreadableTrace(Exception):
    """A problem at one line, or at line 0 for the whole file. Messages have the form `cause; what to do`.

    `read_trace` adds the file's path, and raises it as a `TraceError`.
    """

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class Condition(NamedTuple):
    """One `--where`: `COLUMN=VALUE`, or `COLUMN!=VALUE` if `negated`."""

    column: str
    value: str
    negated: bool


@dataclass(frozen=True)
class ReadOptions:
    """The command-line options for reading a trace. Whatever is None is worked out from the file."""

    slices: int
    nodes_per_slice: int = 1
    start_column: str | None = None
    end_column: str | None = None
    node_column: str | None = None
    time_unit: str | None = None  # of plain numbers
    date_order: str | None = None
    decimal_mark: str | None = None
    where: Sequence[str] = ()
    skip_bad_rows: bool = False

    @property
    def conditions(self) -> list[Condition]:
        return [_parse_condition(text) for text in self.where]

    def check(self) -> None:
        if not 1 <= self.slices <= MAX_SLICES:
            raise UnreadableTrace(0, f"--slices is {self.slices}; give 1 to {MAX_SLICES:,}")
        if not 1 <= self.nodes_per_slice <= (most := MAX_NODES // self.slices):
            raise UnreadableTrace(0, f"--nodes-per-slice is {self.nodes_per_slice}; give 1 to {most:,}")
        for option, value, choices in (
            ("--time-unit", self.time_unit, tuple(UNITS)),
            ("--date-order", self.date_order, DATE_ORDERS),
            ("--decimal-mark", self.decimal_mark, DECIMAL_MARKS),
        ):
            if value is not None and value not in choices:
                raise UnreadableTrace(0, f"{option} is {quoted(value)}; give one of {', '.join(choices)}")


def _parse_condition(text: str) -> Condition:
    column, equals, value = text.partition("=")
    name = column.removesuffix("!").strip()
    if not (equals and name):
        raise UnreadableTrace(0, f"--where is {quoted(text)}; write COLUMN=VALUE or COLUMN!=VALUE")
    return Condition(name, value.removeprefix("=").strip(), negated=column.endswith("!"))


def check_size(count: int, line: int) -> None:
    if count > MAX_ROWS:
        raise UnreadableTrace(line, f"the trace has over {MAX_ROWS:,} rows or events; keep a shorter period")


def quoted(text: str) -> str:
    """Text from a file, shortened and escaped for a message."""
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def counted(count: int, noun: str) -> str:
    """A count with its noun: `1 row`, `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
