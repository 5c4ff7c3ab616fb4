"""Exported Kubernetes manifests, checked with no cluster."""

import json
import os
import re
from pathlib import Path

import jobset_schema
import jsonschema
import pytest
import yaml
from commands import command
from fake_schedulers import job_spec, pod_command

from elastic_fsm import load_policy
from elastic_fsm.policy.bundled import bundled_policies
from elastic_fsm.task.arguments import read_task

JOBSET_CRD = Path(os.environ.get("JOBSET_CRD") or Path(__file__).parents[2] / "shared/data/jobset/crd.yaml").absolute()

# Arguments that a shell, Slurm, Kubernetes or YAML would change if they were not quoted.
AWKWARD_ARGUMENTS = [
    *("a b", "it's", '"', "\\", "$(touch oops)", "`touch oops`", "$HOME", "$(ELASTIC_FSM_JOB)", "$$", "$$(A)", "%j"),
    *("", "*", "{a}", "--", "--help", "--policy", "a\n#SBATCH --hold\r\n", "\x1b[0m", "é\u2028😀"),
    *("y", "no", "null", "~", "1e3", "010", "12:00:00", "2026-01-01", "a: b", "#", "- a", "&a", "---"),
]
CUSTOM_EXIT_CODES = {"exit_codes": {"preempted": 75, "restart": 76}}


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


def test_settings_that_the_scheduler_cannot_honour_are_noted_in_the_header_and_on_standard_error():
    policy = {"slices": {"min": 1, "max": 2}, "timeouts": {"drain": "never"}, "preemption": {"signals": "SIGUSR1"}}
    policy["transitions"] = [{"name": "grow", "remove": True}]
    result = export("jobset", policy, "a\nb.py", slices=3)
    top = " ".join(re.match(r"(#.*\n)+", result.stdout)[0].replace("#", "").split())
    for said in ("cannot shrink", "no spares", "healing", "backoff", "(grow)", "SIGTERM is added", "never", "a b.py"):
        assert said in top
        assert said in result.stderr
    assert "--slices=2" in result.stdout


def test_there_is_no_note_about_a_setting_that_the_policy_does_not_use():
    assert not re.search("shrink|spares|transitions|SIGTERM is", export("jobset").stderr)


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        ({"slices": {"min": 3}}, "slices.min is above"),
        ({"transitions": [{"name": "complete", "remove": True}]}, "policy.yaml:"),
        ({"exit_codes": {"restart": 1}}, "from a bug"),
    ],
)
def test_a_policy_that_cannot_work_is_refused(policy, reason):
    result = export("jobset", policy, code=1)
    assert (result.stdout, reason in result.stderr) == ("", True)


def test_a_jobset_needs_an_image():
    flags = ["--policy", "spot", "--slices", "1", "--run-dir", "/a"]
    assert "--image" in command("export", "jobset", *flags, "train.py", code=2).stderr


@pytest.mark.parametrize(
    ("flag", "value"), [("--name", "A b"), ("--name", "a" * 41), ("--claim", "a/b"), ("--run-dir", "/")]
)
def test_a_value_that_kubernetes_would_refuse_is_refused_with_its_flag(flag, value):
    assert flag in export("jobset", "spot", flag, value, "train.py", code=2).stderr


def test_a_run_directory_in_a_bucket_is_refused():
    assert "--run-dir" in export("jobset", run_dir="gs://a/b", code=2).stderr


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


def test_the_packed_policy_has_a_line_for_each_section():
    assert re.search('^ +"retries": {"max": 2,', export("jobset", {"retries": {"max": 2}}).stdout, re.MULTILINE)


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
