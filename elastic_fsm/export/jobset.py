"""A JobSet for Kubernetes: a Job for each slice, and a pod for each worker."""

import math
import re
from collections.abc import Iterator
from typing import Any

import yaml

from elastic_fsm.export.header import header
from elastic_fsm.export.request import JobFile, Request
from elastic_fsm.export.restarts import BACKSTOP, loss_codes, most_in_all
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER

_PORT = 8476
_FROM_THE_POD = {
    "ELASTIC_FSM_JOB": "metadata.labels['jobset.sigs.k8s.io/jobset-uid']",
    "ELASTIC_FSM_RESTARTS": "metadata.labels['jobset.sigs.k8s.io/restart-attempt']",
    "ELASTIC_FSM_SLICE": "metadata.labels['jobset.sigs.k8s.io/job-index']",
    "ELASTIC_FSM_WORKER": "metadata.annotations['batch.kubernetes.io/job-completion-index']",
    "ELASTIC_FSM_JOBSET": "metadata.labels['jobset.sigs.k8s.io/jobset-name']",
}


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Kubernetes reads more words as numbers and booleans than PyYAML does, such as `1e3` and `y`.
        plain = re.fullmatch(r"[A-Za-z][\w./-]+", data, re.ASCII)
        simple = data.isascii() and data.replace("\n", "").isprintable()
        style = None if plain else '"' if not simple else "|" if "\n" in data else "'"
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, all(type(item) is int for item in data))


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)


def manifest(request: Request, image: str, name: str | None, claim: str | None) -> JobFile:
    name = name or request.name
    claim = claim or name
    notes = (*request.notes(), *_notes(request, claim))
    job = {
        "completionMode": "Indexed",
        "completions": request.workers_per_slice,
        "parallelism": request.workers_per_slice,
        "backoffLimit": 0,  # JAX cannot take one new pod in, so any failure goes up to the JobSet
        "podFailurePolicy": {"rules": _pod_rules(request.policy)},
        "template": {"spec": _pod(request, image, claim)},
    }
    if (limit := request.policy.timeouts.job) < NEVER:
        job = {"activeDeadlineSeconds": math.ceil(limit)} | job
    jobset = {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"name": name},
        "spec": {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "failurePolicy": _failure_policy(request.policy),
            "replicatedJobs": [{"name": "slice", "replicas": request.slices, "template": {"spec": job}}],
        },
    }
    text = yaml.dump(jobset, Dumper=_Dumper, sort_keys=False, width=2**31)
    return JobFile(f"{header(request.policy, notes)}\n{text}", notes)


def _pod_rules(policy: Policy) -> list[dict[str, Any]]:
    """A loss matches none of these, and fails its Job by the backoff limit."""
    preempted = policy.exit_codes.preempted
    return [
        {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [preempted]}},
        {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": sorted([preempted, *loss_codes(policy)])}},
    ]


def _failure_policy(policy: Policy) -> dict[str, Any]:
    """Only a Job's message says which pod rule failed it. Of several failed Jobs, the earliest rule's decides."""
    return {
        "maxRestarts": most_in_all(policy),
        "restartStrategy": "BlockingRecreate",  # the old pods must have saved, and let go of the run folder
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


def _pod(request: Request, image: str, claim: str) -> dict[str, Any]:
    env: list[dict[str, Any]] = [
        {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in _FROM_THE_POD.items()
    ]
    first_pod = "$(ELASTIC_FSM_JOBSET)-slice-0-0.$(ELASTIC_FSM_JOBSET)"
    container = {
        "name": "worker",
        "image": image,
        "command": ["python3"],
        # Kubernetes fills in $(NAME), and reads $$ as $.
        "args": [re.sub(r"\$(?=[$(])", "$$", word) for word in request.task_arguments()],
        "env": [*env, {"name": "ELASTIC_FSM_COORDINATOR", "value": f"{first_pod}:{_PORT}"}],
        # With the sub-path, runs that share a claim do not share a folder.
        "volumeMounts": [{"name": "run-dir", "mountPath": request.run_dir, "subPath": request.run_dir.lstrip("/")}],
    }
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": request.grace,
        "containers": [container],
        "volumes": [{"name": "run-dir", "persistentVolumeClaim": {"claimName": claim}}],
    }


def _notes(request: Request, claim: str) -> Iterator[str]:
    if request.policy.retries.total == NEVER and request.policy.retries.max:
        yield f"retries.total: a JobSet needs a limit, so it is {BACKSTOP}. The run itself keeps to retries.max."
    yield f"preemption.grace: a pod asks for {request.grace} s after SIGTERM. A spot node may give less."
    yield f"The run folder {request.run_dir} is on the claim {claim}, which must exist and be ReadWriteMany."
    yield f"The image needs {request.command[0]}, and a python3 that has elastic-fsm."
    yield "Add the pods' resources, such as GPUs or TPUs, and what places each slice on its nodes."
