"""What the benchmarks of recovery share: starting a job, killing a part of it, and timing its way back."""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import common  # noqa: F401 (it must come before JAX)
import psutil

TRANSFORMER = Path(__file__).with_name("transformer_job.py")
RANKS, KILLS = 3, 5
ENVIRONMENT = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
ELASTIC_FSM = [sys.executable, "-m", "elastic_fsm"]
EVERY_SECOND = {"snapshot": {"every": "1s"}}
MODES = {"ours": "with elastic_fsm.jit", "jax-jit": "with jax.jit"}  # an argument of each training script

_PATIENCE_SECONDS = 600


class Step(NamedTuple):
    """A line of FOLDER/steps, which each rank of a training script appends for every finished step."""

    time: float
    pid: int
    rank: int
    number: int

    @classmethod
    def parse(cls, line):
        when, *numbers = line.split()
        return cls(float(when), *map(int, numbers))


class Recovery(NamedTuple):
    """The times of a kill, of the first finished step on all ranks, and of the first commit of new progress."""

    killed: float
    stepped: float
    committed: float | None = None


class GrowingFile:
    """Parses each line only once, so that polling takes little from the job that is being timed."""

    def __init__(self, path, parse):
        self._path, self._parse = path, parse
        self._offset, self._lines = 0, []

    def read(self):
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            whole = [line for line in file if line.endswith(b"\n")]
            self._offset += sum(map(len, whole))
            self._lines += map(self._parse, whole)
        return self._lines


class Job:
    """Starts a job's commands, follows its steps, and ends all its processes. Its saves are Orbax checkpoints."""

    def __init__(self, folder, ranks=RANKS):
        folder.mkdir()
        self.folder, self.ranks = folder, ranks
        self.steps = GrowingFile(folder / "steps", Step.parse).read
        self.journal = GrowingFile(folder / "run/journal.jsonl", json.loads).read
        self._roots = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        processes = self.send(signal.SIGKILL)
        self._roots.clear()
        self.wait(lambda: all(map(_has_exited, processes)))  # the next job needs their cores, or their GPU

    def start(self, words, environment=None):
        with (self.folder / "log").open("a") as log:
            root = psutil.Popen(list(map(str, words)), env=ENVIRONMENT | (environment or {}), stdout=log, stderr=log)
        self._roots.append(root)
        return root

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def wait(self, condition):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (result := condition()):
            if time.monotonic() > deadline or any(root.poll() is not None for root in self._roots):
                raise RuntimeError(f"the job has ended or is stuck:\n{self.log()[-5000:]}")
            time.sleep(0.05)
        return result

    def wait_for_success(self):
        """For a job of one command that ends by itself."""
        [root] = self._roots
        with contextlib.suppress(psutil.TimeoutExpired):
            root.wait(_PATIENCE_SECONDS)
        if root.returncode != 0:
            raise RuntimeError(f"the job has failed or is stuck:\n{self.log()[-5000:]}")

    def send(self, number):
        processes = [process for root in self._roots for process in _process_tree(root)]
        _send(processes, number)
        return processes

    def newest_save(self):
        names = (path.name for path in self.folder.glob("checkpoints/*"))
        return max(map(int, filter(str.isdecimal, names)), default=0)

    def wait_for_save(self):
        """Waits for new saved progress, and returns its step."""
        before = self.newest_save()
        self.wait(lambda: self.newest_save() > before)
        return self.newest_save()

    def worker_pid(self, rank):
        return next(step.pid for step in reversed(self.steps()) if step.rank == rank)

    def kill(self, rank):
        """Returns the time of the kill."""
        pid, killed = self.worker_pid(rank), time.time()
        os.kill(pid, signal.SIGKILL)
        return killed

    def first_steps(self, earlier):
        """Each rank's first step in a process that took none of the `earlier` steps, once every rank has one."""
        old = {(step.rank, step.pid) for step in earlier}

        def found():
            later = reversed(self.steps()[len(earlier) :])
            by_rank = {step.rank: step for step in later if (step.rank, step.pid) not in old}
            return len(by_rank) == self.ranks and list(by_rank.values())

        return self.wait(found)

    def recover(self, rank):
        """Kills a rank once there is new saved progress."""
        saved = self.wait_for_save()
        earlier = self.steps().copy()
        killed = self.kill(rank)
        firsts = self.first_steps(earlier)
        restored = min(step.number for step in firsts)
        assert restored >= saved, f"step {saved} was saved, but step {restored} was restored"
        return Recovery(killed, max(step.time for step in firsts), self._wait_for_commit(restored))

    def recoveries(self, kills=KILLS):
        """Kills each rank in turn."""
        self.wait_for_save()
        return [self.recover(number % self.ranks) for number in range(kills)]

    def _wait_for_commit(self, restored):
        return None


class Supervised(Job):
    """`elastic-fsm run SCRIPT FOLDER ARGUMENTS`, under `pause_resume` with these settings. Its saves are commits."""

    def __init__(self, folder, script, *arguments, settings=None, flags=(), ranks=RANKS, environment=None):
        super().__init__(folder, ranks)
        (policy := folder / "policy.yaml").write_text(json.dumps({"version": 1} | (settings or {})))
        options = [*flags, "--policy", policy, "--slices", ranks, "--run-dir", folder / "run"]
        self.start([*ELASTIC_FSM, "run", *options, script, folder, *arguments], environment)

    def commits(self):
        """The journal's lines for them."""
        return [line for line in self.journal() if line["input"]["type"] == "committed"]

    def newest_save(self):
        return self.journal()[-1]["budget"]["best_step"] if self.journal() else 0

    def _wait_for_commit(self, restored):
        return self.wait(lambda: [line["time"] for line in self.commits() if line["input"]["step"] > restored])[0]


class OnHosts(Supervised):
    """`run --listen`, with an agent for each slice and one spare. A kill takes the worker's whole host."""

    def __init__(self, folder, script, *arguments, settings=None):
        with socket.create_server(("127.0.0.1", 0)) as server:
            self._address = f"127.0.0.1:{server.getsockname()[1]}"
        # A killed agent cannot delete its temporary files.
        self._variables = {"ELASTIC_FSM_TOKEN": secrets.token_hex(16), "TMPDIR": str(folder)}
        flags = ["--listen", self._address]
        super().__init__(folder, script, *arguments, settings=settings, flags=flags, environment=self._variables)
        self._names = (f"host-{number}" for number in itertools.count())
        for _ in range(self.ranks):
            self._start_agent(next(self._names))

    def recover(self, rank):
        self._add_spare()
        return super().recover(rank)

    def kill(self, rank):
        ancestors = psutil.Process(self.worker_pid(rank)).parents()
        [agent] = [root for root in self._roots if root in ancestors]
        self._roots.remove(agent)
        processes, killed = _process_tree(agent), time.time()
        _send(processes, signal.SIGKILL)
        return killed

    def _start_agent(self, name):
        return self.start([*ELASTIC_FSM, "agent", "--join", self._address, "--slice", name], self._variables)

    def _add_spare(self):
        """Returns once it has joined and gone idle, as a spare has that waits for hours."""
        agent = self._start_agent(name := next(self._names))
        self.wait(lambda: f"the slice named {name} stands by" in self.log())
        while True:
            before = _processor_seconds(agent)
            self.wait_for_save()
            if _processor_seconds(agent) - before < 0.05:
                return


def compile_cache(folder):
    """The variables that have JAX keep every compiled program under `folder`."""
    return {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}


def find_torchrun():
    return os.environ.get("TORCHRUN") or shutil.which("torchrun") or sys.exit("install torch, or set TORCHRUN")


def torchrun(folder, save_every=20):
    """The transformer in plain JAX with Orbax checkpoints, under a torchrun that is tuned for quick restarts."""
    tuning = ["--monitor-interval", "0.01", "--max-restarts", "100", "--local-addr", "127.0.0.1"]
    script = ["--no-python", sys.executable, TRANSFORMER, folder, "orbax", save_every]
    words = [find_torchrun(), "--nproc-per-node", RANKS, *tuning, *script]
    job = Job(folder)
    job.start(words, {"JAX_ENABLE_PREEMPTION_SERVICE": "0"} | compile_cache(folder))
    return job


def bare(folder, port):
    """The transformer in plain JAX, with no launcher and no saves."""
    job = Job(folder)
    for rank in range(RANKS):
        variables = {"RANK": str(rank), "WORLD_SIZE": str(RANKS), "MASTER_PORT": str(port)}
        job.start([sys.executable, TRANSFORMER, folder, "bare"], variables)
    return job


def isolate_network():
    """Runs this program again where there is only loopback, since torchrun listens on every interface."""
    if any(name != "lo" and link.isup for name, link in psutil.net_if_stats().items()):
        isolated = Path(__file__).parents[1] / "tests/isolated.sh"
        environment = os.environ | {"ELASTIC_FSM_ISOLATED": ""}
        sys.exit(subprocess.run([isolated, sys.executable, *sys.argv], env=environment).returncode)


def median_seconds(recoveries, until="stepped"):
    return statistics.median(getattr(each, until) - each.killed for each in recoveries)


def describe(recoveries, until="stepped"):
    seconds = [getattr(each, until) - each.killed for each in recoveries]
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def show_phases(job, recoveries):
    """Prints where a supervised job's recoveries spent their time, by the transitions in its journal."""

    def phases(recovery):
        later = [line for line in job.journal() if line["time"] > recovery.killed]
        states = "DRAINING", "WAITING_FOR_SLICES", "RESUMING", "RUNNING"
        entered = [next(line["time"] for line in later if line.get("to") == state) for state in states]
        return [end - start for start, end in itertools.pairwise([recovery.killed, *entered, recovery.stepped])]

    names = "notice the death", "end the others", "heal and poll", "fork, join and restore", "load or trace, and step"
    for name, seconds in zip(names, zip(*map(phases, recoveries), strict=True), strict=True):
        print(f"       {name}: {statistics.median(seconds) * 1e3:.0f} ms", flush=True)
    if recoveries[0].committed:
        print(f"       from the kill to the first commit: {describe(recoveries, 'committed')}", flush=True)


def _process_tree(root):
    try:
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _has_exited(process):
    try:
        return not process.is_running() or (process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1)
    except psutil.NoSuchProcess:
        return True


def _processor_seconds(root):
    seconds = 0
    for process in _process_tree(root):
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])  # with those of its children that have ended
    return seconds
