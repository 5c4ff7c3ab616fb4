"""A fake checkpoint location, and the writers that carry out the coordinator's tasks on it."""

import collections
from dataclasses import dataclass, field

from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.rpc import storage_messages as wire
from simulation.workers import READ_ERROR, FakeProcess, are_all_shards, require_intact


@dataclass
class FakeStorage:
    step: int | None = None  # of the newest checkpoint
    failures: float = 0  # how many of the next writes fail
    delays: list = field(default_factory=list)  # of the next writes
    busy_until: float = 0  # with the slowest write that has begun
    stores: dict = field(default_factory=dict)  # by name: the draft that each is in, its step, and its parts


class FakeWriter(FakeProcess):
    def on_message(self, request):
        storage, local = self.world.storage, dict(zip(request.names, request.files, strict=True))
        match task := request.message:
            case wire.FindCheckpoint():
                source = storage.step and wire.CheckpointSource(storage.step, "", 0, None)
                self.after(0.1, self.answer, wire.CheckpointFound(source, {}))
            case wire.BeginCheckpoint() if storage.failures:
                storage.failures -= 1
                self.after(1.0, self.answer, wire.TaskFailed(Trigger.TRANSIENT, "503 Service Unavailable"))
            case wire.BeginCheckpoint():
                storage.stores.clear()
                self.after(0.02, self.answer, wire.Draft(self.world.new_name(), "token"))
            case wire.WriteShards() if not (self.host.has_storage or self.world.scenario.has_shared_storage):
                self.after(0.02, self.answer, wire.ShardsWritten(None))
            case wire.WriteShards():
                seconds = storage.delays.pop() if storage.delays else 0.25
                if seconds > 1:
                    storage.busy_until = max(
                        storage.busy_until, self.world.loop.now + min(seconds, self.world.policy.timeouts.save)
                    )
                self.after(seconds, self.read, task.files, local, task)
            case wire.PublishCheckpoint():
                self.after(0.03, self.read, task.headers, local, task)
            case _:
                self.answer(wire.TaskDone())

    def read(self, sources, local, task):
        if not self.host.link:
            return
        seconds, files = self.host.read_snapshot(sources, local)
        if files is None:
            self.after(seconds, self.answer, wire.TaskFailed(*READ_ERROR))
        else:
            self.after(seconds, self.write if isinstance(task, wire.WriteShards) else self.publish, task, files)

    def write(self, task, files):
        if any(file.is_overwritten for file in files) and self.host.link.is_cut:
            return  # it has been given up on, and the real one's checksums would fail
        name = self.world.new_name()
        self.world.storage.stores[name] = task.draft.folder, require_intact(files), task.parts
        self.answer(wire.ShardsWritten((name,)))

    def publish(self, task, headers):
        storage, step = self.world.storage, task.begun.step
        if not storage.stores.keys() >= set(task.stores):  # a later write has deleted the draft
            self.answer(wire.TaskFailed(Trigger.TRANSIENT, "the draft was given up"))
            return
        stores = [storage.stores[name] for name in task.stores]
        assert {store[:2] for store in stores} == {(task.draft.folder, step)}, "the shards are of different snapshots"
        written = collections.defaultdict(list)
        for part in (part for store in stores for part in store[2]):
            written[part.content].append(part)
        for parts in written.values():
            assert sorted(part.number for part in parts) == list(range(parts[0].out_of)), "not written exactly once"
        assert are_all_shards(written.keys()), "a checkpoint lacks a shard"
        storage.step = step
        self.answer(wire.CheckpointPublished(str(step)))

    def answer(self, message):
        self.host.relay(self, message)
        self.die(0)
