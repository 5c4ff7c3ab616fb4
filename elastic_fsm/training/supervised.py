"""`run_with_policy` in a supervised worker: the same step loop, with the state machine in the supervisor."""

import contextlib
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax

from elastic_fsm.checkpoint.resharding import Resharder
from elastic_fsm.machine.actions import Close, Poll, Resume, Run, Save
from elastic_fsm.machine.blame import ErrorTrait
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.policy.vocabulary import Outcome, State, Trigger
from elastic_fsm.rpc import process_messages as wire
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.file_messages import WithFiles
from elastic_fsm.rpc.program_messages import ProgramsConfirmed, ProgramsOffered
from elastic_fsm.rpc.snapshot_messages import SnapshotMessage
from elastic_fsm.rpc.speed_messages import TimeSteps
from elastic_fsm.rpc.sync_messages import HoldSteps, SyncAt, SyncRequest
from elastic_fsm.runtime import signals
from elastic_fsm.runtime.commands import CommandQueue
from elastic_fsm.runtime.error_to_event import describe_fault
from elastic_fsm.runtime.errors import ElasticRuntimeError, Preempted
from elastic_fsm.runtime.listeners import ListenerDispatcher
from elastic_fsm.runtime.probe_runner import ProbeRunner
from elastic_fsm.runtime.step_sync import SyncFollower
from elastic_fsm.runtime.supervisor_client import SupervisorClient
from elastic_fsm.training.attached_worker import AttachedWorker
from elastic_fsm.training.job import TrainingJob
from elastic_fsm.training.probe import UserProbe, begin_check
from elastic_fsm.training.programs.kept import KeptPrograms
from elastic_fsm.training.run_context import RunContext, TimingRequests
from elastic_fsm.training.snapshot_store import SnapshotStore
from elastic_fsm.training.topology import Topology
from elastic_fsm.training.training_commands import Worker

LISTENER_SECONDS = 2.0
"""How long a commit waits for the listeners. What they have not heard by the worker's death is lost."""


class SupervisedRun:
    """The caller's thread trains. A second thread turns the supervisor's messages into its commands."""

    def __init__(self, job: TrainingJob, listeners: ListenerDispatcher, client: SupervisorClient) -> None:
        if client.attempt.progress_from:
            raise ElasticRuntimeError("this script calls run_with_policy or attach, so leave --progress-from out")
        if client.has_joined:
            raise ElasticRuntimeError("under `elastic-fsm run`, a script may call run_with_policy or attach only once")
        self._job = job
        self._listeners = listeners
        self._client = client
        self._commands = CommandQueue()
        self._snapshot_store = SnapshotStore(
            client.policy,
            send=client.channel.send,
            token=client.token,
            has_disk=True,
            listeners=listeners,
            event_queue=client,
            before_commit=lambda: listeners.flush(LISTENER_SECONDS),
        )
        self._programs = KeptPrograms(client.channel.send, client.rank, client.attempt.workers)
        self._timing_requests = TimingRequests(client.channel.send)
        self._sync_follower = SyncFollower(self._commands, client.channel.send, self._step, keeps_time=client.rank == 0)
        everyone, policy = range(client.attempt.total_slices), client.policy
        probe = UserProbe(job.probe or (lambda: everyone), everyone, policy.slices.probe_timeout)
        self._probe_runner = ProbeRunner(policy, probe, client)
        self._all_joined: Future[wire.AllJoined | None] = Future()  # None if the attempt ended first
        self._begun: Future[wire.BeginAttempt | None] = Future()
        self._worker: Worker | None = None
        self._outcome: Outcome | None = None

    def start(self, stack: contextlib.ExitStack) -> Worker:
        """As `SingleProcessRun.start`."""
        client, job, policy = self._client, self._job, self._client.policy
        device_check = begin_check(jax.local_devices())
        client.has_joined = True
        self._listeners.start()
        threading.Thread(target=self._listen, name="elastic-fsm control", daemon=True).start()
        num_steps = None if job.num_steps is None else int(job.num_steps)
        client.report(wire.Joined(jax.process_index(), job.probe is not None, num_steps))
        # The script may have replaced the handlers that the worker started with.
        self._while_training = stack.enter_context(contextlib.ExitStack())
        self._while_training.enter_context(signals.report_signals(policy.preemption.signals, client.on_signal))
        if (worker := self._begin(device_check)) is None:
            self.finish()
        assert worker, "a run cannot complete without this worker"
        return worker

    def finish(self) -> None:
        """Returns only if the run is complete."""
        client, policy = self._client, self._client.policy
        self._while_training.close()
        self._programs.stop()
        self._snapshot_store.close()
        client.has_ended = True
        client.has_completed = self._outcome is Outcome.COMPLETED
        self._listeners.close(policy.timeouts.save)
        if self._outcome is None:
            client.wait_to_be_killed()  # the run goes on in new workers, so this script must not go on
        if self._outcome is Outcome.PREEMPTED:
            raise Preempted(policy.exit_codes.preempted)
        if not client.has_completed:
            raise client.cause or ElasticRuntimeError("the run has stopped; the supervisor's log says why")

    def _begin(self, device_check: Future[Any]) -> Worker | None:
        """If the attempt cannot begin, returns None once the supervisor has ended it."""
        attempt = self._client.attempt
        if self._passes(device_check) and (joined := self._all_joined.result()) and (begun := self._begun.result()):
            ranks = joined.rank_of_process or range(attempt.workers)
            slice_of_process = [attempt.slice_of(rank) for rank in ranks]
            worker_class = AttachedWorker if self._job.is_attached else Worker
            self._worker = worker_class(self._build_context(slice_of_process), step=0, saved_at=begun.saved_at)
            self._client.read_progress = self._worker.progress
            return self._worker
        while not isinstance(self._commands.get(), Close):
            pass
        return None

    def _passes(self, device_check: Future[Any]) -> bool:
        """A faulty device is found here, before it can take part in a collective and fail every rank."""
        policy = self._client.policy
        try:
            device_check.result(min(policy.slices.probe_timeout, threading.TIMEOUT_MAX))
        except Exception as error:
            fault = describe_fault(policy, error, None)
            reason = fault.message if device_check.done() else f"no answer ({policy.cite('slices.probe_timeout')})"
            kind = Trigger.SLICE_DOWN if isinstance(error, ArithmeticError | TimeoutError) else fault.kind
            fault = replace(fault, kind=kind, message=f"its devices failed a test computation: {reason}")
            self._client.report_error(fault, error, ErrorTrait.FAILED_DEVICE_CHECK)
            return False
        return True

    def _build_context(self, slice_of_process: list[int]) -> RunContext:
        client, policy = self._client, self._client.policy
        slices: dict[int, list[Any]] = {index: [] for index in client.attempt.slices}
        for device in sorted(jax.devices(), key=lambda device: device.process_index):
            slices[slice_of_process[device.process_index]].append(device)
        topology = Topology(slices, self._job.mesh, client.attempt.total_slices)
        return RunContext(
            job=self._job,
            policy=policy,
            run_dir=Path(client.attempt.run_dir),
            retries_in_process=False,
            topology=topology,
            resharder=Resharder(topology, lambda: policy.sizes(topology.total), self._job.shardings),
            probe_runner=self._probe_runner,
            snapshot_store=self._snapshot_store,
            event_queue=client,
            commands=self._commands,
            step_sync=self._sync_follower,
            listeners=self._listeners,
            watchdog=client,
            timing_requests=self._timing_requests,
            program_checks=self._programs.checks,
        )

    def _step(self) -> int:
        return self._worker.step if self._worker else 0

    def _listen(self) -> None:
        for message in self._client.channel:
            self._on_message(message)
            del message  # it may hold a snapshot's files

    def _on_message(self, message: Message) -> None:
        attempt = self._client.attempt.number
        match message:
            case WithFiles(message=ProgramsOffered() as offer):
                self._programs.on_offer(message, offer)
            case ProgramsConfirmed():
                self._programs.checks.on_confirmed()
            case WithFiles() | SnapshotMessage():
                self._snapshot_store.on_message(message)
            case wire.BeginAttempt() if not self._begun.done():
                self._begun.set_result(message)
                self._commands.put(Resume(attempt, self._client.attempt.slices, message.plan))
            case wire.AllJoined() if not self._all_joined.done():
                self._all_joined.set_result(message)
            case wire.StartStepping():
                self._programs.start()
                self._commands.put(Run(attempt))
            case HoldSteps() | SyncAt():
                self._sync_follower.on_message(message)
                if isinstance(message, SyncAt) and message.request is SyncRequest.STOP:
                    self._commands.put(Save(attempt, to_disk=False))  # the supervisor has the checkpoint written
            case TimeSteps():
                self._timing_requests.order = message
            case wire.RunProbe():
                self._probe_runner.start_poll(Poll(attempt, State.RUNNING, ()))
            case wire.TransitionTaken():
                self._listeners.dispatch("on_transition", message.transition)
            case wire.ListImports():
                self._client.report(wire.ImportsListed(self._client.list_imports()))
            case wire.StopStepping():
                self._sync_follower.stop()
            case wire.EndAttempt():
                self._outcome = message.outcome
                self._sync_follower.stop()
                self._commands.put(Close(attempt, salvage=False, timeout=0))
                for awaited in (self._all_joined, self._begun):
                    if not awaited.done():
                        awaited.set_result(None)
