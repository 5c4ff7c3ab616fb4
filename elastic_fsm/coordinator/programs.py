"""Knows which compiled programs the job's hosts keep, and has them copied from host to host."""

import asyncio
import logging
from collections.abc import Collection, Sequence

from elastic_fsm.coordinator.agent_client import AgentClient
from elastic_fsm.coordinator.hosts import Hosts
from elastic_fsm.rpc.program_messages import MAX_PROGRAMS, ProgramName

COPIES_AT_ONCE = 4
"""How many hosts read a program from one host at a time. Those that have it then serve the rest."""

logger = logging.getLogger("elastic_fsm")


class ProgramRegistry:
    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._names: list[ProgramName] | None = None  # the last used last; None until this supervisor's first attempt

    def for_size(self, workers: int) -> list[ProgramName]:
        """The first call also takes over, in any order, what the hosts kept for an earlier supervisor."""
        held = {name for agent in self._hosts.agents.values() for name in agent.programs}
        names = sorted(map(ProgramName.parse, held)) if self._names is None else self._names
        return [name for name in self._keep([name for name in names if str(name) in held]) if name.workers == workers]

    def add(self, name: ProgramName) -> None:
        self._keep([*(each for each in self._names or () if each.key != name.key), name])

    def note_in_use(self, key: str) -> None:
        self._names = sorted(self._names or (), key=lambda name: name.key == key)

    def discard(self, names: Collection[ProgramName]) -> None:
        self._keep([each for each in self._names or () if each not in names])

    async def copy(self, program: ProgramName, agents: Sequence[AgentClient]) -> bool:
        """Returns whether all these agents have the program in the end."""
        name = str(program)
        while lacking := [agent for agent in agents if name not in agent.programs]:
            # Any other host may be the one that has just failed, and would not answer.
            holders = _holders(name, agents) or _holders(name, self._hosts.agents.values())
            pairs = zip(lacking, holders * COPIES_AT_ONCE, strict=False)
            fetches = [agent.fetch(name, holder.address) for agent, holder in pairs if holder.address]
            errors = [error for error in await asyncio.gather(*fetches, return_exceptions=True) if error]
            if errors or not fetches:
                logger.debug("a kept program could not be copied to every host: %s", errors)
                return False
        return True

    def _keep(self, names: list[ProgramName]) -> list[ProgramName]:
        self._names = names[-MAX_PROGRAMS:]
        kept = set(map(str, self._names))
        for agent in self._hosts.agents.values():
            agent.release(agent.programs - kept)
        return self._names


def _holders(name: str, agents: Collection[AgentClient]) -> list[AgentClient]:
    return [agent for agent in agents if name in agent.programs]
