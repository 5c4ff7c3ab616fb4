"""One attempt's restore and snapshots, as the coordinator sees them. Each counts only once every rank has done it."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from elastic_fsm.coordinator import capacity
from elastic_fsm.coordinator.agent_client import send_to_agents
from elastic_fsm.coordinator.checkpoints import CheckpointCoordinator
from elastic_fsm.coordinator.directory import Directory
from elastic_fsm.coordinator.handover import Handover
from elastic_fsm.coordinator.hosts import Hosts, Participant, places_in_slices
from elastic_fsm.coordinator.rank_reports import RankReports
from elastic_fsm.coordinator.registry import CommittedSnapshot, ShardFile, SnapshotRegistry
from elastic_fsm.coordinator.replication import FailureDomains, replicate
from elastic_fsm.coordinator.save_checks import SaveChecks
from elastic_fsm.coordinator.writers import local_names
from elastic_fsm.machine import events
from elastic_fsm.machine.actions import StepPlan
from elastic_fsm.machine.numerics import good_step_after_restore
from elastic_fsm.machine.schedule import Progress, snapshot_generations
from elastic_fsm.policy.model import Policy
from elastic_fsm.rpc import snapshot_messages as wire
from elastic_fsm.rpc.agent_messages import Deliver, Send
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.file_messages import FileSource
from elastic_fsm.rpc.storage_messages import RetentionNotes
from elastic_fsm.runtime.background_tasks import BackgroundTasks

logger = logging.getLogger("elastic_fsm")


@dataclass
class Coordinator:
    """What all the attempts of a launch share."""

    policy: Policy
    hosts: Hosts
    registry: SnapshotRegistry
    checkpoints: CheckpointCoordinator | None  # None if the run has nowhere to write them
    handover: Handover | None = None  # None if no snapshot can outlive the coordinator
    has_checked_capacity: bool = False

    def discard_after(self, step: int) -> None:
        """Carries out the machine's `Discard`. A save that has become good since the machine last heard stays."""
        step = max(step, self.registry.good_step or 0)
        self.registry.discard_after(step)
        if self.checkpoints:
            self.checkpoints.doubt_after(step)


class SaveObserver(Protocol):
    """Whoever runs the attempt, and reports to the machine."""

    def on_restoring(self, step: int, source: str) -> None: ...
    def on_commit(self, at: Progress) -> None: ...
    def on_checked(self, step: int) -> None: ...
    def on_verdict(self, verdict: events.NumbersBad | events.TrialPassed) -> None: ...
    def on_commit_failed(self, reason: str) -> None: ...
    def on_uneven_snapshot(self, steps: list[int]) -> None: ...


class AttemptSaves:
    def __init__(
        self,
        coordinator: Coordinator,
        attempt: int,
        plan: StepPlan,
        workers: Sequence[Participant],
        observer: SaveObserver,
        on_own_error: Callable[[BaseException], None],
    ) -> None:
        """`workers` are in the order of their ranks."""
        self._coordinator = coordinator
        self._registry = coordinator.registry
        self._checkpoints = coordinator.checkpoints
        self._attempt = attempt
        self._plan = plan
        self._checks = SaveChecks(len(workers))
        self._state_bytes = 0
        self._workers = workers
        self._observer = observer
        self._domains = FailureDomains(workers)
        self._reports = RankReports(len(workers))
        self._tasks = BackgroundTasks(on_own_error)
        self._damage: asyncio.Future[str | None] | None = None  # the first that a worker found in the restore
        self._restoring: tuple[CommittedSnapshot, Directory] | None = None
        self._committing: asyncio.Task[None] | None = None
        self._repairing: asyncio.Task[None] | None = None
        self._commit_deadline: asyncio.TimerHandle | None = None
        self._checkpoint_due: int | None = None  # a step that is to be written as soon as it is committed
        self._registry.on_release = lambda: self.broadcast(wire.SnapshotsReleased(self._registry.held_steps))

    def broadcast(self, message: Message) -> None:
        send_to_agents((worker.process for worker in self._workers), lambda numbers: Send(numbers, message))

    def end(self) -> None:
        self._registry.on_release = lambda: None
        self._tasks.cancel()
        self._cancel_deadline()

    async def wait_for_commit(self) -> None:
        """Returns once a snapshot that every rank has taken is committed, or has failed to be."""
        if self._committing:
            await asyncio.wait([self._committing])

    def on_message(self, rank: int, message: wire.SnapshotMessage) -> None:
        if isinstance(message, wire.CheckpointDue):
            self._on_checkpoint_due(message.at)
        elif isinstance(message, wire.SourcesWanted):
            self._send_sources(rank, message)
        elif isinstance(message, wire.SnapshotTaken):
            self._start_deadline(message.at.step)
            if taken := self._reports.collect(rank, message):
                self._committing = self._tasks.spawn(self._commit(taken))
        elif isinstance(message, wire.ReadingsPassed):
            self._checks.on_passed(message.step)
            self._announce_good_save()
        elif isinstance(message, wire.RestoreRead) and (reads := self._reports.collect(rank, message)):
            if self._damage and not self._damage.done():
                self._damage.set_result(next((read.damage for read in reads if read.damage), None))
        elif isinstance(message, wire.StateSized) and (sizes := self._reports.collect(rank, message)):
            self._state_bytes = sizes[0].total_bytes
            self._check_capacity(sizes)

    # Restoring.

    async def restore(self) -> None:
        """Has the workers restore the newest snapshot, else the newest good checkpoint. Raises `StorageError`."""
        if self._checkpoints:
            await self._checkpoints.set_aside_doubtful()
        snapshot = await self._registry.choose_for_restore()
        if snapshot and self._checkpoints and snapshot.step < self._checkpoints.on_disk:  # only after a rollback
            self._registry.discard(snapshot)
        elif snapshot:
            with self._registry.using(snapshot):
                damage = await self._restore_snapshot(snapshot)
            if damage is None:
                self._begin_from(snapshot.step)
                self.broadcast(wire.RestoreAccepted(self._attempt))
                return
            message = "the in-memory snapshot of step %d is damaged (%s); going back to the newest checkpoint on disk"
            logger.warning(message, snapshot.step, damage)
            self._registry.discard(snapshot)
        if self._checkpoints:
            await self._restore_checkpoint(self._checkpoints)
        else:
            self._begin_from(0)
            self.broadcast(self._restore_message())

    def repair_replicas(self) -> None:
        """Copies again what a loss has left in too few places. Call it after the first step, which it would delay."""

        async def repair(snapshot: CommittedSnapshot) -> None:
            with contextlib.suppress(ConnectionError):  # the host's loss is reported elsewhere
                await self._replicate(snapshot)

        if self._registry.newest and not self._committing:
            self._repairing = self._tasks.spawn(repair(self._registry.newest))

    async def _restore_snapshot(self, snapshot: CommittedSnapshot) -> str | None:
        self._observer.on_restoring(snapshot.step, "memory")
        self._restoring = snapshot, Directory(self._registry.copies(snapshot) or {}, self._coordinator.hosts)
        is_one_each = len(snapshot.digests) == len(self._workers) > 1
        source = wire.SnapshotSource(snapshot.step, snapshot.name, () if is_one_each else snapshot.digests)
        self.broadcast(self._restore_message(snapshot=source))
        return await self._wait_for_reads()

    def _send_sources(self, rank: int, wanted: wire.SourcesWanted) -> None:
        worker, sources = self._workers[rank], tuple[FileSource, ...]()
        if self._restoring and self._restoring[0].name == wanted.snapshot:
            snapshot, directory = self._restoring
            sources = directory.sources(wanted.content or snapshot.digests[wanted.process_index], worker.agent, rank)
        worker.agent.send(Deliver((worker.process.number,), local_names(sources), wire.SourcesFound(wanted, sources)))

    async def _restore_checkpoint(self, checkpoints: CheckpointCoordinator) -> None:
        damaged: Mapping[str, str] = {}
        while True:
            async with checkpoints.newest_checkpoint(damaged) as found:
                if (source := found.checkpoint) is None:
                    await checkpoints.accept(found)
                    self._begin_from(0)
                    self.broadcast(self._restore_message())
                    return
                self._observer.on_restoring(source.step, "disk")
                restore = self._restore_message()
                self.broadcast(replace(restore, checkpoint=source, last_checkpoint=Progress(source.step)))
                if (damage := await self._wait_for_reads()) is None:
                    await checkpoints.accept(found)
                    self._begin_from(source.step)
                    self._checks.on_disk.add(source.step)
                    self.broadcast(wire.RestoreAccepted(self._attempt))
                    return
            damaged = {**found.damaged, str(source.step): damage}

    def _begin_from(self, step: int) -> None:
        known = [good for good in (self._plan.good_step, self._registry.good_step) if good is not None]
        rules = self._coordinator.policy.numerics
        self._registry.good_step = good_step_after_restore(rules, max(known, default=None), step)
        self._checks.saved_step = step

    def _restore_message(self, snapshot: wire.SnapshotSource | None = None) -> wire.Restore:
        last_checkpoint = self._checkpoints.last_checkpoint if self._checkpoints else Progress()
        on_disk = self._checkpoints.on_disk if self._checkpoints else 0
        return wire.Restore(self._attempt, last_checkpoint, self._registry.held_steps, snapshot, stored_step=on_disk)

    async def _wait_for_reads(self) -> str | None:
        self._damage = asyncio.get_running_loop().create_future()
        return await self._damage

    def _check_capacity(self, sizes: Sequence[wire.StateSized]) -> None:
        coordinator = self._coordinator
        if not coordinator.has_checked_capacity:
            coordinator.has_checked_capacity = True
            warnings = list(capacity.memory_warnings(coordinator.policy, self._workers, sizes, len(self._domains)))
            if self._checkpoints and (found := self._checkpoints.first_found):
                warnings += capacity.disk_warnings(coordinator.policy, sizes[0], found)
            for warning in warnings:
                logger.warning("%s", warning)

    # Saving.

    def _on_checkpoint_due(self, at: Progress) -> None:
        assert self._checkpoints
        if self._registry.good_step is not None:
            self._checks.on_disk.add(at.step)
        if (newest := self._registry.newest) and newest.step == at.step:
            self._checkpoints.write_as_scheduled(newest, at)
        else:
            self._checkpoint_due = at.step

    async def _commit(self, reports: Sequence[wire.SnapshotTaken]) -> None:
        """A snapshot counts only once its replicas have reached the hosts that keep them."""
        at = reports[0].at
        if any(report.at.step != at.step for report in reports):
            self._observer.on_uneven_snapshot([report.at.step for report in reports])
            return
        if verdict := self._verdict(reports):
            self._cancel_deadline()
            self._observer.on_verdict(verdict)
            return
        if self._repairing:
            self._repairing.cancel()
        snapshot = self._assemble(reports)
        try:
            await self._replicate(snapshot)
        except ConnectionError as error:
            self._observer.on_commit_failed(f"the snapshot of step {at.step} could not be replicated: {error}")
            return
        finally:
            self._cancel_deadline()
        self._registry.commit(snapshot, snapshot_generations(self._coordinator.policy, self._state_bytes))
        self._observer.on_commit(at)
        self._checks.saved_step = at.step
        self._announce_good_save()
        snapshot.notes = replace(snapshot.notes, good_step=self._registry.good_step)
        if self._checkpoints:
            if self._checkpoint_due == at.step:
                self._checkpoints.write_as_scheduled(snapshot, at)
            self._checkpoints.on_commit()
        self.broadcast(wire.SnapshotCommitted(at, self._registry.held_steps))

    def _verdict(self, reports: Sequence[wire.SnapshotTaken]) -> events.NumbersBad | events.TrialPassed | None:
        """Why this snapshot must not be committed. A trial takes one at its end, only to have it checked."""
        if fault := self._checks.replica_fault(reports):
            return events.NumbersBad(self._attempt, fault)
        is_trial = self._plan.trial_end is not None and reports[0].at.step > self._checks.saved_step
        return events.TrialPassed(self._attempt) if is_trial else None

    def _announce_good_save(self) -> None:
        if (step := self._checks.take_good_step(self._registry.held_steps)) is not None:
            self._observer.on_checked(step)
            self.broadcast(wire.SaveChecked(step))
            self._registry.mark_good(step)

    def _assemble(self, reports: Sequence[wire.SnapshotTaken]) -> CommittedSnapshot:
        files: list[ShardFile] = []
        for worker, place, report in zip(self._workers, places_in_slices(self._workers), reports, strict=True):
            files += (ShardFile(info, worker.agent.name, worker.slice, (worker.slice, place)) for info in report.files)
        digests = tuple(report.files[0].content for report in sorted(reports, key=lambda each: each.process_index))
        scores = next((report.scores for report in reports if report.scores), {})
        new_nan = next((report.new_nan for report in reports if report.new_nan), "")
        return CommittedSnapshot(
            name=files[0].info.name,
            attempt=self._attempt,
            step=reports[0].at.step,
            digests=digests if len(set(digests)) > 1 else digests[:1],
            files=files,
            notes=RetentionNotes(scores, new_nan, self._registry.good_step),
        )

    async def _replicate(self, snapshot: CommittedSnapshot) -> None:
        if (copies := self._registry.copies(snapshot)) is None:
            raise ConnectionError("a host has been lost")
        wanted = list(self._domains.missing_replicas(copies, self._coordinator.policy.snapshot.copies))
        await replicate(snapshot, wanted, self._coordinator.hosts)
        if self._coordinator.handover:
            await self._coordinator.handover.leave_records(snapshot)

    def _start_deadline(self, step: int) -> None:
        """The steps go on meanwhile, so no hang would show that a commit is stuck."""
        if self._commit_deadline is None:
            policy = self._coordinator.policy
            reason = f"the snapshot of step {step} was not committed in time ({policy.cite('timeouts.save')})"
            loop = asyncio.get_running_loop()
            self._commit_deadline = loop.call_later(policy.timeouts.save, self._observer.on_commit_failed, reason)

    def _cancel_deadline(self) -> None:
        if self._commit_deadline:
            self._commit_deadline.cancel()
            self._commit_deadline = None
