"""`run_with_policy` with no supervisor: the state machine and the training loop share one process."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from elastic_fsm.checkpoint.resharding import Resharder
from elastic_fsm.machine import events, timing
from elastic_fsm.machine.observation import CTRL_C
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.runtime import endings, journal, signals
from elastic_fsm.runtime.commands import CommandQueue
from elastic_fsm.runtime.driver import Driver
from elastic_fsm.runtime.driver_thread import DriverThread
from elastic_fsm.runtime.event_queue import EventQueue
from elastic_fsm.runtime.in_process_executor import InProcessExecutor
from elastic_fsm.runtime.listeners import ListenerDispatcher
from elastic_fsm.runtime.logs import logging_in_background
from elastic_fsm.runtime.probe_runner import ProbeRunner
from elastic_fsm.runtime.progress import progress_bar
from elastic_fsm.runtime.step_sync import SingleProcessSync, StepSync
from elastic_fsm.runtime.watchdog import TimeLimit, Watchdog, format_stacks
from elastic_fsm.training.job import Result, TrainingJob
from elastic_fsm.training.probe import DeviceProbe, UserProbe
from elastic_fsm.training.run_context import RunContext
from elastic_fsm.training.snapshot_store import LocalSnapshotStore
from elastic_fsm.training.topology import Topology, group_devices
from elastic_fsm.training.training_commands import Worker

if TYPE_CHECKING:
    from elastic_fsm.checkpoint.store import CheckpointStore

logger = logging.getLogger("elastic_fsm")


class SingleProcessRun:
    """Builds the parts of one run, and runs them until the run ends.

    The caller's thread trains, as `Worker`, while the state machine runs on the `DriverThread`. Events go to the
    machine through the `EventQueue`, and commands come back through the `CommandQueue`. `LaunchedRun` overrides the
    small factory methods, for a job of several processes.
    """

    def __init__(self, job: TrainingJob, policy: Policy, slices: int | None, listeners: ListenerDispatcher) -> None:
        self._job = job
        self._policy = policy
        self._listeners = listeners
        self._topology = Topology(group_devices(jax.devices(), slices), job.mesh)
        self._sizes = policy.sizes(self._topology.total)  # refuses a policy that this job can never satisfy
        self._event_queue = EventQueue()
        self._commands = CommandQueue()
        self._signals = (*policy.preemption.signals, CTRL_C)
        self._caller = threading.get_ident()

    def run(self, run_dir: Path | None, location: str | None) -> Result:
        """Returns the result, or raises the run's ending. `location` holds the checkpoints, if `run_dir` does not."""
        with logging_in_background(), contextlib.ExitStack() as stack:
            self._assemble(run_dir, location, stack)
            return self._serve()

    def _assemble(self, run_dir: Path | None, location: str | None, stack: contextlib.ExitStack) -> None:
        """Opens the run directory, and connects the parts. Nothing starts yet."""
        job = self._job
        policy = self._policy
        topology = self._topology
        history = journal.History()
        journal_writer = None
        checkpoints = None
        if run_dir:
            from elastic_fsm.checkpoint.store import CheckpointStore  # Orbax takes seconds to import

            history, journal_writer = self._open_run_dir(run_dir, stack)
            checkpoints = CheckpointStore(run_dir, policy, history.stored_step, location)
        probe = UserProbe(job.probe, topology.slices, policy.slices.probe_timeout) if job.probe else self._probe()
        self._snapshot_store = self._make_snapshot_store(checkpoints)
        self._watchdog = Watchdog(lambda: self._worker.progress(), self._on_hang)
        run = RunContext(
            job=job,
            policy=policy,
            topology=topology,
            resharder=Resharder(topology, self._sizes, job.shardings),
            probe_runner=ProbeRunner(policy, probe, self._event_queue),
            snapshot_store=self._snapshot_store,
            event_queue=self._event_queue,
            commands=self._commands,
            step_sync=self._make_step_sync(),
            listeners=self._listeners,
            watchdog=self._watchdog,
        )
        self._worker: Worker = Worker(run, history.step, history.saved_at)
        tell_listeners = functools.partial(self._listeners.dispatch, "on_transition")
        self._driver = Driver(policy, tell_listeners, journal_writer.append if journal_writer else None)
        self._driver_thread = DriverThread(
            policy, self._driver, self._event_queue, self._make_executor(run), self._worker
        )
        work_left = not (checkpoints and checkpoints.is_complete(job.num_steps))
        self._started = history.started(topology.total, work_left)

    def _open_run_dir(
        self, run_dir: Path, stack: contextlib.ExitStack
    ) -> tuple[journal.History, journal.Journal | None]:
        return stack.enter_context(journal.open_run_dir(run_dir))

    def _probe(self) -> Callable[[Collection[int]], frozenset[int]]:
        """Returns the probe to use if the user gave none."""
        return DeviceProbe(self._topology.slices, self._policy.slices.probe_timeout)

    def _make_snapshot_store(self, checkpoints: "CheckpointStore | None") -> LocalSnapshotStore:
        return LocalSnapshotStore(self._policy, checkpoints, self._event_queue)

    def _make_step_sync(self) -> StepSync:
        return SingleProcessSync(self._commands)

    def _make_executor(self, run: RunContext) -> InProcessExecutor:
        return InProcessExecutor(self._worker, run.commands, run.event_queue, run.probe_runner, self._snapshot_store)

    def _serve(self) -> Result:
        """Starts the background threads, trains on this one, and shuts everything down afterwards."""
        worker = self._worker
        listeners = self._listeners
        driver_thread = self._driver_thread
        with (
            signals.report_signals(self._signals, self._on_signal),
            worker.interrupter.installed(),
            self._watchdog,
            progress_bar(lambda: (worker.step, self._job.num_steps, self._driver.state)),
        ):
            listeners.start()
            driver_thread.start(self._started, self._wind_down)
            state = worker.serve()
            driver_thread.join()
        if driver_thread.error is None and not self._snapshot_store.has_disk:
            listeners.dispatch("on_commit", worker.step)  # no last snapshot was taken, but these steps are final
        elif self._snapshot_store.has_disk:
            on_disk = self._snapshot_store.stored_step or self._driver.state.budget.stored_step
            endings.warn_of_unsaved_steps(worker.step, on_disk)
        time_left = min(self._driver.state.leave_by - self._driver.now(), self._policy.timeouts.save)
        listeners.close(max(timing.STEP_GRACE_SECONDS, time_left))
        if self._snapshot_store.is_stuck():
            endings.exit_despite(self._snapshot_store.is_stuck, endings.exit_code(driver_thread.error))
        if driver_thread.error is not None:
            raise driver_thread.error
        return Result(state, worker.step)

    def _wind_down(self) -> None:
        """A hook for subclasses, called on the driver's thread once the run has closed."""

    def _on_signal(self, name: str) -> None:
        self._event_queue.post(events.Signalled(name))
        self._commands.interrupt.is_set = True

    def _on_hang(self, limit: TimeLimit) -> None:
        message = f"no work finished in time: {limit.description}"
        stacks = format_stacks(self._caller)
        logger.warning("hang at step %d, %s. The stack of each thread:\n%s", self._worker.step, message, stacks)
        self._event_queue.post(events.Faulted(limit.attempt, Trigger.HANG, message), TimeoutError(message))
