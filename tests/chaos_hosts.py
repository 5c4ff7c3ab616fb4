"""`chaos.py` across hosts, with partitions: `isolated.sh python chaos_hosts.py [FAULTS] [SEED]`.

This script also plays the scheduler, which starts again whatever has exited.
"""

import collections
import contextlib
import random
import signal
import time

import psutil
from chaos import POLICY, assert_same_as_unbroken, await_commit, main
from joined_job import JoinedJob, workers_on
from supervision import write_policy

HOSTS = "abc"
LEASE = 3
CHANGES = {"slices": {"lease": f"{LEASE}s", "poll_interval": "1s"}, "preemption": {"grace": "2s"}}
STRUCK = (-signal.SIGKILL, 128 + signal.SIGKILL, 143, -signal.SIGTERM)  # the last, before a handler is in place


class ChaoticJob(JoinedJob):
    def __init__(self, folder):
        super().__init__(folder, write_policy(folder, **POLICY | CHANGES), len(HOSTS), steps=None, pause=0.02)
        self.lasting = {}  # the faults that are under way, by their victim: when each ends, and how
        self.losses = []  # the times at which a host's memory went, or went out of reach

    def until(self, condition):
        deadline = time.monotonic() + 300
        while not (result := condition()):
            assert time.monotonic() < deadline, self.output
            self.tend()
            time.sleep(0.02)
        return result

    def tend(self):
        for victim, (due, undo) in list(self.lasting.items()):
            if time.monotonic() > due:
                del self.lasting[victim]
                undo()
        if (code := self.supervisor.process.poll()) is not None:
            assert code in STRUCK, self.output
            self.start_supervisor()
        for name, agent in self.agents.items():
            if (code := agent.poll()) is not None:
                assert code in STRUCK, self.agent_log(name)
                self.losses.append(time.time())
                self.start_agent(name)

    def last_for(self, victim, seconds, undo):
        self.lasting[victim] = time.monotonic() + seconds, undo


def signal_some(processes, number, chance):
    """Whether it hit."""
    with contextlib.suppress(psutil.NoSuchProcess, IndexError):
        chance.choice(processes).send_signal(number)
        return True
    return False


def own_process(started):
    """As `process_of`, in a list that is empty while it starts."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(started.pid).children()
    return []


def named(host, word):
    found = []
    for process in host.processes():
        with contextlib.suppress(psutil.Error):
            found += [process] * (word in process.cmdline()[-1])
    return found


# Each fault takes the job, a host that no other fault is lasting on, and a generator. False says that it missed.


def to_a_worker(number):
    return lambda job, name, chance: signal_some(workers_on(job.hosts[name]), number, chance)


def to_an_agent(number):
    return lambda job, name, chance: signal_some(own_process(job.agents[name]), number, chance)


def to_the_supervisor(number):
    return lambda job, name, chance: signal_some(own_process(job.supervisor.process), number, chance)


def kill_a_helper(job, name, chance):
    return signal_some(named(job.hosts[name], "checkpoint_writer"), signal.SIGKILL, chance)


def kill_a_host(job, name, chance):
    job.losses.append(time.time())
    job.hosts[name].kill()
    job.agents[name].wait()
    job.start_agent(name)
    return True


def cut_a_hosts_power(job, name, chance):
    job.hosts[name].cut_off()
    return kill_a_host(job, name, chance)


def partition(seconds, of_supervisor=False):
    def strike(job, name, chance):
        host = job.head if of_supervisor else job.hosts[name]
        host.cut_off()
        job.losses += [time.time()] * (len(HOSTS) if of_supervisor else 1)
        job.last_for(host.name, seconds * chance.uniform(1, 1.5), host.reconnect)
        return True

    return strike


def freeze(of_supervisor):
    def strike(job, name, chance):
        victim = job.head if of_supervisor else job.hosts[name]
        victim.freeze()
        job.losses += [time.time()] * (not of_supervisor)
        job.last_for(victim.name, 1.5 * LEASE, victim.thaw)
        return True

    return strike


def kill_the_supervisor_and_a_host(job, name, chance):
    return to_the_supervisor(signal.SIGKILL)(job, name, chance) and kill_a_host(job, name, chance)


FAULTS = {
    "SIGKILL to a worker": (to_a_worker(signal.SIGKILL), 16),
    "SIGTERM to a worker": (to_a_worker(signal.SIGTERM), 5),
    "SIGSTOP to a worker": (to_a_worker(signal.SIGSTOP), 3),
    "SIGKILL to a writer or its fork server": (kill_a_helper, 4),
    "SIGKILL to an agent": (to_an_agent(signal.SIGKILL), 5),
    "SIGTERM to an agent": (to_an_agent(signal.SIGTERM), 7),
    "a killed host": (kill_a_host, 8),
    "a host that loses power": (cut_a_hosts_power, 5),
    "a frozen host": (freeze(of_supervisor=False), 4),
    "a short partition": (partition(LEASE / 2), 7),
    "a long partition": (partition(LEASE * 1.5), 10),
    "the supervisor's partition": (partition(LEASE * 1.5, of_supervisor=True), 5),
    "a frozen supervisor": (freeze(of_supervisor=True), 3),
    "SIGKILL to the supervisor": (to_the_supervisor(signal.SIGKILL), 10),
    "SIGTERM to the supervisor": (to_the_supervisor(signal.SIGTERM), 3),
    "the supervisor and a host": (kill_the_supervisor_and_a_host, 5),
}


def assert_one_loss_repeats_no_commit(job):
    """A snapshot has two copies, so only two losses between its commit and a restore may send the run back past it."""
    commits = [(0.0, 0)] * 2
    for line in job.journal:
        if line["event"] == "committed":
            commits.append((line["time"], line["input"]["step"]))
        elif line["event"] == "resumed" and line["input"]["step"] < commits[-1][1]:
            losses = sum(commits[-2][0] < at < line["time"] for at in job.losses)
            assert losses >= 2, f"step {commits[-1][1]} was committed, and lost after {losses} losses"
            commits.append((commits[-2][0], line["input"]["step"]))


def run_chaos(folder, count, seed):
    """Gives how many faults of each kind struck, and the number of steps."""
    chance, struck = random.Random(seed), collections.Counter()
    (broken := folder / "broken").mkdir()
    with ChaoticJob(broken).start(*HOSTS) as job:
        await_commit(job)
        for index in range(count):
            [kind] = chance.choices(list(FAULTS), [weight for _, weight in FAULTS.values()])
            name, picker = chance.choice(HOSTS), random.Random(chance.random())
            if chance.random() < 0.7:  # else it strikes the last fault's recovery
                await_commit(job)
            time.sleep(chance.random() / 3)
            job.until(lambda name=name: not job.lasting.keys() & {name, "head"})
            phase = job.journal[-1]["state"]
            job.until(lambda strike=FAULTS[kind][0], name=name, picker=picker: strike(job, name, picker))
            struck[kind] += 1
            print(f"{index + 1:4} {kind} ({name}) in {phase}", flush=True)
        job.until(lambda: not job.lasting)
        for _ in range(10):  # a notice may still be taking effect
            await_commit(job)
        (broken / "finish").touch()
        job.ends_with(0)
    assert_one_loss_repeats_no_commit(job)
    return struck, assert_same_as_unbroken(folder)


if __name__ == "__main__":
    main(run_chaos)
