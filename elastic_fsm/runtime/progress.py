"""A progress bar for a terminal. It reads the run's state when it redraws, so steps pay nothing for it."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from elastic_fsm.machine.state import MachineState


@contextlib.contextmanager
def progress_bar(read: Callable[[], tuple[int, int | None, MachineState]]) -> Iterator[None]:
    """Shows the bar for the length of the block, if standard error is a terminal.

    `read` returns the current step, the total number of steps if it is known, and the state machine's state.
    """
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    from rich import progress
    from rich.console import Console

    class Bar(progress.Progress):
        def get_renderables(self) -> Iterable[Any]:
            step, total, state = read()
            slices = f"{len(state.slices_in_use)}/{state.total_slices} slices"
            for task in self.task_ids:
                self.update(task, completed=step, total=total, description=f"{state.phase}, {slices}")
            return super().get_renderables()

    columns = ("{task.description}", progress.BarColumn(), progress.MofNCompleteColumn())
    bar = Bar(
        *columns,
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        refresh_per_second=2,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # output that goes to a file must stay there
    )
    bar.add_task("", total=None)
    with bar:
        yield
