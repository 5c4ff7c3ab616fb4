"""Writes a Kubernetes JobSet manifest, which has a Job for each slice and a pod for each worker."""

import math
import re
from collections.abc import Iterator
from typing import Any

import yaml

from elastic_fsm.export.exported_job import ExportedJob
from elastic_fsm.export.job_file import JobFile, header_comment
from elastic_fsm.export.restarts import DEFAULT_MAX_RESTARTS, loss_codes, max_total_restarts
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER

_COORDINATOR_PORT = 8476

# The environment variables that tell a task its place in the job, and the pod metadata that Kubernetes fills them from.
_POD_METADATA_VARIABLES = {
    "ELASTIC_FSM_JOB": "metadata.labels['jobset.sigs.k8s.io/jobset-uid']",
    "ELASTIC_FSM_RESTARTS": "metadata.labels['jobset.sigs.k8s.io/restart-attempt']",
    "ELASTIC_FSM_SLICE": "metadata.labels['jobset.sigs.k8s.io/job-index']",
    "ELASTIC_FSM_WORKER": "metadata.annotations['batch.kubernetes.io/job-completion-index']",
    "ELASTIC_FSM_JOBSET": "metadata.labels['jobset.sigs.k8s.io/jobset-name']",
}


class _KubernetesYamlDumper(yaml.SafeDumper):
    """Writes YAML in which Kubernetes reads every string as a string, with each list of exit codes on one line."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Kubernetes reads more words as numbers and booleans than PyYAML does, such as `1e3` and `y`.
        if re.fullmatch(r"[A-Za-z][\w./-]+", data, re.ASCII):
            style = None
        elif data.isascii() and data.replace("\n", "").isprintable():
            style = "|" if "\n" in data else "'"
        else:
            style = '"'  # the only style that has escapes
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, all(type(item) is int for item in data))


_KubernetesYamlDumper.add_representer(str, _KubernetesYamlDumper.represent_str)
_KubernetesYamlDumper.add_representer(list, _KubernetesYamlDumper.represent_list)


def jobset_manifest(job: ExportedJob, image: str, name: str | None, claim: str | None) -> JobFile:
    """Returns a manifest for `kubectl apply`. `claim` names the PersistentVolumeClaim that holds the run directory."""
    name = name or job.name
    claim = claim or name
    notes = (*job.notes(), *_notes(job, claim))
    job_spec = {
        "completionMode": "Indexed",
        "completions": job.workers_per_slice,
        "parallelism": job.workers_per_slice,
        "backoffLimit": 0,  # a single new pod cannot join a running JAX job, so the JobSet must restart them all
        "podFailurePolicy": {"rules": _pod_failure_rules(job.policy)},
        "template": {"spec": _pod_spec(job, image, claim)},
    }
    if (limit := job.policy.timeouts.job) < NEVER:
        job_spec = {"activeDeadlineSeconds": math.ceil(limit)} | job_spec
    jobset = {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"name": name},
        "spec": {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "failurePolicy": _jobset_failure_policy(job.policy),
            "replicatedJobs": [{"name": "slice", "replicas": job.slices, "template": {"spec": job_spec}}],
        },
    }
    text = yaml.dump(jobset, Dumper=_KubernetesYamlDumper, sort_keys=False, width=2**31)
    return JobFile(f"{header_comment(job.policy, notes)}\n{text}", notes)


def _pod_failure_rules(policy: Policy) -> list[dict[str, Any]]:
    """Returns the rules that tell a preemption (indices 0 and 1) from a bug (index 2) when a pod fails.

    A loss matches no rule. It fails its Job through `backoffLimit`, which the JobSet sees as a different reason.
    """
    preempted = policy.exit_codes.preempted
    return [
        {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [preempted]}},
        {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": sorted([preempted, *loss_codes(policy)])}},
    ]


def _jobset_failure_policy(policy: Policy) -> dict[str, Any]:
    """Returns the rules by which the JobSet restarts or fails once one of its Jobs has failed.

    A Job gives the same reason for every pod failure rule, so a bug is recognised by the rule's index in the message.
    If several Jobs have failed, the first rule that matches any of them decides, so the rule for a bug comes first.
    """
    return {
        "maxRestarts": max_total_restarts(policy),
        "restartStrategy": "BlockingRecreate",  # the old pods must first save and release the run directory's lock
        "rules": [
            {
                "name": "bug",
                "action": "FailJobSet",
                "onJobFailureReasons": ["PodFailurePolicy"],
                "onJobFailureMessagePatterns": ["rule at index 2"],
            },
            {"name": "outOfTime", "action": "FailJobSet", "onJobFailureReasons": ["DeadlineExceeded"]},
            {
                "name": "preempted",
                "action": "RestartJobSetAndIgnoreMaxRestarts",
                "onJobFailureReasons": ["PodFailurePolicy"],
            },
            {"name": "lost", "action": "RestartJobSet"},
        ],
    }


def _pod_spec(job: ExportedJob, image: str, claim: str) -> dict[str, Any]:
    env: list[dict[str, Any]] = [
        {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in _POD_METADATA_VARIABLES.items()
    ]
    first_pod = "$(ELASTIC_FSM_JOBSET)-slice-0-0.$(ELASTIC_FSM_JOBSET)"
    container = {
        "name": "worker",
        "image": image,
        "command": ["python3"],
        # Kubernetes expands $(NAME) and reads $$ as $, so both are escaped to reach the script unchanged.
        "args": [re.sub(r"\$(?=[$(])", "$$", word) for word in job.task_arguments()],
        "env": [*env, {"name": "ELASTIC_FSM_COORDINATOR", "value": f"{first_pod}:{_COORDINATOR_PORT}"}],
        # The sub-path gives each run its own directory when several runs share a claim.
        "volumeMounts": [{"name": "run-dir", "mountPath": job.run_dir, "subPath": job.run_dir.lstrip("/")}],
    }
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": job.grace_seconds,
        "containers": [container],
        "volumes": [{"name": "run-dir", "persistentVolumeClaim": {"claimName": claim}}],
    }


def _notes(job: ExportedJob, claim: str) -> Iterator[str]:
    if job.policy.retries.total == NEVER and job.policy.retries.max:
        yield (
            f"retries.total: a JobSet needs a limit, so maxRestarts is {DEFAULT_MAX_RESTARTS}. "
            "The run itself still enforces retries.max."
        )
    yield f"preemption.grace: a pod asks for {job.grace_seconds} s after SIGTERM. A spot node may give less."
    yield f"The run directory {job.run_dir} is on the claim {claim}, which must exist and be ReadWriteMany."
    yield f"The image needs {job.command[0]}, and a python3 that has elastic-fsm."
    yield "Add the pods' resources, such as GPUs or TPUs, and the selectors that place each slice on its nodes."
