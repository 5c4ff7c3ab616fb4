"""Keeps each of the job's slices filled with a group of nodes, as a cluster's nodes come and go."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from elastic_fsm.cluster import hosts as grouping
from elastic_fsm.cluster.agents import attach
from elastic_fsm.cluster.hosts import Host, NodeProvider
from elastic_fsm.cluster.local import LocalAgent
from elastic_fsm.coordinator.agent_client import AgentClient
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.serialization import pack_policy
from elastic_fsm.rpc import handshake
from elastic_fsm.rpc.channel import AsyncChannel
from elastic_fsm.rpc.helper_messages import AgentSpec
from elastic_fsm.runtime.background import in_background, off_loop
from elastic_fsm.runtime.background_tasks import BackgroundTasks
from elastic_fsm.runtime.error_to_event import summarize
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.supervisor.job import JobSpec
from elastic_fsm.supervisor.membership import Membership, WorkerSlot

FORWARDED_PREFIXES = ("JAX_", "XLA_", "LIBTPU_")
"""The supervisor's variables that reach the workers. The rest of their environment is the node's own."""

LONGEST_SCAN_INTERVAL = 1.0

logger = logging.getLogger("elastic_fsm")


@dataclass(frozen=True)
class _Node:
    host: Host
    agent: AgentClient
    release: Callable[[], None]  # gives the node back to the provider; it may block


@dataclass(frozen=True)
class _NodeGroup:
    name: str
    nodes: Sequence[_Node]


class NodeCluster:
    """One agent and one worker on each node. Checkpoints are published by an agent on the supervisor's own host."""

    def __init__(
        self, provider: NodeProvider, job: JobSpec, policy: Policy, label: str | None, variables: Collection[str]
    ) -> None:
        """`label` names each node's slice, and is learnt from the nodes if it is None. `variables` are forwarded."""
        self._provider = provider
        self._policy = policy
        self._total_slices = job.slices
        self._nodes_per_slice = job.workers_per_slice  # learnt from the nodes if it is None
        self._label = label
        environment = {
            name: text
            for name, text in job.environment.items()
            if name.startswith(FORWARDED_PREFIXES) or name in variables
        }
        self._spec = AgentSpec(
            token=handshake.new_token(),
            policy=pack_policy(policy),
            host=provider.own_address,
            listens=True,
            worker_environment=environment,
        )
        storage_spec = replace(self._spec, worker_environment=None, is_local=True)
        self._storage_agent = LocalAgent(storage_spec, policy, job.environment)
        self._groups: dict[int, _NodeGroup] = {}  # by the index of their slice
        self._leftover_nodes: dict[str, _Node] = {}  # by host: of broken slices, and kept for the shards that they hold
        self._starting: dict[tuple[str, ...], int | None] = {}  # groups, by their hosts, with the index kept for each
        self._failed_at: dict[str, float] = {}  # by host, since the provider is slow to learn that one has died
        self._hosts: Sequence[Host] = ()
        self._last_error: Exception | None = None
        self._tasks = BackgroundTasks(lambda error: logger.error("could not place a node: %s", summarize(error)))

    async def start(self, membership: Membership) -> None:
        """Waits for the nodes that are there already, so that the job does not start on the quickest alone."""
        self._membership = membership
        await self._scan()
        await self._storage_agent.start(membership)
        while any(index is not None for index in self._starting.values()):
            await self._tasks.wait_for_one()
            await self._scan()
        if self._last_error and not self._groups and not isinstance(self._last_error, TimeoutError):
            raise ElasticRuntimeError(f"no node could start a worker: {self._last_error}")
        if len(self._groups) < self._total_slices:
            rule = grouping.explain_grouping(self._hosts, self._label, self._nodes_per_slice)
            message = "the cluster has %d of the job's %d slices so far (%s); watching for more nodes"
            logger.warning(message, len(self._groups), self._total_slices, rule)
        self._tasks.spawn(self._keep_scanning())

    def stop_starting(self) -> None:
        self._tasks.cancel()
        self._storage_agent.stop_starting()

    async def release(self) -> None:
        await self._storage_agent.release()
        for node in self._nodes():
            node.release()

    def _nodes(self) -> list[_Node]:
        return [*(node for group in self._groups.values() for node in group.nodes), *self._leftover_nodes.values()]

    async def _keep_scanning(self) -> None:
        while True:
            await asyncio.sleep(min(LONGEST_SCAN_INTERVAL, self._policy.slices.poll_interval))
            with contextlib.suppress(ConnectionError):  # the nodes that we have do not need the cluster's head
                await self._scan()

    async def _scan(self) -> None:
        in_use = self._nodes()
        self._hosts = await off_loop(self._provider.hosts)
        alive = {host.id for host in self._hosts}
        for node in in_use:
            if node.host.id not in alive:
                node.agent.disconnect("the cluster reports it dead")
        self._dismiss_unless_needed(list(self._leftover_nodes.values()))
        self._label = self._label or grouping.choose_label(self._hosts)
        candidates = grouping.group_hosts(self._hosts, self._label)
        self._nodes_per_slice = self._nodes_per_slice or max(map(len, candidates.values()), default=None)
        self._start_groups(candidates)

    def _start_groups(self, candidates: Mapping[str, list[Host]]) -> None:
        names_in_use = {group.name for group in self._groups.values()}
        starting = {host_id for ids in self._starting for host_id in ids}
        free = sorted(self._free_indices() - set(self._starting.values()), reverse=True)
        rested_since = time.monotonic() - self._policy.slices.poll_interval
        for name, hosts in candidates.items():
            idle = [
                host
                for host in hosts
                if host.id not in starting and self._failed_at.get(host.id, rested_since) <= rested_since
            ]
            chosen = sorted(idle, key=lambda host: host.id in self._failed_at)[: self._nodes_per_slice]
            if free and name not in names_in_use and len(chosen) == self._nodes_per_slice:
                # A group with a node that has failed before is tried too, but no slice is kept waiting for it.
                ids = tuple(host.id for host in chosen)
                self._starting[ids] = None if chosen[-1].id in self._failed_at else free.pop()
                self._tasks.spawn(self._start_group(name, sorted(chosen, key=grouping.place_in_slice), ids))

    def _free_indices(self) -> set[int]:
        return set(range(self._total_slices)) - self._groups.keys()

    async def _start_group(self, name: str, hosts: list[Host], ids: tuple[str, ...]) -> None:
        nodes = [node for node in await asyncio.gather(*map(self._start_node, hosts)) if node]
        kept_index, free = self._starting.pop(ids), self._free_indices()
        is_whole = len(nodes) == len(hosts) and not any(node.agent.lost.done() for node in nodes)
        if not (is_whole and free) or any(group.name == name for group in self._groups.values()):
            self._dismiss_unless_needed(nodes)
            return
        index = kept_index if kept_index is not None and kept_index in free else min(free)
        self._groups[index] = _NodeGroup(name, nodes)
        logger.info("slice %d is %s", index, f"{name}, of {len(hosts)} nodes" if len(hosts) > 1 else hosts[0])
        self._membership.add_slice(index, [WorkerSlot(node.agent, is_tpu=node.host.is_tpu) for node in nodes])
        self._tasks.spawn(self._dismiss_once_broken(index))

    async def _start_node(self, host: Host) -> _Node | None:
        if node := self._leftover_nodes.pop(host.id, None):
            return node
        slices, release = self._policy.slices, None
        try:
            spec = replace(self._spec, host=host.ip)
            port, release = await off_loop(lambda: self._provider.start_agent(host, spec, slices.probe_timeout))
            connect = functools.partial(handshake.connect, host.ip, port, spec.token, slices.lease)
            channel, ready = await off_loop(lambda: attach(connect()))
        except (OSError, ElasticRuntimeError) as error:
            if host.id not in self._failed_at:
                logger.warning("cannot use %s (%s); trying it again later", host, error)
            self._failed_at[host.id] = time.monotonic()
            self._last_error = error
            if release:
                in_background(release)
            return None
        self._failed_at.pop(host.id, None)
        return _Node(host, self._membership.add_agent(str(host), AsyncChannel(channel), ready), release)

    async def _dismiss_once_broken(self, index: int) -> None:
        """A slice that loses one node is lost whole."""
        nodes = self._groups[index].nodes
        await asyncio.wait([node.agent.lost for node in nodes], return_when=asyncio.FIRST_COMPLETED)
        self._failed_at |= {node.host.id: time.monotonic() for node in nodes if node.agent.lost.done()}
        del self._groups[index]
        self._dismiss_unless_needed(nodes)

    def _dismiss_unless_needed(self, nodes: Sequence[_Node]) -> None:
        """Gives back nodes that are in no slice, except while they hold a part of a snapshot."""
        for node in nodes:
            if node.agent.files:
                self._leftover_nodes[node.host.id] = node
                continue
            self._leftover_nodes.pop(node.host.id, None)
            if not node.agent.lost.done():
                node.agent.disconnect("its slice is no longer whole")
            in_background(node.release)
