"""What Ray itself tells a job, on a real head and nodes."""

import contextlib
import importlib.util
import json
import shutil
import signal
import subprocess
import sys

import pytest
from ray_nodes import Nodes
from supervision import ENVIRONMENT, TRAIN, Supervised, records, result_of, write_policy
from support import journal, wait_until

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed"),
]

NO_SAVES = {"snapshot": {"every": "1h"}, "checkpoint": {"every": "1h"}}

# What `ray job submit` does, by its source: it uploads the folder, and runs the entry point in an actor that has
# that environment, with the job's configuration in a variable. The command itself needs Ray's dashboard.
SUBMIT = """
import json, os, subprocess, sys, ray
ray.init(sys.argv[1], runtime_env={"working_dir": sys.argv[2]})

@ray.remote(num_cpus=0)
def run(command):
    job = {"runtime_env": dict(ray.get_runtime_context().runtime_env), "metadata": {}}
    return subprocess.run(command, env=os.environ | {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(job)}).returncode

sys.exit(ray.get(run.remote(sys.argv[3:])))
"""


@pytest.fixture(scope="module")
def nodes():
    with contextlib.closing(Nodes(["a", "b"])) as cluster:
        yield cluster


def start(nodes, folder, slices):
    flags = "--ray", nodes.address, "--slices", slices
    job = Supervised(folder, write_policy(folder, **NO_SAVES), flags, steps=None, pause=0.05)
    job.until(lambda: len(records(folder, "steps")) > 5 * slices)
    return job


def steps_begun(folder):
    return [line["step"] for line in records(folder, "steps") if line["rank"] == 0]


def test_a_submitted_job_runs_in_the_folder_that_ray_has_sent(nodes, tmp_path):
    """D6"""
    (project := tmp_path / "project").mkdir()
    shutil.copy(TRAIN, project / "job.py")
    flags = ["--ray", nodes.address, "--policy", "pause_resume", "--slices", "2", "--run-dir", tmp_path / "run"]
    flags += ["--devices-per-slice", "2"]
    command = [sys.executable, "-m", "elastic_fsm", "run", *flags, "job.py", tmp_path, json.dumps({"steps": 3})]
    subprocess.run([sys.executable, "-c", SUBMIT, nodes.address, project, *command], env=ENVIRONMENT, check=True)
    assert (result_of(tmp_path)["step"], journal(tmp_path / "run")[-1]["outcome"]) == (3, "completed")


def test_a_node_that_ray_drains_is_left_with_no_step_or_retry_lost(nodes, tmp_path):
    """D1"""
    with start(nodes, tmp_path, slices=1) as job:
        nodes.drain("a")
        job.until(lambda: len(job.attempts()) == 2)
        (tmp_path / "finish").touch()
        job.ends_with(0)
    assert "heed-notice" in job.rows and job.charges == 0
    assert steps_begun(tmp_path) == list(range(result_of(tmp_path)["step"]))
    assert job.output.count("slice 0 is node") == 2


def test_the_agents_save_the_snapshot_of_a_supervisor_that_is_killed(nodes, tmp_path):
    flags = "--ray", nodes.address, "--slices", 1
    with Supervised(tmp_path, write_policy(tmp_path), flags, faults=[[1, 7, 0, "sleep_in_the_step"]]) as job:
        job.until(lambda: 7 in steps_begun(tmp_path))
        job.process.send_signal(signal.SIGKILL)
        wait_until(lambda: (job.run_dir / "checkpoints/5").exists() and nodes.are_clean())


def test_the_job_saves_when_the_head_stops_answering(nodes, tmp_path):
    """D3. It is the last test, since no head is left after it."""
    with start(nodes, tmp_path, slices=1) as job:
        nodes.kill_head()
        job.until(lambda: "go-again" in job.rows)
        assert "the cluster's head does not answer" in job.output
        assert (job.charges, job.journal[-1]["budget"]["stored_step"]) == (0, len(steps_begun(tmp_path)))
