"""Files that the released version wrote or read still work. `data/released/README.md` says how they were made.

These tests use only public interfaces, so that they need no change when the internals do.
"""

import json
import os
import runpy
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml
from click.testing import CliRunner
from fake_schedulers import pod_command, run_batch_script

from elastic_fsm import load_policy, start_healer
from elastic_fsm.cli import main
from elastic_fsm.testing import Loss, assert_recovers

SAMPLES = Path(__file__).parent / "data/released"
ORIGINAL_DIRECTORY = "/tmp/job"
STORED_STEP = 8


@pytest.fixture(autouse=True)
def _work_on_a_copy(tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def output_of(*words, code=0):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout


def read_journal(run_dir="run"):
    return [json.loads(line) for line in Path(run_dir, "journal.jsonl").read_text().splitlines()]


def rows_taken():
    return [line["row"] for line in read_journal() if "row" in line]


def assert_trained(first_step, num_steps):
    """Checks that `train.py` ran just these steps, and ended with the values of an uninterrupted run."""
    rows = np.arange(16).reshape(8, 2)
    batches = range(1, num_steps + 1)
    for batch in batches:
        rows = rows * 2 + batch
    assert json.loads(Path("result.json").read_text()) == {
        "rows": rows.tolist(),
        "columns": (np.arange(16).reshape(2, 8) + sum(batches)).tolist(),
        "replicated": [num_steps, num_steps],
        "key": [0, 7],
        "count": num_steps,
        "steps_run": list(range(first_step, num_steps)),
    }


# The checkpoint and the journal of a supervised run


def resume_in_this_process(monkeypatch):
    Path("supervised_run").rename("run")
    monkeypatch.setattr(sys, "argv", ["train.py", "11"])
    runpy.run_path("train.py", run_name="__main__")


def test_the_checkpoint_is_resumed_in_one_process(monkeypatch):
    resume_in_this_process(monkeypatch)
    assert_trained(STORED_STEP, 11)


@pytest.mark.long
def test_the_checkpoint_is_resumed_under_a_supervisor():
    Path("supervised_run").rename("run")
    flags = ["--policy", "policy.yaml", "--slices", "2", "--devices-per-slice", "2", "--run-dir", "run"]
    subprocess.run([sys.executable, "-m", "elastic_fsm", "run", *flags, "train.py", "11"], check=True, timeout=240)
    assert_trained(STORED_STEP, 11)
    output_of("report", "run", "--verify")


def test_a_resumed_run_continues_the_journal_and_its_retry_count(monkeypatch):
    released = read_journal("supervised_run")
    resume_in_this_process(monkeypatch)
    assert read_journal()[: len(released)] == released
    report = json.loads(output_of("report", "run", "--verify", "--json"))
    assert (report["step"], report["attempts"], report["retries"]) == (11, 3, 1)


def test_the_journal_is_reported_with_its_incident():
    report = json.loads(output_of("report", "supervised_run", "--json"))
    assert (report["outcome"], report["stored_step"], report["attempts"]) == ("completed", STORED_STEP, 2)
    assert [(each["event"], each["step"], each["lost_steps"]) for each in report["incidents"]] == [("slice_down", 6, 2)]
    assert "killed by SIGKILL" in output_of("report", "supervised_run")


def test_replaying_the_journal_gives_the_same_decisions():
    assert json.loads(output_of("report", "supervised_run", "--verify", "--json"))["verified"] == 8


# Policies


def test_a_policy_with_its_own_table_gains_no_rows():
    written = yaml.safe_load(Path("own_table.yaml").read_text())["transitions"]
    assert [row.name for row in load_policy("own_table.yaml").transitions] == [row["name"] for row in written]


@pytest.mark.parametrize(
    ("policy", "released_findings"),
    [
        ("own_table.yaml", [("short-wait", "warning", 5, 18), ("never-grows", "warning", 14, 5)]),
        ("endless_retry.yaml", [("endless-retry", "error", 5, 5)]),
    ],
)
def test_a_policy_lints_with_the_same_findings(policy, released_findings):
    findings = json.loads(output_of("lint", "--format", "json", policy, code=1))
    assert [(each["rule"], each["level"], each["line"], each["column"]) for each in findings] == released_findings


def test_a_policy_with_its_own_table_recovers_from_a_loss_by_its_own_rows():
    assert_recovers(
        lambda state, ctx: state * 2 + ctx.step,
        "own_table.yaml",
        [Loss(step=3, slice=1, down_for="ever")],
        init_fn=lambda ctx: jax.numpy.arange(4),
        num_steps=6,
        slices=2,
        run_dir="run",
    )
    attempt = ["my-start", "my-run"]
    assert rows_taken() == [*attempt, "my-retry", "my-go-again", *attempt, "my-finish", "my-complete"]


def test_the_counterexample_still_shows_its_fault():
    assert "endless-retry" in output_of("replay", "counterexample.json")


# The healer


def test_a_new_healer_resumes_the_cells_in_the_state_file():
    suspended = {"actor-1", "rollout-0"}
    resumed = set()
    all_resumed = threading.Event()

    def resume(name):
        resumed.add(name)
        if resumed >= suspended:
            all_resumed.set()

    def list_cells():
        return {"actor-0": True} | {name: True if name in resumed else None for name in suspended}

    Path("healer.yaml").write_text("{version: 1, extends: heal_cells, healing: {resume_delay: 0s}}")
    functions = {"list_cells": list_cells, "suspend": lambda name: None, "resume": resume}
    with start_healer("healer.yaml", state_file="healer_state.json", **functions):
        assert all_resumed.wait(60)
    assert resumed == suspended


# Exported job files


def read_job_file(name):
    """Returns a job file, edited to run here. Deletes the policies, so that only its packed copy can be used."""
    for policy in ("policy.yaml", "own_table.yaml"):
        Path(policy).unlink()
    text = Path(name).read_text()
    return text.replace(ORIGINAL_DIRECTORY, str(Path.cwd())).replace("/opt/bin/python", sys.executable)


def test_the_slurm_job_runs_with_its_packed_policy():
    assert run_batch_script(read_job_file("slurm_job.sh")) == (0, False)
    assert_trained(0, 3)
    assert read_journal()[0]["policy"]["retries"]["max"] == 7


@pytest.mark.long
def test_the_jobsets_pod_runs_with_its_packed_policy():
    arguments, environment = pod_command(yaml.safe_load(read_job_file("jobset.yaml")))
    subprocess.run([sys.executable, *arguments], env=os.environ | environment, check=True, timeout=240)
    assert_trained(0, 3)
    assert rows_taken() == ["my-start", "my-run", "my-finish", "my-complete"]
