"""Writes one snapshot as a checkpoint. The hosts that hold its files write them in parallel, each part once."""

import asyncio
import collections
import logging
import math
from collections.abc import Iterable, Sequence

from elastic_fsm.coordinator.agent_client import AgentClient
from elastic_fsm.coordinator.directory import Directory
from elastic_fsm.coordinator.hosts import Hosts
from elastic_fsm.coordinator.registry import CommittedSnapshot, Copies, SnapshotRegistry
from elastic_fsm.coordinator.writers import run_task, transient_error
from elastic_fsm.rpc import storage_messages as wire
from elastic_fsm.rpc.file_messages import FileSource
from elastic_fsm.runtime.errors import StorageError

SMALLEST_PART_BYTES = 16 * 2**20
"""A file that several hosts hold is shared out among them in parts of at least this size."""

logger = logging.getLogger("elastic_fsm")


class CheckpointWrite:
    def __init__(
        self, snapshot: CommittedSnapshot, hosts: Hosts, registry: SnapshotRegistry, without_access: set[str]
    ) -> None:
        """`without_access` gathers the hosts that have been found not to see the location."""
        self.draft: wire.Draft | None = None
        self._snapshot = snapshot
        self._hosts = hosts
        self._registry = registry
        self._without_access = without_access

    async def run(self, begin: wire.BeginCheckpoint) -> wire.CheckpointPublished:
        """Publishes the checkpoint, or raises `StorageError`."""
        self.draft = await run_task(await self._hosts.storage_agent(), begin, wire.Draft)
        stores = [] if self.draft.is_published else await self._write_parts(self._share_out())
        agent = await self._hosts.storage_agent()
        snapshot = self._snapshot
        headers = _sources(self._directory(), snapshot.digests, agent)
        publish = wire.PublishCheckpoint(begin, self.draft, tuple(stores), snapshot.digests, headers, snapshot.notes)
        return await run_task(agent, publish, wire.CheckpointPublished, headers)

    def _share_out(self) -> list[wire.WritePart]:
        parts = []
        for content, files in self._copies().items():
            if not (info := files[0].info).is_header:
                count = min(len({file.host for file in files}), math.ceil(info.size / SMALLEST_PART_BYTES))
                parts += [wire.WritePart(content, number, count) for number in range(count)]
        return parts

    async def _write_parts(self, parts: Sequence[wire.WritePart]) -> list[str]:
        """Gives each part to that holder of it that has the least to write so far. Returns the stores written."""
        directory = self._directory()
        copies = directory.copies
        assigned: dict[str, list[wire.WritePart]] = collections.defaultdict(list)
        load = collections.Counter[str]()
        for part in parts:
            host = min((file.host for file in copies[part.content]), key=load.__getitem__)
            assigned[host].append(part)
            load[host] += copies[part.content][0].info.size // part.out_of
        agents = self._hosts.agents
        writes = [asyncio.create_task(self._write_on(agents[host], own, directory)) for host, own in assigned.items()]
        try:
            return [store for stores in await asyncio.gather(*writes) for store in stores]
        finally:
            for write in writes:
                write.cancel()

    async def _write_on(self, agent: AgentClient, parts: Sequence[wire.WritePart], directory: Directory) -> list[str]:
        assert self.draft
        files = _sources(directory, [*(part.content for part in parts), self._snapshot.digests[0]], agent)
        task = wire.WriteShards(self.draft, tuple(parts), files)
        try:
            stores = (await run_task(agent, task, wire.ShardsWritten, files)).stores
        except StorageError:
            if not agent.lost.done():
                raise
            self._copies()  # raises if the host had the only copy of something
            message = "%s was lost while it wrote the checkpoint of step %d; the holders of its replicas take over"
            logger.warning(message, agent.name, self._snapshot.step)
            return await self._write_parts(parts)
        if stores is not None:
            return list(stores)
        if (storage_agent := await self._hosts.storage_agent()) is agent:
            raise transient_error(f"{self.draft.folder} was deleted while it was being written")
        if agent.name not in self._without_access:
            self._without_access.add(agent.name)
            message = "%s does not see the checkpoint location, so its shards go through %s, which is slower"
            logger.warning(message, agent.name, storage_agent.name)
        return await self._write_on(storage_agent, parts, directory)

    def _directory(self) -> Directory:
        return Directory(self._copies(), self._hosts)

    def _copies(self) -> Copies:
        if (copies := self._registry.copies(self._snapshot)) is None:
            raise transient_error(f"the snapshot of step {self._snapshot.step} was lost before it could be written")
        return copies


def _sources(directory: Directory, contents: Iterable[str], reader: AgentClient) -> tuple[FileSource, ...]:
    found = [directory.sources(content, reader) for content in dict.fromkeys(contents)]
    if not all(found):
        raise transient_error("a part of the snapshot was lost before it could be written")
    return tuple(source for sources in found for source in sources)
