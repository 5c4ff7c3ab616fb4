"""The subcommands of `elastic-fsm export` for Kubernetes: they check the flags, and print a manifest."""

import math
import posixpath
import re
from collections.abc import Callable
from typing import Any

import click

from elastic_fsm.api import bucket_url
from elastic_fsm.cli.common import checked
from elastic_fsm.cli.export import export_command, print_job_file
from elastic_fsm.export.exported_job import MAX_NAME_LENGTH, ExportedJob
from elastic_fsm.export.jobset import jobset_manifest
from elastic_fsm.export.kubernetes import kubernetes_manifest
from elastic_fsm.export.kubernetes_jobs import GPU, OWN_VARIABLES, TPU, Accelerators, KubernetesJobs
from elastic_fsm.policy.loader import load_policy
from elastic_fsm.rpc.handshake import TOKEN_VARIABLE

_MAX_CHIPS_PER_HOST = 8

_UTF_8 = "[^\ud800-\udfff]*"
_OBJECT_NAME = r"[a-z0-9][a-z0-9.-]{0,252}(?<![.-])"
_LABEL_VALUE = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}(?<![_.-])"
_POSITIVE_NUMBER = r"(?=[0-9.]*[1-9])[0-9]+(\.[0-9]+)?"

# Kubernetes would refuse other values later, or never start the pods. For each flag: a pattern, and the same in words.
_VALID_VALUES = {
    "--image": (r"\S+", "an image, such as registry.example/train:1"),
    "--name": (
        rf"[a-z][a-z0-9-]{{0,{MAX_NAME_LENGTH - 1}}}(?<!-)",
        f"a name of up to {MAX_NAME_LENGTH} characters from a-z, 0-9 and -",
    ),
    "--claim": (_OBJECT_NAME, "a claim's name, of a-z, 0-9, . and -"),
    "--secret": (_OBJECT_NAME, "a Secret's name, of a-z, 0-9, . and -"),
    "--service-account": (_OBJECT_NAME, "a service account's name, of a-z, 0-9, . and -"),
    "--queue": (_LABEL_VALUE, "a LocalQueue's name, of up to 63 characters"),
    "--tpu": (rf"(?=tpu){_LABEL_VALUE}", "GKE's name for a type of TPU, such as tpu-v6e-slice"),
    "--tpu-topology": (r"[1-9][0-9]{0,3}(x[1-9][0-9]{0,3}){1,2}", "a topology, such as 4x4 or 2x2x4"),
    "--cpus": (rf"{_POSITIVE_NUMBER}m?", "a number of CPUs, such as 8 or 500m"),
    "--memory": (rf"{_POSITIVE_NUMBER}[MGT]i?", "an amount with its unit, such as 200Gi"),
    "--node-selector": (rf"({_OBJECT_NAME}/)?{_LABEL_VALUE}=({_LABEL_VALUE})?", "a node's label, as KEY=VALUE"),
    "--env": (rf"[A-Za-z_][A-Za-z0-9_]*={_UTF_8}", "a variable, as NAME=VALUE in UTF-8"),
    "--run-dir": ("/+[^:/][^:]*", "a directory in the container, such as /runs/a, with no colon"),
    "SCRIPT": (_UTF_8, "paths and arguments in UTF-8"),
}


def _require_valid(flag: str, value: str) -> None:
    pattern, wanted = _VALID_VALUES[flag]
    if not re.fullmatch(pattern, value):
        raise click.BadParameter(f"Kubernetes needs {wanted}", param_hint=flag)


def _checked_option(flag: str, **settings: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def check(context: click.Context, option: click.Parameter, given: Any) -> Any:
        for value in given if option.multiple else [given]:
            if value is not None:
                _require_valid(flag, value)
        return given

    return click.option(flag, callback=check, **settings)


def _kubernetes_command(function: Callable[..., None]) -> click.Command:
    """Makes `function` a subcommand of `export`, with the flags that both Kubernetes exports share."""
    options = [
        _checked_option("--image", required=True, help="An image with SCRIPT and a python3 that has elastic-fsm."),
        _checked_option("--name", help="The job's name. By default, from the names of SCRIPT and the run directory."),
        _checked_option("--claim", help="The PersistentVolumeClaim for the run directory. By default, the job's name."),
        _checked_option("--secret", help="The Secret with the key `token`. By default, the job's name."),
        click.option("--gpus", type=click.IntRange(min=1), help="NVIDIA GPUs for each worker pod."),
        _checked_option("--tpu", metavar="TYPE", help="GKE's name for the slices' TPUs, such as tpu-v6e-slice."),
        _checked_option("--tpu-topology", help="The chips of one slice, such as 4x4. Its hosts share them equally."),
        _checked_option("--cpus", help="CPUs to reserve for each worker pod."),
        _checked_option("--memory", help="Memory for each worker pod, snapshots included, such as 200Gi."),
        _checked_option("--node-selector", multiple=True, metavar="KEY=VALUE", help="A label of the workers' nodes."),
        _checked_option("--queue", help="The Kueue LocalQueue to wait in."),
        _checked_option("--service-account", help="The service account of every pod, such as one for a bucket."),
        _checked_option("--env", multiple=True, metavar="NAME=VALUE", help="A variable to set in every pod."),
    ]
    for option in reversed(options):
        function = option(function)
    return export_command(function)


@_kubernetes_command
def jobset(**flags: Any) -> None:
    """Print a JobSet for kubectl apply. SCRIPT and the run directory are paths in the container."""
    print_job_file(jobset_manifest(_kubernetes_jobs(**flags)))


@_kubernetes_command
def kubernetes(**flags: Any) -> None:
    """Print plain Jobs and a Service for kubectl apply. SCRIPT and the run directory are paths in the container."""
    print_job_file(kubernetes_manifest(_kubernetes_jobs(**flags)))


def _kubernetes_jobs(
    *,
    image: str,
    name: str | None,
    claim: str | None,
    secret: str | None,
    gpus: int | None,
    tpu: str | None,
    tpu_topology: str | None,
    cpus: str | None,
    memory: str | None,
    node_selector: tuple[str, ...],
    queue: str | None,
    service_account: str | None,
    env: tuple[str, ...],
    **shared_flags: Any,
) -> KubernetesJobs:
    job = _exported_job(**shared_flags)
    name = name or job.name
    environment = dict(each.split("=", 1) for each in env)
    if TOKEN_VARIABLE in environment:
        raise click.BadParameter("the token must not be in the job file; use --secret", param_hint="--env")
    if taken := OWN_VARIABLES.intersection(environment):
        raise click.BadParameter(f"the job file sets {min(taken)} itself", param_hint="--env")
    return KubernetesJobs(
        job=job,
        name=name,
        image=image,
        claim=claim or name,
        secret=secret or name,
        queue=queue,
        service_account=service_account,
        environment=environment,
        accelerators=_accelerators(gpus, tpu, tpu_topology, job.workers_per_slice),
        cpus=cpus,
        memory=memory,
        node_selector=dict(each.split("=") for each in node_selector),
    )


def _exported_job(
    *,
    policy: str,
    slices: int,
    run_dir: str,
    checkpoint_dir: str | None,
    workers_per_slice: int,
    on_event: tuple[str, ...],
    progress_from: str | None,
    progress_timeout: str | None,
    command: tuple[str, ...],
) -> ExportedJob:
    mount = posixpath.normpath(posixpath.join("/", run_dir))
    _require_valid("--run-dir", mount)
    # Only a bucket is allowed: no other directory is on a volume, so its checkpoints would be deleted with the pod.
    bucket = None if checkpoint_dir is None else checked(bucket_url, checkpoint_dir, "--checkpoint-dir")
    if progress_from is not None and not progress_from.startswith("/"):
        if ":" not in progress_from:
            raise click.BadParameter("write an absolute path in the container, or a URL", param_hint="--progress-from")
        progress_from = checked(bucket_url, progress_from, "--progress-from")
    _require_valid("SCRIPT", " ".join((run_dir, bucket or "", progress_from or "", *on_event, *command)))
    return ExportedJob(
        policy=load_policy(policy),
        offered_slices=slices,
        workers_per_slice=workers_per_slice,
        run_dir=mount,
        command=command,
        checkpoint_dir=bucket,
        progress_from=progress_from,
        progress_timeout=progress_timeout,
        on_event=on_event,
    )


def _accelerators(gpus: int | None, tpu: str | None, topology: str | None, hosts: int) -> Accelerators | None:
    if not tpu and not topology:
        return Accelerators(GPU, gpus, node_selector={}) if gpus else None
    if gpus or not tpu or not topology:
        raise click.UsageError("give either --gpus, or both --tpu and --tpu-topology")
    chips = math.prod(int(length) for length in topology.split("x"))
    if chips % hosts or chips // hosts > _MAX_CHIPS_PER_HOST:
        message = (
            f"a {topology} slice has {chips} chips, which do not fit {hosts} hosts with an equal share of at most "
            f"{_MAX_CHIPS_PER_HOST}; most TPU hosts have 4"
        )
        raise click.BadParameter(message, param_hint="--workers-per-slice")
    labels = {"cloud.google.com/gke-tpu-accelerator": tpu, "cloud.google.com/gke-tpu-topology": topology}
    return Accelerators(TPU, chips // hosts, node_selector=labels)
