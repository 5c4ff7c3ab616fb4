"""Exported job files, checked against fake schedulers. `test_slurm.py` submits them to a real Slurm."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from commands import command
from fake_schedulers import run_batch_script

from elastic_fsm.task.arguments import read_task

# Arguments that a shell, Slurm, Kubernetes or YAML would change if they were not quoted.
AWKWARD_ARGUMENTS = [
    *("a b", "it's", '"', "\\", "$(touch oops)", "`touch oops`", "$HOME", "$(ELASTIC_FSM_JOB)", "$$", "$$(A)", "%j"),
    *("", "*", "{a}", "--", "--help", "--policy", "a\n#SBATCH --hold\r\n", "\x1b[0m", "é\u2028😀"),
    *("y", "no", "null", "~", "1e3", "010", "12:00:00", "2026-01-01", "a: b", "#", "- a", "&a", "---"),
]
CUSTOM_EXIT_CODES = {"exit_codes": {"preempted": 75, "restart": 76}}
SCHEDULER_VARIABLES = {"ELASTIC_FSM_JOB": "7", "ELASTIC_FSM_RESTARTS": "0", "ELASTIC_FSM_COORDINATOR": "127.0.0.1:1"}


@pytest.fixture(autouse=True)
def _work_in_a_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(kind, policy="pause_resume", *words, slices=2, run_dir="run", code=0):
    """Runs `elastic-fsm export`. `policy` is a bundled name, or a dict of changes to `pause_resume`."""
    if isinstance(policy, dict):
        Path("policy.yaml").write_text(json.dumps({"version": 1, "extends": "pause_resume"} | policy))
        policy = "policy.yaml"
    flags = ["--policy", policy, "--slices", slices, "--run-dir", run_dir, *["--image", "train:1"] * (kind == "jobset")]
    return command("export", kind, *flags, *(words or ["train.py"]), code=code)


def test_settings_that_the_scheduler_cannot_honour_are_noted_in_the_header_and_on_standard_error():
    policy = {"slices": {"min": 1, "max": 2}, "timeouts": {"drain": "never"}, "preemption": {"signals": "SIGUSR1"}}
    policy["transitions"] = [{"name": "grow", "remove": True}]
    result = export("slurm", policy, "a\nb.py", slices=3)
    top = " ".join(re.match(r"(#.*\n)+", result.stdout)[0].replace("#", "").split())
    for said in ("cannot shrink", "no spares", "healing", "backoff", "(grow)", "SIGTERM is added", "never", "a b.py"):
        assert said in top
        assert said in result.stderr
    assert "--slices=2" in result.stdout


def test_there_is_no_note_about_a_setting_that_the_policy_does_not_use():
    assert not re.search("shrink|spares|transitions|SIGTERM is", export("slurm").stderr)


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        ({"slices": {"min": 3}}, "slices.min is above"),
        ({"transitions": [{"name": "complete", "remove": True}]}, "policy.yaml:"),
        ({"exit_codes": {"restart": 1}}, "from a bug"),
    ],
)
def test_a_policy_that_cannot_work_is_refused(policy, reason):
    result = export("slurm", policy, code=1)
    assert (result.stdout, reason in result.stderr) == ("", True)


def test_a_run_directory_in_a_bucket_is_refused():
    assert "--run-dir" in export("slurm", run_dir="gs://a/b", code=2).stderr


def test_slurm_accepts_an_image_and_notes_that_it_is_not_used():
    assert "--image" in export("slurm", "spot", "--image", "a:1", "train.py").stderr


def test_the_packed_policy_has_a_line_for_each_section():
    assert re.search('^ +"retries": {"max": 2,', export("slurm", {"retries": {"max": 2}}).stdout, re.MULTILINE)


# Slurm


def test_the_directives_agree_with_the_policy():
    def directives(*arguments):
        return set(re.findall("^#SBATCH --(.*)", export("slurm", *arguments).stdout, re.MULTILINE))

    wanted = {"nodes=6", "ntasks=6", "time=12:00:00", "signal=TERM@30", "requeue"}
    assert wanted < directives("batch_job", "--workers-per-slice", "3", "train.py")
    policy = {"preemption": {"signals": "SIGUSR1", "grace": "2m"}, "timeouts": {"job": "1m"}}
    assert {"signal=USR1@120", "time=0:06:00"} < directives(policy)
    assert not [line for line in directives("spot") if line.startswith("time")]


@pytest.mark.parametrize("arguments", [[*AWKWARD_ARGUMENTS, "\udcff"], [*AWKWARD_ARGUMENTS, ":"]])
def test_the_batch_script_passes_arguments_unchanged(arguments, monkeypatch):
    Path("bin").mkdir()
    python = Path.cwd() / "bin/a python's $path"
    python.write_text('#!/bin/bash\nprintf "%s\\0" "$@" >words')  # the job runs in the directory of the export
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    run_dir = "-a %j\n'$(touch oops)'"
    script = export("slurm", "spot", "--", "-%x\n.py", *arguments, run_dir=run_dir).stdout
    assert "\r" not in script
    assert run_batch_script(script) == (0, False)
    assert b":" not in Path("srun-arguments").read_bytes().split(b"\0")
    task = read_task(os.fsdecode(Path("words").read_bytes()).split("\0")[3:-1], SCHEDULER_VARIABLES)
    assert (task.command, task.run_dir) == (["-%x\n.py", *arguments], Path.cwd() / run_dir)
    assert not Path("oops").exists()


@pytest.mark.parametrize(
    ("policy", "requeued", "ended"),
    [("batch_job", [42, 134, 137, 143], [0, 1, 2, 130, 253]), (CUSTOM_EXIT_CODES, [75, 76], [42])],
)
def test_the_batch_script_requeues_by_exit_code(policy, requeued, ended):
    script = export("slurm", policy).stdout
    for code in (*requeued, *ended):
        assert run_batch_script(script, f"exit {code}") == (code, code in requeued)


def test_a_bug_is_not_requeued_when_another_tasks_exit_code_hides_it():
    script = export("slurm", "batch_job").stdout
    assert run_batch_script(script, "mkdir -p run/starts/7; touch run/starts/7/failed; exit 143") == (1, False)


def test_the_failure_of_an_earlier_job_with_the_same_id_is_ignored():
    Path("run/starts/7").mkdir(parents=True)
    Path("run/starts/7/failed").touch()
    assert run_batch_script(export("slurm", "batch_job").stdout, "exit 143") == (143, True)


def test_a_job_that_slurm_shows_as_ending_is_not_requeued():
    assert run_batch_script(export("slurm", "batch_job").stdout, "exit 143", FAKE_JOB_STATE="COMPLETING") == (
        143,
        False,
    )


def test_a_job_whose_batch_script_got_sigterm_is_not_requeued():
    assert run_batch_script(export("slurm", "batch_job").stdout, "kill $PPID; exit 143") == (143, False)


def test_the_batch_script_limits_the_retries_of_tasks_that_never_start():
    assert run_batch_script(export("slurm", "batch_job").stdout, "exit 137", SLURM_RESTART_COUNT="3") == (1, False)


def test_the_batch_script_leaves_the_retry_limit_to_tasks_that_did_start():
    script = export("slurm", "batch_job").stdout
    assert run_batch_script(script, "mkdir -p run/starts/7/3; exit 137", SLURM_RESTART_COUNT="3") == (137, True)


def test_a_preempted_job_is_requeued_past_the_retry_limit():
    assert run_batch_script(export("slurm", "batch_job").stdout, "exit 143", SLURM_RESTART_COUNT="300") == (143, True)
