"""One simulated run: a supervisor, its fake hosts and storage, and the checks that every journal line must pass."""

import functools
import itertools
import json
from dataclasses import dataclass, replace
from pathlib import Path

from elastic_fsm import load_policy
from elastic_fsm.machine import events
from elastic_fsm.policy.loader import override
from elastic_fsm.rpc.agent_messages import ProcessExited, Shutdown
from elastic_fsm.rpc.join_messages import Join
from elastic_fsm.rpc.storage_messages import StorageSpec
from elastic_fsm.runtime.history import history_of
from elastic_fsm.runtime.hosts_file import KnownHosts
from elastic_fsm.runtime.journal import Entry
from elastic_fsm.supervisor.core import Supervisor
from elastic_fsm.supervisor.job import JobSpec
from elastic_fsm.supervisor.membership import WorkerSlot
from simulation.hosts import FakeHost
from simulation.storage import FakeStorage
from simulation.workers import Collective, is_whole

MAX_RETRIES = 12


@dataclass(frozen=True)
class Scenario:
    slices: int = 3
    workers_per_slice: int = 1
    policy: str = "pause_resume"
    spares: int = 0
    is_one_host: bool = False
    is_sharded: bool = True
    is_tpu: bool = False  # JAX's process indices are not the ranks
    has_probe: bool = False
    has_timed_saves: bool = False
    checkpoint_every: int = 6
    is_large: bool = False  # the steps go on while a snapshot is committed
    has_shared_storage: bool = True

    @classmethod
    def draw(cls, chance):
        slices = chance.choice([1, 2, 2, 3, 3, 4])
        return cls(
            slices=slices,
            workers_per_slice=chance.choice([1, 1, 1, 2]),
            policy=chance.choice(["pause_resume", "replica_resize"]),
            spares=chance.randrange(min(slices, 2)),
            is_one_host=chance.random() < 0.3,
            is_sharded=chance.random() < 0.7,
            is_tpu=chance.random() < 0.2,
            has_probe=chance.random() < 0.2,
            has_timed_saves=chance.random() < 0.3,
            checkpoint_every=chance.choice([4, 6, 20]),
            is_large=chance.random() < 0.5,
            has_shared_storage=chance.random() < 0.7,
        )


@functools.cache
def _policy(name, most):
    changes = {
        "slices": {"max": most, "poll_interval": "3s"},
        "preemption": {"grace": "8s"},
        "retries": {"max": MAX_RETRIES, "backoff": {"initial": "200ms", "max": "2s"}},
        "timeouts": {"first_step": "12s", "step": "6s", "save": "20s", "resume": "30s", "kill": "4s"},
        "healing": {"backoff": {"max": "4s"}, "quarantine": {"duration": "8s"}, "blame": {"avoid_for": "12s"}},
    }
    return override(load_policy(name), changes, "the simulation")


class World:
    def __init__(self, loop, chance, scenario):
        self.loop, self.random, self.scenario = loop, chance, scenario
        self.policy = _policy(scenario.policy, scenario.slices - scenario.spares)
        self.storage, self.last_step = FakeStorage(), float("inf")
        self.bad_gpus, self.busy_devices = set(), set()
        self.trace, self.journal, self.heard = [], [], set()
        self.new_name = map(str, itertools.count()).__next__

        # What the checks go by.
        self.charges_allowed = 0
        self.may_be_blamed, self.may_be_avoided, self.memory_suspect = set(), set(), set()
        self.committed_step, self.copies = 0, []  # the copies are (host, file), of those that no fault has destroyed
        self.commits = self.stored_step = 0
        self._reported_healthy = frozenset()

        self.is_calm, self.was_paused = True, False  # the episode has one fault only; it has a pause
        self._collectives, self._entries, self._ended_supervisor = {}, [], None
        self.snapshot_sizes = {}  # by name: how many workers took it
        self.known_hosts = None if scenario.is_one_host else KnownHosts("lineage")
        if scenario.is_one_host:
            hosts = [FakeHost(self, "laptop", list(range(scenario.slices)), has_storage=True)]
            self.slots = dict.fromkeys(range(scenario.slices), hosts * scenario.workers_per_slice)
        else:
            places = range(scenario.workers_per_slice)
            self.slots = {
                index: [FakeHost(self, f"host {index}.{place}", [index], has_storage=False) for place in places]
                for index in range(scenario.slices)
            }
            hosts = [FakeHost(self, "head", [], has_storage=True), *itertools.chain(*self.slots.values())]
        self.hosts = {host.name: host for host in hosts}
        self.down_for = {}  # by host: how long its next outage lasts

    @property
    def machine(self):
        return self.supervisor.driver.state

    @property
    def workers(self):
        return [worker for host in self.hosts.values() for worker in host.workers]

    def note(self, text):
        self.trace.append((self.loop.now, text))

    def launch(self):
        """Starts a supervisor, as a scheduler would."""
        lines = self.journal[len(self._entries) :]
        self._entries += (Entry.of(0, json.loads(json.dumps(line, default=sorted))) for line in lines)
        self.supervisor = Supervisor(
            JobSpec((), Path(), self.scenario.slices, self.scenario.workers_per_slice, environment={}),
            self.policy,
            history=history_of(self._entries),
            storage=StorageSpec("run", None),
            now=self.loop.time,
            record=self._check_line,
            output=lambda name, data, stream: None,
            known_hosts=self.known_hosts,
            save_hosts=functools.partial(setattr, self, "known_hosts"),
        )
        self._reported_healthy, self.heard = frozenset(), set()
        for host in self.hosts.values():
            delay = 0.0 if host.has_storage else self.random.uniform(0, 0.3)
            self.loop.deliver_at(self.loop.now + delay, self._connect, host)
        self.run = self.loop.create_task(self._supervise(self.supervisor))

    def kill_supervisor(self, down_for):
        """Its own host's memory goes with it, and so may the journal's last line."""
        self._ended_supervisor, self.run = self.supervisor, self.loop.create_future()
        for host in self.hosts.values():
            if host.link:
                host.link.close()
            if host.has_storage:
                host.stop_agent(keeps_memory=False)
        self.loop.kill_supervisor()
        if self.journal and self.journal[-1]["event"] == "committed" and self.random.random() < 0.5:
            del self.journal[-1], self._entries[len(self.journal) :]
        self.loop.after(down_for, self.launch)

    @property
    def has_supervisor(self):
        return self.supervisor is not self._ended_supervisor

    async def _supervise(self, supervisor):
        error = await supervisor.run()
        self.disk_at_end, self.ended_at = self.storage.step, self.loop.now
        self.exit_code = None if error else await supervisor.wait_for_scripts()
        self._ended_supervisor = supervisor
        await supervisor.membership.shut_down(Shutdown())
        for host in self.hosts.values():
            host.stop_agent(keeps_memory=False)
        return error

    def _connect(self, host):
        supervisor = self.supervisor
        if not self.has_supervisor or host.link:
            return
        is_thought_alive = host.has_storage and host.name in supervisor.membership.agents
        if is_thought_alive or self.loop.now < host.back_at:
            self.loop.deliver_at(max(host.back_at, self.loop.now + is_thought_alive), self._connect, host)
            return
        ready = host.start_agent()
        if host.has_storage:
            host.agent = supervisor.membership.add_agent(host.name, host.link, ready, has_storage=True)
            for index in host.slices:
                supervisor.membership.add_slice(index, [WorkerSlot(host.agent)] * self.scenario.workers_per_slice)
        else:
            [index] = host.slices
            supervisor.admit(
                Join(host.instance, host.name, str(index), self.slots[index].index(host), ready), host.link
            )
            host.agent = supervisor.state.assembly.hosts[host.instance].agent

    def collective_of(self, spec):
        if spec.number not in self._collectives:
            self._collectives[spec.number] = Collective(self, spec)
            self._collectives.pop(spec.number - 5, None)
        return self._collectives[spec.number]

    def on_agent_stopped(self, host):
        host.back_at = max(host.cut_until, self.loop.now + self.down_for.pop(host.name, 0.5))
        self._connect(host)

    def on_host_given_up(self, host, link):
        """The supervisor cannot count on the memory of a host that is cut off."""
        if link.is_cut and not host.has_storage:
            self.on_memory_lost(host)

    def on_dismissed(self, host):
        if self.has_supervisor and self.is_calm and self.survivors_are_whole():
            self.on_memory_lost(host)
            is_saved = (self.storage.step or 0) >= self.committed_step
            assert is_saved or self.survivors_are_whole(), f"{host.name} was let go with the only copy of a shard"

    def contents_to_read(self, snapshot, reader):
        """The header, and the shards that overlap the reader's own."""
        if not self.scenario.is_sharded:
            return ["header", "all of 1"]
        before, now = self.snapshot_sizes[snapshot], reader.spec.workers
        ranks = range(reader.rank * before // now, -(-(reader.rank + 1) * before // now))
        return ["header", *(f"shard {rank} of {before}" for rank in ranks)]

    def on_memory_lost(self, host):
        self.copies = [copy for copy in self.copies if copy[0] is not host]

    def on_fault_struck(self, index):
        """A lasting fault has met one more attempt."""
        self.charges_allowed += 1
        self.may_be_blamed.add(index)

    def on_message_lost(self, host, message):
        self.note(f"lost between {host.name} and the supervisor: {message}")
        self.charges_allowed += 1
        is_cause_hidden = isinstance(message, ProcessExited)  # the peers' aborts are then all that can be seen
        self.may_be_blamed.update(range(self.scenario.slices) if is_cause_hidden else host.slices)
        self.may_be_avoided.update(range(self.scenario.slices))  # any rank can be the one that is left behind

    def _check_line(self, line):
        self.journal.append(line)
        self.note(line.get("message") or line["input"])
        fields = line["input"]
        assert line["budget"]["total_retries"] <= self.charges_allowed, "an incident was charged more than once"
        if fields.get("healthy") is not None:
            self._check_blame(fields["healthy"], is_poll=fields["type"] == "polled")
        match fields["type"]:
            case "committed":
                self._check_commit(fields["step"])
            case "stored":
                self.stored_step = fields["step"]
            case "resumed":
                self._check_restore(fields["step"])

    def _check_blame(self, healthy, is_poll):
        innocent = self._reported_healthy - healthy - self.may_be_blamed - self.may_be_avoided
        if not is_poll:
            innocent |= set(self.machine.active) - healthy - self.may_be_blamed
        assert not innocent, f"the healthy slices {sorted(innocent)} were blamed"
        self._reported_healthy = healthy

    def _check_commit(self, step):
        self.commits += 1
        self.committed_step = step
        held = [(host, file) for host in self.hosts.values() for file in host.files.values()]
        self.copies = [(host, file) for host, file in held if file.step == step and file.info.name in host.agent.files]
        self.memory_suspect &= self.bad_gpus
        active = self.machine.active
        if self.scenario.is_one_host:  # its slices share their memory, so a replica needs no copy
            after = dict(zip(active, active[1:] + active[:1], strict=True))
            self.copies += [
                (host, replace(file, slice=after.get(file.slice, file.slice))) for host, file in self.copies
            ]
        elif not self.may_be_blamed:
            domains = [self.slots[index] for index in active]
            domains = domains if len(active) > 1 else [[host] for host in domains[0]]
            for lost in domains if len(domains) > 1 else ():
                rest = [file for host, file in self.copies if host not in lost]
                assert is_whole(rest), f"a committed snapshot would not survive the loss of {lost[0].name}"
        assert len(held) <= 12 * self.scenario.slices * self.scenario.workers_per_slice + 8, "files are leaking"

    def survivors_are_whole(self):
        return is_whole([file for _, file in self.copies if file.slice not in self.memory_suspect])

    def _check_restore(self, step):
        assert step >= self.stored_step, f"step {step} was restored, although {self.stored_step} is on disk"
        if step < self.committed_step:
            assert not self.survivors_are_whole(), f"step {self.committed_step} was lost although a copy survived"
        if step != self.committed_step:  # a new supervisor may find one that was about to be committed
            self.committed_step, self.copies = step, []

    def send_signal(self, name):
        self.loop.deliver_at(self.loop.now, self.supervisor.post, events.Signalled(name))
