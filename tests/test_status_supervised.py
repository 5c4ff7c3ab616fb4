"""`elastic-fsm status` on real supervised jobs."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
from commands import command, command_json
from supervision import Supervised, records, write_policy

pytestmark = pytest.mark.long


def status_when(job, condition):
    job.until(lambda: job.journal)
    return job.until(lambda: condition(status := command_json("status", job.run_dir)) and status)


def pids(status):
    return {worker["rank"]: worker["pid"] for worker in status["workers"]}


def stepping_pids(job, attempt):
    return {line["rank"]: line["pid"] for line in records(job.folder, "steps") if line["attempt"] == attempt}


def watch(job, *flags):
    words = [sys.executable, "-m", "elastic_fsm", "status", job.run_dir, "--watch", *flags]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_status_follows_a_job_through_the_loss_of_a_worker(tmp_path):
    policy = write_policy(tmp_path, slices={"min": 2, "max": 2}, healing={"resume_delay": "1h"})
    with Supervised(tmp_path, policy, steps=None, pause=0.02) as job:
        first = status_when(job, lambda status: status["snapshot"] and status["step_seconds"])
        assert (first["state"], first["active_slices"], first["pid"]) == ("RUNNING", [0, 1], job.process.pid)
        assert [row["health"] for row in first["slices"]] == ["active", "active", "spare"]
        assert {worker["host"] for worker in first["workers"]} == {socket.gethostname()}
        assert pids(first) == stepping_pids(job, 1)

        watcher = watch(job, "--json")
        os.kill(pids(first)[1], signal.SIGKILL)
        job.until(lambda: job.rows.count("run") == 2)
        second = command_json("status", job.run_dir)
        assert [(worker["rank"], worker["slice"]) for worker in second["workers"]] == [(0, 0), (1, 2)]
        assert [row["health"] for row in second["slices"]] == ["active", "healing", "active"]
        job.until(lambda: job.has_committed(2))
        assert pids(second) == stepping_pids(job, 2)
        assert f" {pids(second)[1]} " in command("status", job.run_dir).stdout

        assert json.loads(watcher.stdout.readline())["live"]
        (tmp_path / "finish").touch()
        job.ends_with(0)
        last = json.loads(watcher.communicate()[0].splitlines()[-1])
    assert (watcher.returncode, last["outcome"], last["workers"]) == (0, "completed", [])
    assert last["step"] == last["checkpoint"]["step"] == job.journal[-1]["step"]


def test_a_killed_supervisors_workers_are_not_shown(tmp_path):
    with Supervised(tmp_path, write_policy(tmp_path), ("--slices", "1"), steps=None, pause=0.02) as job:
        status_when(job, lambda status: status["state"] == "RUNNING" and status["workers"])
        watcher = watch(job)
        assert watcher.stdout.readline().startswith(f"{job.run_dir}: RUNNING at step ")
        watcher.send_signal(signal.SIGINT)
        assert (watcher.communicate()[1], watcher.returncode) == ("", 0)

        job.process.kill()
        job.process.wait()
        status = command_json("status", job.run_dir)
    assert (status["outcome"], status["active_slices"], status["workers"]) == ("crashed", [], [])
