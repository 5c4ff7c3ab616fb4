"""SIGKILL to the first finished step on all ranks, state restored, beside tuned torchrun; and a healthy step's cost.

Needs `torchrun` on the PATH or in $TORCHRUN, and Linux: torchrun listens on every interface, so all of this runs in
a network namespace that has only loopback. `recovery.py ours` times our side alone, with no wait between kills.
"""

import contextlib
import functools
import itertools
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
import psutil

JOB, RANKS, KILLS = Path(__file__).with_name("transformer_job.py"), 3, 5
ENVIRONMENT = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}


class Job:
    """Starts a job, follows its steps, and ends all its processes."""

    def __init__(self, folder, commands):
        self.folder, self._lines = folder, []
        folder.mkdir()
        (folder / "steps").touch()
        self._steps, log = (folder / "steps").open(), (folder / "log").open("w")
        self._roots = [psutil.Popen(words, env=ENVIRONMENT | env, stdout=log, stderr=log) for words, env in commands]

    def steps(self):
        """The time, process id, rank and step of each."""
        self._lines += [(float(line.split()[0]), *map(int, line.split()[1:])) for line in self._steps.readlines()]
        return self._lines

    def wait(self, condition):
        deadline = time.monotonic() + 300
        while not (result := condition()):
            if time.monotonic() > deadline or any(root.poll() is not None for root in self._roots):
                raise RuntimeError((self.folder / "log").read_text()[-5000:])
            time.sleep(0.05)
        return result

    def send(self, number):
        living = [root for root in self._roots if root.poll() is None]
        for process in [process for root in living for process in (root, *root.children(recursive=True))]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def close(self):
        self.send(signal.SIGKILL)


def supervised(folder, policy="pause_resume", *flags):
    options = [*flags, "--policy", policy, "--slices", str(RANKS), "--run-dir", folder / "run"]
    return Job(folder, [([sys.executable, "-m", "elastic_fsm", "run", *options, JOB, folder, "ours"], {})])


def torchrun(folder):
    tool = os.environ.get("TORCHRUN") or shutil.which("torchrun") or sys.exit("install torch, or set TORCHRUN")
    tuning = ["--monitor-interval", "0.01", "--max-restarts", "100", "--local-addr", "127.0.0.1"]
    env = {"JAX_ENABLE_PREEMPTION_SERVICE": "0", "JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}
    env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    words = [tool, "--nproc-per-node", str(RANKS), *tuning, "--no-python", sys.executable, JOB, folder, "orbax"]
    return Job(folder, [(words, env)])


def bare(folder, port):
    ranks = [{"RANK": str(rank), "WORLD_SIZE": str(RANKS), "MASTER_PORT": str(port)} for rank in range(RANKS)]
    return Job(folder, [([sys.executable, JOB, folder, "bare"], env) for env in ranks])


def journal(job):
    file = job.folder / "run/journal.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def newest_commit(job):
    return max((line["budget"]["best_step"] for line in journal(job)), default=0)


def newest_checkpoint(job):
    return max((int(path.name) for path in job.folder.glob("checkpoints/*") if path.name.isdecimal()), default=0)


def recover(job, newest_save, victim):
    """Kills a rank once there is new saved progress. Gives the time of that, and of each rank's next finished step."""
    before = newest_save(job)
    job.wait(lambda: newest_save(job) > before)
    old = {pid: rank for _, pid, rank, _ in job.steps()}
    killed = time.time()
    os.kill(next(pid for _, pid, rank, _ in reversed(job.steps()) if rank == victim), signal.SIGKILL)

    def firsts():
        found = {rank: (when, step) for when, pid, rank, step in reversed(job.steps()) if pid not in old}
        return len(found) == RANKS and found.values()

    times, steps = zip(*job.wait(firsts), strict=True)
    assert min(steps) > before, "the state was not restored"
    return killed, max(times)


def recoveries(job, newest_save):
    with contextlib.closing(job):
        return [recover(job, newest_save, victim % RANKS) for victim in range(KILLS)]


def show_phases(job, spans):
    def phases(killed, stepped):
        marks = [line["time"] for line in journal(job) if "to" in line and killed < line["time"] < stepped]
        edges = [killed, *marks, stepped]
        return [end - start for start, end in itertools.pairwise(edges)]

    names = ("notice the death", "end the others", "heal and poll", "fork, join and restore", "trace, load and step")
    for name, seconds in zip(names, zip(*(phases(*span) for span in spans), strict=True), strict=True):
        print(f"     {name}: {statistics.median(seconds) * 1e3:.0f} ms")


def describe(spans):
    seconds = [stepped - killed for killed, stepped in spans]
    return statistics.median(seconds), f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def compare_recovery(scratch):
    theirs, their_text = describe(recoveries(torchrun(scratch / "torchrun"), newest_checkpoint))
    spans = recoveries(job := supervised(scratch / "ours"), newest_commit)
    ours, our_text = describe(spans)
    line = f"recovery: {our_text}, {theirs / ours:.1f} x faster than torchrun's {their_text} (target 4, goal 10)"
    common.report(line, theirs / ours >= 4)
    show_phases(job, spans)


def seconds_a_step(job):
    """Lets a stopped job, its supervisor included, run for 20 steps."""
    start = len(job.steps())
    job.send(signal.SIGCONT)
    job.wait(lambda: len(job.steps()) > start + 23 * RANKS)
    job.send(signal.SIGSTOP)
    times = [when for when, _, rank, _ in job.steps()[start:] if rank == 0][2:]
    return (times[-1] - times[0]) / (len(times) - 1)


def compare_steps(scratch):
    starts = {"bare": functools.partial(bare, port=21000), "control": functools.partial(bare, port=22000)}
    with contextlib.ExitStack() as stack:
        jobs = {}
        for name, start in (starts | {"supervised": supervised}).items():
            job = jobs[name] = stack.enter_context(contextlib.closing(start(scratch / name)))
            job.wait(lambda job=job: len(job.steps()) > 60 * RANKS)
            job.send(signal.SIGSTOP)
        seconds = common.interleave({name: functools.partial(seconds_a_step, job) for name, job in jobs.items()}, 30)
    ours, control = (common.ratio(seconds, name, "bare") for name in ("supervised", "control"))
    length = statistics.median(seconds["bare"]) * 1e3
    common.report(f"a healthy step ({length:.0f} ms): {ours:.3f} x; control {control:.3f} (target 1.02)", ours <= 1.02)


if __name__ == "__main__":
    if any(name != "lo" and link.isup for name, link in psutil.net_if_stats().items()):
        isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        sys.exit(subprocess.run([*isolated, sys.executable, *sys.argv]).returncode)
    with tempfile.TemporaryDirectory() as name:
        if sys.argv[1:] == ["ours"]:
            (policy := Path(name) / "policy.yaml").write_text("version: 1\nsnapshot: {every: 3s}\n")
            spans = recoveries(job := supervised(Path(name) / "ours", policy), newest_commit)
            print(describe(spans)[1])
            show_phases(job, spans)
        else:
            compare_recovery(Path(name))
            compare_steps(Path(name))
    common.finish()
