"""The Kubernetes exports, on a real API server, scheduler and Job controller. `kubelet.py` runs the pods."""

import base64
import json
import os
import re
from pathlib import Path

import pytest
import yaml
from kubelet import Kubelet, expand, report_end
from kubernetes_cluster import MISSING, ApiError, Namespace, control_plane
from kubernetes_exports import AWKWARD_ARGUMENTS, GPU_FLAGS, KINDS, NAME, TPU_FLAGS, export, plain_objects
from namespaces import Network
from supervision import TRAIN, Supervised, records, result_of, write_policy
from support import journal

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(bool(MISSING), reason=f"it needs {', '.join(MISSING)}: see docs/kubernetes.md"),
]

JOBSET_CRD = Path(os.environ.get("JOBSET_CRD") or Path(__file__).parents[2] / "shared/data/jobset/crd.yaml").absolute()
FORMS = {"cpu": [], "gpu": GPU_FLAGS, "tpu": TPU_FLAGS, "longest name": [f"--name={'a' * 40}"]}
for_each_form = pytest.mark.parametrize("flags", FORMS.values(), ids=FORMS)

SUPERVISOR = NAME
SLICES = [f"{NAME}-slice-0", f"{NAME}-slice-1"]
STEPS = 80


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("plane")) as plane:
        yield plane


@pytest.fixture
def cluster(plane, tmp_path):
    namespace = Namespace(plane)
    namespace.add_claim(NAME, f"{tmp_path}/claim")
    yield namespace
    namespace.clear()


# The API server


@pytest.fixture(scope="module")
def jobset_definition(plane):
    if not JOBSET_CRD.exists():
        pytest.skip("set JOBSET_CRD to the path of JobSet's CustomResourceDefinition")
    plane.run("kubectl", "create", "--filename", JOBSET_CRD)
    plane.wait_until(lambda: "jobset.x-k8s.io/v1alpha2" in plane.run("kubectl", "api-versions"))


def as_plain_jobs(manifest):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": plain_objects(manifest)})


@for_each_form
def test_the_api_server_accepts_plain_jobs(cluster, flags):
    assert cluster.apply(export("kubernetes", *flags).stdout).count(" created") == 4


@for_each_form
def test_the_api_server_accepts_a_jobset(cluster, jobset_definition, flags):
    assert cluster.apply(export("jobset", *flags).stdout).count(" created") == 1


@for_each_form
def test_the_api_server_accepts_the_jobs_in_a_jobset(cluster, flags):
    """JobSet's definition checks the types of a Job's fields, but not the rules that hold between them."""
    assert cluster.apply(as_plain_jobs(export("jobset", *flags).stdout)).count(" created") == 4


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("right", "wrong"), [("backoffLimit:", "backofflimit:"), ("completions: 1", "completions: a")])
def test_the_api_server_refuses_a_planted_mistake(cluster, request, kind, right, wrong):
    if kind == "jobset":
        request.getfixturevalue("jobset_definition")
    with pytest.raises(ApiError, match=wrong.partition(":")[0]):
        cluster.apply(export(kind).stdout.replace(right, wrong))


def test_the_api_server_reads_the_scripts_arguments_unchanged(cluster):
    cluster.apply(export("kubernetes", script=["a.py", *AWKWARD_ARGUMENTS]).stdout)
    [container] = cluster.request("GET", f"jobs/{SUPERVISOR}")["spec"]["template"]["spec"]["containers"]
    words = [expand(word, {"ELASTIC_FSM_TOKEN": "leaked"}) for word in container["args"]]
    assert words[words.index("a.py") + 1 :] == AWKWARD_ARGUMENTS


def create_secret(cluster, notes):
    cluster.plane.run("bash", "-o", "pipefail", "-c", re.search("Create it once: (.*)", notes)[1])


def test_the_command_in_the_notes_creates_a_random_token(cluster):
    create_secret(cluster, export("kubernetes").stderr)
    assert re.fullmatch(b"[0-9a-f]{64}\n", base64.b64decode(cluster.request("GET", f"secrets/{NAME}")["data"]["token"]))


# The scheduler


def test_each_tpu_slice_gets_a_node_pool_of_its_own(cluster):
    """Each pool has room for both slices, so only the affinity keeps them apart."""
    tpu = {"cloud.google.com/gke-tpu-accelerator": "tpu-v6e-slice", "cloud.google.com/gke-tpu-topology": "2x4"}
    taints = [{"key": "google.com/tpu", "value": "present", "effect": "NoSchedule"}]
    for number in range(4):
        for pool in "abc":
            labels = tpu | {"cloud.google.com/gke-nodepool": pool}
            cluster.add_node(f"{number}{pool}", labels=labels, taints=taints, resources={"google.com/tpu": 4})
    cluster.add_node("cpu")
    cluster.wait_until(lambda: "not-ready" not in cluster.kubectl("get", "nodes", "--output=json"))
    cluster.apply(export("kubernetes", *TPU_FLAGS, "--slices=3").stdout)

    cluster.wait_until(lambda: sum("nodeName" in pod["spec"] for pod in cluster.list("pods")) == 1 + 3 * 2)
    pools = [[pod["spec"]["nodeName"][-1] for pod in cluster.pods_of(f"{NAME}-slice-{index}")] for index in range(3)]
    assert sorted(pools) == [["a", "a"], ["b", "b"], ["c", "c"]]
    assert cluster.pods_of(SUPERVISOR)[0]["spec"]["nodeName"].endswith("cpu")


# The Job controller, told of endings that no process here can produce


def supervisor_job_fails(cluster, manifest, exit_codes, reason="Error"):
    """Reports the end of the supervisor's pod, and returns whether the Job controller gives the Job up."""
    cluster.apply(manifest)
    [pod] = cluster.wait_until(lambda: cluster.pods_of(SUPERVISOR))
    report_end(cluster, pod, exit_codes, reason)
    cluster.wait_until(lambda: cluster.request("GET", f"jobs/{SUPERVISOR}")["status"].get("failed"))
    return "FailureTarget" in cluster.job_conditions(SUPERVISOR)  # which is set before the failure is counted


def with_a_sidecar(manifest):
    objects = plain_objects(manifest)
    for job in objects[1:]:
        job["spec"]["template"]["spec"]["containers"].append({"name": "sidecar", "image": "proxy:1"})
    return yaml.safe_dump_all(objects)


@pytest.mark.parametrize(("code", "reason"), [(128, "StartError"), (137, "OOMKilled"), (143, "Error"), (42, "Error")])
def test_an_end_that_is_not_the_supervisors_verdict_does_not_fail_the_job(cluster, code, reason):
    assert not supervisor_job_fails(cluster, export("kubernetes").stdout, {"supervisor": code}, reason)


def test_a_sidecars_exit_code_does_not_fail_the_job(cluster):
    manifest = with_a_sidecar(export("kubernetes").stdout)
    assert not supervisor_job_fails(cluster, manifest, {"supervisor": 143, "sidecar": 1})


def test_a_sidecar_would_fail_the_job_if_the_rule_did_not_name_the_container(cluster):
    manifest = with_a_sidecar(export("kubernetes").stdout.replace("containerName: supervisor", ""))
    assert supervisor_job_fails(cluster, manifest, {"supervisor": 143, "sidecar": 1})


def test_every_pod_that_could_not_start_is_replaced(cluster):
    cluster.apply(with_a_sidecar(export("kubernetes").stdout))
    cluster.wait_until(lambda: len(cluster.list("pods")) == 3)
    for pod in cluster.list("pods"):
        report_end(cluster, pod, {pod["spec"]["containers"][0]["name"]: 128, "sidecar": 1}, "StartError")
    cluster.wait_until(lambda: len(cluster.list("pods")) == 6)
    assert [len(cluster.pods_of(job)) for job in (SUPERVISOR, *SLICES)] == [2, 2, 2]


# Training


class Training:
    """`jobs/train.py`, exported for two slices and applied to the cluster."""

    def __init__(self, cluster, kubelet, folder):
        self.cluster = cluster
        self.kubelet = kubelet
        self.folder = folder
        self.run_dir = cluster.directory_of_claim(NAME) / (folder / "run").relative_to("/")

    def start(self, *flags, kind="kubernetes", **options):
        (self.folder / "run").mkdir()  # the mount point, which a container runtime would make
        policy = write_policy(self.folder, slices={"poll_interval": "100ms"})
        script = [TRAIN, self.folder, json.dumps({"steps": STEPS, "pause": 0.05} | options)]
        exported = export(kind, f"--run-dir={self.folder}/run", *flags, policy=policy, script=script)
        create_secret(self.cluster, exported.stderr)
        self.cluster.apply(exported.stdout if kind == "kubernetes" else as_plain_jobs(exported.stdout))

    def start_and_commit(self, job):
        """Returns the pod of `job`, once a snapshot has been committed in memory."""
        for number in range(4):
            self.cluster.add_node(f"node{number}")
        self.start(faults=[[1, 12, 0, "await_draining"]])  # or the run might complete before the test has struck
        self.kubelet.until(lambda: self.steps_of("committed"))
        [pod] = self.kubelet.pods_of(job)
        return pod

    def steps_of(self, event):
        lines = journal(self.run_dir) if (self.run_dir / "journal.jsonl").exists() else []
        return [line["input"]["step"] for line in lines if line["event"] == event]

    @property
    def charges(self):
        return journal(self.run_dir)[-1]["budget"]["total_retries"]

    def ending(self, job=SUPERVISOR):
        [ending] = self.kubelet.until(lambda: self.cluster.job_conditions(job) & {"Complete", "Failed"})
        return ending

    def assert_slices_end(self):
        """Checks that their pods will not be created again. `Complete` would wait for one on an unreachable node."""
        self.kubelet.until(lambda: all("SuccessCriteriaMet" in self.cluster.job_conditions(job) for job in SLICES))

    def assert_recovers(self, lost, undisturbed):
        """Checks that only the pod `lost` is replaced, that no committed step is repeated, and the result."""
        committed = self.steps_of("committed")[-1]
        assert self.ending() == "Complete"
        self.assert_slices_end()
        assert [pod.job for pod in self.kubelet.pods[3:]] == [lost.job]
        assert committed <= self.steps_of("resumed")[-1] < STEPS
        supervisor_log = self.kubelet.pods_of(SUPERVISOR)[-1].log.read_text()
        assert re.findall(r"restoring step \d+ from (\w+)", supervisor_log) == ["memory"]
        assert result_of(self.folder) == undisturbed


@pytest.fixture
def training(cluster, tmp_path):
    with Network() as network, Kubelet(cluster, network, tmp_path) as kubelet:
        yield Training(cluster, kubelet, tmp_path)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The result of the same training on this machine, with no fault."""
    folder = tmp_path_factory.mktemp("undisturbed")
    Supervised(folder, write_policy(folder), flags=("--slices", "2"), steps=STEPS).ends_with(0)
    return result_of(folder)


def test_a_killed_worker_pod_is_replaced(training, undisturbed):
    pod = training.start_and_commit(SLICES[0])
    pod.kill()
    training.assert_recovers(pod, undisturbed)
    assert (pod.exit_code, training.charges) == (137, 1)


def test_an_evicted_worker_pod_saves_and_is_replaced_at_no_charge(training, undisturbed):
    pod = training.start_and_commit(SLICES[1])
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
    training.cluster.request("POST", f"pods/{pod.name}/eviction", eviction)
    training.assert_recovers(pod, undisturbed)
    assert (pod.exit_code, training.charges) == (143, 0)
    assert [line["step"] for line in records(training.folder, "steps") if line["rank"] == 0] == list(range(STEPS))


def test_a_worker_pod_on_an_unreachable_node_is_replaced_though_it_never_ends(training, undisturbed):
    pod = training.start_and_commit(SLICES[1])
    training.kubelet.lose_node(pod)
    training.assert_recovers(pod, undisturbed)
    assert training.cluster.request("GET", f"pods/{pod.name}")["status"]["phase"] == "Running"


def test_a_killed_supervisor_pod_is_replaced_and_takes_its_agents_back(training, undisturbed):
    pod = training.start_and_commit(SUPERVISOR)
    pod.kill()
    training.assert_recovers(pod, undisturbed)


def test_an_evicted_supervisor_pod_saves_and_the_worker_pods_stay(training, undisturbed):
    pod = training.start_and_commit(SUPERVISOR)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
    training.cluster.request("POST", f"pods/{pod.name}/eviction", eviction)
    training.assert_recovers(pod, undisturbed)
    assert (pod.exit_code, training.charges) == (143, 0)
    uid = training.cluster.request("GET", f"jobs/{SUPERVISOR}")["metadata"]["uid"]
    assert (training.run_dir / "completed-by").read_text() == uid


def test_a_bug_fails_the_job_without_a_retry(training):
    training.cluster.add_node("only", resources={"pods": 10})
    training.start(faults=[[0, 7, 1, "raise_a_bug"]])
    assert training.ending() == "Failed"
    training.assert_slices_end()
    assert len(training.cluster.list("pods")) == 3
    assert {line["attempt"] for line in records(training.folder, "steps")} == {1}
    assert "my own bug" in training.kubelet.pods_of(SUPERVISOR)[0].log.read_text()


def test_the_jobs_in_a_jobset_train_with_two_hosts_in_each_slice(training):
    training.cluster.add_node("only", resources={"pods": 10})
    training.start("--workers-per-slice=2", "--env=JAX_NUM_CPU_DEVICES=1", kind="jobset", steps=5)
    assert training.ending(f"{NAME}-supervisor-0") == "Complete"
    ranks = {(line["rank"], line["slice"]) for line in records(training.folder, "steps")}
    assert ranks == {(0, 0), (1, 0), (2, 1), (3, 1)}
