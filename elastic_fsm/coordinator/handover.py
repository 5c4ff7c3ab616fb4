"""Lets a snapshot outlive the supervisor that committed it.

Before a commit, each host is given a record of its own part. A later supervisor, or an agent that rescues the
snapshot, puts the records of the hosts that are left together again.
"""

import asyncio
import collections
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from elastic_fsm.coordinator.agent_client import AgentClient
from elastic_fsm.coordinator.hosts import Hosts
from elastic_fsm.coordinator.registry import CommittedSnapshot, ShardFile
from elastic_fsm.rpc.file_messages import Address
from elastic_fsm.rpc.handover_messages import HeldFile, KeepRecord, RescuePlan, SnapshotRecord
from elastic_fsm.rpc.storage_messages import RunIdentity, StorageSpec
from elastic_fsm.runtime.history import History

RESCUERS = 3
"""How many hosts are told how to reach all the others. Telling every host would cost the square of their number."""


class Handover:
    def __init__(self, lineage: str, storage: StorageSpec, run: Callable[[], RunIdentity], hosts: Hosts) -> None:
        self._lineage = lineage
        self._storage = storage
        self._run = run
        self._hosts = hosts

    async def leave_records(self, snapshot: CommittedSnapshot) -> None:
        """Returns once every host that holds a part has its record, or is lost."""
        parts = self._parts(snapshot)
        if not parts:
            return
        rescuers = _choose_rescuers(parts)
        storage, holders = self._storage, _addresses(parts)
        plan = RescuePlan(self._lineage, storage.run_dir, storage.location, self._run(), _addresses(rescuers), ())
        record = SnapshotRecord(
            lineage=self._lineage,
            attempt=snapshot.attempt,
            step=snapshot.step,
            name=snapshot.name,
            content_count=len(snapshot.contents),
            digest_count=len(snapshot.digests),
            notes=snapshot.notes,
            files=(),
        )
        for agent, files in parts.items():
            own_plan = replace(plan, holders=holders) if agent in rescuers else plan
            agent.send(KeepRecord(replace(record, files=tuple(files)), own_plan))
        await asyncio.wait([agent.sync() for agent in parts])

    def _parts(self, snapshot: CommittedSnapshot) -> dict[AgentClient, list[HeldFile]]:
        processes = collections.defaultdict(list)
        for process, digest in enumerate(snapshot.digests):
            processes[digest].append(process)
        del processes[max(processes, key=lambda digest: len(processes[digest]))]
        parts = collections.defaultdict(list)
        for file in snapshot.files:
            if agent := self._hosts.agents.get(file.host):
                own = tuple(processes.get(file.info.content, ()))
                parts[agent].append(HeldFile(file.info, file.slice, file.origin, own))
        return parts


def find_snapshot(agents: Iterable[AgentClient], lineage: str, history: History) -> CommittedSnapshot | None:
    """The newest snapshot that these agents hold whole, unless the journal shows that the run has left it behind."""
    parts: dict[str, list[tuple[AgentClient, SnapshotRecord]]] = collections.defaultdict(list)
    for agent in agents:
        for record in agent.records:
            if record.lineage == lineage and history.may_continue_from(record.attempt, record.step):
                parts[record.name].append((agent, record))
    whole = filter(None, map(_assemble, parts.values()))
    return max(whole, key=lambda snapshot: (snapshot.attempt, snapshot.step), default=None)


def _assemble(parts: Sequence[tuple[AgentClient, SnapshotRecord]]) -> CommittedSnapshot | None:
    record = parts[0][1]
    held = [(agent, file) for agent, part in parts for file in part.files if file.info.name in agent.files]
    if len({file.info.content for _, file in held}) < record.content_count:
        return None
    headers = {file.info.content: file.processes for _, file in held if file.info.is_header}
    digest_of = {process: digest for digest, processes in headers.items() for process in processes}
    commonest = next(digest for digest, processes in headers.items() if not processes)
    return CommittedSnapshot(
        name=record.name,
        attempt=record.attempt,
        step=record.step,
        digests=tuple(digest_of.get(process, commonest) for process in range(record.digest_count)),
        files=[ShardFile(file.info, agent.name, file.slice, file.origin) for agent, file in held],
        notes=record.notes,
    )


def _choose_rescuers(parts: dict[AgentClient, list[HeldFile]]) -> list[AgentClient]:
    """In different slices, as far as there are enough."""
    one_a_slice = {files[0].slice: agent for agent, files in parts.items()}
    return list(dict.fromkeys([*one_a_slice.values(), *parts]))[:RESCUERS]


def _addresses(agents: Iterable[AgentClient]) -> tuple[Address, ...]:
    return tuple(agent.address for agent in agents if agent.address)
