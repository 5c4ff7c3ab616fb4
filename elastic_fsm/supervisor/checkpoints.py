"""Writes and reads checkpoints, one at a time, each in a checkpoint writer process of its own.

A failed write is only reported. The machine decides whether and when it is tried again.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from elastic_fsm.machine import events, timing
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.rpc.agent_messages import Deliver, Kill, StartWriter
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.process_messages import CheckpointRead, ErrorRaised, ReadCheckpoint, WriteCheckpoint, WriterSpec
from elastic_fsm.runtime.driver import PostEvent
from elastic_fsm.supervisor.agent_client import AgentClient, RemoteProcess
from elastic_fsm.supervisor.errors import WorkerError
from elastic_fsm.supervisor.job import JobSpec
from elastic_fsm.supervisor.membership import Membership
from elastic_fsm.supervisor.snapshots import CommittedSnapshot, ShardFile, SnapshotRegistry


class StorageError(WorkerError):
    """A checkpoint could not be written or read. `kind` and `rule` classify the cause."""

    def __init__(self, message: str, kind: Trigger = Trigger.TRANSIENT, rule: str = "") -> None:
        super().__init__(message)
        self.kind = kind
        self.rule = rule


class CheckpointCoordinator:
    def __init__(
        self,
        policy: Policy,
        job: JobSpec,
        membership: Membership,
        snapshots: SnapshotRegistry,
        post: PostEvent,
        stored_step: int,
        may_have_checkpoints: bool,
    ) -> None:
        """Without `may_have_checkpoints`, the first attempt need not wait for a look at the storage."""
        self.stored_step = stored_step  # the newest checkpoint that there has been
        self.on_disk: int | None = None  # the newest that is known to be whole
        self.awaits_retry = False  # a write has failed, and the machine has not yet asked for it again
        self._policy = policy
        self._job = job
        self._membership = membership
        self._snapshots = snapshots
        self._post = post
        self._may_have_checkpoints = may_have_checkpoints
        self._turn = asyncio.Lock()
        self._write_ended = asyncio.Event()

    async def write_newest(self) -> StorageError | None:
        """Waits for any earlier write, and writes the snapshot that is the newest then. The machine hears of it."""
        async with self._turn:
            try:
                await self._write_newest()
            except StorageError as error:
                self.awaits_retry = True
                self._post(events.WriteFailed(error.kind, str(error), error.rule), error)
                return error
            finally:
                self._write_ended.set()
                self._write_ended.clear()
        return None

    async def wait_for_running_write(self) -> None:
        if self._turn.locked():
            await self._write_ended.wait()

    async def wait_until_on_disk(self, step: int) -> None:
        while self.on_disk != step:
            await self._write_ended.wait()

    async def read_newest(self) -> CommittedSnapshot | None:
        """The newest whole checkpoint in a host's memory, or None if there has never been one."""
        async with self._turn:
            if not self._may_have_checkpoints:
                return None
            agent = await self._membership.storage_agent()
            async with self._writer(agent) as process:
                process.send(ReadCheckpoint())
                answer = await self._answer(process, "read", NEVER)  # the machine has a limit for the whole restore
        assert isinstance(answer, CheckpointRead)
        if answer.file is None:
            return None
        self.on_disk = answer.step
        self.stored_step = answer.step
        files = [ShardFile(answer.file, agent.name, None)]
        return CommittedSnapshot(answer.step, (answer.digest,), answer.file.contents, files)

    async def _write_newest(self) -> None:
        if (newest := self._snapshots.newest) is None or newest.step == self.on_disk:
            return
        agent = await self._membership.storage_agent()
        if (snapshot := self._snapshots.readable(self._snapshots.newest)) is None:
            raise StorageError(f"the snapshot of step {newest.step} was lost before it could be written")
        self._may_have_checkpoints = True
        with self._snapshots.using(snapshot):
            async with self._writer(agent) as process:
                sources = self._snapshots.sources(snapshot.files_for(None), agent)
                agent.send(Deliver(process.number, sources, WriteCheckpoint(snapshot.digests)))
                await self._answer(process, "write", self._policy.timeouts.save)
        self.on_disk = snapshot.step
        self.stored_step = snapshot.step
        self.awaits_retry = False
        self._post(events.Stored(snapshot.step), None)
        if self._policy.snapshot.every.never:  # it was taken only for this write
            self._snapshots.discard_if_newest(snapshot.step)

    @contextlib.asynccontextmanager
    async def _writer(self, agent: AgentClient) -> AsyncIterator[RemoteProcess]:
        process = agent.new_process("checkpoint")
        spec = WriterSpec(str(self._job.run_dir), self._job.checkpoint_dir, self.stored_step)
        agent.send(StartWriter(process.number, spec))
        try:
            try:
                yield process
            finally:
                if not process.exited.done():
                    agent.send(Kill((process.number,)))
        except StorageError:
            # While it lives it may still publish, from files that the workers are about to overwrite.
            await asyncio.wait([process.exited], timeout=timing.kill_timeout(self._policy, self._policy.timeouts.drain))
            raise

    async def _answer(self, process: RemoteProcess, verb: str, timeout: float) -> Message:
        answered: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        process.on_message = lambda message: None if answered.done() else answered.set_result(message)
        waits: list[asyncio.Future[Any]] = [answered, process.exited]
        await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if not answered.done():
            if process.exited.done():
                raise StorageError(f"the process that had to {verb} a checkpoint {process.exited.result().description}")
            raise StorageError(f"a checkpoint was not written in time ({self._policy.cite('timeouts.save')})")
        if isinstance(answer := answered.result(), ErrorRaised):
            process.log(answer.traceback)
            raise StorageError(f"could not {verb} a checkpoint: {answer.message}", answer.kind, answer.rule)
        return answer
