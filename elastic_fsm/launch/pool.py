"""What the supervisor needs of whatever starts its processes."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from elastic_fsm.healer.threaded import SliceBackend
from elastic_fsm.launch.processes import describe_exit
from elastic_fsm.runtime.channel import Message


class File(Protocol):
    """Part of a snapshot, in some host's memory. It is good only with the pool that it came from."""

    @property
    def size(self) -> int: ...


class Line(Protocol):
    """To one process. Nothing here blocks."""

    is_open: bool

    def listen(self, hear: Callable[[Message], None]) -> None:
        """The last message is `gone`."""

    def send(self, kind: str, /, **fields: Any) -> None: ...
    def send_files(self, files: Sequence[Any]) -> None: ...

    def drain(self) -> None:
        """Hears all that has arrived."""


class Process(Protocol):
    exited: asyncio.Future[int]
    """The exit code, or a signal's number negated. By then nothing that it started is left."""
    lost_with: str | None
    """What took it along. Its exit code is then made up."""

    @property
    def link(self) -> Line: ...

    def kill(self) -> None: ...

    def dump_stacks_and_exit(self) -> None:
        """Works on a frozen process too."""

    def record(self, text: str, show: bool) -> None:
        """Adds to the process's kept output and, with `show`, to the supervisor's."""


def describe_end(process: Process) -> str:
    if process.lost_with:
        return f"was lost with {process.lost_with}"
    return describe_exit(process.exited.result()) if process.exited.done() else "is gone"


class Pool(SliceBackend, Protocol):
    """The healer calls its part from threads. The rest is called on the supervisor's event loop."""

    async def open(self, on_change: Callable[[int, bool], None], on_fault: Callable[[Exception], None]) -> None:
        """`on_change` hears whether a slice has its hosts, whenever that changes."""

    def absent(self) -> frozenset[int]:
        """The slices that have no hosts."""

    def start_workers(self, attempt: int, slices: Sequence[int]) -> Sequence[tuple[int, Process]]:
        """One `jax.distributed` job: each rank's slice and process."""

    def start_scribe(self) -> Process:
        """A process that reads or writes one checkpoint."""

    async def hand_over(self, file: Any, index: int) -> File:
        """The file, in that slice's memory. Raises `OSError`."""

    async def copy(self, file: Any, index: int) -> File:
        """Likewise, as a second file."""

    def warm_up(self, modules: Mapping[str, str]) -> None:
        """Later workers may as well start with these imported. Each name has the file that it must come from."""

    async def aclose(self) -> None: ...
