"""Hosts with no processes and no data. Each has a real connection, and says all that an agent and its worker say."""

import asyncio
import secrets

from elastic_fsm.agent.dialing import dial
from elastic_fsm.machine import events, timing
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.rpc import agent_messages as agent
from elastic_fsm.rpc import process_messages as worker
from elastic_fsm.rpc import snapshot_messages as saves
from elastic_fsm.rpc.channel import AsyncChannel
from elastic_fsm.rpc.file_messages import FileInfo
from elastic_fsm.rpc.handover_messages import KeepRecord
from elastic_fsm.rpc.join_messages import Join
from elastic_fsm.rpc.sync_messages import HoldSteps, StepBound, SyncAt, SyncRequest, SyncWanted


class StandInHost:
    """Its worker holds one shard that no other has."""

    def __init__(self, index, policy):
        self.index, self.policy, self.instance = index, policy, secrets.token_hex(8)
        self.files, self.records = set(), {}
        self.process = None

    def join(self, address, token):
        self.link = AsyncChannel(dial(address, token)[0])
        self.link.listen(self.on_order, self.forget_worker)
        ready = agent.AgentReady("127.0.0.1", 1, 1, tuple(self.files), tuple(self.records.values()))
        self.link.send(Join(self.instance, f"host {self.index}", str(self.index), 0, ready))

    def forget_worker(self):
        self.process = None

    def ask_for_snapshot(self):
        self.say(SyncWanted(SyncRequest.SNAPSHOT))

    def on_order(self, order):
        match order:
            case agent.Ping():
                self.link.send(agent.Pong(order.serial, 1))
            case agent.Send() | agent.Deliver() if self.process in order.processes:
                self.on_message(order.message)
            case agent.StartWorkers(attempt, [placement]):
                self.process, self.rank, self.attempt, self.step = placement.process, placement.rank, attempt.number, 0
                self.link.send(agent.ProcessStarted(self.process, 1))
                self.say(worker.Joined(self.rank, has_probe=False, num_steps=None))
                self.beat(self.attempt, timing.heartbeat_interval(self.policy, attempt.workers))
            case agent.Kill([process]):
                self.forget_worker()
                self.link.send(agent.ProcessDisconnected(process))
                self.link.send(agent.ProcessExited(process, -9))
            case agent.Fetch():
                self.files.add(order.name)
                self.link.send(agent.Fetched(order.name))
            case agent.Release():
                self.files -= set(order.names)
                self.records = {n: r for n, r in self.records.items() if r.files[0].info.name in self.files}
            case KeepRecord(record):
                self.records[record.name] = record

    def on_message(self, message):
        match message:
            case saves.Restore(snapshot=None) | saves.RestoreAccepted():
                self.post(events.Resumed(self.attempt, self.step))
            case saves.Restore(snapshot=snapshot):
                self.step = snapshot.step
                self.say(saves.SourcesWanted(snapshot.name, "header", self.rank))
            case saves.SourcesFound(wanted, sources):
                assert sources
                if wanted.content == "header":
                    self.say(saves.SourcesWanted(wanted.snapshot, f"shard {self.rank}", self.rank))
                else:
                    self.say(saves.RestoreRead())
            case worker.StartStepping():
                self.step += 1
                self.set_limit()
                self.post(events.Stepped(self.attempt, self.step, 0))
            case HoldSteps():
                self.say(StepBound(self.step + 1))
            case SyncAt():
                self.step = message.step
                self.set_limit()
                header, shard = secrets.token_hex(8), secrets.token_hex(8)
                infos = FileInfo(header, "header", 1, 0, 0), FileInfo(shard, f"shard {self.rank}", 2, 1, 0)
                self.files |= {header, shard}
                self.say(saves.SnapshotTaken(Progress(self.step), self.rank, infos, scores={}), header, shard)
            case saves.SnapshotCommitted():
                self.set_limit()

    def say(self, message, *kept):
        self.link.send(agent.FromProcess(self.process, message, kept))

    def post(self, event):
        self.say(worker.EventPosted(event, progress=(self.step,)))

    def set_limit(self):
        self.say(worker.TimeLimitSet(600, "step", progress=(self.step,)))

    def beat(self, attempt, interval):
        if self.process is not None and self.attempt == attempt:
            self.say(worker.Heartbeat("", progress=(self.step,)))
            asyncio.get_running_loop().call_later(interval, self.beat, attempt, interval)
