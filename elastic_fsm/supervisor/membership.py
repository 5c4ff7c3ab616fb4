"""Which agents are connected, and which of them make up each slice. The cluster fills it; losses empty it."""

import asyncio
import collections
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from elastic_fsm.coordinator.agent_client import AgentClient, OutputSink
from elastic_fsm.machine.narration import name_slices
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.serialization import pack_policy
from elastic_fsm.rpc.agent_messages import AgentReady, Preload, Shutdown, UsePolicy
from elastic_fsm.rpc.channel import Link

_SHUTDOWN_SECONDS = 5.0

logger = logging.getLogger("elastic_fsm")


@dataclass(frozen=True)
class WorkerSlot:
    """Where one of a slice's workers runs."""

    agent: AgentClient
    gpus: tuple[int, ...] = ()  # empty for all that the host has
    sees_run_dir: bool = True


class Membership:
    def __init__(self, policy: Policy, total_slices: int, output: OutputSink) -> None:
        self.agents: dict[str, AgentClient] = {}  # by the name of their host
        self.slices: dict[int, Sequence[WorkerSlot]] = {}  # only those that have all their hosts
        self.preload: Preload | None = None
        self.reloaded: UsePolicy | None = None  # an agent may have been started with an earlier policy
        self.on_slice_added: Callable[[int], None] = lambda index: None
        self._policy = policy
        self._all_slices = frozenset(range(total_slices))
        self._output = output
        self._lost_hosts: set[str] = set()
        self._slices_on: dict[AgentClient, set[int]] = collections.defaultdict(set)
        self._storage_agent: asyncio.Future[AgentClient] = asyncio.get_running_loop().create_future()

    def absent(self) -> frozenset[int]:
        return self._all_slices.difference(self.slices)

    def add_agent(self, name: str, link: Link, ready: AgentReady, has_storage: bool = False) -> AgentClient:
        """`has_storage` marks the one agent that finds and publishes the checkpoints."""
        agent = self.agents[name] = AgentClient(name, link, ready, self._policy, self._output)
        agent.on_loss = functools.partial(self._remove, agent, has_storage)
        if name in self._lost_hosts:
            logger.info("%s has an agent again", name)
        if self.reloaded:
            agent.send(self.reloaded)
        if self.preload:
            agent.send(self.preload)
        if has_storage:
            self._storage_agent.set_result(agent)
        return agent

    def add_slice(self, index: int, slots: Sequence[WorkerSlot]) -> None:
        """Every slice of a job has the same number of slots."""
        self.slices[index] = slots
        for slot in slots:
            self._slices_on[slot.agent].add(index)
        self.on_slice_added(index)

    def remove_slice(self, index: int) -> None:
        for slot in self.slices.pop(index, ()):
            self._slices_on[slot.agent].discard(index)

    async def storage_agent(self) -> AgentClient:
        """Waits, if that agent is being restarted."""
        while (agent := await asyncio.shield(self._storage_agent)).lost.done():
            pass
        return agent

    def set_preload(self, preload: Preload) -> None:
        self.preload = preload
        for agent in self.agents.values():
            agent.send(preload)

    def share_policy(self) -> None:
        """Call it after a reload."""
        self.reloaded = UsePolicy(pack_policy(self._policy))
        for agent in self.agents.values():
            agent.send(self.reloaded)

    async def shut_down(self, order: Shutdown) -> None:
        """Asks every agent to end its processes and exit, and waits a short while for their last output."""
        agents = list(self.agents.values())
        for agent in agents:
            agent.on_loss = agent.after_loss = lambda: None
            agent.send(order)
        if agents:
            await asyncio.wait([agent.closed for agent in agents], timeout=_SHUTDOWN_SECONDS)
        for agent in agents:
            agent.disconnect("the run has ended")

    def _remove(self, agent: AgentClient, had_storage: bool) -> None:
        del self.agents[agent.name]
        self._lost_hosts.add(agent.name)
        if had_storage:
            self._storage_agent = asyncio.get_running_loop().create_future()
        lost = sorted(self._slices_on[agent])
        for index in lost:
            self.remove_slice(index)
        del self._slices_on[agent]
        if lost or had_storage:
            effect = f"{name_slices(lost)} cannot be used" if lost else "checkpoints wait"
            logger.warning(
                "lost contact with %s (%s); %s until an agent takes its place", agent.name, agent.lost.result(), effect
            )
