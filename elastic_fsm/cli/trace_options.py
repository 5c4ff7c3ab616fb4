"""The options that say how to read a trace, for every command that takes one."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from elastic_fsm.sim.readers.options import DATE_ORDERS, DECIMAL_MARKS, UNITS

_Command = TypeVar("_Command", bound=Callable[..., Any])

_OPTIONS = (
    click.option(
        "--nodes-per-slice",
        type=click.IntRange(min=1),
        default=1,
        metavar="N",
        help="How many of the trace's nodes make one slice.  [default: 1]",
    ),
    click.option("--start-column", metavar="NAME", help="In a table of outages, the column of their starts."),
    click.option("--end-column", metavar="NAME", help="In a table of outages, the column of their ends."),
    click.option("--node-column", metavar="NAME", help="The column that names the nodes."),
    click.option(
        "--where",
        multiple=True,
        metavar="COLUMN=VALUE",
        help="Read only the rows with this value, or with COLUMN!=VALUE those without it. May be repeated.",
    ),
    click.option(
        "--skip-bad-rows",
        is_flag=True,
        help="Skip and count the rows that lack a node, a readable time or a known event, instead of stopping.",
    ),
    click.option(
        "--time-unit",
        type=click.Choice(list(UNITS)),
        help="The unit of times that are plain numbers.  [default: the format's own, else s]",
    ),
    click.option("--date-order", type=click.Choice(DATE_ORDERS), help="How to read a date such as 01/02/2024."),
    click.option("--decimal-mark", type=click.Choice(DECIMAL_MARKS), help="How to read a time such as 1,234."),
)


def read_options(command: _Command) -> _Command:
    """Adds an option for each field of `ReadOptions` but `slices`, under the field's name."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
