"""Asks the coordinator where the copies of a snapshot's files are, one content at a time."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait

import jax

from elastic_fsm.checkpoint.snapshot_files import Copy
from elastic_fsm.machine.timing import INTERRUPTIBLE_WAIT_SECONDS
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.shared_file import SharedFile
from elastic_fsm.rpc.snapshot_messages import SourcesFound, SourcesWanted


class SourceFinder:
    def __init__(self, send: Callable[[Message], None], timeout: float) -> None:
        self._send = send
        self._timeout = timeout
        self._answers: dict[tuple[str, str | None], Future[Sequence[Copy]]] = {}

    def find(self, snapshot: str, content: str | None) -> Sequence[Copy]:
        """For any thread but the one that hears from the agent. A `content` of None is this process's header."""
        answer = self._answers.setdefault((snapshot, content), Future())
        self._send(SourcesWanted(snapshot, content, jax.process_index()))
        deadline = time.monotonic() + self._timeout
        while not wait([answer], INTERRUPTIBLE_WAIT_SECONDS).done:
            if time.monotonic() > deadline:
                raise ConnectionError("the coordinator did not say where the snapshot's files are")
        return answer.result()

    def on_answer(self, found: SourcesFound, local: Mapping[str, SharedFile]) -> None:
        if answer := self._answers.pop((found.wanted.snapshot, found.wanted.content), None):
            answer.set_result([(source, local.get(source.info.name)) for source in found.sources])
