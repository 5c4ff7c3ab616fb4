"""The Jobs that both Kubernetes exports are made of: one for the supervisor, and one for each slice.

Kubernetes replaces any pod that fails, without limit, and the policy's machine alone counts the retries. Only the
supervisor's own exit code can fail a Job.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from elastic_fsm.export.exported_job import ExportedJob
from elastic_fsm.export.job_file import JobFile, header_comment
from elastic_fsm.export.kubernetes_yaml import Fields, dump_objects, literal, without_empty
from elastic_fsm.rpc.handshake import TOKEN_VARIABLE

GPU = "nvidia.com/gpu"
TPU = "google.com/tpu"
JOB_UID_VARIABLE = "ELASTIC_FSM_JOB_UID"
"""Tells a pod that replaces another from the first of a Job that has been applied again."""
OWN_VARIABLES = frozenset({JOB_UID_VARIABLE, "JOB_COMPLETION_INDEX", "NODE_NAME", "SLICE_INDEX"})
NODE_POOL_LABEL = "cloud.google.com/gke-nodepool"

_PORT = 8470
_UNLIMITED = 2**31 - 1  # Kubernetes has no word for it
_LOST_NODE_SECONDS = 10  # how long a worker pod stays on a node that is marked as lost; Kubernetes' default is 300


@dataclass(frozen=True)
class Accelerators:
    """The GPUs or TPU chips of one worker pod."""

    resource: str
    count: int
    node_selector: Mapping[str, str]


@dataclass(frozen=True)
class KubernetesJobs:
    """An exported job, and the flags that only Kubernetes has."""

    job: ExportedJob
    name: str
    image: str
    claim: str  # the PersistentVolumeClaim that holds the run directory
    secret: str  # the Secret that holds the token
    queue: str | None
    service_account: str | None
    environment: Mapping[str, str]
    # The rest are for the worker pods only.
    accelerators: Accelerators | None
    cpus: str | None
    memory: str | None
    node_selector: Mapping[str, str]

    @property
    def labels(self) -> dict[str, str]:
        """The labels of every pod, and of every object in the file."""
        return {"app.kubernetes.io/name": "elastic-fsm", "app.kubernetes.io/instance": self.name}

    @property
    def queue_labels(self) -> dict[str, str]:
        return {"kueue.x-k8s.io/queue-name": self.queue} if self.queue else {}

    @property
    def needs_a_node_pool_per_slice(self) -> bool:
        """On GKE a TPU slice of several hosts is a node pool. A pool of single hosts holds many slices."""
        return self.accelerators is not None and self.accelerators.resource == TPU and self.job.workers_per_slice > 1

    def supervisor_job_spec(self) -> Fields:
        """Returns the spec of a Job that completes or fails as the run does."""
        arguments = self.job.supervisor_arguments("kubernetes", f"0.0.0.0:{_PORT}")
        container = self._container("supervisor", [literal(word) for word in arguments])
        container["resources"] = {"requests": {"cpu": "500m", "memory": "1Gi"}}
        uid = {"fieldRef": {"fieldPath": "metadata.labels['batch.kubernetes.io/controller-uid']"}}
        container["env"].append({"name": JOB_UID_VARIABLE, "valueFrom": uid})
        # Without `containerName`, the exit code of a sidecar that the cluster adds would match too.
        verdict = {"containerName": container["name"], "operator": "In", "values": self.job.final_exit_codes}
        return {
            "completionMode": "Indexed",  # which gives the pod a host name that its replacement keeps
            "completions": 1,
            "parallelism": 1,
            "backoffLimit": _UNLIMITED,
            "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": verdict}]},
            "template": self._pod_template(container),
        }

    def slice_job_spec(self, supervisor_host: str, slice_label: str) -> Fields:
        """Returns the spec of a Job with a pod for each host of a slice.

        `supervisor_host` is the host name of the supervisor's pod. The caller sees to it that each pod has the label
        `slice_label`, with its slice's index.
        """
        # It has no podFailurePolicy. With one, Kubernetes replaces a pod only once its node has confirmed that it has
        # ended, which an unreachable node never does.
        return {
            "completionMode": "Indexed",
            "completions": self.job.workers_per_slice,
            "parallelism": self.job.workers_per_slice,
            # The delay before a replacement doubles with each failure. `backoffLimit` would count those of the whole
            # slice together, so that one loss of seven hosts would cost ten minutes.
            "backoffLimitPerIndex": _UNLIMITED,
            "podReplacementPolicy": "TerminatingOrFailed",
            "template": self._worker_pod_template(self._agent_container(supervisor_host, slice_label)),
        }

    def job_file(self, objects: list[Fields], *more_notes: str) -> JobFile:
        notes = (*self.job.notes(), *self._notes(), *more_notes)
        return JobFile(f"{header_comment(self.job.policy, notes)}\n{dump_objects(objects)}", notes)

    def _agent_container(self, supervisor_host: str, slice_label: str) -> Fields:
        arguments = [
            *("-P", "-m", "elastic_fsm", "agent"),
            f"--join={supervisor_host}.{self.name}:{_PORT}",
            "--slice=$(SLICE_INDEX)",
            "--place=$(JOB_COMPLETION_INDEX)",  # Kubernetes sets it in the pods of an Indexed Job
            "--name=$(NODE_NAME)",
            f"--job-run-dir={literal(self.job.run_dir)}",
        ]
        container = self._container("agent", arguments)
        container["env"] += [
            {"name": "SLICE_INDEX", "valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{slice_label}']"}}},
            {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        ]
        limits: Fields = without_empty({"memory": self.memory})
        if self.accelerators:
            limits[self.accelerators.resource] = self.accelerators.count
        requests = without_empty({"cpu": self.cpus}) | limits  # a limit on CPUs would throttle the steps
        container["resources"] = without_empty({"requests": requests, "limits": limits})
        return without_empty(container)

    def _worker_pod_template(self, container: Fields) -> Fields:
        template = self._pod_template(container)
        spec = template["spec"]
        # A container's own /dev/shm has 64 MB, which is too little for NCCL and for data loaders.
        spec["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory"}})
        container["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
        spec["tolerations"] = [
            {"key": taint, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _LOST_NODE_SECONDS}
            for taint in ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
        ]
        node_selector = dict(self.node_selector)
        if self.accelerators:
            spec["tolerations"].append({"key": self.accelerators.resource, "operator": "Exists"})
            node_selector |= self.accelerators.node_selector
        return template | {"spec": without_empty(spec | {"nodeSelector": node_selector})}

    def _container(self, name: str, arguments: list[str]) -> Fields:
        variables = [{"name": key, "value": literal(value)} for key, value in self.environment.items()]
        token = {"name": TOKEN_VARIABLE, "valueFrom": {"secretKeyRef": {"name": self.secret, "key": "token"}}}
        run_dir = self.job.run_dir
        return {
            "name": name,
            "image": self.image,
            "command": ["python3"],
            "args": arguments,
            "env": [*variables, token],
            # The sub-path gives each run its own directory when several runs share a claim.
            "volumeMounts": [{"name": "run-dir", "mountPath": run_dir, "subPath": run_dir.lstrip("/")}],
        }

    def _pod_template(self, container: Fields) -> Fields:
        # The autoscaler would otherwise interrupt the run to pack its pods onto fewer nodes.
        annotations = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
        spec = {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": self.job.grace_seconds,
            "subdomain": self.name,
            "shareProcessNamespace": True,  # process 1 is then Kubernetes' own, which reaps a killed worker's children
            "serviceAccountName": self.service_account,
            "containers": [container],
            "volumes": [{"name": "run-dir", "persistentVolumeClaim": {"claimName": self.claim}}],
        }
        return {"metadata": {"labels": self.labels, "annotations": annotations}, "spec": without_empty(spec)}

    def _notes(self) -> Iterator[str]:
        job = self.job
        yield f"preemption.grace: a pod asks for {job.grace_seconds} s after SIGTERM. A spot node may give less."
        yield f"The run directory {job.run_dir} is on the claim {self.claim}, which must exist and be ReadWriteMany."
        yield f"The image needs {job.module or job.command[0]}, and a python3 that has elastic-fsm."
        yield (
            f"The token is in the Secret {self.secret}. Create it once: "
            f"openssl rand -hex 32 | kubectl create secret generic {self.secret} --from-file=token=/dev/stdin"
        )
        if not self.accelerators:
            yield "The pods ask for no accelerator. To train on one, export again with --gpus or --tpu."
