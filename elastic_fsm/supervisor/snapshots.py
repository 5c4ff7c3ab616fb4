"""Keeps track of the newest committed snapshot: which files make it up, and which host holds each.

The agents hold the files, so a snapshot outlives the workers that took it. The supervisor sees only their names.
"""

import asyncio
import bisect
import collections
import contextlib
import functools
import itertools
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from elastic_fsm.machine.narration import name_slices
from elastic_fsm.rpc.agent_messages import FileSource
from elastic_fsm.rpc.process_messages import FileInfo
from elastic_fsm.supervisor.agent_client import AgentClient
from elastic_fsm.supervisor.membership import Membership

logger = logging.getLogger("elastic_fsm")


@dataclass(frozen=True)
class ShardFile:
    """One copy of one of a snapshot's files."""

    info: FileInfo
    host: str
    slice: int | None  # whose memory it counts as; None if it was read from disk


@dataclass(frozen=True)
class CommittedSnapshot:
    step: int
    digests: tuple[str, ...]  # of the values that may differ: by process index, or one for all
    contents: frozenset[str]  # what its files must hold between them
    files: Sequence[ShardFile]

    def with_only(self, files: Iterable[ShardFile]) -> "CommittedSnapshot":
        return replace(self, files=list(files))

    @functools.cached_property
    def is_whole(self) -> bool:
        return self.contents <= frozenset().union(*(file.info.contents for file in self.files))

    def files_for(self, reader: int | None) -> list[ShardFile]:
        """Enough files to restore it, preferring those in the memory of the slice `reader`."""
        return _covering(itertools.chain(self._by_slice.get(reader, ()), self._fewest))

    @functools.cached_property
    def _fullest_first(self) -> list[ShardFile]:
        return sorted(self.files, key=lambda file: -len(file.info.contents))

    @functools.cached_property
    def _fewest(self) -> list[ShardFile]:
        return _covering(self._fullest_first)

    @functools.cached_property
    def _by_slice(self) -> dict[int | None, list[ShardFile]]:
        groups = collections.defaultdict(list)
        for file in self._fullest_first:
            groups[file.slice].append(file)
        return groups


def _covering(files: Iterable[ShardFile]) -> list[ShardFile]:
    """Those that add something to the ones before them."""
    chosen: list[ShardFile] = []
    covered: set[str] = set()
    for file in files:
        if not file.info.contents <= covered:
            chosen.append(file)
            covered |= file.info.contents
    return chosen


def next_slice(index: int, slices: Sequence[int]) -> int:
    """Which of `slices`, which are in order, keeps the second copy of what the slice `index` holds."""
    return slices[bisect.bisect_right(slices, index) % len(slices)]


class SnapshotRegistry:
    def __init__(self, membership: Membership) -> None:
        # It may list files of hosts that are gone: an agent that is restarted can come back with them.
        self._newest: CommittedSnapshot | None = None
        self._membership = membership
        self._in_use: list[CommittedSnapshot] = []

    @property
    def newest(self) -> CommittedSnapshot | None:
        """The newest committed snapshot, whether or not its files can be had. `readable` says that."""
        return self._newest

    def readable(self, snapshot: CommittedSnapshot | None) -> CommittedSnapshot | None:
        """The snapshot with only the files that connected agents hold, or None if those are not enough."""
        if snapshot is None:
            return None
        held = snapshot.with_only(filter(self._is_held, snapshot.files))
        return held if held.is_whole else None

    async def choose_for_restore(self) -> CommittedSnapshot | None:
        """The newest snapshot if it can be read. If not, it is forgotten, since the run goes back past it."""
        # A host that has died in silence would fail the restore, and so cost a second retry.
        if holders := [agent for agent in self._membership.agents.values() if agent.files]:
            await asyncio.wait([agent.sync() for agent in holders])
        newest, readable = self._newest, self.readable(self._newest)
        if newest and not readable:
            gone = {file.slice for file in newest.files if file.slice is not None and not self._is_held(file)}
            self._forget_lost(gone)
        self._newest = readable
        self._release_unused()
        return readable

    def commit(self, snapshot: CommittedSnapshot) -> bool:
        """Makes it the newest. Says whether the workers may overwrite the files of the one before."""
        older, self._newest = self._newest, snapshot
        self._release_unused()
        return older is None or all(used.step != older.step for used in self._in_use)

    def discard_memory_of(self, slices: Collection[int]) -> None:
        if slices and (newest := self._newest):
            self._newest = newest.with_only(file for file in newest.files if file.slice not in slices)
            if not self._newest.is_whole:
                self._forget_lost(slices)

    def discard_if_newest(self, step: int) -> None:
        if (newest := self._newest) and newest.step == step:
            self._newest = None
            self._release(newest)

    def survives_loss_of(self, slices: Collection[int]) -> bool:
        newest = self.readable(self._newest)
        return newest is None or newest.with_only(file for file in newest.files if file.slice not in slices).is_whole

    @contextlib.contextmanager
    def using(self, snapshot: CommittedSnapshot) -> Iterator[None]:
        """Keeps the snapshot's files from being released or overwritten."""
        self._in_use.append(snapshot)
        try:
            yield
        finally:
            self._in_use = [used for used in self._in_use if used is not snapshot]
            self._release(snapshot)

    def sources(self, files: Iterable[ShardFile], reader: AgentClient) -> tuple[FileSource, ...]:
        """Where `reader` gets each of these files, which must be held."""
        agents = self._membership.agents
        return tuple(
            FileSource(file.info.name, None if file.info.name in reader.files else agents[file.host].address)
            for file in files
        )

    async def copy(self, file: ShardFile, index: int, place: int) -> ShardFile:
        """A copy in the memory of the slice `index`, on the host of its worker `place`. Raises `ConnectionError`."""
        if not (slots := self._membership.slices.get(index)) or not self._is_held(file):
            raise ConnectionError("a host has been lost")
        target = slots[place % len(slots)].agent
        if file.info.name not in target.files:
            await target.fetch(*self.sources([file], target))
        return ShardFile(file.info, target.name, index)

    async def replicate(self, slices: Sequence[int]) -> None:
        """Copies what fewer than two of these slices hold, so that the snapshot survives the next loss too."""
        if (snapshot := self._newest) is None:
            return
        active = frozenset(slices)
        holders: dict[str, set[int | None]] = collections.defaultdict(set)
        for file in snapshot.files:
            for name in file.info.contents if file.slice in active else ():
                holders[name].add(file.slice)
        for place, file in enumerate(sorted(snapshot.files, key=lambda file: file.info.size)):
            first = next_slice(file.slice or 0, slices)
            for index in first, next_slice(first, slices):
                if any(len(holders[name]) < 2 and index not in holders[name] for name in file.info.contents):
                    with contextlib.suppress(ConnectionError):  # the host's loss is reported elsewhere
                        self._add_copy(snapshot.step, await self.copy(file, index, place))
                        for name in file.info.contents:
                            holders[name].add(index)

    def _add_copy(self, step: int, file: ShardFile) -> None:
        if self._newest and self._newest.step == step:
            self._newest = self._newest.with_only([*self._newest.files, file])

    def _is_held(self, file: ShardFile) -> bool:
        agent = self._membership.agents.get(file.host)
        return agent is not None and file.info.name in agent.files

    def _forget_lost(self, slices: Collection[int]) -> None:
        assert self._newest
        message = "in-memory snapshot of step %d lost with %s; going back to the newest checkpoint on disk"
        logger.warning(message, self._newest.step, name_slices(slices))
        self._newest = None

    def _needed(self) -> dict[str, set[str]]:
        """The names of the files that must stay, by host."""
        names = collections.defaultdict(set)
        for snapshot in filter(None, [self._newest, *self._in_use]):
            for file in snapshot.files:
                names[file.host].add(file.info.name)
        return names

    def _release(self, snapshot: CommittedSnapshot) -> None:
        names, needed = {file.info.name for file in snapshot.files}, self._needed()
        for agent in self._membership.agents.values():
            agent.release((names & agent.files) - needed[agent.name])

    def _release_unused(self) -> None:
        """Only for moments at which no snapshot is on its way to a commit, since its files would go too."""
        needed = self._needed()
        for agent in self._membership.agents.values():
            agent.release(agent.files - needed[agent.name])
