"""Fake workers and checkpoint writers. They speak the real protocol, and fail as JAX's processes were seen to."""

import collections
from dataclasses import dataclass

from elastic_fsm.machine import events
from elastic_fsm.machine.blame import ErrorTrait
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.policy.vocabulary import Outcome, Trigger
from elastic_fsm.rpc import process_messages as wire
from elastic_fsm.rpc.sync_messages import HoldSteps, StepBound, SyncAt, SyncRequest, SyncWanted

STEP_SECONDS = 1.0
HEARTBEAT_SECONDS = 1.0
SIGABRT, SIGKILL = -6, -9

ECC_ERROR = (Trigger.SLICE_DOWN, "uncorrectable ECC error encountered", "gpu-hardware")
PEER_ERROR = (Trigger.SLICE_DOWN, "Gloo all-reduce failed: Connection reset by peer", "lost-connection")
BUSY_ERROR = (Trigger.FATAL, "/dev/vfio/0: resource busy", "installation", frozenset({ErrorTrait.NO_DEVICES}))


@dataclass
class FakeFile:
    info: wire.FileInfo
    step: int
    slice: int | None  # whose memory it counts as
    is_overwritten: bool = False


def require_whole(files):
    """Gives the snapshot's step. Each name of its contents says how many there are in all."""
    assert len({file.step for file in files}) == 1, "the files are of different snapshots"
    assert not any(file.is_overwritten for file in files), "a file was overwritten while it was needed"
    assert is_whole(files), "a part of the snapshot is missing"
    return files[0].step


def is_whole(files):
    names = {name for file in files for name in file.info.contents}
    return bool(names) and len(names) == int(min(names).rpartition(" ")[2])


class FakeProcess:
    def __init__(self, host, number):
        self.host, self.number, self.world = host, number, host.world
        self.is_alive, self.is_frozen, self.is_unreapable = True, False, False

    def after(self, delay, function, *arguments):
        self.world.loop.after(delay, self._if_running, function, arguments)

    def _if_running(self, function, arguments):
        if self.is_alive and not self.is_frozen:
            function(*arguments)

    def die(self, code):
        if self.is_alive:
            self.is_alive = False
            self.host.on_death(self, code)


class Collective:
    """The workers of one attempt. A step ends only once all of them are in it."""

    def __init__(self, world, spec):
        self.world, self.spec, self.workers, self.in_step = world, spec, {}, 0
        self.process_indices = list(range(spec.workers))
        if world.scenario.is_tpu:
            world.random.shuffle(self.process_indices)

    def arrive(self, worker):
        self.workers[worker.rank] = worker
        if len(self.workers) == self.spec.workers and self._are_all_well():
            for each in self.workers.values():
                each.after(0.05, each.join)

    def enter_step(self):
        self.in_step += 1
        if self.in_step == self.spec.workers:
            self.world.loop.after(STEP_SECONDS, self._end_step)

    def on_death(self, dead):
        """Peers hang, or raise a connection error. If the coordinator has died, they abort."""
        chance = self.world.random
        for worker in self.workers.values():
            if worker.is_alive and dead.rank == 0:
                worker.after(chance.choice([0.0, 0.4]), worker.die, SIGABRT)
            elif worker.is_alive and worker.is_in_step and chance.random() < 0.5:
                worker.after(chance.choice([0.0, 0.05]), worker.raise_error, *PEER_ERROR)

    def _are_all_well(self):
        return all(worker.is_alive and not (worker.is_frozen or worker.is_stuck) for worker in self.workers.values())

    def _end_step(self):
        for worker in self.workers.values():
            if worker.slice in self.world.bad_gpus and worker.is_alive and not worker.is_frozen:
                self.world.on_fault_struck(worker.slice)
                worker.raise_error(*ECC_ERROR)
        if self._are_all_well():
            self.in_step = 0
            for worker in self.workers.values():
                worker.end_step()


class FakeWorker(FakeProcess):
    def __init__(self, host, number, collective, rank):
        super().__init__(host, number)
        self.collective, self.rank, self.spec = collective, rank, collective.spec
        self.slice = self.spec.slice_of(rank)
        self.step = self.restored = self.held = None
        self.is_in_step = self.is_stuck = self.is_running = self.has_joined = self.all_joined = False
        self.awaits = None  # the class of the message that it cannot go on without
        self.inbox = []  # until its script has called run_with_policy
        self.sync_points = collections.deque()
        self.newest, self.reusable, self.then = [], [], None
        self.after(0.02, self.start)

    def report(self, report):
        report.progress = () if self.step is None else (self.step,)
        self.host.relay(self, report)

    def post(self, event):
        self.report(wire.EventPosted(event))

    def die(self, code):
        was_alive = self.is_alive
        super().die(code)
        if was_alive:
            self.collective.on_death(self)

    def raise_error(self, *fields):
        if not self.is_stuck:
            self.is_stuck = True
            self.report(wire.ErrorRaised(*fields))

    def start(self):
        self.beat()
        if self.slice in self.world.busy_devices:
            self.world.on_fault_struck(self.slice)
            self.raise_error(*BUSY_ERROR)
        self.collective.arrive(self)

    def beat(self):
        self.report(wire.Heartbeat("stuck" if self.is_stuck else "waiting"))
        self.after(HEARTBEAT_SECONDS, self.beat)

    def join(self):
        self.has_joined = True
        has_probe = self.world.scenario.has_probe
        self.report(wire.Joined(self.collective.process_indices[self.rank], has_probe, None))
        for message in self.inbox:
            self.on_message(message)

    def on_message(self, message):
        if not self.has_joined:
            self.inbox.append(message)
            return
        match message:
            case wire.SnapshotCommitted():
                self.on_committed(message)
            case wire.WithFiles():
                self.restored = require_whole(message.files)
                self.resume()
            case wire.Restore():
                self.restored = 0
                self.resume()
            case wire.AllJoined():
                ranks = message.rank_of_process or range(self.spec.workers)
                assert ranks[self.collective.process_indices[self.rank]] == self.rank
                self.all_joined = True
                self.resume()
            case wire.StartStepping():
                self.is_running = True
                self.set_limit("first_step")
                self.go_on()
            case HoldSteps():
                earlier = self.sync_points[-1][0] if self.sync_points else None
                self.sync_points.append([None, None])
                self.host.relay(self, StepBound(max((self.step or 0) + 1, earlier or 0)))
            case SyncAt() if self.sync_points:
                self.sync_points[-1][:] = message.step, message.request
                self.go_on()
            case wire.CheckpointBegun():
                self.awaits = None
                self.set_limit("step")
                self.go_on()
            case wire.RunProbe():
                self.post(events.Polled(self.spec.number, None, frozenset(range(self.spec.total_slices))))
            case wire.ListImports():
                self.report(wire.ImportsListed({}))
            case wire.TransitionTaken(transition):
                self.after(
                    0.01, self.world.heard.add, transition.outcome or transition.event
                )  # on the listeners' thread
            case wire.StopStepping():
                self.is_running = False
            case wire.EndAttempt(Outcome.COMPLETED):
                self.is_running = False
                self.after(0.5, FakeProcess.die, self, 0)
            case wire.EndAttempt() if not self.is_in_step:
                self.is_running = False
                self.after(0.02, self.report, wire.ReadyToExit())

    def resume(self):
        if self.all_joined and self.restored is not None:
            self.step = self.first_step = self.restored
            self.held = self.restored or None
            self.post(events.Resumed(self.spec.number, self.step))

    def set_limit(self, key):
        self.report(wire.TimeLimitSet(getattr(self.world.policy.timeouts, key), key))

    def go_on(self):
        """Decides what to do between two steps."""
        if not self.is_running or self.is_in_step or self.is_stuck or self.awaits:
            return
        is_last = self.step >= self.world.last_step
        if is_last and self.then != "finished":
            self.then = "finished"
            self.post(events.Finished(self.spec.number))
        if self.sync_points:
            step, request = self.sync_points[0]
            if step is None:
                return
            if self.step >= step or is_last:
                self.sync_points.popleft()
                is_due = self.step != self.held and self.step % self.world.scenario.checkpoint_every == 0
                self.save("stop" if request is SyncRequest.STOP else "checkpoint" if is_due else "step")
                return
        if is_last:
            return
        scenario = self.world.scenario
        if self.step != (self.held or 0) and self.step % scenario.checkpoint_every == 0:
            self.save("checkpoint")
        elif self.step != (self.held or 0) and self.step % 2 == 0 and not scenario.has_timed_saves:
            self.save("step")
        else:
            if scenario.has_timed_saves and self.rank == 0 and self.step > (self.held or 0) and not self.sync_points:
                self.host.relay(self, SyncWanted(SyncRequest.SNAPSHOT))
            self.is_in_step = True
            self.collective.enter_step()

    def end_step(self):
        self.is_in_step = False
        self.step += 1
        if self.step == self.first_step + 1:
            self.set_limit("step")
            self.post(events.Stepped(self.spec.number, self.step, self.step))
        self.go_on()

    def save(self, then):
        self.after_save = then
        if self.held == self.step:
            self.finish_save()
            return
        for file in self.reusable:
            file.is_overwritten = True
        spec, world = self.spec, self.world
        own = f"shard {self.rank} of {spec.workers}" if world.scenario.is_sharded else "all of 1"
        place = spec.slices.index(self.slice)
        holders = [self.slice, spec.slices[(place + 1) % len(spec.slices)]][: len(spec.slices)]
        self.taken = [FakeFile(wire.FileInfo(world.new_name(), 1, frozenset({own})), self.step, at) for at in holders]
        self.awaits = wire.SnapshotCommitted
        self.set_limit("save")
        report = wire.SnapshotTaken(Progress(self.step, self.step), "same", tuple(file.info for file in self.taken))
        report.progress = (self.step,)
        self.host.relay(self, report, self.taken)

    def on_committed(self, message):
        self.awaits, self.held = None, self.step
        self.reusable, self.newest = self.newest if message.may_reuse else [], self.taken
        self.finish_save()

    def finish_save(self):
        if self.after_save == "stop":
            self.is_running = False
            self.report(wire.TimeLimitSet(None))
            self.post(events.Drained(self.spec.number, saved=True))
        elif self.after_save == "checkpoint" and self.rank == 0:
            self.awaits = wire.CheckpointBegun
            self.report(wire.CheckpointDue(Progress(self.step, self.step)))
        else:
            self.set_limit("step")
            self.go_on()


class FakeWriter(FakeProcess):
    def on_message(self, message):
        storage = self.world.storage
        if isinstance(message, wire.ReadCheckpoint):
            self.after(0.3, self.read)
        elif storage.failures:
            storage.failures -= 1
            error = wire.ErrorRaised(Trigger.TRANSIENT, "503 Service Unavailable", "storage-outage")
            self.after(1.0, self.answer, error)
        else:
            seconds = storage.delays.pop() if storage.delays else 0.3
            self.after(seconds, self.write, message.files)

    def read(self):
        if (step := self.world.storage.step) is None:
            self.answer(wire.CheckpointRead(0, "", None))
            return
        file = FakeFile(wire.FileInfo(self.world.new_name(), 1, frozenset({"all of 1"})), step, None)
        self.answer(wire.CheckpointRead(step, "same", file.info), [file])

    def write(self, files):
        self.world.storage.step = require_whole(files)
        self.answer(wire.CheckpointWritten())

    def answer(self, message, files=()):
        self.host.relay(self, message, files)
        self.die(0)
