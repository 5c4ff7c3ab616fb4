"""Writes a Service and plain Jobs, for a Kubernetes cluster that has no JobSet controller."""

from elastic_fsm.export.job_file import JobFile
from elastic_fsm.export.kubernetes_jobs import NODE_POOL_LABEL, KubernetesJobs
from elastic_fsm.export.kubernetes_yaml import Fields

_SLICE_LABEL = "elastic-fsm/slice"
_JOB_NAME_LABEL = "batch.kubernetes.io/job-name"  # Kubernetes puts it on a Job's pods

_QUEUE_NOTE = (
    "Kueue admits each Job by itself, so the supervisor may wait for slices that are still queued, for up to "
    "timeouts.wait. It admits a JobSet as a whole."
)


def kubernetes_manifest(jobs: KubernetesJobs) -> JobFile:
    """Returns a manifest for `kubectl apply`. The supervisor's Job has the job's own name, and the run's status."""
    service = {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": jobs.name, "labels": jobs.labels},
        "spec": {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": jobs.labels},
    }
    supervisor = _job(jobs, jobs.name, jobs.supervisor_job_spec())
    slices = [_slice_job(jobs, index) for index in range(jobs.job.offered_slices)]
    notes = [_QUEUE_NOTE] if jobs.queue else []
    return jobs.job_file([service, supervisor, *slices], *notes)


def _slice_job(jobs: KubernetesJobs, index: int) -> Fields:
    name = f"{jobs.name}-slice-{index}"
    spec = jobs.slice_job_spec(f"{jobs.name}-0", _SLICE_LABEL)  # an Indexed Job names a pod's host JOB-INDEX
    spec["template"]["metadata"]["labels"][_SLICE_LABEL] = str(index)
    if jobs.needs_a_node_pool_per_slice:
        spec["template"]["spec"]["affinity"] = _exclusive_node_pool(name)
    return _job(jobs, name, spec)


def _job(jobs: KubernetesJobs, name: str, spec: Fields) -> Fields:
    metadata = {"name": name, "labels": jobs.labels | jobs.queue_labels}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def _exclusive_node_pool(job_name: str) -> Fields:
    """Returns the affinity that keeps a Job's pods in one node pool, and every other slice out of it."""
    own_pods = {"matchLabels": {_JOB_NAME_LABEL: job_name}}
    other_slices = {
        "matchExpressions": [
            {"key": _SLICE_LABEL, "operator": "Exists"},
            {"key": _JOB_NAME_LABEL, "operator": "NotIn", "values": [job_name]},
        ]
    }
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    in_the_pool = {"topologyKey": NODE_POOL_LABEL}
    in_any_namespace: Fields = {"namespaceSelector": {}}
    return {
        "podAffinity": {required: [{"labelSelector": own_pods} | in_the_pool]},
        "podAntiAffinity": {required: [{"labelSelector": other_slices} | in_the_pool | in_any_namespace]},
    }
