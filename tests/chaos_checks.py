"""What must hold during the faults of `chaos_hosts.py`, and after them."""

import collections
import contextlib
import json
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import psutil
from chaos_cluster import JOB_ENVIRONMENT, SCRIPT, SIZE
from supervision import Supervised

FEWEST_SAMPLES = 20  # a process with fewer has not lived long enough to be judged
ROLES = {"supervisor", "agent", "fork server for workers", "fork server for writers"}


class Usage(NamedTuple):
    mib: float
    files: int
    threads: int


SLACK = Usage(mib=2.0, files=10, threads=4)  # an agent holds from one to ten snapshot files at a time


def tree_of(started):
    """The command that `Host.start` began, and all below it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(started.pid).children(recursive=True)
    return []


def commands_by_host(job):
    return {job.head: job.supervisor.process} | {job.hosts[name]: agent for name, agent in job.agents.items()}


def role_of(process):
    """None for a worker or a writer, which does not live long."""
    words = process.cmdline()
    if not any("fork_server" in word for word in words):
        return "supervisor" if "--listen" in words else "agent"
    if process.parent().cmdline() != words:
        return "fork server for writers" if "checkpoint_writer" in words[-1] else "fork server for workers"
    return None


class UsageWatch:
    """Follows each long-lived process over its own lifetime."""

    def __init__(self):
        self.samples = collections.defaultdict(list)  # by role, host and process

    def sample(self, job):
        """Call it while the job is stepping. A spare holds fewer files, so it is left out."""
        hosts = [job.head, *job.active_hosts()]
        for host, started in commands_by_host(job).items():
            for process in tree_of(started) if host in hosts else []:
                with contextlib.suppress(psutil.Error, AttributeError):  # it, or its parent, has just gone
                    memory = process.memory_info()
                    usage = Usage((memory.rss - memory.shared) / 2**20, process.num_fds(), process.num_threads())
                    if usage.mib and (role := role_of(process)):
                        self.samples[role, host.name, process].append(usage)

    def check(self, must_judge_every_role):
        """Prints the figures of each role's longest life, and of any process that has grown."""
        grown, judged = [], set()
        for (role, host, _), samples in sorted(self.samples.items(), key=lambda item: -len(item[1])):
            if len(samples) < FEWEST_SAMPLES:
                break
            fifth = len(samples) // 5  # the first is the warm-up
            early, late = typical(samples[fifth : 2 * fifth]), typical(samples[-fifth:])
            has_grown = any(after - before > slack for before, after, slack in zip(early, late, SLACK, strict=True))
            figures = (
                f"{role} on {host}, {len(samples)} samples: {early.mib:.1f} -> {late.mib:.1f} MiB, "
                f"{early.files} -> {late.files} open files, {early.threads} -> {late.threads} threads"
            )
            if has_grown or role not in judged:
                print(f"  {figures}")
            grown += [figures] * has_grown
            judged.add(role)
        if unjudged := sorted(ROLES - judged):
            print(f"  too few samples to judge: {', '.join(unjudged)}")
        assert not grown, f"not flat: {'; '.join(grown)}"
        assert not (unjudged and must_judge_every_role), f"none lived long enough: {', '.join(unjudged)}"


def typical(samples):
    """Files and threads come and go with each save, but a leak raises even the lowest count."""
    mib, files, threads = zip(*samples, strict=True)
    return Usage(statistics.median(mib), min(files), min(threads))


def assert_no_orphan(job, seconds=20):
    """Call it between faults, since a killed host takes its orphans with it. One that is still exiting has time."""
    for host, started in commands_by_host(job).items():
        deadline = time.monotonic() + seconds
        while orphans := set(host.processes()) - set(tree_of(started)):
            assert time.monotonic() < deadline, f"orphans on {host.name}: {[each.cmdline() for each in orphans]}"
            time.sleep(0.01)


def assert_one_loss_repeats_no_commit(job):
    """A snapshot has two copies, so only two losses between its commit and a restore may send the run back past it."""
    commits, is_rolling_back = [(0.0, 0)] * 2, False
    for line in job.journal:
        if line["event"] == "bad_numbers":
            is_rolling_back = True
        elif line["event"] == "committed":
            commits.append((line["time"], line["input"]["step"]))
        elif line["event"] == "resumed" and is_rolling_back:
            commits = [commit for commit in commits if commit[1] <= line["input"]["step"]]
            is_rolling_back = False
        elif line["event"] == "resumed" and line["input"]["step"] < commits[-1][1]:
            losses = sum(commits[-2][0] < at < line["time"] for at in job.losses)
            assert losses >= 2, f"step {commits[-1][1]} was committed, and lost after {losses} losses"
            commits.append((commits[-2][0], line["input"]["step"]))


def assert_journal_verifies(run_dir):
    """Gives the number of decisions."""
    words = [sys.executable, "-m", "elastic_fsm", "report", run_dir, "--verify", "--json"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, f"the journal does not verify: {done.stderr}"
    return json.loads(done.stdout)["verified"]


def results_in(folder):
    return [json.loads((folder / f"result-{rank}.json").read_text()) for rank in range(SIZE)]


def assert_same_as_unbroken(broken, unbroken):
    """Gives the number of steps."""
    steps = results_in(broken)[0]["step"]
    unbroken.mkdir()
    flags = "--slices", SIZE
    Supervised(unbroken, "fail_fast", flags, script=SCRIPT, environment=JOB_ENVIRONMENT, steps=steps).ends_with(0)
    assert results_in(broken) == results_in(unbroken), "the result differs from the unbroken run's"
    return steps
