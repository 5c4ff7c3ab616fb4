"""Job files, with no scheduler. `test_slurm.py` has a real one."""

import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest
import yaml
from commands import command

from elastic_fsm import load_policy
from elastic_fsm.policy.bundled import bundled_policies
from elastic_fsm.task.arguments import read_task
from elastic_fsm.task.ledger import MAX_IDLE_STARTS, Ledger

CRD = Path(__file__).parents[2] / "shared/data/jobset/crd.yaml"
AWKWARD = [
    *("a b", "it's", '"', "\\", "$(touch oops)", "`touch oops`", "$HOME", "$(ELASTIC_FSM_JOB)", "$$", "$$(A)", "%j"),
    *("", "*", "{a}", "--", "--help", "--policy", "a\n#SBATCH --hold\r\n", "\x1b[0m", "é\u2028😀"),
    *("y", "no", "null", "~", "1e3", "010", "12:00:00", "2026-01-01", "a: b", "#", "- a", "&a", "---"),
]
CHANGED = {"exit_codes": {"preempted": 75, "restart": 76}}
SCHEDULED = {"ELASTIC_FSM_JOB": "7", "ELASTIC_FSM_RESTARTS": "0", "ELASTIC_FSM_COORDINATOR": "127.0.0.1:1"}


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(kind, policy="pause_resume", *words, slices=2, run_dir="run", code=0):
    if isinstance(policy, dict):
        Path("policy.yaml").write_text(json.dumps({"version": 1, "extends": "pause_resume"} | policy))
        policy = "policy.yaml"
    flags = ["--policy", policy, "--slices", slices, "--run-dir", run_dir, *["--image", "train:1"] * (kind == "jobset")]
    return command("export", kind, *flags, *(words or ["train.py"]), code=code)


def jobset(*arguments, **options):
    return yaml.load(export("jobset", *arguments, **options).stdout, yaml.CSafeLoader)


def job_of(manifest):
    return manifest["spec"]["replicatedJobs"][0]["template"]["spec"]


def pod_command(manifest, slice_=0, worker=0, restarts=0):
    """The arguments and the environment, filled in as Kubernetes does."""
    [container], environment = job_of(manifest)["template"]["spec"]["containers"], {}
    fields = {"jobset-uid": "7", "jobset-name": manifest["metadata"]["name"], "restart-attempt": restarts}
    fields |= {"job-index": slice_, "job-completion-index": worker}

    def expand(text):
        return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[1] is None else environment.get(m[1], m[0]), text)

    for entry in container["env"]:
        path = entry.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
        environment[entry["name"]] = str(fields[path.split("/")[1][:-2]]) if path else expand(entry["value"])
    return [expand(word) for word in container["args"]], environment


def task_of(manifest, **place):
    words, environment = pod_command(manifest, **place)
    return read_task(words[3:], environment)


# Both schedulers


@pytest.mark.parametrize("kind", ["slurm", "jobset"])
def test_what_cannot_be_expressed_is_said_at_the_top_and_on_standard_error(kind):
    policy = {"slices": {"min": 1, "max": 2}, "timeouts": {"drain": "never"}, "preemption": {"signals": "SIGUSR1"}}
    policy["transitions"] = [{"name": "grow", "remove": True}]
    result = export(kind, policy, "a\nb.py", slices=3)
    top = " ".join(re.match(r"(#.*\n)+", result.stdout)[0].replace("#", "").split())
    for said in ("cannot shrink", "no spares", "healing", "backoff", "(grow)", "SIGTERM is added", "never", "a b.py"):
        assert said in top
        assert said in result.stderr
    assert "--slices=2" in result.stdout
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


def test_bad_flags_are_named():
    flags = ["--policy", "spot", "--slices", "1", "--run-dir", "/a"]
    assert "--image" in command("export", "jobset", *flags, "train.py", code=2).stderr
    for flag, value in [("--name", "A b"), ("--name", "a" * 41), ("--claim", "a/b"), ("--run-dir", "/")]:
        assert flag in export("jobset", "spot", flag, value, "train.py", code=2).stderr
    for kind in ("slurm", "jobset"):
        assert "--run-dir" in export(kind, run_dir="gs://a/b", code=2).stderr
    assert "--image" in export("slurm", "spot", "--image", "a:1", "train.py").stderr


@pytest.mark.parametrize("policy", [*bundled_policies()])
def test_the_job_carries_its_whole_policy(policy):
    assert task_of(jobset(policy)).policy == load_policy(policy)


def test_the_carried_policy_is_readable_and_cites_the_users_lines():
    rule = {"name": "odd", "kind": "fatal", "contains": ["it's $(odd)\n", "é"]}
    policy = {"retries": {"max": 2}, "errors": [rule], "transitions": [{"name": "grow", "remove": True}]}
    carried, original = task_of(jobset(policy)).policy, load_policy("policy.yaml")
    assert (carried, carried.file) == (original, "policy.yaml")
    assert carried.cite("retries.max") == original.cite("retries.max")
    assert [*map(str, carried.transitions)] == [*map(str, original.transitions)]
    for kind in ("slurm", "jobset"):
        assert re.search('^ +"retries": {"max": 2,', export(kind, policy).stdout, re.MULTILINE)


def test_a_jobsets_checkpoints_may_go_to_a_bucket_but_not_to_a_pods_own_disk():
    assert task_of(jobset("spot", "--checkpoint-dir", "gs://bucket/a/", "a.py")).checkpoint_dir == "gs://bucket/a"
    assert "gs://BUCKET" in export("jobset", "spot", "--checkpoint-dir", "/tmp/a", "a.py", code=2).stderr


# JobSet


def strict(schema):
    """Kubernetes refuses or drops a field that it does not know."""
    if not isinstance(schema, dict):
        return schema
    closed = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return closed | {key: strict(value) for key, value in schema.items()}


@pytest.mark.skipif(not CRD.exists(), reason=f"JobSet's schema is not at {CRD}")
def test_the_jobset_validates():
    definition = yaml.load(CRD.read_text(), yaml.CSafeLoader)["spec"]
    [version] = definition["versions"]
    validator = jsonschema.Draft4Validator(strict(version["schema"]["openAPIV3Schema"]))
    for policy in ("batch_job", "spot", CHANGED):
        validator.validate(manifest := jobset(policy, "--workers-per-slice", "4", "train.py", *AWKWARD))
        assert manifest["apiVersion"] == f"{definition['group']}/{version['name']}"
    job_of(manifest)["backofflimit"] = 0
    assert not validator.is_valid(manifest)


def job_failure(job, code, disrupted):
    """The reason and the message that the Job controller gives when a pod ends so."""
    for index, rule in enumerate(job["podFailurePolicy"]["rules"]):
        if codes := rule.get("onExitCodes"):
            assert codes["values"] == sorted(set(codes["values"]))
            matches, what = (code in codes["values"]) == (codes["operator"] == "In"), f"failed with exit code {code}"
        else:
            matches = disrupted and {"type": "DisruptionTarget", "status": "True"} in rule["onPodConditions"]
            what = "has condition DisruptionTarget"
        if matches:
            assert rule["action"] == "FailJob"
            return "PodFailurePolicy", f"Pod a/b {what} matching FailJob rule at index {index}"
    assert job["backoffLimit"] == 0
    return "BackoffLimitExceeded", "Job has reached the specified backoff limit"


def jobset_action(manifest, failures):
    for rule in manifest["spec"]["failurePolicy"]["rules"]:
        for reason, message in failures:
            patterns = rule.get("onJobFailureMessagePatterns", [""])
            if reason in rule.get("onJobFailureReasons", [reason]) and any(re.search(p, message) for p in patterns):
                return rule["action"]
    return None


FAIL, FREE, COUNTED = "FailJobSet", "RestartJobSetAndIgnoreMaxRestarts", "RestartJobSet"


@pytest.mark.parametrize(
    ("policy", "actions"),
    [
        ("spot", {0: None, 1: FAIL, 2: FAIL, 42: COUNTED, 130: FAIL, 134: COUNTED, 137: COUNTED, 143: FREE}),
        (CHANGED, {1: FAIL, 42: FAIL, 75: FREE, 76: COUNTED, 137: COUNTED, 143: COUNTED}),
    ],
)
def test_the_failure_rules_for_each_exit_code(policy, actions):
    manifest = jobset(policy)

    def action(*codes, disrupted=False):
        return jobset_action(manifest, [job_failure(job_of(manifest), code, disrupted) for code in codes if code])

    assert {code: action(code) for code in actions} == actions
    assert {action(code, 1) for code in actions} == {FAIL}
    assert action(137, disrupted=True) == action(143, disrupted=True) == FREE
    assert jobset_action(manifest, [("DeadlineExceeded", "")]) == FAIL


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
    job = job_of(manifest := jobset(policy))
    assert manifest["spec"]["failurePolicy"]["maxRestarts"] == restarts
    assert job["template"]["spec"]["terminationGracePeriodSeconds"] == grace
    assert job.get("activeDeadlineSeconds") == deadline


def test_a_pod_gets_its_place_and_its_arguments_as_text():
    words = ["spot", "--workers-per-slice", "4", "--", "-1 Train.py", *AWKWARD]
    manifest = jobset(*words, slices=3, run_dir="/runs/$(ELASTIC_FSM_JOB) a")
    task, name = task_of(manifest, slice_=2, worker=1), manifest["metadata"]["name"]
    assert (task.command, str(task.run_dir)) == (["-1 Train.py", *AWKWARD], "/runs/$(ELASTIC_FSM_JOB) a")
    assert (task.rank, task.workers, task.coordinator) == (9, 12, f"{name}-slice-0-0.{name}:8476")
    assert name == "train-elastic-fsm-job-a"
    assert not re.search("- (y|1e3)$", export("jobset", *words).stdout, re.MULTILINE)  # not text to Kubernetes


# Slurm

STAND_INS = {
    "srun": 'while [[ $1 == --* ]]; do shift; done; printf "%s\\0" "$@" >"$HOME/srun"; eval "$TASKS"',
    "scontrol": """case "$1 $2" in
        "show hostnames") printf '127.0.0.1\\nsecond\\n' ;;
        "show job") echo "   JobState=${STATE:-RUNNING} Reason=None" ;;
        "requeue 7") echo requeued ;;
    esac""",
}


def run_batch(script, tasks, **environment):
    """The exit code, and whether it requeued. The stand-in for srun runs `tasks`."""
    Path("bin").mkdir(exist_ok=True)
    for name, body in STAND_INS.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    Path("job.sh").write_text(script)
    environment |= {"PATH": f"{Path.cwd()}/bin:{os.environ['PATH']}", "HOME": str(Path.cwd()), "TASKS": tasks}
    done = subprocess.run(
        ["bash", Path.cwd() / "job.sh"], env=environment | {"SLURM_JOB_ID": "7"}, cwd="/", stdout=subprocess.PIPE
    )
    return done.returncode, done.stdout == b"requeued\n"


def test_the_directives_agree_with_the_policy():
    def directives(*arguments):
        return set(re.findall("^#SBATCH --(.*)", export("slurm", *arguments).stdout, re.MULTILINE))

    wanted = {"nodes=6", "ntasks=6", "time=12:00:00", "signal=TERM@30", "requeue"}
    assert wanted < directives("batch_job", "--workers-per-slice", "3", "train.py")
    policy = {"preemption": {"signals": "SIGUSR1", "grace": "2m"}, "timeouts": {"job": "1m"}}
    assert {"signal=USR1@120", "time=0:06:00"} < directives(policy)
    assert not [line for line in directives("spot") if line.startswith("time")]


@pytest.mark.parametrize("arguments", [[*AWKWARD, "\udcff"], [*AWKWARD, ":"]])
def test_the_batch_script_passes_text_on(arguments, monkeypatch):
    Path("bin").mkdir()
    python = Path.cwd() / "bin/a python's $path"
    python.write_text('#!/bin/bash\nprintf "%s\\0" "$@" >words')  # in the folder of the export
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    run_dir = "-a %j\n'$(touch oops)'"
    script = export("slurm", "spot", "--", "-%x\n.py", *arguments, run_dir=run_dir).stdout
    assert "\r" not in script
    assert run_batch(script, '"$@"') == (0, False)
    assert b":" not in Path("srun").read_bytes().split(b"\0")
    task = read_task(os.fsdecode(Path("words").read_bytes()).split("\0")[3:-1], SCHEDULED)
    assert (task.command, task.run_dir) == (["-%x\n.py", *arguments], Path.cwd() / run_dir)
    assert not Path("oops").exists()


@pytest.mark.parametrize(
    ("policy", "requeued", "ended"),
    [("batch_job", [42, 134, 137, 143], [0, 1, 2, 130, 253]), (CHANGED, [75, 76], [42])],
)
def test_the_batch_script_requeues_by_exit_code(policy, requeued, ended):
    script = export("slurm", policy).stdout
    for code in (*requeued, *ended):
        assert run_batch(script, f"exit {code}") == (code, code in requeued)


def test_the_batch_script_does_not_requeue_a_hidden_bug_a_cancelled_job_or_for_ever():
    script = export("slurm", "batch_job").stdout
    assert run_batch(script, "mkdir -p run/starts/7; touch run/starts/7/failed; exit 143") == (1, False)
    assert run_batch(script, "exit 143") == (143, True)  # a new job with the same number
    assert run_batch(script, "exit 143", STATE="COMPLETING") == (143, False)
    assert run_batch(script, "kill $PPID; exit 143") == (143, False)
    assert run_batch(script, "exit 137", SLURM_RESTART_COUNT="3") == (1, False)
    assert run_batch(script, "mkdir -p run/starts/7/3; exit 137", SLURM_RESTART_COUNT="3") == (137, True)
    assert run_batch(script, "exit 143", SLURM_RESTART_COUNT="300") == (143, True)


# The task


KEEPER = """
import os, sys
from elastic_fsm.task import arguments, keeper, ledger
task = arguments.read_task(sys.argv[1:], os.environ)
keeper.fork_and_keep(task, ledger.Ledger(task))
exec(task.command[0])
"""


def keeper(manifest, **place):
    """A pod's keeper, with the manifest's script as the child's code, so that JAX need not start."""
    words, environment = pod_command(manifest, **place)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", KEEPER, *words[3:]], env=os.environ | environment, **pipes)


def test_a_bug_fails_every_pod_though_its_peer_ended_first_and_stops_a_restart():
    code = "if task.rank: sys.stdin.read(); sys.exit(-1)\nprint(flush=True); sys.exit(42)"
    manifest = jobset("spot", code, run_dir=Path.cwd())
    with keeper(manifest, slice_=0) as peer, keeper(manifest, slice_=1) as culprit:
        assert peer.stdout.readline()
        culprit.stdin.close()
        assert (peer.wait(60), culprit.wait(60)) == (1, 1)
    with keeper(manifest, restarts=1) as again:
        assert (again.communicate(timeout=60)[0], again.returncode) == (b"", 1)


def test_a_warning_before_the_run_is_a_preemption():
    manifest = jobset(CHANGED, "print(flush=True); sys.stdin.read()", slices=1, run_dir=Path.cwd())
    with keeper(manifest) as pod:
        assert pod.stdout.readline()
        pod.send_signal(signal.SIGTERM)
        assert pod.wait(60) == 75


def test_starts_that_never_reach_the_journal_are_bounded():
    first = task_of(jobset({"retries": {"max": 2}}, slices=1, run_dir=Path.cwd()))
    starts = iter(range(1000))

    def is_spent_after(code, journaled=False):
        ledger = Ledger(replace(first, restarts=(start := next(starts))))
        ledger.record_start()
        with Path("journal.jsonl").open("a") as file:
            file.write("\n" * journaled)
        if code:  # else its node was lost
            ledger.record_exit(code)
        return ledger.is_spent(start + 1)

    assert [is_spent_after(code) for code in (139, 143, None, 143, 42)] == [False] * 4 + [True]
    assert not is_spent_after(42, journaled=True)
    assert [is_spent_after(143) for _ in range(MAX_IDLE_STARTS)].index(True) == MAX_IDLE_STARTS - 1
