"""`run_with_policy` in a supervised worker: the same step loop, with the machine in another process."""

import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax

from elastic_fsm.machine.actions import Close, Poll, Resume, Run, Save
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.policy.vocabulary import Outcome, State
from elastic_fsm.runtime import signals
from elastic_fsm.runtime.channel import Message, SharedFile
from elastic_fsm.runtime.errors import ElasticRuntimeError, Preempted
from elastic_fsm.runtime.health import Health
from elastic_fsm.runtime.listeners import Audience, Listener, Transition
from elastic_fsm.runtime.meetings import Delegate, Need
from elastic_fsm.runtime.orders import Orders
from elastic_fsm.runtime.uplink import Uplink
from elastic_fsm.training import shared
from elastic_fsm.training.fitting import Fitting
from elastic_fsm.training.job import Job, Result
from elastic_fsm.training.probe import UserProbe
from elastic_fsm.training.snapshot import Snapshot
from elastic_fsm.training.stored import Stored, fit
from elastic_fsm.training.structure import Template
from elastic_fsm.training.topology import Topology
from elastic_fsm.training.worker import Worker
from elastic_fsm.training.workshop import Workshop

LISTENER_SECONDS = 2.0
"""How long a commit waits for the listeners. What they have not heard by a worker's death is lost."""


def run_supervised(job: Job, listeners: Iterable[Listener], uplink: Uplink) -> Result:
    if uplink.joined:
        raise ElasticRuntimeError("under `elastic-fsm run`, a script may call run_with_policy only once")
    return _SupervisedRun(job, Audience(listeners), uplink).see_through()


class _SupervisedRun:
    def __init__(self, job: Job, audience: Audience, uplink: Uplink) -> None:
        policy, assignment, orders = uplink.policy, uplink.assignment, Orders()
        slices: dict[int, list[Any]] = {}
        for device in sorted(jax.devices(), key=lambda device: device.process_index):
            slices.setdefault(assignment.slice_of_rank[device.process_index], []).append(device)
        topology, everyone = Topology(slices, job.mesh, assignment.total_slices), range(assignment.total_slices)
        probe = UserProbe(job.probe or (lambda: everyone), everyone, policy.slices.probe_timeout)
        self._uplink = uplink
        self._saves = _SharedSaves(uplink, audience)
        self._delegate = Delegate(orders, uplink.send, lambda: self._worker.step, leads=assignment.rank == 0)
        self._shop = Workshop(
            job=job,
            policy=policy,
            topology=topology,
            fitting=Fitting(topology, policy.sizes(topology.total), job.shardings),
            health=Health(policy, probe, uplink),
            saves=self._saves,
            inbox=uplink,
            orders=orders,
            team=self._delegate,
            audience=audience,
            watchdog=uplink,
        )
        self._worker: Worker = Worker(self._shop, step=0, saved_at=0)
        self._outcome: str | None = None

    def see_through(self) -> Result:
        uplink, shop = self._uplink, self._shop
        uplink.joined, uplink.progress = True, self._worker.progress
        shop.audience.start()
        uplink.send(
            "joined", has_probe=shop.job.probe is not None, num_steps=shop.job.num_steps and int(shop.job.num_steps)
        )
        threading.Thread(target=self._listen, name="elastic-fsm control", daemon=True).start()
        with signals.report_signals(shop.policy.preemption.signals, uplink.report_notice):
            state = self._worker.serve()
        uplink.ended, uplink.completed = True, self._outcome == Outcome.COMPLETED
        shop.audience.dismiss(shop.policy.timeouts.save)
        if self._outcome is None:
            uplink.leave()  # the run goes on in new workers, so this script must not think that it has ended
        if self._outcome == Outcome.PREEMPTED:
            raise Preempted(shop.policy.exit_codes.preempted)
        if not uplink.completed:
            raise uplink.cause or ElasticRuntimeError("the run has stopped; the supervisor says why")
        return Result(state, self._worker.step)

    def _listen(self) -> None:
        for message in self._uplink.channel:
            self._obey(message)
            del message  # it may hold a snapshot's files

    def _obey(self, message: Message) -> None:
        shop, attempt = self._shop, self._uplink.assignment.attempt
        match message["kind"]:
            case "resume":
                self._saves.hear(message)
                self._worker.saved_at = message["saved_at"]
                shop.orders.give(Resume(attempt, tuple(shop.topology.slices)))
            case "run":
                shop.orders.give(Run(attempt))
            case "hold" | "meet":
                self._delegate.hear(message)
                if message.get("need") == Need.STOP:
                    shop.orders.give(Save(attempt, to_disk=False))  # the supervisor sees to the disk
            case "poll":
                shop.health.answer(Poll(attempt, State.RUNNING, ()))
            case "transition":
                shop.audience.tell("on_transition", Transition(**message["transition"]))
            case "name_imports":
                self._uplink.send("imports", modules=self._uplink.imports())
            case "halt":
                self._delegate.stop()
            case "end":
                self._outcome = message["outcome"]
                self._delegate.stop()
                shop.orders.give(Close(attempt, salvage=False, patience=0))
            case _:
                self._saves.hear(message)


class _SharedSaves:
    """Hands each snapshot to the supervisor, which commits it once it has every worker's share."""

    has_disk = True
    wants_start = would_wait = False

    def __init__(self, uplink: Uplink, audience: Audience) -> None:
        self.last_checkpoint = Progress()
        self._uplink = uplink
        self._audience = audience
        self._files: list[SharedFile] = []
        self._digests: list[str] = []
        self._held: Progress | None = None
        self._newest: list[shared.Buffer] = []
        self._spare: list[shared.Buffer] = []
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

    def load(self, learn_template: Callable[[], Template | None]) -> Snapshot | None:
        files, self._files = self._files, []
        if not files:
            return None
        stored = shared.read(files, self._digests)
        self._held = stored.bookmark.progress
        return fit(stored, learn_template(), f"the saved state of step {self._held.step}")

    def holds(self, step: int) -> bool:
        return self._held is not None and self._held.step == step

    def take(self, surveyed: Snapshot) -> None:
        slice_of_rank, rank = self._uplink.assignment.slice_of_rank, self._uplink.assignment.rank
        shares = [shared.Share.of(Stored.of(surveyed))]
        own_slice = frozenset(other for other, index in enumerate(slice_of_rank) if index == slice_of_rank[rank])
        if len(own_slice) < len(slice_of_rank):  # for another slice to keep: what would be lost with this one
            shares.append(shares[0].held_only_by(own_slice))
        buffers = self._spare or [shared.Buffer() for _ in shares]
        for buffer, share in zip(buffers, shares, strict=True):
            buffer.write(share)
        self._audience.catch_up(LISTENER_SECONDS)
        contents, files = [share.contents() for share in shares], [buffer.file for buffer in buffers]
        self._uplink.send(
            "share", files, **vars(surveyed.bookmark.progress), digest=shares[0].digest, contents=contents
        )
        may_reuse = self._verdicts.get()["may_reuse"]
        self._spare, self._held = self._newest if may_reuse else [], surveyed.bookmark.progress
        self._newest = [] if self._uplink.policy.snapshot.every.never else buffers

    def begin_write(self) -> None:
        assert self._held
        self.last_checkpoint = self._held
        if self._uplink.assignment.rank == 0:
            self._written.clear()
            self._uplink.send("checkpoint", at=vars(self._held))

    def wait(self) -> None:
        self._written.wait()

    def check(self) -> None:
        """A write's failure goes from the supervisor straight to the machine."""
