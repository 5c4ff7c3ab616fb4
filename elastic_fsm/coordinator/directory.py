"""Tells a reader where to get each of a snapshot's contents: from its own host if it can, else from another."""

import itertools

from elastic_fsm.coordinator.agent_client import AgentClient
from elastic_fsm.coordinator.hosts import Hosts
from elastic_fsm.coordinator.registry import Copies
from elastic_fsm.rpc.file_messages import FileSource

MAX_SOURCES = 2
"""How many copies of a file a reader is told of. It turns to the second if the first is damaged or out of reach."""


class Directory:
    def __init__(self, copies: Copies, hosts: Hosts) -> None:
        self.copies = copies
        self._agents = hosts.agents
        self._local = {(file.host, content): file for content, files in copies.items() for file in files}

    def sources(self, content: str, reader: AgentClient, turn: int = 0) -> tuple[FileSource, ...]:
        """Readers with different turns are spread over the copies."""
        files, own = self.copies.get(content, ()), self._local.get((reader.name, content))
        tries = len(files) if reader.address else 0  # a host that does not listen is the only one
        in_turn = (files[(turn + offset) % len(files)] for offset in range(tries))
        others = (
            FileSource(file.info, holder.address)
            for file in in_turn
            if (holder := self._agents.get(file.host)) and holder.address and holder is not reader
        )
        local = [FileSource(own.info, None)] if own else []
        return (*local, *itertools.islice(others, MAX_SOURCES - len(local)))
