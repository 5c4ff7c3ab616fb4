"""Exported job files, checked against fake schedulers. `test_slurm.py` submits them to a real Slurm."""

import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jobset_schema
import jsonschema
import pytest
import yaml
from commands import command
from fake_schedulers import job_spec, pod_command, run_batch_script

from elastic_fsm import load_policy
from elastic_fsm.policy.bundled import bundled_policies
from elastic_fsm.task.arguments import read_task
from elastic_fsm.task.ledger import MAX_IDLE_STARTS, Ledger

JOBSET_CRD = Path(os.environ.get("JOBSET_CRD") or Path(__file__).parents[2] / "shared/data/jobset/crd.yaml").absolute()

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


def jobset(*arguments, **options):
    return yaml.load(export("jobset", *arguments, **options).stdout, yaml.CSafeLoader)


def task_of(manifest, **place):
    """Returns what `python -m elastic_fsm.task` reads from one pod's arguments and environment."""
    words, environment = pod_command(manifest, **place)
    return read_task(words[3:], environment)


# Both schedulers


@pytest.mark.parametrize("kind", ["slurm", "jobset"])
def test_settings_that_the_scheduler_cannot_honour_are_noted_in_the_header_and_on_standard_error(kind):
    policy = {"slices": {"min": 1, "max": 2}, "timeouts": {"drain": "never"}, "preemption": {"signals": "SIGUSR1"}}
    policy["transitions"] = [{"name": "grow", "remove": True}]
    result = export(kind, policy, "a\nb.py", slices=3)
    top = " ".join(re.match(r"(#.*\n)+", result.stdout)[0].replace("#", "").split())
    for said in ("cannot shrink", "no spares", "healing", "backoff", "(grow)", "SIGTERM is added", "never", "a b.py"):
        assert said in top
        assert said in result.stderr
    assert "--slices=2" in result.stdout


@pytest.mark.parametrize("kind", ["slurm", "jobset"])
def test_there_is_no_note_about_a_setting_that_the_policy_does_not_use(kind):
    assert not re.search("shrink|spares|transitions|SIGTERM is", export(kind).stderr)


@pytest.mark.parametrize("kind", ["slurm", "jobset"])
@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        ({"slices": {"min": 3}}, "slices.min is above"),
        ({"transitions": [{"name": "complete", "remove": True}]}, "policy.yaml:"),
        ({"exit_codes": {"restart": 1}}, "from a bug"),
    ],
)
def test_a_policy_that_cannot_work_is_refused(kind, policy, reason):
    result = export(kind, policy, code=1)
    assert (result.stdout, reason in result.stderr) == ("", True)


def test_a_jobset_needs_an_image():
    flags = ["--policy", "spot", "--slices", "1", "--run-dir", "/a"]
    assert "--image" in command("export", "jobset", *flags, "train.py", code=2).stderr


@pytest.mark.parametrize(
    ("flag", "value"), [("--name", "A b"), ("--name", "a" * 41), ("--claim", "a/b"), ("--run-dir", "/")]
)
def test_a_value_that_kubernetes_would_refuse_is_refused_with_its_flag(flag, value):
    assert flag in export("jobset", "spot", flag, value, "train.py", code=2).stderr


@pytest.mark.parametrize("kind", ["slurm", "jobset"])
def test_a_run_directory_in_a_bucket_is_refused(kind):
    assert "--run-dir" in export(kind, run_dir="gs://a/b", code=2).stderr


def test_slurm_accepts_an_image_and_notes_that_it_is_not_used():
    assert "--image" in export("slurm", "spot", "--image", "a:1", "train.py").stderr


@pytest.mark.parametrize("policy", [*bundled_policies()])
def test_the_job_file_contains_the_whole_policy(policy):
    assert task_of(jobset(policy)).policy == load_policy(policy)


def test_the_packed_policy_cites_the_lines_of_the_users_file():
    rule = {"name": "odd", "kind": "fatal", "contains": ["it's $(odd)\n", "é"]}
    policy = {"retries": {"max": 2}, "errors": [rule], "transitions": [{"name": "grow", "remove": True}]}
    packed = task_of(jobset(policy)).policy
    original = load_policy("policy.yaml")
    assert (packed, packed.file) == (original, "policy.yaml")
    assert packed.cite("retries.max") == original.cite("retries.max")
    assert [*map(str, packed.transitions)] == [*map(str, original.transitions)]


@pytest.mark.parametrize("kind", ["slurm", "jobset"])
def test_the_packed_policy_has_a_line_for_each_section(kind):
    assert re.search('^ +"retries": {"max": 2,', export(kind, {"retries": {"max": 2}}).stdout, re.MULTILINE)


# JobSet


def test_a_jobsets_checkpoints_may_go_to_a_bucket():
    assert task_of(jobset("spot", "--checkpoint-dir", "gs://bucket/a/", "a.py")).checkpoint_dir == "gs://bucket/a"


def test_a_jobsets_checkpoints_may_not_go_to_a_pods_own_disk():
    assert "gs://BUCKET" in export("jobset", "spot", "--checkpoint-dir", "/tmp/a", "a.py", code=2).stderr


@pytest.mark.parametrize("policy", ["batch_job", "spot", CUSTOM_EXIT_CODES])
def test_the_jobset_matches_the_schema(policy):
    jsonschema.validate(
        jobset(policy, "--workers-per-slice", "4", "train.py", *AWKWARD_ARGUMENTS), jobset_schema.JOBSET
    )


@pytest.mark.parametrize(
    "mistake", [{"backofflimit": 0}, {"backoffLimit": "0"}, {"completionMode": "indexed"}, {"podFailurePolicy": {}}]
)
def test_the_schema_rejects_a_mistake(mistake):
    manifest = jobset("spot")
    job_spec(manifest).update(mistake)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(manifest, jobset_schema.JOBSET)


@pytest.mark.skipif(not JOBSET_CRD.exists(), reason="set JOBSET_CRD to the path of JobSet's CustomResourceDefinition")
def test_the_schema_agrees_with_jobsets_own_definition():
    definition = yaml.load(JOBSET_CRD.read_text(), yaml.CSafeLoader)["spec"]
    schemas = {f"{definition['group']}/{each['name']}": each["schema"] for each in definition["versions"]}
    official = schemas[jobset_schema.API_VERSION]["openAPIV3Schema"]
    assert list(jobset_schema.disagreements(jobset_schema.JOBSET, official)) == []


def job_failure(job, code, disrupted):
    """Models the Job controller: returns the reason and the message with which a pod's exit fails its Job."""
    for index, rule in enumerate(job["podFailurePolicy"]["rules"]):
        if codes := rule.get("onExitCodes"):
            assert codes["values"] == sorted(set(codes["values"]))
            matches = (code in codes["values"]) == (codes["operator"] == "In")
            what = f"failed with exit code {code}"
        else:
            matches = disrupted and {"type": "DisruptionTarget", "status": "True"} in rule["onPodConditions"]
            what = "has condition DisruptionTarget"
        if matches:
            assert rule["action"] == "FailJob"
            return "PodFailurePolicy", f"Pod a/b {what} matching FailJob rule at index {index}"
    assert job["backoffLimit"] == 0
    return "BackoffLimitExceeded", "Job has reached the specified backoff limit"


def jobset_action(manifest, failures):
    """Models the JobSet controller: returns the action of the first rule that matches any of the Jobs' failures."""
    for rule in manifest["spec"]["failurePolicy"]["rules"]:
        for reason, message in failures:
            patterns = rule.get("onJobFailureMessagePatterns", [""])
            if reason in rule.get("onJobFailureReasons", [reason]) and any(re.search(p, message) for p in patterns):
                return rule["action"]
    return None


FAIL = "FailJobSet"
FREE = "RestartJobSetAndIgnoreMaxRestarts"
COUNTED = "RestartJobSet"


@pytest.mark.parametrize(
    ("policy", "actions"),
    [
        ("spot", {0: None, 1: FAIL, 2: FAIL, 42: COUNTED, 130: FAIL, 134: COUNTED, 137: COUNTED, 143: FREE}),
        (CUSTOM_EXIT_CODES, {1: FAIL, 42: FAIL, 75: FREE, 76: COUNTED, 137: COUNTED, 143: COUNTED}),
    ],
)
def test_the_jobset_fails_or_restarts_by_exit_code(policy, actions):
    manifest = jobset(policy)

    def action(*codes, disrupted=False):
        return jobset_action(manifest, [job_failure(job_spec(manifest), code, disrupted) for code in codes if code])

    assert {code: action(code) for code in actions} == actions
    assert {action(code, 1) for code in actions} == {FAIL}
    assert action(137, disrupted=True) == action(143, disrupted=True) == FREE


def test_a_jobset_that_is_past_its_deadline_is_not_restarted():
    assert jobset_action(jobset("batch_job"), [("DeadlineExceeded", "")]) == FAIL


@pytest.mark.parametrize(
    ("policy", "restarts", "grace", "deadline"),
    [
        ("batch_job", 10, 30, 12 * 3600),
        ("spot", 1000, 15, None),
        ("fail_fast", 0, 30, None),
        ({"timeouts": {"drain": "2m"}}, 1000, 123, None),
    ],
)
def test_the_jobset_has_the_policys_limits(policy, restarts, grace, deadline):
    job = job_spec(manifest := jobset(policy))
    assert manifest["spec"]["failurePolicy"]["maxRestarts"] == restarts
    assert job["template"]["spec"]["terminationGracePeriodSeconds"] == grace
    assert job.get("activeDeadlineSeconds") == deadline


def test_a_pod_gets_its_rank_and_its_arguments_unchanged():
    words = ["spot", "--workers-per-slice", "4", "--", "-1 Train.py", *AWKWARD_ARGUMENTS]
    manifest = jobset(*words, slices=3, run_dir="/runs/$(ELASTIC_FSM_JOB) a")
    task = task_of(manifest, slice_=2, worker=1)
    name = manifest["metadata"]["name"]
    assert (task.command, str(task.run_dir)) == (["-1 Train.py", *AWKWARD_ARGUMENTS], "/runs/$(ELASTIC_FSM_JOB) a")
    assert (task.rank, task.workers, task.coordinator) == (9, 12, f"{name}-slice-0-0.{name}:8476")
    assert name == "train-elastic-fsm-job-a"


def test_arguments_that_kubernetes_would_read_as_a_boolean_or_a_number_are_quoted():
    assert re.findall("- '(y|1e3)'$", export("jobset", "spot", "a.py", "y", "1e3").stdout, re.MULTILINE) == ["y", "1e3"]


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


# The task: the process that a job file starts on each host


TASK_WITHOUT_JAX = """
import os, sys
from elastic_fsm.task import arguments, keeper, ledger
task = arguments.read_task(sys.argv[1:], os.environ)
keeper.fork_and_keep(task, ledger.Ledger(task))
exec(task.command[0])
"""


def start_pod(manifest, **place):
    """Starts one pod's task. The manifest's script name is run as Python code, so that JAX need not start."""
    words, environment = pod_command(manifest, **place)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", TASK_WITHOUT_JAX, *words[3:]], env=os.environ | environment, **pipes)


@pytest.mark.long
def test_a_bug_in_one_pod_fails_a_peer_that_had_already_exited_for_a_restart():
    code = "if task.rank: sys.stdin.read(); sys.exit(-1)\nprint(flush=True); sys.exit(42)"
    manifest = jobset("spot", code, run_dir=Path.cwd())
    with start_pod(manifest, slice_=0) as peer, start_pod(manifest, slice_=1) as culprit:
        assert peer.stdout.readline()
        culprit.stdin.close()
        assert (peer.wait(60), culprit.wait(60)) == (1, 1)


def test_a_pod_that_is_restarted_after_a_bug_exits_without_running_the_script():
    manifest = jobset("spot", "print('ran'); sys.exit(-1)", slices=1, run_dir=Path.cwd())
    with start_pod(manifest) as first:
        assert (first.communicate(timeout=60)[0], first.returncode) == (b"ran\n", 1)
    with start_pod(manifest, restarts=1) as again:
        assert (again.communicate(timeout=60)[0], again.returncode) == (b"", 1)


def test_sigterm_before_the_run_begins_counts_as_a_preemption():
    manifest = jobset(CUSTOM_EXIT_CODES, "print(flush=True); sys.stdin.read()", slices=1, run_dir=Path.cwd())
    with start_pod(manifest) as pod:
        assert pod.stdout.readline()
        pod.send_signal(signal.SIGTERM)
        assert pod.wait(60) == 75


def test_restarts_are_limited_when_the_run_never_writes_to_its_journal():
    first = task_of(jobset({"retries": {"max": 2}}, slices=1, run_dir=Path.cwd()))
    starts = iter(range(1000))

    def is_spent_after(code, journaled=False):
        ledger = Ledger(replace(first, restarts=(start := next(starts))))
        ledger.record_start()
        with Path("journal.jsonl").open("a") as file:
            file.write("\n" * journaled)
        if code:  # a task whose node was lost records no exit code
            ledger.record_exit(code)
        return ledger.is_spent(start + 1)

    assert [is_spent_after(code) for code in (139, 143, None, 143, 42)] == [False] * 4 + [True]
    assert not is_spent_after(42, journaled=True)
    assert [is_spent_after(143) for _ in range(MAX_IDLE_STARTS)].index(True) == MAX_IDLE_STARTS - 1
