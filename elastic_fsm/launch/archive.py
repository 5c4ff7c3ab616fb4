"""Has scribes write and read the checkpoints, one at a time."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from elastic_fsm.launch.incident import WorkerError
from elastic_fsm.launch.plan import Plan
from elastic_fsm.launch.pool import File, Pool, describe_end
from elastic_fsm.launch.vault import Generation, Part
from elastic_fsm.machine import events
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.runtime import journal
from elastic_fsm.runtime.channel import Message
from elastic_fsm.runtime.driver import EventQueue

logger = logging.getLogger("elastic_fsm")


class StorageError(WorkerError):
    def __init__(self, fault: events.Faulted) -> None:
        super().__init__(fault.message)
        self.fault = fault


class Archive:
    def __init__(self, policy: Policy, pool: Pool, event_queue: EventQueue, plan: Plan, stored_step: int) -> None:
        self._policy = policy
        self._pool = pool
        self._event_queue = event_queue
        self._plan = plan
        self.stored_step = stored_step  # the newest that there has been
        self._on_disk: int | None = None  # the newest that is known to be whole
        self._turn = asyncio.Lock()
        self._wanted: list[Generation] = []

    def is_reading(self, generation: Generation | None) -> bool:
        """Whether its files must not be written to."""
        return generation is not None and any(generation.step == other.step for other in self._wanted)

    async def write(self, generation: Generation | None) -> None:
        """Returns once it is on disk, and all that was asked for before it. Raises `StorageError`."""
        wanted = [generation] if generation else []
        self._wanted += wanted
        try:
            async with self._turn:
                if generation and generation.step != self._on_disk:
                    await self._ask("write", generation.files(), digests=generation.versions)
                    self._on_disk = self.stored_step = generation.step
                    self._event_queue.post(events.Stored(generation.step))
        finally:
            if generation:
                self._wanted.remove(generation)

    async def read(self) -> Generation | None:
        """The newest whole checkpoint, or None if there has never been one. Raises `StorageError`."""
        async with self._turn:
            if not (self.stored_step or self._plan.checkpoint_dir or (self._plan.run_dir / "checkpoints").exists()):
                return None
            answer = await self._ask("read", ())
        if not answer["files"]:
            return None
        self._on_disk = self.stored_step = answer["step"]
        digest = answer["digest"]
        return Generation(answer["step"], [digest], [Part(answer["files"][0], None, frozenset({digest}))])

    async def _ask(self, kind: str, files: Sequence[File], **fields: Any) -> Message:
        scribe = self._pool.start_scribe()
        answers: list[Message] = []

        def hear(message: Message) -> None:
            answers.append(message)
            if message["kind"] == "failed":  # perhaps from its agent, with the scribe still waiting for files
                scribe.kill()

        scribe.link.listen(hear)
        scribe.link.send_files(files)
        scribe.link.send(kind, stored_step=self.stored_step, **fields)
        limit = self._policy.timeouts.save if kind == "write" else NEVER  # the machine times a restore
        try:
            await asyncio.wait([scribe.exited], timeout=limit)
        finally:
            scribe.kill()
        if not scribe.exited.done():
            raise _transient(f"a checkpoint was not written in time ({self._policy.cite('timeouts.save')})")
        if answers[0]["kind"] == "gone":
            raise _transient(f"the process that had to {kind} a checkpoint {describe_end(scribe)}")
        if answers[0]["kind"] == "failed":
            scribe.record(answers[0]["traceback"], show=False)
            fault = journal.recorded_event(answers[0])
            assert isinstance(fault, events.Faulted)
            raise StorageError(replace(fault, message=f"could not {kind} a checkpoint: {fault.message}"))
        return answers[0]


def _transient(message: str) -> StorageError:
    return StorageError(events.Faulted(None, Trigger.TRANSIENT, message))
