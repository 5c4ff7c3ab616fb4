"""What the Kubernetes exports print, checked with no cluster. `test_kubernetes.py` applies it to a control plane."""

import json
import re

import pytest
from commands import command
from kubelet import container_command
from kubernetes_exports import (
    AWKWARD_ARGUMENTS,
    GPU_FLAGS,
    KINDS,
    TPU_FLAGS,
    export,
    objects_in,
    plain_objects,
)

from elastic_fsm import load_policy
from elastic_fsm.policy.bundled import bundled_policies
from elastic_fsm.policy.serialization import unpack_policy

for_each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def _work_in_a_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def jobs(*arguments, **options):
    """Returns the supervisor's Job, and then each slice's."""
    return plain_objects(export(*arguments, **options).stdout)[1:]


def pod_spec(job):
    return job["spec"]["template"]["spec"]


def container(job):
    [only] = pod_spec(job)["containers"]
    return only


def command_of(job, index=0):
    """Returns the command and the variables of a Job's pod. The Job controller and the scheduler add these fields."""
    container(job)["env"].append({"name": "JOB_COMPLETION_INDEX", "value": str(index)})
    pod_spec(job)["nodeName"] = "node-7"
    job["spec"]["template"]["metadata"]["labels"]["batch.kubernetes.io/controller-uid"] = "a-uid"
    return container_command(job["spec"]["template"], read_secret=lambda secret, key: f"the {key} in {secret}")


def flag_value(words, flag):
    return next(word.removeprefix(f"{flag}=") for word in words if word.startswith(f"{flag}="))


def packed_policy(*arguments, **options):
    words, _ = command_of(jobs(*arguments, **options)[0])
    return unpack_policy(json.loads(flag_value(words, "--policy")))


# Flags that are refused


@for_each_kind
def test_an_image_is_required(kind):
    assert "--image" in command("export", kind, "--policy=spot", "--slices=1", "--run-dir=/a", "a.py", code=2).stderr


@pytest.mark.parametrize(
    "flag",
    [
        *("--name=A b", f"--name={'a' * 41}", "--claim=a/b", "--secret=A", "--service-account=a_b", "--queue=a b"),
        *("--run-dir=/", "--run-dir=gs://a/b", "--checkpoint-dir=/tmp/a", "--image="),
        *("--gpus=0", "--cpus=0", "--cpus=many", "--memory=200", "--memory=200GB", "--memory=200m"),
        *("--tpu=v6e 8", "--tpu-topology=16", "--node-selector=spot", "--node-selector=a=b=c"),
        *("--env=A", "--env=A=\udcff", "--env=ELASTIC_FSM_TOKEN=abc", "--env=NODE_NAME=a", "--tpu=v6e"),
    ],
)
def test_a_value_that_cannot_work_is_refused_with_its_flag(flag):
    assert flag.partition("=")[0] in export("kubernetes", flag, code=2).stderr


@pytest.mark.parametrize("flags", [["--tpu=tpu-v6e-slice"], ["--tpu-topology=2x2"], [*TPU_FLAGS, "--gpus=1"]])
def test_a_tpu_needs_its_type_and_its_topology_and_no_gpus(flags):
    assert "both --tpu and --tpu-topology" in export("kubernetes", *flags, code=2).stderr


@pytest.mark.parametrize("hosts", [1, 3])
def test_a_topology_that_does_not_fit_the_slices_hosts_is_refused(hosts):
    flags = ["--tpu=tpu-v6e-slice", "--tpu-topology=4x4", f"--workers-per-slice={hosts}"]
    assert "16 chips" in export("kubernetes", *flags, code=2).stderr


@for_each_kind
def test_a_policy_that_cannot_work_is_refused(kind):
    result = export(kind, policy={"slices": {"min": 3}}, code=1)
    assert result.stdout == ""
    assert "slices.min is above" in result.stderr


# The commands in the pods


@for_each_kind
def test_the_supervisor_gets_the_script_and_its_arguments_unchanged(kind):
    script = ["-1 Train.py", *AWKWARD_ARGUMENTS]
    words, _ = command_of(jobs(kind, script=script)[0])
    assert words[words.index("--") + 1 :] == script


def test_arguments_that_kubernetes_would_read_as_a_boolean_or_a_number_are_quoted():
    text = export("kubernetes", script=["a.py", "y", "1e3"]).stdout
    assert re.findall("- '(y|1e3)'$", text, re.MULTILINE) == ["y", "1e3"]


@for_each_kind
def test_every_pod_gets_the_run_directory_unchanged(kind):
    run_dir = "/runs/$(NODE_NAME) $(ELASTIC_FSM_TOKEN)"
    supervisor, worker, _ = jobs(kind, f"--run-dir={run_dir}")
    assert flag_value(command_of(supervisor)[0], "--run-dir") == run_dir
    assert flag_value(command_of(worker)[0], "--job-run-dir") == run_dir
    assert {container(job)["volumeMounts"][0]["mountPath"] for job in (supervisor, worker)} == {run_dir}


@pytest.mark.parametrize(("kind", "host"), [("jobset", "train-supervisor-0-0.train"), ("kubernetes", "train-0.train")])
def test_an_agent_is_told_its_supervisor_and_its_place(kind, host):
    supervisor, *slices = jobs(kind, "--slices=3", "--workers-per-slice=4")
    port = flag_value(command_of(supervisor)[0], "--listen").partition(":")[2]
    words, _ = command_of(slices[2], index=1)
    assert {f"--join={host}:{port}", "--slice=2", "--place=1", "--name=node-7"} < set(words)


@for_each_kind
@pytest.mark.parametrize(("flags", "secret"), [([], "train"), (["--secret=shared"], "shared")])
def test_every_pod_reads_the_token_from_the_secret(kind, flags, secret):
    assert {command_of(job)[1]["ELASTIC_FSM_TOKEN"] for job in jobs(kind, *flags)} == {f"the token in {secret}"}


def test_every_pod_gets_the_users_variables_unchanged():
    variables = [command_of(job)[1] for job in jobs("kubernetes", "--env=A=1", "--env=B=--c=$(A) $$")]
    assert {(each["A"], each["B"]) for each in variables} == {("1", "--c=$(A) $$")}


def test_checkpoints_may_go_to_a_bucket():
    words, _ = command_of(jobs("jobset", "--checkpoint-dir=gs://bucket/a/")[0])
    assert flag_value(words, "--checkpoint-dir") == "gs://bucket/a"


def test_the_default_name_is_made_from_the_script_and_the_run_directory():
    flags = ["--policy=spot", "--slices=1", "--run-dir=/runs/Big_A", "--image=a"]
    [jobset] = objects_in(command("export", "jobset", *flags, "src/1_train.py").stdout)
    assert jobset["metadata"]["name"] == "train-big-a"


# The policy


@pytest.mark.parametrize("policy", [*bundled_policies()])
def test_the_job_file_contains_the_whole_policy(policy):
    assert packed_policy("jobset", policy=policy) == load_policy(policy)


def test_the_packed_policy_cites_the_lines_of_the_users_file():
    rule = {"name": "odd", "kind": "fatal", "contains": ["it's $(odd)\n", "é"]}
    policy = {"retries": {"max": 2}, "errors": [rule], "transitions": [{"name": "grow", "remove": True}]}
    packed = packed_policy("kubernetes", policy=policy)
    original = load_policy("policy.yaml")
    assert (packed, packed.file) == (original, "policy.yaml")
    assert packed.cite("retries.max") == original.cite("retries.max")
    assert [*map(str, packed.transitions)] == [*map(str, original.transitions)]


def test_the_packed_policy_has_a_line_for_each_section():
    assert re.search('^ +"retries": {"max": 2,', export("jobset", policy={"retries": {"max": 2}}).stdout, re.MULTILINE)


@for_each_kind
def test_kubernetes_has_no_budget_that_depends_on_the_policy(kind):
    def without_the_policy(name):
        return re.sub(r"(?m)^#.*\n|--policy=\{\n( +[\]} \"].*\n)+?(?= +- '--')", "", export(kind, policy=name).stdout)

    limited = {"retries": {"max": 0, "total": 3}, "timeouts": {"job": "1h"}}
    assert without_the_policy(limited) == without_the_policy("pause_resume")


@for_each_kind
def test_spare_slices_get_their_pods(kind):
    assert len(jobs(kind, "--slices=3", policy={"slices": {"min": 2, "max": 2}})) == 1 + 3


@pytest.mark.parametrize(("policy", "seconds"), [("batch_job", 30), ("spot", 15), ({"timeouts": {"drain": "2m"}}, 123)])
def test_every_pod_has_time_to_save(policy, seconds):
    assert {pod_spec(job)["terminationGracePeriodSeconds"] for job in jobs("kubernetes", policy=policy)} == {seconds}


@for_each_kind
def test_notes_are_in_the_header_and_on_standard_error(kind):
    result = export(kind, policy={"preemption": {"signals": "SIGUSR1"}}, script=["a\nb.py"])
    header = " ".join(re.match(r"(#.*\n)+", result.stdout)[0].replace("#", "").split())
    for words in ("SIGTERM is added", "ReadWriteMany", "a b.py", "kubectl create secret", "no accelerator"):
        assert words in header
        assert words in result.stderr


# What ends a job


@for_each_kind
@pytest.mark.parametrize(("exit_codes", "final"), [({}, [1, 2, 130]), ({"preempted": 130, "restart": 2}, [1])])
def test_only_the_supervisors_verdict_fails_a_job(kind, exit_codes, final):
    supervisor, *slices = jobs(kind, policy={"exit_codes": exit_codes})
    verdict = {"containerName": container(supervisor)["name"], "operator": "In", "values": final}
    assert supervisor["spec"]["podFailurePolicy"]["rules"] == [{"action": "FailJob", "onExitCodes": verdict}]
    assert [job["spec"].get("podFailurePolicy") for job in slices] == [None, None]


def test_a_jobset_follows_its_supervisor_and_never_restarts():
    [jobset] = objects_in(export("jobset").stdout)
    supervisor, _ = jobset["spec"]["replicatedJobs"]
    assert container(supervisor["template"])["name"] == "supervisor"
    assert jobset["spec"]["successPolicy"] == {"operator": "All", "targetReplicatedJobs": [supervisor["name"]]}
    assert "failurePolicy" not in jobset["spec"]


# Resources and placement


@for_each_kind
def test_a_gpu_worker_asks_for_what_the_flags_say(kind):
    worker = jobs(kind, *GPU_FLAGS)[1]
    limits = {"nvidia.com/gpu": 8, "memory": "200Gi"}
    assert container(worker)["resources"] == {"limits": limits, "requests": limits | {"cpu": "30"}}
    assert pod_spec(worker)["nodeSelector"] == {"example.com/gpu": "h100"}


@for_each_kind
def test_a_tpu_worker_asks_for_its_share_of_the_slices_chips(kind):
    worker = jobs(kind, *TPU_FLAGS)[1]
    assert container(worker)["resources"]["limits"] == {"google.com/tpu": 4}
    assert pod_spec(worker)["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": "tpu-v6e-slice",
        "cloud.google.com/gke-tpu-topology": "2x4",
    }


@for_each_kind
@pytest.mark.parametrize("flags", [GPU_FLAGS, TPU_FLAGS])
def test_the_supervisor_takes_no_accelerator(kind, flags):
    assert not re.search("nvidia|google|example.com", json.dumps(jobs(kind, *flags)[0]))


@for_each_kind
def test_a_worker_has_a_memory_backed_dev_shm(kind):
    worker = jobs(kind)[1]
    [name] = [mount["name"] for mount in container(worker)["volumeMounts"] if mount["mountPath"] == "/dev/shm"]
    assert {"name": name, "emptyDir": {"medium": "Memory"}} in pod_spec(worker)["volumes"]


def test_a_jobset_gives_each_tpu_slice_a_node_pool_and_the_supervisor_none():
    exclusive = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
    assert [job["metadata"].get("annotations") for job in jobs("jobset", *TPU_FLAGS)] == [None, exclusive, exclusive]


@for_each_kind
def test_tpu_slices_of_one_host_may_share_a_node_pool(kind):
    assert "gke-nodepool" not in export(kind, "--tpu=tpu-v6e-slice", "--tpu-topology=2x2").stdout


@for_each_kind
def test_the_multislice_variables_are_left_to_each_attempt(kind):
    assert "MEGASCALE" not in export(kind, *TPU_FLAGS).stdout


@pytest.mark.parametrize(("kind", "queued"), [("jobset", ["JobSet"]), ("kubernetes", ["Job"] * 3)])
def test_the_queue_is_named_on_each_object_that_kueue_admits(kind, queued):
    objects = objects_in(export(kind, "--queue=research").stdout)
    label = "kueue.x-k8s.io/queue-name"
    assert [each["kind"] for each in objects if each["metadata"]["labels"].get(label) == "research"] == queued


def test_every_pod_has_the_service_account():
    assert {pod_spec(job)["serviceAccountName"] for job in jobs("jobset", "--service-account=a")} == {"a"}
