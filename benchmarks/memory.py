"""Memory with 128 MiB of sharded state a worker, at 2 workers and at 8, each on a host of its own and all on one.

Each job takes snapshots and a checkpoint, loses a worker, shrinks by a slice, and is started again from disk.
"""

import collections
import contextlib
import os
import signal
import threading
from pathlib import Path

import common
import psutil
from state_jobs import JOB, MIB, Supervised, SupervisedOnHosts, add_host, await_events, records, scratch, write_policy

SHARE_MIB = 128


def fields(pid, name):
    lines = Path(f"/proc/{pid}/{name}").read_text().splitlines()
    return {words[0]: int(words[1]) * 1024 for words in map(str.split, lines) if words[-1] == "kB"}


def role_of(process, supervisor):
    if process.pid == supervisor:
        return "supervisor"
    words = process.cmdline()
    if "fork_server" not in str(words):
        return "agent"
    if process.parent().cmdline() != words:
        return "fork server"
    return "checkpoint writer" if "checkpoint_writer" in str(words) else "worker"


def snapshot_files(pid):
    """From each file's inode to the memory that it holds."""
    links = [link for link in Path(f"/proc/{pid}/fd").iterdir() if "memfd:elastic-fsm" in os.path.realpath(link)]
    return {link.stat().st_ino: link.stat().st_blocks * 512 for link in links}


class Sampler(threading.Thread):
    """Keeps each role's highest peak, and for each number of workers the most that one cost beyond its live arrays.

    A worker's cost is its part of everything on its host: the processes' private memory, and the snapshots.
    """

    def __init__(self, folder, state_bytes):
        super().__init__(daemon=True)
        self.folder, self.state_bytes = folder, state_bytes
        self.job, self.stopped = None, threading.Event()
        self.peaks, self.costs = collections.Counter(), collections.Counter()

    def run(self):
        while not self.stopped.wait(0.02):
            if self.job:
                with contextlib.suppress(psutil.Error):
                    self._sample(psutil.Process(self.job.process.pid))

    def _sample(self, supervisor):
        has_stepped = {line["pid"] for line in records(self.folder, "stalls")}
        private, shared, workers = collections.Counter(), collections.defaultdict(dict), collections.defaultdict(set)
        for process in [supervisor, *supervisor.children(recursive=True)]:
            with contextlib.suppress(OSError, KeyError, psutil.Error):
                role, host = role_of(process, supervisor.pid), process.environ().get("TEST_HOST")
                self.peaks[role] = max(self.peaks[role], fields(process.pid, "status")["VmHWM:"])
                private[host] += fields(process.pid, "smaps_rollup")["Pss_Anon:"]
                shared[host] |= snapshot_files(process.pid)
                if role == "worker":
                    workers[host].add(process.pid)
        # A CPU device cannot donate a restored array, so in the first step the input and the output are both live.
        in_first_step = {line["pid"] for line in records(self.folder, "starts")} - has_stepped
        size = len(next((line["slices"] for line in reversed(self.job.journal) if line["slices"]), ()))
        if size == sum(map(len, workers.values())):
            for host, pids in workers.items():
                live = self.state_bytes / size * (len(pids) + len(pids & in_first_step))
                cost = (private[host] + sum(shared[host].values()) - live) / len(pids)
                self.costs[size] = max(self.costs[size], cost)


def measure(workers, kind):
    with scratch() as folder:
        sampler = Sampler(folder, SHARE_MIB * MIB * workers)
        sampler.start()
        for number in range(workers):
            add_host(folder, f"h{number}")
        changes = {"snapshot": {"every": "2 steps"}, "checkpoint": {"every": "30 steps"}, "slices": {"lease": "60s"}}
        policy = write_policy(folder, "replica_resize", **changes)
        options = JOB | {"mib": SHARE_MIB * workers, "rows": 56, "pause": 0.1, "probe": workers}
        with kind(folder, policy, ("--slices", workers), **options) as job:
            sampler.job = job
            await_events(job, "stored")
            await_events(job, "committed", 2)
            for shrinks in (False, True):
                if shrinks:
                    (folder / "down-1").touch()
                else:
                    psutil.Process(records(folder, "starts")[-1]["pid"]).kill()
                await_events(job, "stepped")
                await_events(job, "committed", 3)
            job.process.send_signal(signal.SIGTERM)
            job.ends_with(143)
        (folder / "down-1").unlink()
        with kind(folder, policy, ("--slices", workers), **options) as job:
            sampler.job = job
            await_events(job, "committed", 3)
            sampler.stopped.set()
            sampler.join()
        sizes = [line["workers"] for line in records(folder, "starts") if line["rank"] == 0]
        assert sizes == [workers, workers, workers - 1, workers], sizes
    return sampler


def compare(name, kind):
    few, many = measure(2, kind), measure(8, kind)
    for role, peak in many.peaks.items():
        line = f"{name}: {role} peaks at {few.peaks[role] / MIB:.0f} MiB with 2 workers, and {peak / MIB:.0f} with 8"
        common.report(f"{line} (target 1.25 x)", peak <= 1.25 * few.peaks[role])
    for workers, sampler in ((2, few), (8, many)):
        for size in (workers, workers - 1):
            share = SHARE_MIB * workers / size
            cost, limit = sampler.costs[size] / MIB, 4 * share + 256
            line = f"{name}: on {size} of {workers}, each worker costs {cost:.0f} MiB beyond its share of {share:.0f}"
            common.report(f"{line} (target {limit:.0f})", 0 < cost <= limit)


if __name__ == "__main__":
    compare("hosts", SupervisedOnHosts)
    compare("one host", Supervised)
    common.finish()
