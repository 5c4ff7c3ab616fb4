"""`elastic-fsm generate-trace`: prints a random failure trace."""

import sys
from collections.abc import Iterator
from typing import Any

import click

from elastic_fsm.policy.quantities import parse_duration
from elastic_fsm.sim import generator
from elastic_fsm.sim.trace import ChangeKind, Trace, TraceError

_DURATION: dict[str, Any] = {"type": parse_duration, "metavar": "DURATION", "show_default": True}


@click.command("generate-trace")
@click.option("--slices", type=int, required=True, help="How many slices there are.")
@click.option("--duration", default="30d", help="How long the trace is.", **_DURATION)
@click.option("--mtbf", required=True, help="The mean time that one slice stays up.", **_DURATION)
@click.option("--repair", default="30m", help="The mean time that it then stays down.", **_DURATION)
@click.option("--fixed-repair", is_flag=True, help="Every repair takes exactly that long, not an exponential time.")
@click.option("--shape", default=1.0, show_default=True, help="Weibull shape: 1 is exponential; less comes in bursts.")
@click.option("--correlated", default=0.0, show_default=True, help="The share of failures that take a whole group.")
@click.option("--group-size", type=int, help="How many neighbouring slices make a group.  [default: all]")
@click.option("--slow", default=0.0, show_default=True, help="The share of failures that only make the slice slow.")
@click.option("--corrupt", default=0.0, show_default=True, help="The share that make it corrupt its results.")
@click.option("--bad-batch-every", default="never", help="The mean time between bad batches.", **_DURATION)
@click.option("--nan-every", default="never", help="The mean time between passing NaNs.", **_DURATION)
@click.option("--seed", default=0, show_default=True, help="The same seed gives the same trace.")
def generate(**options: Any) -> None:
    """Print a random failure trace, as CSV."""
    silent = {name: options.pop(name) for name in ("slow", "corrupt", "bad_batch_every", "nan_every")}
    try:
        trace = generator.add_silent_faults(generator.generate(**options), seed=options["seed"], **silent)
    except TraceError as error:
        raise click.UsageError(str(error)) from None
    sys.stdout.writelines(_rows(trace))


def _rows(trace: Trace) -> Iterator[str]:
    yield "time,slice,event,message\n"
    for time, index, kind, *_ in trace.changes:
        yield f"{_seconds(time)},{'' if index is None else index},{kind},\n"
    # A trace lasts until its last row, so add a row that changes nothing at the end.
    state = next((change.kind for change in reversed(trace.changes) if change.slice == 0), ChangeKind.UP)
    yield f"{_seconds(trace.duration)},0,{state},end of the trace\n"


def _seconds(time: float) -> str:
    return f"{time:.3f}".rstrip("0").rstrip(".")
