"""What the coordinator needs to know of a job's hosts and of an attempt's workers."""

from dataclasses import dataclass
from typing import Protocol

from elastic_fsm.coordinator.agent_client import AgentClient, RemoteProcess


class Hosts(Protocol):
    agents: dict[str, AgentClient]
    """The agents that are connected, by the name of their host."""

    async def storage_agent(self) -> AgentClient:
        """The agent that has the run directory, and so finds and publishes the checkpoints."""


@dataclass(frozen=True)
class Participant:
    """A worker that takes part in an attempt's snapshots."""

    process: RemoteProcess
    slice: int

    @property
    def agent(self) -> AgentClient:
        return self.process.agent
