"""Fake hosts: each has an agent, its fork server and its memory, behind a network that delays and loses messages."""

import itertools
from dataclasses import replace

from elastic_fsm.machine import timing
from elastic_fsm.rpc import agent_messages as wire
from elastic_fsm.rpc.file_messages import WithFiles
from elastic_fsm.rpc.handover_messages import KeepRecord
from elastic_fsm.rpc.process_messages import Heartbeat
from simulation.storage import FakeWriter
from simulation.workers import SIGKILL, FakeWorker

LATENCY = 0.001
SIGVTALRM = -26

_pids = itertools.count(1000)


class FakeLink:
    """Like TCP, it keeps the order of messages in each direction."""

    def __init__(self, host):
        self.host, self.loop = host, host.world.loop
        self.is_open, self.is_cut = True, False
        self.stalled_until = 0.0
        self.drop_next = False  # which TCP never does; it shows that every wait has a limit

    def listen(self, on_message, on_close):
        self.on_message, self.on_close = on_message, on_close

    def send(self, message):
        if self.is_open and not self.is_cut and not (self.drop_next and self._drops(message)):
            self.loop.after(self._arrival() - self.loop.now, self.host.on_message, self, message)

    def close(self):
        if self.is_open:
            self.is_open = False
            self.host.world.on_host_given_up(self.host, self)
            self.loop.after(max(0.0, self.host.cut_until - self.loop.now), self.host.on_supervisor_gone, self)

    def to_supervisor(self, message):
        if self.is_open and not self.is_cut and not (self.drop_next and self._drops(message)):
            self.loop.deliver_at(self._arrival(), self._arrive, message)

    def reset(self):
        """The host's end has closed."""
        if not self.is_cut:
            self.loop.deliver_at(self._arrival(), self._arrive, None)
            self.is_cut = True

    def _arrival(self):
        return max(self.loop.now, self.stalled_until) + LATENCY

    def _arrive(self, message):
        if self.is_open:
            self.on_close() if message is None else self.on_message(message)

    def _drops(self, message):
        inner = getattr(message, "message", message)
        self.drop_next = isinstance(inner, Heartbeat | wire.Ping | wire.Pong | wire.Kill | wire.Shutdown | wire.Leaving)
        if not self.drop_next:
            self.host.world.on_message_lost(self.host, message)
        return not self.drop_next


class FakeHost:
    def __init__(self, world, name, slices, has_storage):
        self.world, self.name, self.slices, self.has_storage = world, name, slices, has_storage
        self.files, self.records, self.processes, self.link = {}, {}, {}, None
        self.instance, self.is_leaving = world.new_name(), False
        self.back_at = 0.0  # when its agent next joins, if it has none
        self.cut_until = 0.0  # until then it does not learn that the supervisor has given it up
        self.agent = None  # the supervisor's client of it
        self.frozen_fork_server = None  # a token of the freeze; None while it works

    @property
    def workers(self):
        return [each for each in self.processes.values() if isinstance(each, FakeWorker) and each.is_alive]

    def start_agent(self):
        self.link, self.processes, self.frozen_fork_server = FakeLink(self), {}, None
        port = None if self.world.scenario.is_one_host else 1
        return wire.AgentReady(self.name, port, 1, tuple(self.files), tuple(self.records.values()))

    def stop_agent(self, keeps_memory):
        """Its processes die with it."""
        link, processes, self.link, self.processes = self.link, self.processes, None, {}
        if link:
            link.reset()
            for process in processes.values():
                process.die(SIGKILL)
            self.world.on_agent_stopped(self)
        if not keeps_memory:
            self.files, self.records, self.instance = {}, {}, self.world.new_name()
            self.is_leaving = False
            self.world.on_memory_lost(self)

    def leave(self):
        """Its agent has had SIGTERM. It exits when it is told to, or at its own deadline."""

        def give_up(instance):
            if instance == self.instance:
                self.world.on_fault_struck(self.slices[0])
                self.stop_agent(keeps_memory=False)

        self.is_leaving = True
        self.send(wire.Leaving())
        self.world.loop.after(timing.leaving_timeout(self.world.policy), give_up, self.instance)

    def on_supervisor_gone(self, link):
        if link is self.link:
            self.stop_agent(keeps_memory=not self.is_leaving)

    def send(self, message):
        if self.link:
            self.link.to_supervisor(message)

    def relay(self, process, message, files=()):
        if self.processes.get(process.number) is process:
            self.files.update((file.info.name, file) for file in files)
            self.send(wire.FromProcess(process.number, message, tuple(file.info.name for file in files)))

    def on_death(self, process, code):
        if self.processes.get(process.number) is process and not process.is_unreapable:
            self.send(wire.ProcessDisconnected(process.number))
            if isinstance(process, FakeWorker):  # writers have a fork server of their own
                self._expect_answer(timing.fork_server_kill_timeout(self.world.policy))
            self.world.loop.after(0.01, self.reap, process, code)

    def reap(self, process, code):
        if self.processes.get(process.number) is process and not (
            self.frozen_fork_server and isinstance(process, FakeWorker)
        ):
            del self.processes[process.number]
            self.send(wire.ProcessExited(process.number, code))

    def kill_fork_server(self):
        self.frozen_fork_server = None
        workers = [each for each in self.processes.values() if isinstance(each, FakeWorker)]
        for worker in workers:
            del self.processes[worker.number]
            self.send(wire.ProcessExited(worker.number, SIGKILL, lost_with_fork_server=True))
        for worker in workers:
            worker.die(SIGKILL)

    def freeze_fork_server(self):
        self.frozen_fork_server = object()

    def _expect_answer(self, timeout):
        if frozen := self.frozen_fork_server:
            self.world.loop.after(timeout, lambda: self.frozen_fork_server is frozen and self.kill_fork_server())

    def on_message(self, link, message):
        if link is not self.link:
            return
        match message:
            case wire.Ping():
                self.send(wire.Pong(message.serial, 1))
            case wire.Send():
                for number in message.processes:
                    self._give(number, message.message)
            case wire.Release():
                for name in message.names:
                    self.files.pop(name, None)
                held = (each for each in self.records.values() if any(x.info.name in self.files for x in each.files))
                self.records = {record.name: record for record in held}
            case KeepRecord():
                self.records[message.record.name] = message.record
            case wire.Fetch():
                seconds, file = self.read_from(message.holder, message.name)
                self.world.loop.after(seconds, lambda: link is self.link and self._keep(message.name, file))
            case wire.Deliver():
                for number in message.processes:
                    self._give(number, self._attach(message.names, message.message))
            case wire.StartWorkers():
                self._start_workers(message)
            case wire.StartWriter():
                self.processes[message.process] = FakeWriter(self, message.process)
                self._give(message.process, self._attach(message.names, message.task))
            case wire.Kill() | wire.DumpStacks():
                for process in filter(None, map(self.processes.get, message.processes)):
                    process.die(SIGKILL if isinstance(message, wire.Kill) else SIGVTALRM)
                    if isinstance(process, FakeWorker) and isinstance(message, wire.Kill):
                        self._expect_answer(timing.fork_server_kill_timeout(self.world.policy))
            case wire.Shutdown():
                self.world.on_dismissed(self)
                self.stop_agent(keeps_memory=False)

    def _start_workers(self, request):
        collective = self.world.collective_of(request.attempt)
        for placement in request.workers:
            slot = request.attempt.slice_of(placement.rank)
            earlier = [each for each in self.workers if each.slice == slot and each.collective is not collective]
            assert not earlier, "a worker was started while an earlier one still had its devices"
            worker = self.processes[placement.process] = FakeWorker(self, placement.process, collective, placement.rank)
            if self.frozen_fork_server:
                worker.is_frozen = True  # it is never forked
                self.world.on_fault_struck(None)
            else:
                self.send(wire.ProcessStarted(placement.process, next(_pids)))
        self._expect_answer(self.world.policy.slices.lease)

    def _give(self, number, message):
        if (process := self.processes.get(number)) and process.is_alive and not process.is_frozen:
            process.on_message(message)

    def _attach(self, names, message):
        held = tuple(name for name in names if name in self.files)
        return WithFiles(held, tuple(self.files[name] for name in held), message)

    def read_from(self, address, name):
        """Returns how long it takes to get another host's file, and the file, or None if it cannot be had."""
        holder = self.world.hosts[address.host]
        if holder.link and (holder.link.is_cut or self.link.is_cut):
            return self.world.policy.slices.lease, None
        return (0.02, holder.files[name]) if holder.link and name in holder.files else (LATENCY, None)

    def read_snapshot(self, sources, local):
        """Returns how long it takes to read one copy of each content, and those, or None if one cannot be had."""
        files, seconds = {}, 0.0
        for source in sources:
            if source.info.content not in files:
                took, file = self.read_from(source.holder, source.info.name) if source.holder else (0.0, None)
                seconds = max(seconds, took)
                if file := file or local.get(source.info.name):
                    files[source.info.content] = file
        return seconds, list(files.values()) if files.keys() == {source.info.content for source in sources} else None

    def _keep(self, name, file):
        if file:
            assert not self.files.get(name), "a file was sent to a host that had it"
            self.files[name] = replace(file, slice=self.slices[0])
        self.send(wire.Fetched(name, None if file else "connection refused"))
