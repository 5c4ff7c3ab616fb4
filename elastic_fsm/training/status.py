import contextlib
from collections.abc import Iterator
from pathlib import Path

from elastic_fsm.runtime.command_loop import CommandLoop
from elastic_fsm.runtime.driver import Driver


@contextlib.contextmanager
def publishing_status(run_dir: Path, driver: Driver, loop: CommandLoop, num_steps: int | None) -> Iterator[None]:
    yield
