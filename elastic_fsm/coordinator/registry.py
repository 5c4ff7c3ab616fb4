"""Keeps track of the committed snapshots that are still needed: which files make up each, and which host holds each.

The agents hold the files, so a snapshot outlives the workers that took it.
"""

import asyncio
import collections
import contextlib
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from elastic_fsm.coordinator.hosts import Hosts
from elastic_fsm.machine.narration import name_slices
from elastic_fsm.rpc.file_messages import FileInfo
from elastic_fsm.rpc.storage_messages import RetentionNotes

logger = logging.getLogger("elastic_fsm")


@dataclass(frozen=True)
class ShardFile:
    """One copy of one of a snapshot's files."""

    info: FileInfo
    host: str
    slice: int  # whose memory it counts as
    origin: tuple[int, int]  # of the worker that wrote it: its slice, and its place among that slice's workers


Copies = Mapping[str, list[ShardFile]]
"""The files that can be had, by their content."""


@dataclass(eq=False)
class CommittedSnapshot:
    name: str  # no other snapshot has it
    attempt: int
    step: int
    digests: tuple[str, ...]  # the contents of its headers: by process index, or one for all
    files: list[ShardFile]
    notes: RetentionNotes
    is_in_doubt: bool = False  # bad numbers followed it, so it must not be written

    def __post_init__(self) -> None:
        self.contents = frozenset(file.info.content for file in self.files)

    def is_whole_in(self, files: Iterable[ShardFile]) -> bool:
        return self.contents == {file.info.content for file in files}


class SnapshotRegistry:
    def __init__(self, hosts: Hosts) -> None:
        # It may list files of hosts that are gone: an agent that is restarted can come back with them.
        self.newest: CommittedSnapshot | None = None
        self.on_release: Callable[[], None] = lambda: None  # called when `held_steps` has shrunk, except by a commit
        self.find_inherited: Callable[[], CommittedSnapshot | None] = lambda: None
        self.good_step: int | None = None  # under `numerics.watch`, the saves up to this step are good
        self._hosts = hosts
        self._older: list[CommittedSnapshot] = []  # kept while `newest` is not known to be good; the oldest first
        self._in_use: list[CommittedSnapshot] = []

    @property
    def held_steps(self) -> tuple[int, ...]:
        return tuple(sorted({snapshot.step for snapshot in self._held()}))

    @property
    def is_being_read(self) -> bool:
        """Whether a restore or a write is under way."""
        return bool(self._in_use)

    def copies(self, snapshot: CommittedSnapshot) -> Copies | None:
        """The files that connected agents hold, or None if those are not enough to restore the snapshot."""
        copies = collections.defaultdict(list)
        for file in filter(self._is_held, snapshot.files):
            copies[file.info.content].append(file)
        return copies if copies.keys() == snapshot.contents else None

    def find_newest(self) -> CommittedSnapshot | None:
        """As `newest`, which until the launch's first restore may be one that an earlier supervisor committed."""
        self.newest = self.newest or self.find_inherited()
        return self.newest

    async def choose_for_restore(self) -> CommittedSnapshot | None:
        """The newest snapshot if it can be read. If not, it is forgotten, since the run goes back past it."""
        # A host that has died in silence would fail the restore, and so cost a second retry.
        if holders := [agent for agent in self._hosts.agents.values() if agent.files]:
            await asyncio.wait([agent.sync() for agent in holders])
        newest, self.find_inherited = self.find_newest(), lambda: None
        if newest:
            gone = {file.slice for file in newest.files if not self._is_held(file)}
            newest.files = list(filter(self._is_held, newest.files))
            self._forget_unless_whole(gone)
        self._release_unused()
        return self.newest

    def commit(self, snapshot: CommittedSnapshot, generations: int) -> None:
        """`generations` is how many snapshots the workers can hold, with the next one."""
        if self.newest and self.good_step is not None and snapshot.step > self.good_step:
            # Room is left for a good one, and for the one that has waited longest, so that some are checked in time.
            unchecked = [each for each in (*self._older, self.newest) if each.step > self.good_step]
            self._older = [*self._newest_good(), *unchecked[: generations - 3]]
        else:
            self._older = []
        self.newest = snapshot
        self._release_unused()

    def mark_good(self, step: int) -> None:
        """The saves up to this step are good, so those before the newest of them are not needed."""
        self.good_step = step
        good = self._newest_good()
        for snapshot in [each for each in self._older if each.step <= step and each not in good]:
            self.discard(snapshot)

    def discard_after(self, step: int) -> None:
        """Goes back to the newest snapshot that is no later than this step, if there is one."""
        in_doubt = [each for each in self._held() if each.step > step]
        kept = [each for each in (*self._older, self.newest) if each and each.step <= step]
        self.newest, self._older = kept[-1] if kept else None, kept[:-1]
        for snapshot in in_doubt:
            snapshot.is_in_doubt = True
            self._release(snapshot)

    def discard_memory_of(self, slices: Collection[int]) -> None:
        """The files go at once, so that no later supervisor can take them for good ones."""
        if slices:
            earlier = _names_by_host(self._held())
            for snapshot in self._held():
                snapshot.files = [file for file in snapshot.files if file.slice not in slices]
            remaining = _names_by_host(self._held())
            for host in earlier.keys() & self._hosts.agents.keys():
                self._hosts.agents[host].release(earlier[host] - remaining[host])
            self._forget_unless_whole(slices)

    def discard(self, snapshot: CommittedSnapshot) -> None:
        """The older ones go with the newest, since a checkpoint may be ahead of them."""
        discarded = [*self._older, snapshot] if self.newest is snapshot else [snapshot] * (snapshot in self._older)
        self._older = [each for each in self._older if each not in discarded]
        self.newest = None if self.newest is snapshot else self.newest
        for each in discarded:
            self._release(each)

    def survives_loss_of(self, is_lost: Callable[[ShardFile], bool]) -> bool:
        """False only if the newest snapshot is whole now, and would not be without these files."""
        if (newest := self.newest) is None or self.copies(newest) is None:
            return True
        return newest.is_whole_in(file for file in newest.files if self._is_held(file) and not is_lost(file))

    @contextlib.contextmanager
    def using(self, snapshot: CommittedSnapshot) -> Iterator[None]:
        """Keeps the snapshot's files from being released or overwritten."""
        self._in_use.append(snapshot)
        try:
            yield
        finally:
            self._in_use.remove(snapshot)
            self._release(snapshot)

    def _held(self) -> list[CommittedSnapshot]:
        return [*self._older, self.newest, *self._in_use] if self.newest else self._in_use

    def _newest_good(self) -> list[CommittedSnapshot]:
        """A list of one, or of none."""
        return [each for each in (*self._older, self.newest) if each and each.step <= (self.good_step or 0)][-1:]

    def _is_held(self, file: ShardFile) -> bool:
        agent = self._hosts.agents.get(file.host)
        return agent is not None and file.info.name in agent.files

    def _forget_unless_whole(self, lost: Collection[int]) -> None:
        if (newest := self.newest) and not newest.is_whole_in(newest.files):
            message = "in-memory snapshot of step %d lost with %s; going back to the newest checkpoint on disk"
            logger.warning(message, newest.step, name_slices(lost))
            self.discard(newest)

    def _release(self, snapshot: CommittedSnapshot) -> None:
        if snapshot not in self._held():
            for host, names in _names_by_host([snapshot]).items():
                if agent := self._hosts.agents.get(host):
                    agent.release(names)
            self.on_release()

    def _release_unused(self) -> None:
        """Only for moments at which no snapshot is on its way to a commit, since its files would go too."""
        needed = _names_by_host(self._held())
        for agent in self._hosts.agents.values():
            agent.release(agent.files - needed[agent.name])


def _names_by_host(snapshots: Iterable[CommittedSnapshot]) -> dict[str, set[str]]:
    names = collections.defaultdict(set)
    for snapshot in snapshots:
        for file in snapshot.files:
            names[file.host].add(file.info.name)
    return names
