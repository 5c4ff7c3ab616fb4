"""Writes the run's checkpoints and finds the one to restore, one storage operation at a time.

A failed write is only reported. The machine decides whether and when it is tried again.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace

from elastic_fsm.coordinator.checkpoint_write import CheckpointWrite
from elastic_fsm.coordinator.hosts import Hosts
from elastic_fsm.coordinator.registry import CommittedSnapshot, SnapshotRegistry
from elastic_fsm.coordinator.writers import run_task, running_task, transient_error
from elastic_fsm.machine import events, timing
from elastic_fsm.machine.narration import describe_new_nan
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.rpc import storage_messages as wire
from elastic_fsm.rpc.snapshot_messages import CheckpointStored
from elastic_fsm.runtime.background_tasks import BackgroundTasks
from elastic_fsm.runtime.driver import PostEvent
from elastic_fsm.runtime.error_to_event import describe_fault
from elastic_fsm.runtime.errors import StorageError
from elastic_fsm.runtime.history import History

logger = logging.getLogger("elastic_fsm")


class CheckpointCoordinator:
    def __init__(
        self,
        policy: Policy,
        storage: wire.StorageSpec,
        history: History,
        hosts: Hosts,
        registry: SnapshotRegistry,
        post: PostEvent,
        first_start: Callable[[], float],
    ) -> None:
        """`first_start` gives the time of the run's first launch, which marks its checkpoints as its own."""
        self.stored_step = history.stored_step  # the newest checkpoint that there has been
        self.on_disk = 0  # the newest checkpoint that is known to be whole; step 0 never needs one
        self.last_checkpoint = Progress(history.stored_step)  # from which the next scheduled one is counted
        self.first_found: wire.CheckpointFound | None = None  # what the launch found in the storage
        self.writing: int | None = None  # the step of the write that is under way
        self.on_stored: Callable[[CheckpointStored], None] = lambda stored: None
        self.tasks = BackgroundTasks(lambda error: post(describe_fault(policy, error, attempt=None), error))
        self._policy = policy
        self._storage = storage
        self._inherited_step = history.inherited_step
        self._last_location = history.checkpoint_dir
        self._hosts = hosts
        self._registry = registry
        self._post = post
        self._first_start = first_start
        self._awaits_retry = False  # a write has failed, and the machine has not yet asked for it again
        self._writes_next_commit = False  # the machine has asked for a write while there was no whole snapshot
        self._expects_score = bool(policy.checkpoint.keep_best.by)  # until this launch's first checkpoint
        self._set_aside_after: int | None = None  # the checkpoints after this step are in doubt, and still in place
        self._without_access: set[str] = set()
        self._storage_lock = asyncio.Lock()
        self._write_ended = asyncio.Event()

    # Writing.

    def write_as_scheduled(self, snapshot: CommittedSnapshot, at: Progress) -> None:
        """Keeps the snapshot until its turn. The steps wait once they need its buffers, so writes cannot pile up."""
        self.last_checkpoint = at
        in_use = contextlib.ExitStack()
        in_use.enter_context(self._registry.using(snapshot))

        async def write() -> None:
            with in_use:
                async with self._storage_lock:
                    if not self._awaits_retry:  # the retry will write whatever is the newest then
                        await self._write(snapshot)

        self.tasks.spawn(write())

    def write_soon(self) -> None:
        self.tasks.spawn(self.write_newest())

    def write_again(self) -> None:
        """The machine's answer to a failed write."""
        self._awaits_retry = False
        # A snapshot whose hosts are away says nothing of the storage, and must not use up the retries of the write.
        if (newest := self._registry.newest) and self._registry.copies(newest):
            self.write_soon()
        else:
            self._writes_next_commit = True

    def on_commit(self) -> None:
        if self._writes_next_commit:
            self._writes_next_commit = False
            self.write_soon()

    async def write_newest(self) -> StorageError | None:
        """Waits for any earlier write, and writes the snapshot that is the newest then. The machine hears of it."""
        try:
            await self.set_aside_doubtful()
        except StorageError as error:
            return self._report_failure(error)
        async with self._storage_lock:
            return await self._write(newest) if (newest := self._registry.find_newest()) else None

    async def wait_until_on_disk(self, step: int) -> None:
        while self.on_disk < step:
            await self._write_ended.wait()

    async def _write(self, snapshot: CommittedSnapshot) -> StorageError | None:
        if snapshot.step <= self.on_disk or snapshot.is_in_doubt:
            return None
        write = CheckpointWrite(snapshot, self._hosts, self._registry, self._without_access)
        self.writing = snapshot.step
        try:
            with self._registry.using(snapshot):
                published = await self._within_time_limit(write, snapshot)
        except StorageError as cause:
            await self._discard_draft(write)
            return self._report_failure(cause)
        finally:
            self.writing = None
            self._write_ended.set()
            self._write_ended.clear()
        self.on_disk = snapshot.step
        self.stored_step = snapshot.step
        self._awaits_retry = False
        stored = CheckpointStored(snapshot.step, published.path)
        if new_nan := snapshot.notes.new_nan:
            stored = replace(stored, new_nan=new_nan, step_without_nan=published.step_without_nan)
            logger.warning("%s", describe_new_nan(stored.event(), self._storage.run_dir))
        self.on_stored(stored)
        if self._expects_score and not snapshot.notes.scores:
            logger.warning(
                "keep_best will not keep the checkpoint of step %d: ctx.log has had no finite value of that name (%s)",
                snapshot.step,
                self._policy.cite("checkpoint.keep_best.by"),
            )
        self._expects_score = False
        if self._policy.snapshot.every.never:  # it was taken only for this write
            self._registry.discard(snapshot)
        return None

    def _report_failure(self, cause: StorageError) -> StorageError:
        error = StorageError(replace(cause.failure, message=f"could not write a checkpoint: {cause}"))
        self._awaits_retry = True
        fault = describe_fault(self._policy, error, attempt=None)
        self._post(events.WriteFailed(fault.kind, fault.message, fault.rule), error)
        return error

    async def _within_time_limit(self, write: CheckpointWrite, snapshot: CommittedSnapshot) -> wire.CheckpointPublished:
        seconds = self._policy.timeouts.save
        try:
            async with asyncio.timeout(None if seconds == NEVER else seconds):
                return await write.run(
                    wire.BeginCheckpoint(self._storage, self.identity(), snapshot.step, snapshot.name)
                )
        except TimeoutError:
            limit = self._policy.cite("timeouts.save")
            raise transient_error(f"step {snapshot.step} was not written in time ({limit})") from None

    async def _discard_draft(self, write: CheckpointWrite) -> None:
        """Frees the space at once, if the storage still answers. Otherwise the next write or launch does."""
        if write.draft:
            with contextlib.suppress(StorageError, TimeoutError):
                async with asyncio.timeout(timing.GRACE_SECONDS):
                    task = wire.DiscardDraft(self._storage, write.draft)
                    await run_task(await self._hosts.storage_agent(), task, wire.TaskDone)

    # Going back to a good save.

    def doubt_after(self, step: int) -> None:
        """The checkpoints after this step must be set aside before the next restore or write."""
        knows_the_storage = self.first_found is not None and not self._awaits_retry
        if not knows_the_storage or max(self.stored_step, self.writing or 0) > step:
            self._set_aside_after = step

    async def set_aside_doubtful(self) -> None:
        """Raises `StorageError`, and is then still to be done."""
        if self._set_aside_after is not None:
            async with self._storage_lock:
                if (step := self._set_aside_after) is not None:
                    task = wire.SetAsideNewer(self._storage, self.identity(), step, self.stored_step)
                    self._on_set_aside(await run_task(await self._hosts.storage_agent(), task, wire.NewerSetAside))

    def _on_set_aside(self, done: wire.NewerSetAside) -> None:
        for path in done.paths:
            logger.warning("a checkpoint that bad numbers followed is set aside as %s", path)
        self._set_aside_after = None
        self.on_disk = min(self.on_disk, done.stored_step)
        if done.stored_step < self.stored_step:
            self.stored_step = done.stored_step
            self.last_checkpoint = Progress(done.stored_step)
            self._post(events.SetAside(done.stored_step), None)

    # Restoring.

    @contextlib.asynccontextmanager
    async def newest_checkpoint(self, damaged: Mapping[str, str]) -> AsyncIterator[wire.CheckpointFound]:
        """Finds the newest checkpoint that is not among `damaged`. For the length of the block, it can be read."""
        async with self._storage_lock:
            agent = await self._hosts.storage_agent()
            serves = agent.address is not None
            task = wire.FindCheckpoint(
                self._storage, self.identity(), self.stored_step, damaged, serves, self._last_location
            )
            async with running_task(agent, task, wire.CheckpointFound) as found:
                self.first_found = self.first_found or found
                yield found

    async def accept(self, found: wire.CheckpointFound) -> None:
        """The run goes on from what was found. Only now are the newer, damaged checkpoints set aside."""
        step = found.checkpoint.step if found.checkpoint else 0
        if found.damaged:
            task = wire.SetAsideDamaged(self._storage, found.damaged, step)
            for warning in (await run_task(await self._hosts.storage_agent(), task, wire.TaskDone)).warnings:
                logger.warning("%s", warning)
        elif step < self.stored_step:
            if not found.was_rewound:
                logger.warning("the checkpoint of step %d is gone; restoring step %d", self.stored_step, step)
            self._post(events.Rewound(step), None)
        if step > self.stored_step and self._inherited_step is not None:  # written as the last launch died, or after
            self._post(events.Stored(step), None)
        self.on_disk = step
        self.stored_step = step
        self.last_checkpoint = Progress(step)
        self._last_location = self._storage.location
        if self._inherited_step is None:
            self._inherited_step = step

    def identity(self) -> wire.RunIdentity:
        return wire.RunIdentity(self._first_start(), self._inherited_step)
