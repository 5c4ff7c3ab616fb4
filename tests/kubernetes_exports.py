"""Runs the Kubernetes exports, and finds the Jobs in what they print."""

import copy
import json
from pathlib import Path

import yaml
from commands import command

KINDS = ["jobset", "kubernetes"]
NAME = "train"

GPU_FLAGS = ["--gpus=8", "--cpus=30", "--memory=200Gi", "--node-selector=example.com/gpu=h100", "--queue=research"]
TPU_FLAGS = ["--tpu=tpu-v6e-slice", "--tpu-topology=2x4", "--workers-per-slice=2", "--service-account=trainer"]

# Arguments that a shell, Kubernetes or YAML would change if they were not quoted.
AWKWARD_ARGUMENTS = [
    *("a b", "it's", '"', "\\", "$(touch oops)", "$HOME", "$(ELASTIC_FSM_TOKEN)", "$$", "$$(A)"),
    *("", "*", "{a}", "--", "--help", "--policy", "a\n---\r\n", "\x1b[0m", "é\u2028😀"),
    *("y", "no", "null", "~", "1e3", "010", "12:00:00", "2026-01-01", "a: b", "#", "- a", "&a", "---"),
]


def export(kind, *flags, policy="pause_resume", script=("train.py",), code=0):
    """Runs `elastic-fsm export`. `flags` override the defaults here.

    `policy` is a name or a path, or a dict of changes to `pause_resume`, which is written to the working directory.
    """
    if isinstance(policy, dict):
        Path("policy.yaml").write_text(json.dumps({"version": 1, "extends": "pause_resume"} | policy))
        policy = "policy.yaml"
    defaults = [f"--policy={policy}", "--slices=2", "--run-dir=/runs/a", "--image=train:1", f"--name={NAME}"]
    return command("export", kind, *defaults, *flags, "--", *script, code=code)


def objects_in(text):
    return list(yaml.load_all(text, yaml.CSafeLoader))


def plain_objects(text):
    """Returns a manifest's Service and its Jobs, the supervisor's first. A JobSet is replaced by what it creates."""
    objects = objects_in(text)
    return list(_children(*objects)) if objects[0]["kind"] == "JobSet" else objects


def _children(jobset):
    """Models how the JobSet controller names and labels what it creates."""
    name = jobset["metadata"]["name"]
    network = jobset["spec"]["network"]
    assert network["enableDNSHostnames"]
    selector = {"jobset.sigs.k8s.io/jobset-name": name}
    spec = {"clusterIP": "None", "selector": selector, "publishNotReadyAddresses": network["publishNotReadyAddresses"]}
    yield {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}
    for replicated in jobset["spec"]["replicatedJobs"]:
        for index in range(replicated["replicas"]):
            job = {"apiVersion": "batch/v1", "kind": "Job"} | copy.deepcopy(replicated["template"])
            job.setdefault("metadata", {})["name"] = f"{name}-{replicated['name']}-{index}"
            job["spec"]["template"]["metadata"]["labels"] |= selector | {"jobset.sigs.k8s.io/job-index": str(index)}
            yield job
