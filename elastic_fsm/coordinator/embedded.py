"""The coordinator of a job with no supervisor. It runs in process 0, where each process is a host with one worker."""

import asyncio
import functools
import logging
from collections.abc import Callable, Sequence

from elastic_fsm.coordinator.agent_client import AgentClient
from elastic_fsm.coordinator.checkpoints import CheckpointCoordinator
from elastic_fsm.coordinator.hosts import Participant
from elastic_fsm.coordinator.rank_reports import RankReports
from elastic_fsm.coordinator.registry import CommittedSnapshot, SnapshotRegistry
from elastic_fsm.coordinator.saves import AttemptSaves, Coordinator
from elastic_fsm.coordinator.speed import SpeedMonitor
from elastic_fsm.machine import blame, events, timing
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.rpc import snapshot_messages as wire
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.speed_messages import SpeedMessage
from elastic_fsm.rpc.storage_messages import StorageSpec
from elastic_fsm.runtime.background_tasks import BackgroundTasks
from elastic_fsm.runtime.driver import PostEvent
from elastic_fsm.runtime.error_to_event import describe_fault
from elastic_fsm.runtime.errors import ElasticRuntimeError, StorageError
from elastic_fsm.runtime.history import History

logger = logging.getLogger("elastic_fsm")


class EmbeddedCoordinator:
    """It is also its own `Hosts` and `SaveObserver`. Create it on the event loop."""

    def __init__(
        self,
        policy: Policy,
        storage: StorageSpec | None,
        history: History,
        hosts: Sequence[tuple[AgentClient, int]],
        post: PostEvent,
        first_start: Callable[[], float],
    ) -> None:
        """`hosts` has each process's agent and slice, in order. `post` leads to the machine of process 0."""
        self.agents = {agent.name: agent for agent, _ in hosts}
        self._workers = [Participant(agent.new_process(agent.name), index) for agent, index in hosts]
        self._policy = policy
        self._post = post
        self._registry = SnapshotRegistry(self)
        self.checkpoints: CheckpointCoordinator | None = None
        if storage:
            self.checkpoints = CheckpointCoordinator(
                policy, storage, history, self, self._registry, self._post_with_original_error, first_start
            )
            self.checkpoints.on_stored = self._broadcast
        self._coordinator = Coordinator(policy, self, self._registry, self.checkpoints)
        self._tasks = BackgroundTasks(self._on_own_error)
        self._reports = RankReports(len(hosts))
        self._attempt = 0
        self._saves: AttemptSaves | None = None
        self._speed: SpeedMonitor | None = None
        self._restoring: asyncio.Task[None] | None = None
        self._last_writes: dict[CommittedSnapshot | None, asyncio.Task[None]] = {}
        for rank, worker in enumerate(self._workers):
            worker.process.on_message = functools.partial(self._on_message, rank)

    async def storage_agent(self) -> AgentClient:
        return self._workers[0].agent

    def close(self) -> None:
        if self.checkpoints and (step := self.checkpoints.writing):
            logger.warning("gave up the checkpoint of step %d: time ran out; earlier ones are intact", step)
        for worker in self._workers:
            worker.agent.disconnect("the run has ended")

    # As a `SaveObserver`.

    def on_restoring(self, step: int, source: str) -> None:
        logger.info("restoring step %d from %s", step, source)

    def on_commit(self, at: Progress) -> None:
        """Each process tells its own machine."""

    def on_checked(self, step: int) -> None:
        """Each process tells its own machine."""

    def on_verdict(self, verdict: events.NumbersBad | events.TrialPassed) -> None:
        self._post(
            verdict, ElasticRuntimeError(verdict.fault.message) if isinstance(verdict, events.NumbersBad) else None
        )

    def on_commit_failed(self, reason: str) -> None:
        self._post(events.Faulted(self._attempt, Trigger.TRANSIENT, reason), ConnectionError(reason))

    def on_uneven_snapshot(self, steps: list[int]) -> None:
        diagnosis = blame.diagnose_uneven_stop(steps)
        self._post(events.Faulted(self._attempt, diagnosis.kind, diagnosis.message), None)

    def _on_message(self, rank: int, message: Message) -> None:
        match message:
            case wire.RestoreWanted():
                if self._reports.collect(rank, message):
                    self._stop_restoring()
                    self._restoring = self._tasks.spawn(self._begin_attempt(message))
            case wire.WriteWanted() if rank == 0 and self.checkpoints:
                self._tasks.spawn(self._write(self.checkpoints, message.is_retry))
            case wire.DiscardWanted() if rank == 0:
                self._end_attempt()  # so that a snapshot on its way is not committed
                self._coordinator.discard_after(message.after)
            case SpeedMessage() if self._speed:
                self._speed.on_message(rank, message)
            case wire.FlushWanted():
                self._stop_restoring()
                self._tasks.spawn(self._flush(self._workers[rank]))
            case wire.SnapshotMessage() if self._saves:
                self._saves.on_message(rank, message)

    async def _begin_attempt(self, wanted: wire.RestoreWanted) -> None:
        await self._wait_for_commit()  # a fault in a step does not spoil a snapshot that was taken before it
        self._end_attempt()
        attempt = self._attempt = wanted.attempt
        saves = self._saves = AttemptSaves(
            self._coordinator, attempt, wanted.plan, self._workers, self, self._on_own_error
        )
        self._speed = SpeedMonitor(self._policy, attempt, self._workers, self._broadcast, self._post)
        try:
            await saves.restore()
        except StorageError as error:
            self._broadcast(wire.RestoreFailed(attempt, error.failure))

    def _end_attempt(self) -> None:
        if self._saves and self._speed:
            self._saves.end()
            self._speed.end()
        self._saves = None
        self._speed = None

    def _stop_restoring(self) -> None:
        if self._restoring:
            self._restoring.cancel()

    async def _write(self, checkpoints: CheckpointCoordinator, is_retry: bool) -> None:
        if is_retry:
            checkpoints.write_again()
        else:
            await self._wait_for_commit()
            checkpoints.write_soon()

    async def _flush(self, asker: Participant) -> None:
        """Every process asks as it ends, and they share one write."""
        peers = {worker.agent.sync(): worker.agent for worker in self._workers[1:]}
        if peers:
            _, silent = await asyncio.wait(peers, timeout=timing.peer_answer_timeout(self._policy))
            for answer in silent:
                peers[answer].disconnect("it does not answer")
        await self._wait_for_commit()
        if (newest := self._registry.newest) not in self._last_writes:
            self._last_writes[newest] = self._tasks.spawn(self._write_last_checkpoint())
        await asyncio.wait([self._last_writes[newest]])
        asker.process.send(wire.FlushEnded())

    async def _write_last_checkpoint(self) -> None:
        if self.checkpoints and (error := await self.checkpoints.write_newest()):
            logger.error("the run is ending, and its last checkpoint could not be written (%s)", error)

    async def _wait_for_commit(self) -> None:
        if self._saves:
            await self._saves.wait_for_commit()

    def _broadcast(self, message: Message) -> None:
        for worker in self._workers:
            worker.process.send(message)

    def _post_with_original_error(self, event: events.Event, cause: BaseException | None) -> None:
        """A caller that catches the `OSError` of a full disk gets one."""
        if isinstance(cause, StorageError) and cause.failure.errno:
            cause = OSError(cause.failure.errno, cause.failure.message)
        self._post(event, cause)

    def _on_own_error(self, error: BaseException) -> None:
        self._post(describe_fault(self._policy, error, attempt=None), error)
