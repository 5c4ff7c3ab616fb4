"""What the coordinator needs to know of a job's hosts and of an attempt's workers."""

import collections
from collections.abc import Sequence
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


def places_in_slices(workers: Sequence[Participant]) -> list[int]:
    """Each worker's place among the workers of its slice, from 0."""
    counts = collections.Counter[int]()
    places = []
    for worker in workers:
        places.append(counts[worker.slice])
        counts[worker.slice] += 1
    return places
