"""Writes a JobSet, whose controller creates the supervisor's Job, a Job for each slice, and their Service."""

from elastic_fsm.export.job_file import JobFile
from elastic_fsm.export.kubernetes_jobs import NODE_POOL_LABEL, KubernetesJobs
from elastic_fsm.export.kubernetes_yaml import Fields


def jobset_manifest(jobs: KubernetesJobs) -> JobFile:
    """Returns a manifest for `kubectl apply`."""
    # JobSet names a pod's host JOBSET-REPLICATED_JOB-JOB_INDEX-POD_INDEX.
    slice_job: Fields = {
        "spec": jobs.slice_job_spec(f"{jobs.name}-supervisor-0-0", slice_label="jobset.sigs.k8s.io/job-index")
    }
    if jobs.needs_a_node_pool_per_slice:
        # On the JobSet itself, the annotation would also reserve a node pool for the supervisor.
        annotations = {"alpha.jobset.sigs.k8s.io/exclusive-topology": NODE_POOL_LABEL}
        slice_job = {"metadata": {"annotations": annotations}} | slice_job
    jobset = {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"name": jobs.name, "labels": jobs.labels | jobs.queue_labels},
        "spec": {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            # With no failurePolicy, a JobSet never restarts, and fails when a Job does. Only the supervisor's can.
            "successPolicy": {"operator": "All", "targetReplicatedJobs": ["supervisor"]},
            "replicatedJobs": [
                {"name": "supervisor", "replicas": 1, "template": {"spec": jobs.supervisor_job_spec()}},
                {"name": "slice", "replicas": jobs.job.offered_slices, "template": slice_job},
            ],
        },
    }
    return jobs.job_file([jobset])
