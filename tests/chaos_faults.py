"""The faults of `chaos_hosts.py`. Each strikes, and says whether the evidence came that it took effect."""

import contextlib
import random
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import yaml
from chaos_cluster import HOSTS, LEASE, ChaoticJob
from joined_job import workers_on
from namespaces import process_of


@dataclass
class Target:
    """A host of the live attempt, on which no other fault is lasting."""

    job: ChaoticJob
    name: str
    since: int  # the journal's length when it was chosen
    chance: random.Random

    @property
    def host(self):
        return self.job.hosts[self.name]

    @property
    def slice(self):
        return HOSTS.index(self.name)

    def await_line(self, matches):
        return self.job.await_line(self.since, matches)

    def await_ending(self):
        """The journal line that ends the attempt."""
        return self.await_line(lambda line: line["state"] == "DRAINING")

    def is_blamed(self, *words):
        """Whether the attempt ends for a fault of this slice, in these words."""
        message = self.await_ending()["input"].get("message", "")
        return all(word in message for word in (f"slice {self.slice}", *words))

    def is_noticed(self):
        ending = self.await_ending()
        return ending["event"] == "notice" and self.slice in ending["input"]["slices"]

    def has_accepted(self, request):
        return any(line["event"] == f"ctl_{request}" and "row" in line for line in self.job.journal[self.since :])

    def lose_memory(self, hosts=1):
        self.job.losses += [time.time()] * hosts


def signal_a_worker(target, number):
    def has_ended():
        return any(line["state"] == "DRAINING" for line in target.job.journal[target.since :])

    target.job.until(lambda: workers_on(target.host) or has_ended())
    for worker in workers_on(target.host):
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.send_signal(number)


def kill_one_of(target, processes):
    """Whether there was one, and it has died."""
    with contextlib.suppress(psutil.NoSuchProcess, IndexError):
        victim = target.chance.choice(processes)
        victim.kill()
        return target.job.until(lambda: victim not in target.host.processes())
    return False


def running(module, host):
    """The fork server for this module, and its children."""
    found = []
    for process in host.processes():
        with contextlib.suppress(psutil.Error):
            found += [process] * (process.cmdline()[-1:] == [f"elastic_fsm.agent.{module}"])
    return found


def is_unreachable(host, seconds):
    """A host that is on the network refuses at once, since nothing listens at this port."""
    try:
        socket.create_connection((host.address, 9), seconds).close()
    except OSError as error:
        return not isinstance(error, ConnectionRefusedError)
    return False


# Kills.


def kill_a_worker(target):
    signal_a_worker(target, signal.SIGKILL)
    return target.is_blamed("SIGKILL")


def kill_a_writer(target):
    return kill_one_of(target, running("checkpoint_writer", target.host))


def kill_a_fork_server(target):
    target.job.until(lambda: running("worker", target.host))
    servers = set(running("worker", target.host)) - set(workers_on(target.host))
    return kill_one_of(target, list(servers))


def kill_an_agent(target):
    target.job.signal_agent(target.name, signal.SIGKILL)
    return target.is_blamed()


def replace_the_host(target):
    target.lose_memory()
    target.host.kill()
    target.job.agents[target.name].wait()
    target.job.start_agent(target.name)


def kill_a_host(target):
    replace_the_host(target)
    return target.is_blamed()


def cut_a_hosts_power(target):
    target.host.cut_off()
    replace_the_host(target)
    return target.is_blamed("silent")


# Freezes.


def freeze_a_worker(target):
    signal_a_worker(target, signal.SIGSTOP)
    return target.is_blamed()


def silence_past_the_lease(target, silence, undo):
    target.lose_memory()
    silence()
    was_given_up = target.is_blamed("silent")
    target.job.last_for(target.name, target.chance.uniform(0, LEASE), undo)
    return was_given_up


def freeze_a_host(target):
    return silence_past_the_lease(target, target.host.freeze, target.host.thaw)


def freeze_the_supervisor(target):
    job = target.job
    known = len(job.agent_log(target.name))
    job.head.freeze()
    job.until(lambda: "the supervisor is silent" in job.agent_log(target.name)[known:])
    job.last_for("head", target.chance.uniform(0, LEASE), job.head.thaw)
    return True


# Notices.


def terminate_a_worker(target):
    signal_a_worker(target, signal.SIGTERM)
    return target.is_noticed()


def terminate_an_agent(target):
    target.job.signal_agent(target.name, signal.SIGTERM)
    return target.is_noticed()


def give_notice(target):
    return target.job.succeeds("notice", "--join", target.job.address, "--slice", target.slice) and target.is_noticed()


def die_under_notice(target):
    is_noticed = terminate_an_agent(target)
    replace_the_host(target)
    return is_noticed


# Partitions.


def cut_off_briefly(target):
    target.lose_memory()
    target.host.cut_off()
    was_cut_off = is_unreachable(target.host, LEASE / 10)
    target.job.last_for(target.name, target.chance.uniform(0, LEASE / 2), target.host.reconnect)
    return was_cut_off


def cut_off_a_host(target):
    return silence_past_the_lease(target, target.host.cut_off, target.host.reconnect)


def cut_off_the_supervisor(target):
    target.lose_memory(len(HOSTS))
    target.job.head.cut_off()
    ending = target.await_ending()
    target.job.last_for("head", target.chance.uniform(0, LEASE / 2), target.job.head.reconnect)
    return "silent" in ending["input"].get("message", "")


# The supervisor's death.


def await_the_next_supervisor(target):
    return target.await_line(lambda line: line["input"]["type"] == "started")


def kill_the_supervisor(target):
    target.job.kill_supervisor()
    return await_the_next_supervisor(target)["event"] == "crashed"


def terminate_the_supervisor(target):
    process_of(target.job.supervisor.process).terminate()
    return await_the_next_supervisor(target)["input"]["outcome"] == "preempted"


def kill_the_supervisor_and_a_host(target):
    target.job.kill_supervisor()
    replace_the_host(target)
    return await_the_next_supervisor(target)["event"] == "crashed"


# Bad numbers.


def poison_a_batch(target):
    (order := target.job.folder / f"nan-{target.slice}").touch()
    ending = target.await_ending()
    order.unlink(missing_ok=True)
    return ending.get("row") == "replay"


# Requests. Each must succeed, and the journal must show its effect.


def ask_for_a_checkpoint(target):
    if not (target.job.ctl("checkpoint") and target.has_accepted("checkpoint")):
        return False
    step = target.await_line(lambda line: line["event"] == "ctl_checkpoint")["step"]
    return bool(target.await_line(lambda line: line["budget"]["stored_step"] >= step))


def pause_and_resume(target):
    was_paused = target.job.ctl("pause") and not any(workers_on(host) for host in target.job.hosts.values())
    assert target.job.ctl("resume")
    return was_paused and target.has_accepted("pause") and target.has_accepted("resume")


def restart(target):
    return target.job.ctl("restart") and target.await_ending()["event"] == "ctl_restart"


def reload(target):
    """Edits the run's own file, so that the next supervisor agrees. Only the first setting needs new workers."""
    file = target.job.folder / "policy.yaml"
    policy = yaml.safe_load(file.read_text())
    setting = target.chance.choice(["first_step", "drain"])
    policy["timeouts"][setting] = "21s" if policy["timeouts"][setting] == "20s" else "20s"
    file.write_text(yaml.safe_dump(policy))
    return target.job.ctl("reload") and bool(target.await_line(lambda line: line["input"]["type"] == "reloaded"))


def drain_and_undrain(target):
    is_drained = target.job.ctl("drain", target.slice)
    if is_drained:
        target.await_line(lambda line: line["event"] == "resumed" and target.slice not in line["slices"])
    assert target.job.ctl("undrain", target.slice)
    return is_drained and target.has_accepted("drain") and target.has_accepted("undrain")


@dataclass(frozen=True)
class Fault:
    kind: str
    name: str
    strike: Callable[[Target], bool]
    weight: int
    ends_helpers: bool = False  # the host's agent or a fork server
    needs_steps: bool = False  # in a recovery it would be another fault, or wait out a long timeout


DEATH, NAN = "supervisor's death", "passing NaN"
FAULTS = [
    Fault("kill", "SIGKILL to a worker", kill_a_worker, 20),
    Fault("kill", "SIGKILL to a writer or its fork server", kill_a_writer, 3, ends_helpers=True),
    Fault("kill", "SIGKILL to the workers' fork server", kill_a_fork_server, 2, ends_helpers=True),
    Fault("kill", "SIGKILL to an agent", kill_an_agent, 3, ends_helpers=True),
    Fault("kill", "a killed host", kill_a_host, 3, ends_helpers=True),
    Fault("kill", "a host that loses power", cut_a_hosts_power, 2, ends_helpers=True),
    Fault("freeze", "SIGSTOP to a worker", freeze_a_worker, 3, needs_steps=True),
    Fault("freeze", "a frozen host", freeze_a_host, 4),
    Fault("freeze", "a frozen supervisor", freeze_the_supervisor, 3),
    Fault("notice", "SIGTERM to a worker", terminate_a_worker, 5, needs_steps=True),
    Fault("notice", "SIGTERM to an agent", terminate_an_agent, 2, ends_helpers=True),
    Fault("notice", "elastic-fsm notice", give_notice, 3),
    Fault("notice", "a host that dies under notice", die_under_notice, 2, ends_helpers=True),
    Fault("partition", "a short partition", cut_off_briefly, 6),
    Fault("partition", "a long partition", cut_off_a_host, 5),
    Fault("partition", "the supervisor's partition", cut_off_the_supervisor, 2),
    Fault(DEATH, "SIGKILL to the supervisor", kill_the_supervisor, 4),
    Fault(DEATH, "SIGTERM to the supervisor", terminate_the_supervisor, 1),
    Fault(DEATH, "the supervisor and a host", kill_the_supervisor_and_a_host, 2, ends_helpers=True),
    Fault(NAN, "NaN in one slice's batch", poison_a_batch, 10),
    Fault("ctl", "ctl checkpoint", ask_for_a_checkpoint, 4, needs_steps=True),
    Fault("ctl", "ctl pause and resume", pause_and_resume, 3),
    Fault("ctl", "ctl restart", restart, 3),
    Fault("ctl", "ctl reload", reload, 2),
    Fault("ctl", "ctl drain and undrain", drain_and_undrain, 3),
]
