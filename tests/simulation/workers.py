"""Fake workers. They speak the real protocol, and fail as JAX's processes were seen to."""

import collections
from dataclasses import dataclass

from elastic_fsm.machine import events, timing
from elastic_fsm.machine.blame import ErrorTrait
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.policy.vocabulary import Outcome, Trigger
from elastic_fsm.rpc import process_messages as wire
from elastic_fsm.rpc import snapshot_messages as saves
from elastic_fsm.rpc.file_messages import FileInfo, WithFiles
from elastic_fsm.rpc.sync_messages import HoldSteps, StepBound, SyncAt, SyncRequest, SyncWanted

STEP_SECONDS = 1.0
HEARTBEAT_SECONDS = 1.0
SIGABRT, SIGKILL = -6, -9

ECC_ERROR = (Trigger.SLICE_DOWN, "uncorrectable ECC error encountered", "gpu-hardware")
PEER_ERROR = (Trigger.SLICE_DOWN, "Gloo all-reduce failed: Connection reset by peer", "lost-connection")
BUSY_ERROR = (Trigger.FATAL, "/dev/vfio/0: resource busy", "installation", frozenset({ErrorTrait.NO_DEVICES}))
READ_ERROR = (Trigger.TRANSIENT, "ConnectionError: could not get a shard from the host that holds it", "network")


@dataclass
class FakeFile:
    info: FileInfo
    step: int
    slice: int  # whose memory it is in
    is_overwritten: bool = False


def require_intact(files):
    """Gives the snapshot's step."""
    assert len({file.step for file in files}) == 1, "the files are of different snapshots"
    assert not any(file.is_overwritten for file in files), "a file was overwritten while it was needed"
    return files[0].step


def is_whole(files):
    return are_all_shards({file.info.content for file in files if not file.info.is_header})


def are_all_shards(contents):
    """The name of each says how many there are in all."""
    return bool(contents) and len(contents) == int(min(contents).rpartition(" ")[2])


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
        self.awaits = None  # what it cannot go on without
        self.inbox = []  # until its script has called run_with_policy
        self.sync_points = collections.deque()
        self.buffers, self.held_steps = {}, ()
        self.uncommitted = self.read_step = self.then = None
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
            case saves.SnapshotCommitted():
                self.uncommitted = None
                self.on_buffers_released(message.held)
            case saves.SnapshotsReleased():
                self.on_buffers_released(message.held)
            case WithFiles():
                self.on_sources(message.message, dict(zip(message.names, message.files, strict=True)))
            case saves.Restore():
                self.restore(message)
            case saves.RestoreAccepted():
                self.restored = self.read_step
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

    def restore(self, order):
        self.held_steps = order.held
        if order.checkpoint:
            self.after(0.3, self.finish_reading, order.checkpoint.step)
        elif order.snapshot:
            self.reading = order.snapshot, self.world.contents_to_read(order.snapshot.name, self), []
            for content in self.reading[1]:
                self.host.relay(self, saves.SourcesWanted(order.snapshot.name, content, self.rank))
        else:
            self.restored = 0
            self.resume()

    def on_sources(self, found, local):
        snapshot, contents, reads = self.reading
        reads.append(self.host.read_snapshot(found.sources, local) if found.sources else (0.0, None))
        if len(reads) == len(contents):
            seconds = max(took for took, _ in reads)
            if all(files for _, files in reads):
                step = require_intact([file for _, files in reads for file in files])
                assert step == snapshot.step
                self.after(seconds, self.finish_reading, step)
            else:
                self.after(seconds, self.raise_error, *READ_ERROR)

    def finish_reading(self, step):
        self.read_step = step
        self.host.relay(self, saves.RestoreRead())

    def resume(self):
        if self.all_joined and self.restored is not None:
            self.step = self.first_step = self.restored
            self.held = self.restored or None
            self.post(events.Resumed(self.spec.number, self.step))

    def set_limit(self, key, times=1, waits_for_peers=False):
        self.report(wire.TimeLimitSet(times * getattr(self.world.policy.timeouts, key), key, waits_for_peers))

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
        if self.held != self.step and not self.has_room():
            self.awaits = "a free buffer"
            self.set_limit("save", timing.SAVES_WAITED_FOR, waits_for_peers=True)
            return
        self.set_limit("save")
        if then == "checkpoint" and self.rank == 0:
            self.host.relay(self, saves.CheckpointDue(Progress(self.step, self.step)))
        if self.held != self.step:
            self.take()
        if self.uncommitted is not None and (then == "stop" or not self.world.scenario.is_large):
            self.awaits = "the commit"
            self.set_limit("save", waits_for_peers=True)
        else:
            self.finish_save()

    def has_room(self):
        return self.uncommitted is None and len(self.held_steps) < (2 if self.world.scenario.is_large else 3)

    def take(self):
        for step in self.buffers.keys() - set(self.held_steps):
            self.buffers.pop(step).is_overwritten = True
        world = self.world
        own = f"shard {self.rank} of {self.spec.workers}" if world.scenario.is_sharded else "all of 1"
        infos = (FileInfo(world.new_name(), "header", 1, 0, 0), FileInfo(world.new_name(), own, 2**30, 1, 0))
        files = [FakeFile(info, self.step, self.slice) for info in infos]
        self.buffers[self.step] = files[1]
        if self.rank == 0:
            world.snapshot_sizes[infos[0].name] = self.spec.workers
        self.held = self.uncommitted = self.step
        taken = saves.SnapshotTaken(
            Progress(self.step, self.step), self.collective.process_indices[self.rank], infos, {}
        )
        self.after(0.3 * world.scenario.is_large, self.host.relay, self, taken, files)

    def on_buffers_released(self, held_steps):
        self.held_steps = held_steps
        if self.awaits == "a free buffer" and self.has_room():
            self.awaits = None
            self.save(self.after_save)
        elif self.awaits == "the commit" and self.uncommitted is None:
            self.awaits = None
            self.finish_save()

    def finish_save(self):
        if self.after_save == "stop":
            self.is_running = False
            self.report(wire.TimeLimitSet(None))
            self.post(events.Drained(self.spec.number, saved=True))
        else:
            self.set_limit("step")
            self.go_on()
