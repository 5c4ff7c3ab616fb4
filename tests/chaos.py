"""Real faults at random moments: `chaos.py [FAULTS] [SEED]`. The seed fixes what is done, but not its timing."""

import collections
import contextlib
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil
from supervision import Supervised, result_of, write_policy

# Each fault is its victims, its signal, how many it strikes at once, and its weight.
FAULTS = {
    ("worker", "SIGKILL", 1): 36,
    ("worker", "SIGTERM", 1): 14,
    ("worker", "SIGSTOP", 1): 6,
    ("worker", "SIGKILL", 2): 6,
    ("agent", "SIGKILL", 1): 6,
    ("agent", "SIGSTOP", 1): 3,
    ("fork server", "SIGKILL", 1): 7,
    ("fork server", "SIGSTOP", 1): 4,
    ("checkpoint writer", "SIGKILL", 1): 6,
    ("checkpoint writer", "SIGSTOP", 1): 2,
    ("supervisor", "SIGKILL", 1): 5,
    ("supervisor", "SIGTERM", 1): 5,
}
POLICY = {
    "slices": {"lease": "4s", "poll_interval": "1s"},
    "snapshot": {"every": "50ms"},
    "checkpoint": {"every": "7 steps"},
    "retries": {"max": "never", "backoff": {"initial": "10ms", "max": "50ms"}},
    "timeouts": {"step": "3s", "first_step": "10s", "resume": "30s", "save": "10s", "drain": "10s"},
    "healing": {"backoff": {"initial": "10ms", "max": "50ms"}, "quarantine": {"duration": "100ms"}},
}
JOB = {"steps": None, "pause": 0.02, "shared_memory": True}


def processes_by_role(job):
    """The job's processes, also those that are still starting."""
    roles = collections.defaultdict(list)
    with contextlib.suppress(psutil.Error):
        roles["agent"] = psutil.Process(job.process.pid).children()
        roles["fork server"] = [server for agent in roles["agent"] for server in agent.children()]
    for server in roles["fork server"]:
        with contextlib.suppress(psutil.Error):
            role = "checkpoint writer" if "checkpoint_writer" in str(server.cmdline()) else "worker"
            roles[role] += server.children()
    return roles


def strike(job, role, number, count, chance):
    """Whether it hit."""
    victims, hit = processes_by_role(job)[role], False
    for victim in chance.sample(victims, min(len(victims), count)):
        with contextlib.suppress(psutil.NoSuchProcess):
            if victim.status() != psutil.STATUS_ZOMBIE:
                victim.send_signal(number)
                hit = True
    return hit


def leaked_shared_memory(folder):
    """Every worker of the job makes a file in /dev/shm, as a data loader would, and notes its name."""
    names = (folder / "shared-memory").read_text().split()
    assert names
    return [name for name in names if Path("/dev/shm", name).exists()]


def most_snapshot_files(job):
    """The most that the supervisor or an agent holds open. They have no name, so only this can show a leak."""
    counts = [0]
    for process in [psutil.Process(job.process.pid), *processes_by_role(job)["agent"]]:
        with contextlib.suppress(OSError):
            links = Path(f"/proc/{process.pid}/fd").iterdir()
            counts.append(sum("memfd:elastic-fsm" in os.path.realpath(link) for link in links))
    return max(counts)


def check_snapshot_files(job, workers=3):
    """Each worker has two files in each of three snapshots: the newest, the next, and one that is being written."""
    assert 0 < (count := most_snapshot_files(job)) <= 2 * 3 * workers + 2 * workers, f"{count} snapshot files are open"


def run_chaos(folder, count, seed):
    """Gives how many faults struck each kind of process, and the number of steps."""
    chance, struck = random.Random(seed), collections.Counter()
    (broken := folder / "broken").mkdir()
    policy = write_policy(broken, **POLICY)
    with contextlib.ExitStack() as stack:
        job = stack.enter_context(Supervised(broken, policy, **JOB))
        job.until(lambda: job.journal)
        for index in range(count):
            [(role, name, at_once)] = chance.choices(list(FAULTS), list(FAULTS.values()))
            await_moment(job, chance.choice(["recovering", "stepping", "stepping", "saving"]), chance.random())
            phase, number, picker = job.journal[-1]["state"], signal.Signals[name], random.Random(chance.random())
            if role == "supervisor":
                starts = sum("policy" in line for line in job.journal)
                job.process.send_signal(number)
                job.ends_with(143 if number == signal.SIGTERM else -number)
                job = stack.enter_context(Supervised(broken, policy, **JOB))
                job.until(lambda job=job, starts=starts: sum("policy" in line for line in job.journal) > starts)
            else:
                job.until(lambda fault=(job, role, number, at_once, picker): strike(*fault))
            struck[role] += 1
            print(f"{index + 1:4} {name} to {at_once} {role} in {phase}", flush=True)
        await_commit(job)
        await_commit(job)
        for server in processes_by_role(job)["fork server"]:
            server.resume()  # one that is still frozen could not report how the scripts end
        await_commit(job)
        check_snapshot_files(job)
        (broken / "finish").touch()
        job.ends_with(0)  # which also demands that no process is left
    assert not leaked_shared_memory(broken)
    return struck, assert_same_as_unbroken(folder)


def assert_same_as_unbroken(folder):
    """Gives the number of steps."""
    result = result_of(folder / "broken")
    (unbroken := folder / "unbroken").mkdir()
    Supervised(unbroken, "pause_resume", steps=result["step"]).ends_with(0)
    assert result == result_of(unbroken)
    assert result["seen"] == [1]
    return result["step"]


def await_commit(job):
    known = len(job.journal)
    job.until(lambda: any(line["event"] == "committed" for line in job.journal[known:]))


def await_moment(job, moment, delay):
    """A recovery is where the last fault has left the job. The other moments come after its next commit."""
    if moment == "recovering":
        time.sleep(delay / 3)
        return
    await_commit(job)
    if moment == "saving":
        job.until(lambda: processes_by_role(job)["checkpoint writer"])
    else:
        time.sleep(delay / 5)


def main(run):
    count, seed = [*map(int, sys.argv[1:]), *[200, 0][len(sys.argv) - 1 :]]
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"{count} faults with seed {seed}, in {folder}")
    struck, steps = run(folder, count, seed)
    print(f"{dict(struck)}: bit-identical after {steps} steps, with nothing left behind")


if __name__ == "__main__":
    main(run_chaos)
