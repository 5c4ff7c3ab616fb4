"""`run_with_policy` in a supervised worker: the same step loop, with the machine in another process."""

import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax

from elastic_fsm.checkpoint import shared_memory
from elastic_fsm.checkpoint.resharding import Resharder
from elastic_fsm.checkpoint.serialization import SerializedSnapshot, deserialize
from elastic_fsm.checkpoint.snapshot import StateSnapshot
from elastic_fsm.checkpoint.tree_structure import Template
from elastic_fsm.machine.actions import Close, Poll, Resume, Run, Save
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.policy.vocabulary import Outcome, State
from elastic_fsm.runtime import signals
from elastic_fsm.runtime.channel import Message, SharedFile
from elastic_fsm.runtime.commands import CommandQueue
from elastic_fsm.runtime.errors import ElasticRuntimeError, Preempted
from elastic_fsm.runtime.listeners import Listener, ListenerDispatcher, Transition
from elastic_fsm.runtime.probe_runner import ProbeRunner
from elastic_fsm.runtime.step_sync import SyncFollower, SyncRequest
from elastic_fsm.runtime.supervisor_client import SupervisorClient
from elastic_fsm.training.job import Result, TrainingJob
from elastic_fsm.training.probe import UserProbe
from elastic_fsm.training.run_context import RunContext
from elastic_fsm.training.topology import Topology
from elastic_fsm.training.worker import Worker

LISTENER_SECONDS = 2.0
"""How long a commit waits for the listeners. What they have not heard by a worker's death is lost."""


def run_supervised(job: TrainingJob, listeners: Iterable[Listener], supervisor: SupervisorClient) -> Result:
    if supervisor.joined:
        raise ElasticRuntimeError("under `elastic-fsm run`, a script may call run_with_policy only once")
    return _SupervisedRun(job, ListenerDispatcher(listeners), supervisor).run()


class _SupervisedRun:
    def __init__(self, job: TrainingJob, listeners: ListenerDispatcher, supervisor: SupervisorClient) -> None:
        policy, assignment, commands = supervisor.policy, supervisor.assignment, CommandQueue()
        slices: dict[int, list[Any]] = {}
        for device in sorted(jax.devices(), key=lambda device: device.process_index):
            slices.setdefault(assignment.slice_of_rank[device.process_index], []).append(device)
        topology, everyone = Topology(slices, job.mesh, assignment.total_slices), range(assignment.total_slices)
        probe = UserProbe(job.probe or (lambda: everyone), everyone, policy.slices.probe_timeout)
        self._supervisor = supervisor
        self._snapshot_store = _SharedSaves(supervisor, listeners)
        self._sync_follower = SyncFollower(
            commands, supervisor.send, lambda: self._worker.step, leads=assignment.rank == 0
        )
        self._run = RunContext(
            job=job,
            policy=policy,
            topology=topology,
            resharder=Resharder(topology, policy.sizes(topology.total), job.shardings),
            probe_runner=ProbeRunner(policy, probe, supervisor),
            snapshot_store=self._snapshot_store,
            event_queue=supervisor,
            commands=commands,
            step_sync=self._sync_follower,
            listeners=listeners,
            watchdog=supervisor,
        )
        self._worker: Worker = Worker(self._run, step=0, saved_at=0)
        self._outcome: str | None = None

    def run(self) -> Result:
        supervisor, run = self._supervisor, self._run
        supervisor.joined, supervisor.progress = True, self._worker.progress
        run.listeners.start()
        supervisor.send(
            "joined", has_probe=run.job.probe is not None, num_steps=run.job.num_steps and int(run.job.num_steps)
        )
        threading.Thread(target=self._listen, name="elastic-fsm control", daemon=True).start()
        with signals.report_signals(run.policy.preemption.signals, supervisor.report_notice):
            state = self._worker.serve()
        supervisor.ended, supervisor.completed = True, self._outcome == Outcome.COMPLETED
        run.listeners.close(run.policy.timeouts.save)
        if self._outcome is None:
            supervisor.leave()  # the run goes on in new workers, so this script must not think that it has ended
        if self._outcome == Outcome.PREEMPTED:
            raise Preempted(run.policy.exit_codes.preempted)
        if not supervisor.completed:
            raise supervisor.cause or ElasticRuntimeError("the run has stopped; the supervisor says why")
        return Result(state, self._worker.step)

    def _listen(self) -> None:
        for message in self._supervisor.channel:
            self._execute(message)
            del message  # it may hold a snapshot's files

    def _execute(self, message: Message) -> None:
        run, attempt = self._run, self._supervisor.assignment.attempt
        match message["kind"]:
            case "resume":
                self._snapshot_store.hear(message)
                self._worker.saved_at = message["saved_at"]
                run.commands.put(Resume(attempt, tuple(run.topology.slices)))
            case "run":
                run.commands.put(Run(attempt))
            case "hold" | "meet":
                self._sync_follower.hear(message)
                if message.get("need") == SyncRequest.STOP:
                    run.commands.put(Save(attempt, to_disk=False))  # the supervisor sees to the disk
            case "poll":
                run.probe_runner.start_poll(Poll(attempt, State.RUNNING, ()))
            case "transition":
                run.listeners.dispatch("on_transition", Transition(**message["transition"]))
            case "name_imports":
                self._supervisor.send("imports", modules=self._supervisor.imports())
            case "halt":
                self._sync_follower.stop()
            case "end":
                self._outcome = message["outcome"]
                self._sync_follower.stop()
                run.commands.put(Close(attempt, salvage=False, patience=0))
            case _:
                self._snapshot_store.hear(message)


class _SharedSaves:
    """Hands each snapshot to the supervisor, which commits it once it has every worker's share."""

    has_disk = True
    wants_start = would_wait = False

    def __init__(self, supervisor: SupervisorClient, listeners: ListenerDispatcher) -> None:
        self.last_checkpoint = Progress()
        self._supervisor = supervisor
        self._listeners = listeners
        self._files: list[SharedFile] = []
        self._digests: list[str] = []
        self._held: Progress | None = None
        self._newest: list[shared_memory.SharedMemoryBuffer] = []
        self._spare: list[shared_memory.SharedMemoryBuffer] = []
        self._verdicts: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._written = threading.Event()
        self._written.set()

    def hear(self, message: Message) -> None:
        match message["kind"]:
            case "files":
                self._files += message["files"]
            case "resume":
                self._digests, self.last_checkpoint = message["digests"], Progress(**message["last_checkpoint"])
            case "committed":
                self._verdicts.put(message)
            case "written":
                self._written.set()

    def load(self, learn_template: Callable[[], Template | None]) -> StateSnapshot | None:
        files, self._files = self._files, []
        if not files:
            return None
        serialized = shared_memory.read(files, self._digests)
        self._held = serialized.metadata.progress
        return deserialize(serialized, learn_template(), f"the saved state of step {self._held.step}")

    def holds(self, step: int) -> bool:
        return self._held is not None and self._held.step == step

    def take(self, flattened: StateSnapshot) -> None:
        slice_of_rank, rank = self._supervisor.assignment.slice_of_rank, self._supervisor.assignment.rank
        shares = [shared_memory.LocalShards.of(SerializedSnapshot.of(flattened))]
        own_slice = frozenset(other for other, index in enumerate(slice_of_rank) if index == slice_of_rank[rank])
        if len(own_slice) < len(slice_of_rank):  # for another slice to keep: what would be lost with this one
            shares.append(shares[0].held_only_by(own_slice))
        buffers = self._spare or [shared_memory.SharedMemoryBuffer() for _ in shares]
        for buffer, share in zip(buffers, shares, strict=True):
            buffer.write(share)
        self._listeners.flush(LISTENER_SECONDS)
        contents, files = [share.contents() for share in shares], [buffer.file for buffer in buffers]
        self._supervisor.send(
            "share", files, **vars(flattened.metadata.progress), digest=shares[0].digest, contents=contents
        )
        may_reuse = self._verdicts.get()["may_reuse"]
        self._spare, self._held = self._newest if may_reuse else [], flattened.metadata.progress
        self._newest = [] if self._supervisor.policy.snapshot.every.never else buffers

    def begin_write(self) -> None:
        assert self._held
        self.last_checkpoint = self._held
        if self._supervisor.assignment.rank == 0:
            self._written.clear()
            self._supervisor.send("checkpoint", at=vars(self._held))

    def wait(self) -> None:
        self._written.wait()

    def check(self) -> None:
        """A write's failure goes from the supervisor straight to the machine."""
