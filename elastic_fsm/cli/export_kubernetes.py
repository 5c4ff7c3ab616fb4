"""The subcommands of `elastic-fsm export` for Kubernetes: they check the flags, and print a manifest."""

import posixpath
import re

import click

from elastic_fsm.api import bucket_url
from elastic_fsm.cli.common import checked
from elastic_fsm.cli.export import export_command, print_job_file
from elastic_fsm.export.exported_job import MAX_NAME_LENGTH, ExportedJob
from elastic_fsm.export.jobset import jobset_manifest
from elastic_fsm.policy.loader import load_policy


@export_command
@click.option("--image", required=True, help="A container image with SCRIPT and a python3 that has elastic-fsm.")
@click.option("--name", help="The JobSet's name. By default, made from the names of SCRIPT and the run directory.")
@click.option("--claim", help="The PersistentVolumeClaim for the run directory. By default, the JobSet's name.")
def jobset(
    policy: str,
    slices: int,
    run_dir: str,
    checkpoint_dir: str | None,
    workers_per_slice: int,
    image: str,
    name: str | None,
    claim: str | None,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Print a JobSet for kubectl apply. SCRIPT and the run directory are paths in the container."""
    _require("--image", image, r"\S+", "an image, such as registry.example/train:1")
    name_pattern = rf"[a-z][a-z0-9-]{{0,{MAX_NAME_LENGTH - 1}}}(?<!-)"
    _require("--name", name, name_pattern, f"a name of up to {MAX_NAME_LENGTH} characters from a-z, 0-9 and -")
    _require("--claim", claim, r"[a-z0-9][a-z0-9.-]{0,252}(?<![.-])", "a claim's name, of a-z, 0-9, . and -")
    mount = posixpath.normpath(posixpath.join("/", run_dir))
    _require("--run-dir", mount, "/+[^:/][^:]*", "a directory in the container, such as /runs/a, with no colon")
    # Only a bucket is allowed: no other directory is on a volume, so its checkpoints would be deleted with the pod.
    bucket = None if checkpoint_dir is None else checked(bucket_url, checkpoint_dir, "--checkpoint-dir")
    text = " ".join((run_dir, bucket or "", script, *args))
    _require("SCRIPT", text, "[^\ud800-\udfff]*", "paths and arguments in UTF-8")
    job = ExportedJob(
        policy=load_policy(policy),
        offered_slices=slices,
        workers_per_slice=workers_per_slice,
        run_dir=mount,
        command=(script, *args),
        checkpoint_dir=bucket,
    )
    print_job_file(jobset_manifest(job, image=image, name=name, claim=claim))


def _require(flag: str, value: str | None, pattern: str, wanted: str) -> None:
    """Refuses a flag's value that Kubernetes would refuse later. `wanted` describes `pattern` in words."""
    if value is not None and not re.fullmatch(pattern, value):
        raise click.BadParameter(f"Kubernetes needs {wanted}", param_hint=flag)
