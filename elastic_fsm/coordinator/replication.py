"""Copies a snapshot's files into other failure domains: other slices or, if the job has one slice, other hosts."""

import asyncio
import bisect
import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from elastic_fsm.coordinator.hosts import Hosts, Participant
from elastic_fsm.coordinator.registry import CommittedSnapshot, Copies, ShardFile


class FailureDomains:
    """An attempt's workers, grouped by what would be lost together. The groups are numbered, and form a ring."""

    def __init__(self, workers: Sequence[Participant]) -> None:
        self._is_by_slice = len({worker.slice for worker in workers}) > 1
        self._domain_of_host: dict[str, int] = {}
        self._members: dict[int, list[Participant]] = collections.defaultdict(list)
        for place, worker in enumerate(workers):
            of_host = self._domain_of_host.setdefault(worker.agent.name, place)
            self._members[worker.slice if self._is_by_slice else of_host].append(worker)
        self._ring = sorted(self._members)

    def __len__(self) -> int:
        return len(self._ring)

    def missing_replicas(self, copies: Copies, wanted: int) -> Iterator[tuple[ShardFile, Participant]]:
        """The file to copy and the worker whose host is to keep it, for each content that too few domains have.

        A file goes to the domains from its writer's onwards, so each keeps the same amount, after a loss too.
        """
        for files in copies.values():
            holders = {self._domain_of(file) for file in files} & self._members.keys()
            index, place = files[0].origin
            first = bisect.bisect_left(self._ring, index if self._is_by_slice else place)
            onwards = (self._ring[(first + offset) % len(self)] for offset in range(len(self)))
            lacking = (domain for domain in onwards if domain not in holders)
            for domain in itertools.islice(lacking, max(0, wanted - len(holders))):
                yield files[0], self._members[domain][place % len(self._members[domain])]

    def _domain_of(self, file: ShardFile) -> int | None:
        return file.slice if self._is_by_slice else self._domain_of_host.get(file.host)


async def replicate(snapshot: CommittedSnapshot, wanted: Sequence[tuple[ShardFile, Participant]], hosts: Hosts) -> None:
    """Makes these replicas, and adds each to the snapshot. If any fails, raises `ConnectionError` after the rest."""

    async def copy(file: ShardFile, target: Participant) -> None:
        if (holder := hosts.agents.get(file.host)) is None or holder.address is None:
            raise ConnectionError(f"{file.host} has been lost")
        await target.agent.fetch(file.info.name, holder.address)
        add(file, target)

    def add(file: ShardFile, target: Participant) -> None:
        snapshot.files.append(replace(file, host=target.agent.name, slice=target.slice))

    transfers = []
    for file, target in wanted:
        if file.info.name in target.agent.files:  # slices that share a host share the file too
            add(file, target)
        else:
            transfers.append(copy(file, target))
    for result in await asyncio.gather(*transfers, return_exceptions=True):
        if result is not None:
            raise result
