"""Runs `jobs/train.py` in real processes, and reads what it leaves."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import psutil
import yaml
from support import journal, wait_until

TRAIN = Path(__file__).parent / "jobs/train.py"
_cache = tempfile.TemporaryDirectory()  # saves each test its compilations
ENVIRONMENT = os.environ | {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "2",
    "JAX_COMPILATION_CACHE_DIR": _cache.name,
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}


def write_policy(folder, name="pause_resume", **changes):
    quick = {"snapshot": {"every": "5 steps"}, "retries": {"backoff": {"initial": "10ms", "max": "50ms"}}}
    file = folder / "policy.yaml"
    file.write_text(yaml.safe_dump({"version": 1, "extends": name, **quick, **changes}))
    return file


@contextlib.contextmanager
def reserved_port():
    """A port that the system gives to nobody else meanwhile. JAX can still listen on it, since this does not."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def shell_environment():
    """With `elastic-fsm` on the path."""
    return ENVIRONMENT | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def shell(folder, commands):
    words = ["bash", "-e", "-o", "pipefail", "-c", commands]
    done = subprocess.run(words, cwd=folder, env=shell_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def records(folder, name):
    file = folder / f"{name}.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def result_of(folder):
    """What every rank ended with."""
    results = [
        {key: value for key, value in line.items() if key not in ("pid", "rank")} for line in records(folder, "result")
    ]
    assert len((folder / "left-open").read_text().split()) == len(results) > 0  # never flushed by the script
    assert all(result == results[0] for result in results)
    return results[0]


def write_script(folder, text):
    (file := folder / "job.py").write_text(textwrap.dedent(text))
    return file


class Supervised:
    """`elastic-fsm run` on a script, by default `jobs/train.py` with these options."""

    MAIN = ("-m", "elastic_fsm")

    def __init__(
        self,
        folder,
        policy,
        flags=("--slices", "3"),
        script=TRAIN,
        environment=ENVIRONMENT,
        pipe=None,
        prefix=(),
        **options,
    ):
        self.folder, self.run_dir = folder, folder / "run"
        words = ["run", "--policy", policy, "--run-dir", self.run_dir, *flags, script, folder, json.dumps(options)]
        with (folder / "output").open("w") as output:
            command = [*prefix, sys.executable, *self.MAIN, *map(str, words)]
            self.process = subprocess.Popen(
                command, env=environment | {"TEST_JOB": str(folder)}, stdout=pipe or output, stderr=pipe or output
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    @property
    def output(self):
        return (self.folder / "output").read_text()

    @property
    def journal(self):
        return journal(self.run_dir) if (self.run_dir / "journal.jsonl").exists() else []

    @property
    def rows(self):
        return [line["row"] for line in self.journal if "row" in line]

    def processes(self):
        """All that this job started, orphans too."""
        found = psutil.process_iter(["environ", "cmdline"])
        return [process for process in found if (process.info["environ"] or {}).get("TEST_JOB") == str(self.folder)]

    def helpers(self):
        """The agent, and its fork servers for workers and for checkpoint writers."""
        [agent] = psutil.Process(self.process.pid).children()
        return [agent, *sorted(agent.children(), key=lambda process: process.pid)]

    def has_committed(self, attempt):
        return any(line["event"] == "committed" and line["input"]["attempt"] == attempt for line in self.journal)

    @property
    def charges(self):
        return self.journal[-1]["budget"]["total_retries"]

    def until(self, condition):
        def holds():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, self.output
            return result

        return wait_until(holds)

    def ends_with(self, code):
        with self:
            assert self.process.wait(240) == code, self.output
            wait_until(lambda: not self.processes())
        return self

    def attempts(self):
        """Each attempt's slices, and the steps that its rank 0 began."""
        attempts = {}
        for line in records(self.folder, "steps"):
            if line["rank"] == 0:
                attempts.setdefault(line["attempt"], (line["slices"], []))[1].append(line["step"])
        return list(attempts.values())

    def repeated_no_committed_step(self):
        best = 0
        for line in self.journal:
            if line["event"] == "resumed" and line["input"]["step"] < best:
                return False
            best = line["budget"]["best_step"]
        return True


class SupervisedOnHosts(Supervised):
    """The same on the hosts that `local_hosts.add_host` has put in the folder."""

    MAIN = (str(Path(__file__).with_name("local_hosts.py")),)
