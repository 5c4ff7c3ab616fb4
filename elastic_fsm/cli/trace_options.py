"""The options that say how to read a trace, for every command that takes one."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from elastic_fsm.sim.readers.reading import DATE_ORDERS, DECIMAL_MARKS, UNITS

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
        "--time-unit",
        type=click.Choice(list(UNITS)),
        help="Of times that are plain numbers.  [default: the format's own, else s]",
    ),
    click.option("--date-order", type=click.Choice(DATE_ORDERS), help="How to take a date such as 01/02/2024."),
    click.option("--decimal-mark", type=click.Choice(DECIMAL_MARKS), help="How to take a time such as 1,234."),
)


def reading_options(command: _Command) -> _Command:
    """Adds an option for each field of `Reading` but `slices`, under the field's name."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
