"""One attempt under the supervisor: passes the machine's actions to the workers, and their reports to the machine.

A result counts once every rank has reported it. A failure is reported once, with its root cause.
"""

import asyncio
import functools
import logging
from enum import Enum, auto

from elastic_fsm.coordinator.hosts import Participant
from elastic_fsm.coordinator.saves import AttemptSaves
from elastic_fsm.coordinator.speed import SpeedMonitor
from elastic_fsm.machine import blame, events
from elastic_fsm.machine.actions import Resume
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.policy.vocabulary import State, Trigger
from elastic_fsm.rpc import process_messages as wire
from elastic_fsm.rpc.agent_messages import Preload
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.program_messages import ProgramMessage
from elastic_fsm.rpc.snapshot_messages import SnapshotMessage
from elastic_fsm.rpc.speed_messages import SpeedMessage
from elastic_fsm.rpc.sync_messages import StepBound, SyncRequest, SyncWanted
from elastic_fsm.runtime.background_tasks import BackgroundTasks
from elastic_fsm.runtime.error_to_event import describe_fault
from elastic_fsm.runtime.errors import StorageError
from elastic_fsm.runtime.step_sync import SyncLeader
from elastic_fsm.supervisor.errors import WorkerError
from elastic_fsm.supervisor.failure_detector import FailureDetector
from elastic_fsm.supervisor.join_watch import JoinWatch
from elastic_fsm.supervisor.own_loop import OwnLoop
from elastic_fsm.supervisor.programs import AttemptPrograms
from elastic_fsm.supervisor.state import SupervisorState
from elastic_fsm.supervisor.worker_group import WorkerGroup, WorkerHandle

_MAY_COME_FROM_A_PROGRAM = (Trigger.FATAL, Trigger.OUT_OF_MEMORY, Trigger.UNKNOWN)

logger = logging.getLogger("elastic_fsm")


class Phase(Enum):
    RESTORING = auto()
    STEPPING = auto()
    STOPPED = auto()  # every worker has saved, and is idle
    OVER = auto()  # it has failed, or is being torn down; what the workers still report is late


class SupervisedAttempt:
    def __init__(self, state: SupervisorState, resume: Resume) -> None:
        self.number = resume.attempt
        self.phase = Phase.RESTORING
        # The script has its own checkpoints, so we hold none of its state.
        self.saves_itself = bool(state.job.progress_from or state.saves_itself)
        self.group = WorkerGroup(state, resume)
        loop = asyncio.get_running_loop()
        self.stopped: asyncio.Future[None] = loop.create_future()  # done if it has ever reached STOPPED
        self.script_failure: asyncio.Future[tuple[WorkerHandle, int]] = loop.create_future()  # with the exit code
        self._state = state
        self._tasks = BackgroundTasks(state.report_own_error)
        self._detector = FailureDetector(state, self.group, self._on_diagnosis)
        self._sync_leader = SyncLeader(len(self.group.workers), self.group.broadcast)
        participants = [Participant(worker.process, worker.slice) for worker in self.group.workers]
        self._saves = AttemptSaves(
            state.coordinator, self.number, resume.plan, participants, self, state.report_own_error
        )
        self._speed = SpeedMonitor(state.policy, self.number, participants, self.group.broadcast, state.post)
        self._join_watch = JoinWatch(state, self.group, self._detector, self._on_diagnosis)
        self._own_loop = OwnLoop(state, self.group, self._detector, self._sync_leader, self._on_own_loop_ended)
        self._programs = AttemptPrograms(state, self.group, self._on_stale_program)
        self._offering = self._tasks.spawn(self._programs.offer())
        self._restoring: asyncio.Task[None] | None = None
        self._noticed: set[int] = set()
        self._first_finish: int | None = None  # the step at which a worker first reported the last step
        self._to_disk = False  # whether the save that stops the attempt must reach the disk
        for worker in self.group.workers:
            worker.process.on_message = functools.partial(self._on_message, worker)
            worker.process.on_disconnect = functools.partial(self._on_disconnect, worker)
        self.group.broadcast(wire.BeginAttempt(state.saved_at, resume.plan))
        if state.saves_itself is False:  # else the first worker to join says whether there is a state to look for
            self._restoring = self._tasks.spawn(self._restore())

    @property
    def has_finished(self) -> bool:
        return self.stopped.done() and all(worker.finished_at is not None for worker in self.group.workers)

    @property
    def must_be_killed(self) -> bool:
        """Whether the attempt counts as stopped although its script trains on."""
        return self._own_loop.must_be_killed

    # The machine's actions.

    def run(self) -> None:
        if self.phase is Phase.RESTORING:
            self.phase = Phase.STEPPING
            self._state.saved_at = None
            if self.saves_itself:
                self._own_loop.run()
            else:
                self._detector.set_limit(self.group.workers, self._detector.policy_limit("first_step"))
            self.group.broadcast(wire.StartStepping())

    def save(self, to_disk: bool) -> None:
        self._to_disk |= to_disk
        if self.phase is Phase.STOPPED:
            self._tasks.spawn(self._finish_save())
        elif self.phase is Phase.RESTORING and self.saves_itself:  # it has done nothing yet
            self._on_stopped()
        elif self.phase is Phase.STEPPING and self.saves_itself:
            self._own_loop.ask_to_stop()
        elif self.phase is not Phase.OVER:
            self._sync_leader.request(SyncRequest.STOP)

    def checkpoint_now(self) -> None:
        self._sync_leader.request(SyncRequest.CHECKPOINT)

    def blame_frozen_workers(self) -> None:
        """For an attempt that the machine has timed out."""
        if self.phase is not Phase.OVER:
            frozen = {worker.slice for worker in blame.frozen_workers(self._detector.statuses())}
            self._state.health.heal(frozen, at_start=self._is_failed_start(frozen))

    def end(self) -> None:
        self.phase = Phase.OVER
        self._tasks.cancel()
        self._saves.end()
        self._speed.end()
        self._join_watch.end()
        self._own_loop.end()
        self._detector.stop()

    def replace_noticed_slices(self) -> None:
        """On the supervisor's own host a notice is for a worker, so new workers are all that it takes."""
        state, noticed = self._state, self._noticed
        self._noticed = set()
        if noticed and not state.snapshots.survives_loss_of(lambda file: file.slice in noticed):
            state.checkpoints.write_soon()  # their hosts may last long enough for that
        state.health.heal(noticed)

    # The workers' reports.

    def _on_message(self, worker: WorkerHandle, message: Message) -> None:
        if isinstance(message, wire.WorkerReport):
            worker.progress = message.progress or worker.progress
        match message:
            case wire.Heartbeat():
                worker.location = message.location
            case wire.EventPosted(events.Polled(healthy=accepted)):
                self._state.health.on_probe_answer(accepted)
            case wire.ReadyToExit() if not worker.may_be_killed.done():
                worker.may_be_killed.set_result(None)
            case wire.ScriptFailed() if not self.script_failure.done():
                self.script_failure.set_result((worker, message.exit_code))
            case _ if self.phase is not Phase.OVER:
                self._on_report(worker, message)
        if self._first_finish is not None and (worker.step or 0) > self._first_finish:
            self._check_for_early_finish()

    def _on_report(self, worker: WorkerHandle, message: Message) -> None:
        match message:
            case SyncWanted() | StepBound():
                self._sync_leader.on_message(message)
            case wire.TimeLimitSet() if self.phase is Phase.STEPPING:
                limit = None if message.seconds is None else (message.seconds, message.description)
                self._detector.set_limit([worker], limit, message.waits_for_peers)
            case SnapshotMessage():
                self._saves.on_message(worker.rank, message)
            case SpeedMessage():
                self._speed.on_message(worker.rank, message)
            case ProgramMessage():
                self._programs.on_message(worker, message)
            case wire.EventPosted():
                self._on_event(worker, message.event)
            case wire.ErrorRaised():
                self._detector.on_error(worker, message)
            case wire.Joined():
                self._on_joined(worker, message)
            case wire.ScriptStarted() | wire.PackageUnused():
                self._join_watch.on_message(worker, message)
            case wire.OwnCheckpointSaved() | wire.StopsWhenTold() | wire.OwnLoopEnded():
                self._own_loop.on_message(worker, message)
            case wire.ImportsListed():
                self._state.membership.set_preload(Preload(message.modules))

    def _on_disconnect(self, worker: WorkerHandle) -> None:
        if not worker.may_be_killed.done():
            worker.may_be_killed.set_result(None)
        if self.saves_itself and self.phase in (Phase.STEPPING, Phase.STOPPED):
            self._own_loop.on_disconnect(worker)
        elif self.phase is not Phase.OVER:
            self._detector.on_death(worker)

    def _on_joined(self, worker: WorkerHandle, joined: wire.Joined) -> None:
        worker.process_index = joined.process_index
        self._join_watch.on_joined(joined)
        self.saves_itself = self._state.saves_itself = joined.saves_itself
        if joined.saves_itself:
            if self._restoring:
                self._restoring.cancel()
            if reports := self.group.collect(worker, joined):
                self._own_loop.resume(reports[0].found_step)
            return
        self._restoring = self._restoring or self._tasks.spawn(self._restore())
        if worker.rank == 0:
            self._state.num_steps = joined.num_steps
            self._state.health.prober = worker.process if joined.has_probe else None
        if self.group.collect(worker, joined):
            ranks = tuple(each.rank for each in sorted(self.group.workers, key=lambda each: each.process_index or 0))
            self.group.broadcast(wire.AllJoined(() if ranks == tuple(range(len(ranks))) else ranks))

    def _on_event(self, worker: WorkerHandle, event: events.Event) -> None:
        state = self._state
        match event:
            case events.Noticed() if host := state.assembly.host_of(worker.process.agent):
                state.departures.on_notice(host)
            case events.Noticed():
                self._noticed |= event.slices
                state.post(event, None)
            case events.DataEnded():
                self.end()  # its peers can never complete that step
                state.post(event, WorkerError(f"{worker}: the data ran out in step {event.step}"))
            case events.NumbersBad():
                self.on_verdict(event)
            case events.Logged():
                state.post(event, None)
            case events.Measured() if worker.rank == 0:
                # These workers can try no size above their own, so what is known of those sizes stands.
                larger = {size for size in state.health.ruled_out if size > len(self.group.slices)}
                state.health.ruled_out = event.ruled_out | larger
                state.post(replace(event, ruled_out=state.health.ruled_out), None)
            case events.Resumed() if self.group.collect(worker, event):
                state.step = event.step
                self._tasks.spawn(self._report_resumed(event))
            case events.Stepped() if reports := self.group.collect(worker, event):
                self._on_first_step(reports[0])
            case events.Finished():
                self._on_finished(worker, event)
            case events.Drained() if self.group.collect(worker, event):
                state.saved_at = worker.step
                self._on_stopped()

    def _on_stopped(self, is_asked: bool = True) -> None:
        self.phase = Phase.STOPPED
        self.stopped.set_result(None)
        self._detector.stop_hang_clock()
        if is_asked:
            self._tasks.spawn(self._finish_save())

    def _on_own_loop_ended(self, has_finished: bool) -> None:
        if has_finished:
            for worker in self.group.workers:
                worker.finished_at = self._state.step
            self._state.post(events.Committed(self.number, self._state.step), None)  # the work since then counts too
            self._state.post(events.Finished(self.number), None)
        self._on_stopped(is_asked=self._own_loop.is_stopping)

    def _on_first_step(self, event: events.Stepped) -> None:
        state = self._state
        self.group.note_first_progress()
        self._detector.has_stepped = True
        state.post(event, None)
        self._saves.repair_replicas()
        state.health.report_progress(self.group.slices, committed=False)

    def _on_finished(self, worker: WorkerHandle, event: events.Finished) -> None:
        worker.finished_at = worker.step or 0
        if self.group.collect(worker, event):
            self._to_disk = True  # the machine's order for that may come only after the workers have stopped
            self._state.post(event, None)
        elif self._first_finish is None:
            self._first_finish = worker.finished_at
            self._check_for_early_finish()

    def _check_for_early_finish(self) -> None:
        if self.phase is not Phase.OVER and (diagnosis := blame.diagnose_early_finish(self._detector.statuses(), 1)):
            self._on_diagnosis(diagnosis, None)

    def _on_diagnosis(self, diagnosis: blame.Diagnosis, error: wire.ErrorRaised | None) -> None:
        state, slices = self._state, self.group.slices
        if self._programs.is_unchecked and diagnosis.kind in _MAY_COME_FROM_A_PROGRAM and not diagnosis.down:
            self._on_stale_program(f"an error came before the check, and may be the program's: {diagnosis.message}")
            return
        if self._programs.is_unchecked and not self._detector.has_stepped:
            self._programs.discard()  # it may be what has killed the worker
        if diagnosis.kind is not Trigger.HANG or diagnosis.down:  # the table may choose to wait out a plain hang
            self.end()
        if diagnosis.rank is not None and state.has_other_hosts:
            host = self.group.workers[diagnosis.rank].host
            diagnosis = replace(diagnosis, message=f"{diagnosis.message}; its host is {host}")
        cause = WorkerError(diagnosis.message)
        if error and diagnosis.rank is not None:
            self.group.workers[diagnosis.rank].process.log(error.traceback)
            cause = WorkerError(diagnosis.message, error.traceback, diagnosis.rank, error.exit_code)
        healthy = state.health.healthy(in_use=slices, down=diagnosis.down)
        # The machine needs the slices' health to place an unknown error, and to learn which slices it has lost.
        needs_health = diagnosis.kind is Trigger.UNKNOWN or not healthy.issuperset(slices)
        fault = events.Faulted(self.number, diagnosis.kind, diagnosis.message, diagnosis.rule)
        if diagnosis.kind is Trigger.HANG:
            fault = replace(fault, step=max(worker.step or 0 for worker in self.group.workers))
        state.post(replace(fault, healthy=healthy) if needs_health else fault, cause)
        state.snapshots.discard_memory_of(diagnosis.faulty)
        state.health.on_diagnosis(diagnosis, at_start=self._is_failed_start(diagnosis.down))

    def _on_stale_program(self, reason: str) -> None:
        self.end()
        self._programs.discard()
        self._state.post(events.ProgramStale(self.number, reason), WorkerError(reason))

    def _is_failed_start(self, down: frozenset[int] | set[int]) -> bool:
        return not self._detector.has_stepped and self._noticed.isdisjoint(down)

    # Restoring and saving. The public methods are those of `SaveObserver`.

    def on_restoring(self, step: int, source: str) -> None:
        repeated = f"; repeating {lost} of the steps" if (lost := self._state.step - step) > 0 else ""
        logger.info("restoring step %d from %s%s", step, source, repeated)

    def on_commit(self, at: Progress) -> None:
        self._state.health.report_progress(self.group.slices, committed=True)
        self._state.post(events.Committed(self.number, at.step, at.seconds), None)

    def on_checked(self, step: int) -> None:
        self._state.post(events.Checked(step), None)

    def on_verdict(self, verdict: events.NumbersBad | events.TrialPassed) -> None:
        self.end()
        self._state.post(
            verdict, WorkerError(verdict.fault.message) if isinstance(verdict, events.NumbersBad) else None
        )

    def on_commit_failed(self, reason: str) -> None:
        """Through the detector, since the loss of a host would explain it."""
        self._detector.on_error(self.group.workers[0], wire.ErrorRaised(Trigger.TRANSIENT, reason))

    def on_uneven_snapshot(self, steps: list[int]) -> None:
        self._on_diagnosis(blame.diagnose_uneven_stop(steps), None)

    async def _restore(self) -> None:
        try:
            await self._saves.restore()
        except StorageError as error:
            self._state.post(describe_fault(self._state.policy, error, self.number), error)

    async def _report_resumed(self, resumed: events.Resumed) -> None:
        state = self._state
        await self._offering
        if state.health.prober:  # the script's probe has not been asked about this attempt's slices yet
            await state.health.refresh()
            state.post(events.Polled(self.number, State.RESUMING, state.health.healthy(self.group.slices)), None)
        state.post(resumed, None)

    async def _finish_save(self) -> None:
        state = self._state
        if self._to_disk and (newest := state.snapshots.newest):
            state.checkpoints.write_soon()  # it goes on even if the attempt ends first
            await state.checkpoints.wait_until_on_disk(newest.step)
        state.post(events.Drained(self.number, saved=True), None)
