"""What the supervisor needs of whatever starts its processes."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Protocol

from elastic_fsm.launch.link import Link
from elastic_fsm.runtime.healer import Patients


class Process(Protocol):
    link: Link
    exited: asyncio.Future[int]
    """The exit code, or a signal's number negated. By then nothing that it started is left."""

    def kill(self) -> None: ...

    def dump_stacks_and_exit(self) -> None:
        """Works on a frozen process too."""

    def record(self, text: str, show: bool) -> None:
        """Adds to the process's kept output and, with `show`, to the supervisor's."""


class Pool(Patients, Protocol):
    """The healer calls its part from threads. The rest is called on the supervisor's event loop."""

    def start_workers(self, attempt: int, slices: Sequence[int]) -> Sequence[tuple[int, Process]]:
        """One `jax.distributed` job: each rank's slice and process."""

    def start_scribe(self) -> Process:
        """A process that reads or writes one checkpoint."""

    def warm_up(self, modules: Mapping[str, str]) -> None:
        """Later workers may as well start with these imported. Each name has the file that it must come from."""

    async def aclose(self) -> None: ...
