"""Shares this machine's GPUs out among the workers that run on it."""

import shutil
import subprocess
from collections.abc import Mapping

from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.supervisor.job import JobSpec


def count_gpus(environment: Mapping[str, str]) -> int:
    tool = shutil.which("nvidia-smi", path=environment.get("PATH"))
    if tool is None or environment.get("JAX_PLATFORMS", "").lower() == "cpu":
        return 0
    if (visible := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(bool(name.strip()) and not name.startswith("-") for name in visible.split(","))
    listing = subprocess.run([tool, "--list-gpus"], capture_output=True, text=True, timeout=60).stdout
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def share_out_gpus(job: JobSpec, gpus: int) -> list[tuple[int, ...]]:
    """The GPUs of each worker of each slice, in order. A slice keeps its own through every resize."""
    workers = job.slices * (job.workers_per_slice or 1)
    each = job.devices_per_slice * job.slices // workers if job.devices_per_slice else max(1, gpus // workers)
    if 0 < gpus < each * workers:
        raise ElasticRuntimeError(
            f"{workers} workers need {each * workers} GPUs, and this host has {gpus}; "
            "ask for fewer, or set JAX_PLATFORMS=cpu"
        )
    return [tuple(range(worker * each, (worker + 1) * each)) if gpus else () for worker in range(workers)]
