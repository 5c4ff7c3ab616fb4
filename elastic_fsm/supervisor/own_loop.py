"""Follows an attempt whose script has its own loop and checkpoints: under `--progress-from`, or with a `Manager`.

We hold none of its state and see none of its steps. Its checkpoints are its progress, and a `Save` asks it to end.
"""

import asyncio
import logging
import signal
from collections.abc import Callable

from elastic_fsm.machine import events, timing
from elastic_fsm.policy.quantities import format_duration
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.rpc import process_messages as wire
from elastic_fsm.rpc.sync_messages import SyncRequest
from elastic_fsm.runtime.background_tasks import BackgroundTasks
from elastic_fsm.runtime.step_sync import SyncLeader
from elastic_fsm.supervisor.failure_detector import FailureDetector
from elastic_fsm.supervisor.state import SupervisorState
from elastic_fsm.supervisor.worker_group import WorkerGroup, WorkerHandle

_Report = wire.OwnCheckpointSaved | wire.StopsWhenTold | wire.OwnLoopEnded

_EXIT_GRACE_SECONDS = 10.0  # how long a script that was sent SIGTERM has to exit by itself, once it has saved

logger = logging.getLogger("elastic_fsm")


class OwnLoop:
    def __init__(
        self,
        state: SupervisorState,
        group: WorkerGroup,
        detector: FailureDetector,
        sync_leader: SyncLeader,
        on_ended: Callable[[bool], None],
    ) -> None:
        """`on_ended` is called once every rank has ended, and told whether the work is complete."""
        self.is_stopping = False  # the machine has asked for a save
        self.must_be_killed = False  # the save is over, but the script trains on
        self._state = state
        self._group = group
        self._detector = detector
        self._sync_leader = sync_leader
        self._on_ended = on_ended
        self._tasks = BackgroundTasks(state.report_own_error)
        self._ended: dict[WorkerHandle, wire.OwnLoopEnded] = {}
        self._newest: int | None = None  # the step of this attempt's newest checkpoint
        self._has_saved_since_told = False

    def resume(self, found_step: int | None) -> None:
        """Every rank has joined. `found_step` is that of the newest checkpoint, where we can see it."""
        state = self._state
        known_step = state.checkpoints.stored_step
        if found_step is not None and found_step > known_step:  # from before this run, or saved as an attempt died
            self._record_stored(found_step)
        elif found_step is not None and found_step < known_step:
            logger.warning("the checkpoint of step %d is gone; the newest is of step %d", known_step, found_step)
            state.checkpoints.stored_step = found_step
            state.post(events.Rewound(found_step), None)
        state.step = state.checkpoints.stored_step
        has_room = len(self._group.slices) < max(state.policy.sizes(state.job.slices))
        if has_room and not state.saves_when_told:
            state.may_not_outgrow = frozenset(self._group.slices)
        state.post(events.Resumed(self._group.spec.number, state.step), None)

    def run(self) -> None:
        self._restart_hang_clock()
        self._detector.watch_heartbeats()

    def ask_to_stop(self) -> None:
        if self.is_stopping:
            return
        self.is_stopping = True
        self._detector.stop_hang_clock()  # the machine times the save
        if self._state.job.progress_from:
            logger.info("sending SIGTERM to each worker, and waiting for the script to exit")
            self._group.broadcast(wire.PassOnSigterm())
        else:
            self._sync_leader.request(SyncRequest.STOP)
        self._check_for_end()

    def end(self) -> None:
        self._tasks.cancel()
        self._state.may_not_outgrow = None

    def on_message(self, worker: WorkerHandle, message: _Report) -> None:
        if isinstance(message, wire.OwnCheckpointSaved):
            self._on_checkpoint(message.step)
        elif isinstance(message, wire.StopsWhenTold):
            self._state.may_not_outgrow = None
        elif worker not in self._ended:
            self._ended[worker] = message
            if message.was_told_to_stop and not self.is_stopping:
                self._tasks.spawn(self._fail_unless_asked(worker))
            self._check_for_end()

    def on_disconnect(self, worker: WorkerHandle) -> None:
        self._detector.may_have_died.append(worker)  # its peers' errors may come before its exit code
        self._tasks.spawn(self._judge_exit(worker))

    def _on_checkpoint(self, step: int) -> None:
        if self._newest is not None and step <= self._newest:  # every rank may report it
            return
        state = self._state
        if self._newest is None:  # the only sign that the script has stepped
            self._group.note_first_progress()
            self._detector.has_stepped = True
        self._newest = state.step = step
        state.health.report_progress(self._group.slices, committed=True)
        state.post(events.Committed(self._group.spec.number, step), None)
        self._record_stored(step)
        if not self.is_stopping:
            self._restart_hang_clock()
        elif not self._has_saved_since_told:
            self._has_saved_since_told = True
            # A script that is known to save and exit gets all its time: this may be only a regular checkpoint.
            if state.job.progress_from and not state.saves_when_told:
                self._tasks.spawn(self._end_unless_it_exits())

    def _record_stored(self, step: int) -> None:
        state = self._state
        state.checkpoints.stored_step = step
        state.post(events.Stored(step), None)
        if state.policy.numerics.watch:  # there is no `ctx.log`, so no readings could ever show it to be good
            state.post(events.Checked(step), None)

    def _restart_hang_clock(self) -> None:
        seconds = self._state.job.progress_timeout
        description = f"--progress-timeout is {format_duration(seconds)}"
        self._detector.set_limit(self._group.workers, (seconds, description))

    def _check_for_end(self) -> None:
        if len(self._ended) < len(self._group.workers):
            return
        if not any(report.was_told_to_stop for report in self._ended.values()):
            self._warn_if_nothing_was_saved()
            self._on_ended(True)
        elif self.is_stopping:
            self.must_be_killed = not all(report.has_heard for report in self._ended.values())
            if not any(report.has_heard for report in self._ended.values()):
                logger.warning("the script has no SIGTERM handler and has not asked JAX about preemption; ending it")
            elif self._state.job.progress_from and self._has_saved_since_told:
                self._state.saves_when_told = True
            self._on_ended(False)

    def _warn_if_nothing_was_saved(self) -> None:
        directory = self._state.job.progress_from
        if directory and self._newest is None and not self._state.checkpoints.stored_step:
            logger.warning(
                "the script has ended with no checkpoint in %s; --progress-from must name the folder that it saves to",
                directory,
            )

    async def _end_unless_it_exits(self) -> None:
        """Orbax's `save` asks JAX about preemption, so a script can seem to listen for SIGTERM and yet never exit."""
        await asyncio.sleep(_EXIT_GRACE_SECONDS)
        running = [worker for worker in self._group.workers if worker not in self._ended]
        if not running:
            return
        logger.warning(
            "the script has saved step %d since SIGTERM, but has not exited within %s; ending it",
            self._newest,
            format_duration(_EXIT_GRACE_SECONDS),
        )
        for worker in running:
            self._ended[worker] = wire.OwnLoopEnded(was_told_to_stop=True)
        self.must_be_killed = True
        self._on_ended(False)

    async def _fail_unless_asked(self, worker: WorkerHandle) -> None:
        """The script has had a SIGTERM that was not ours. That is a notice, which a table may leave unanswered."""
        await asyncio.sleep(timing.GRACE_SECONDS)
        if not self.is_stopping:
            self._detector.on_error(worker, wire.ErrorRaised(Trigger.PREEMPTED, "the script has exited after SIGTERM"))

    async def _judge_exit(self, worker: WorkerHandle) -> None:
        """A script may end without Python's own exit: by `os._exit`, or by the signal that we sent it."""
        exited = worker.process.exited
        await asyncio.wait([exited], timeout=timing.EXIT_CODE_SECONDS)
        self._detector.may_have_died.remove(worker)
        if worker in self._ended and (self.is_stopping or len(self._ended) == len(self._group.workers)):
            return
        code = exited.result().code if exited.done() else None
        if code is None or not self._state.job.progress_from:
            self._detector.on_death(worker)
        elif self.is_stopping and (code >= 0 or -code in (signal.SIGTERM, signal.SIGABRT)):
            # JAX aborts the workers that outlive rank 0.
            self.on_message(worker, wire.OwnLoopEnded(was_told_to_stop=True))
        elif code == 0:
            self.on_message(worker, wire.OwnLoopEnded(was_told_to_stop=False))
        else:
            self._detector.on_death(worker)
