"""`run_with_policy` with no supervisor: the state machine and the training loop share one process."""

import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax

from elastic_fsm.checkpoint.resharding import Resharder
from elastic_fsm.checkpoint.snapshot import CheckpointMetadata
from elastic_fsm.checkpoint.storage import storage_spec
from elastic_fsm.checkpoint.store import CheckpointStore
from elastic_fsm.control.server import ControlTarget, serving_requests
from elastic_fsm.machine import events, timing
from elastic_fsm.machine.observation import CTRL_C
from elastic_fsm.policy.loader import override
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.rpc.process_messages import WriterSpec
from elastic_fsm.runtime import endings, journal, signals
from elastic_fsm.runtime.commands import CommandQueue
from elastic_fsm.runtime.driver import Driver
from elastic_fsm.runtime.driver_thread import DriverThread
from elastic_fsm.runtime.event_queue import EventQueue
from elastic_fsm.runtime.history import History, open_run_dir
from elastic_fsm.runtime.hooks import Hooks, calling_hooks
from elastic_fsm.runtime.in_process_executor import InProcessExecutor
from elastic_fsm.runtime.listeners import ListenerDispatcher
from elastic_fsm.runtime.logs import logging_in_background
from elastic_fsm.runtime.probe_runner import ProbeRunner
from elastic_fsm.runtime.progress import progress_bar
from elastic_fsm.runtime.step_sync import SingleProcessSync, StepSync
from elastic_fsm.runtime.watchdog import TimeLimit, Watchdog, format_stacks
from elastic_fsm.training.attached_worker import AttachedWorker
from elastic_fsm.training.embedded_host import EmbeddedHost, Peer
from elastic_fsm.training.job import TrainingJob
from elastic_fsm.training.probe import DeviceProbe, UserProbe
from elastic_fsm.training.run_context import RunContext
from elastic_fsm.training.status import publishing_status
from elastic_fsm.training.topology import Topology, group_devices
from elastic_fsm.training.training_commands import Worker

FIXED_SIZE = {"slices": {"min": "all", "max": "all", "sizes": "any"}}

logger = logging.getLogger("elastic_fsm")


class SingleProcessRun:
    """Builds the parts of one run, and runs them until the run ends.

    The caller's thread trains, as `Worker`, while the state machine runs on the `DriverThread`. Events go to the
    machine through the `EventQueue`, and commands come back through the `CommandQueue`. `LaunchedRun` overrides the
    small factory methods, for a job of several processes.
    """

    def __init__(self, job: TrainingJob, policy: Policy, slices: int | None, listeners: ListenerDispatcher) -> None:
        self.waits_for_lock = False
        self.hooks = Hooks()
        if job.is_attached:  # its mesh is the user's, and is built once
            policy = override(policy, FIXED_SIZE, origin="attach")
        self._job = job
        self._policy = dataclasses.replace(policy)  # its own, since a reload overwrites it
        self._listeners = listeners
        self._topology = Topology(group_devices(jax.devices(), slices), job.mesh)
        policy.sizes(self._topology.total)  # refuses a policy that this job can never satisfy
        self._event_queue = EventQueue()
        self._commands = CommandQueue()
        self._signals = (*policy.preemption.signals, CTRL_C)
        self._caller = threading.get_ident()

    def start(self, stack: contextlib.ExitStack, run_dir: Path | None, location: str | None) -> Worker:
        """Have the worker execute commands until the run closes, and then call `finish`, all within `stack`.

        `location` holds the checkpoints, if `run_dir` does not.
        """
        stack.enter_context(logging_in_background())
        self._assemble(run_dir, location, stack)
        self._while_training = stack.enter_context(contextlib.ExitStack())
        self._start_threads(self._while_training)
        return self._worker

    def _assemble(self, run_dir: Path | None, location: str | None, stack: contextlib.ExitStack) -> None:
        """Opens the run directory, and connects the parts. No step runs yet."""
        job = self._job
        policy = self._policy
        topology = self._topology
        history = History()
        journal_writer = None
        storage = None
        if run_dir:
            history, journal_writer = self._open_run_dir(run_dir, location, stack)
            storage = storage_spec(run_dir, location)
        probe = UserProbe(job.probe, topology.slices, policy.slices.probe_timeout) if job.probe else self._probe()
        self._host = EmbeddedHost(policy, self._writer_spec(), bool(run_dir), self._listeners, self._event_queue)
        stack.callback(self._host.close)
        self._snapshot_store = self._host.snapshot_store
        peers = self._find_peers()
        if jax.process_index() == 0:
            self._host.coordinate(peers, storage, history, lambda: self._driver.state.budget.first_start)
        self._watchdog = Watchdog(lambda: self._worker.progress(), self._on_hang)
        run = RunContext(
            job=job,
            policy=policy,
            run_dir=run_dir,
            retries_in_process=len(peers) == 1 and not job.is_attached,
            topology=topology,
            resharder=Resharder(topology, lambda: policy.sizes(topology.total), job.shardings),
            probe_runner=ProbeRunner(policy, probe, self._event_queue),
            snapshot_store=self._snapshot_store,
            event_queue=self._event_queue,
            commands=self._commands,
            step_sync=self._make_step_sync(),
            listeners=self._listeners,
            watchdog=self._watchdog,
            timing_requests=self._host.timing_requests,
        )
        self._worker: Worker = (AttachedWorker if job.is_attached else Worker)(run, history.step, history.saved_at)
        tell_listeners = functools.partial(self._listeners.dispatch, "on_transition")
        self._driver = Driver(policy, tell_listeners, journal_writer.append if journal_writer else None)
        self._driver_thread = DriverThread(
            policy, self._driver, self._event_queue, self._make_executor(run), self._worker
        )
        if jax.process_index() == 0:
            stack.enter_context(calling_hooks(self.hooks, self._driver, run_dir))
            if run_dir:
                stack.enter_context(publishing_status(run_dir, self._driver, self._worker, job.num_steps))
                target = ControlTarget(self._event_queue.post, self._obstacle, total_slices=topology.total)
                stack.enter_context(serving_requests(run_dir, self._driver, target))
        is_complete = storage and self._in_process_0(lambda: self._is_complete(CheckpointStore(storage, policy)))
        self._started = history.started(topology.total, work_left=not is_complete)

    def _obstacle(self, kind: Trigger) -> str | None:
        """Why this run cannot carry out such a request from `elastic-fsm ctl`, if it cannot."""
        if kind is Trigger.CTL_RELOAD and self._job.is_attached:
            return "a loop of your own can be given another policy only under a supervisor"
        if kind is Trigger.CTL_RESTART:
            return "only a supervisor can start new workers; stop this run, and launch it again"
        return None

    def _is_complete(self, checkpoints: CheckpointStore) -> bool:
        described = checkpoints.newest_description()
        return described is not None and bool(CheckpointMetadata.from_json(described).is_complete(self._job.num_steps))

    def _in_process_0(self, work: Callable[[], Any]) -> Any:
        return work()

    def _open_run_dir(
        self, run_dir: Path, location: str | None, stack: contextlib.ExitStack
    ) -> tuple[History, journal.Journal | None]:
        return stack.enter_context(open_run_dir(run_dir, location, self.waits_for_lock))

    def _probe(self) -> Callable[[Collection[int]], frozenset[int]]:
        """Returns the probe to use if the user gave none."""
        return DeviceProbe(self._topology.slices, self._policy.slices.probe_timeout)

    def _writer_spec(self) -> WriterSpec:
        return WriterSpec(host="", token="")  # nothing listens

    def _find_peers(self) -> list[Peer]:
        return [Peer(slice=0)]

    def _make_step_sync(self) -> StepSync:
        return SingleProcessSync(self._commands)

    def _make_executor(self, run: RunContext) -> InProcessExecutor:
        return InProcessExecutor(
            self._worker, run.commands, run.event_queue, run.probe_runner, self._host, run.retries_in_process
        )

    def _start_threads(self, stack: contextlib.ExitStack) -> None:
        worker = self._worker
        stack.enter_context(signals.report_signals(self._signals, self._on_signal))
        stack.enter_context(worker.interrupter.installed())
        stack.enter_context(self._watchdog)
        stack.enter_context(progress_bar(lambda: (worker.step, self._job.num_steps, self._driver.state)))
        self._listeners.start()
        self._driver_thread.start(self._started, self._wind_down)

    def finish(self) -> None:
        """Shuts the threads down, and raises the run's ending unless its work is complete."""
        worker = self._worker
        listeners = self._listeners
        driver_thread = self._driver_thread
        driver_thread.join()
        self._while_training.close()
        if driver_thread.error is None and not (
            self._snapshot_store.has_disk or self._snapshot_store.holds(worker.step)
        ):
            listeners.dispatch("on_commit", worker.step)  # no last snapshot was taken, but these steps are final
        elif self._snapshot_store.has_disk:
            on_disk = self._driver.state.budget.stored_step
            if not self._driver.state.numerics.must_discard:  # else only the machine has heard what was set aside
                on_disk = self._snapshot_store.stored_step or on_disk
            endings.warn_of_unsaved_steps(worker.step, on_disk)
        time_left = min(self._driver.state.leave_by - self._driver.now(), self._policy.timeouts.save)
        listeners.close(max(timing.STEP_GRACE_SECONDS, time_left))
        if self._host.is_stuck():
            endings.exit_despite(self._host.is_stuck, endings.exit_code(driver_thread.error))
        if driver_thread.error is not None:
            raise driver_thread.error

    def _wind_down(self) -> None:
        """A hook for subclasses, called on the driver's thread once the run has closed."""

    def _on_signal(self, name: str) -> None:
        self._event_queue.post(events.Signalled(name))
        self._commands.interrupt.is_set = True

    def _on_hang(self, limit: TimeLimit) -> None:
        message = f"no work finished in time: {limit.description}"
        stacks = format_stacks(self._caller)
        logger.warning("hang at step %d, %s. The stack of each thread:\n%s", self._worker.step, message, stacks)
        hang = events.Faulted(limit.attempt, Trigger.HANG, message, step=self._worker.step)
        self._event_queue.post(hang, TimeoutError(message))
