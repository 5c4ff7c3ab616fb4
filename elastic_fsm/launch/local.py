"""A pool of processes on this machine."""

import os
import shutil
import socket
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from elastic_fsm.launch.forks import Zygote
from elastic_fsm.launch.output import Output
from elastic_fsm.launch.pool import Process
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.uplink import Assignment


@dataclass(frozen=True)
class Plan:
    """What to run, and on what."""

    command: Sequence[str]  # the script, then its arguments
    run_dir: Path
    slices: int
    workers_per_slice: int = 1
    devices_per_slice: int | None = None
    environment: Mapping[str, str] = field(default_factory=os.environ.copy)


def count_gpus(environment: Mapping[str, str]) -> int:
    if environment.get("JAX_PLATFORMS", "").lower() == "cpu" or not (
        tool := shutil.which("nvidia-smi", path=environment.get("PATH"))
    ):
        return 0
    if (visible := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(bool(name.strip()) and not name.startswith("-") for name in visible.split(","))
    listing = subprocess.run([tool, "--list-gpus"], capture_output=True, text=True, timeout=60).stdout
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def share_out_gpus(plan: Plan, gpus: int) -> list[list[int]]:
    """The GPUs of each worker of each slice, in order. A slice keeps its own through every resize."""
    workers = plan.slices * plan.workers_per_slice
    each = plan.devices_per_slice // plan.workers_per_slice if plan.devices_per_slice else max(1, gpus // workers)
    if 0 < gpus < each * workers:
        raise ElasticRuntimeError(
            f"{workers} workers need {each * workers} GPUs, and this host has {gpus}; "
            "ask for fewer, or set JAX_PLATFORMS=cpu"
        )
    return [list(range(seat * each, (seat + 1) * each)) if gpus else [] for seat in range(workers)]


class LocalPool:
    """Here a slice is only its processes: suspending it keeps new ones from starting, and a resume always works."""

    def __init__(self, plan: Plan, policy: Policy) -> None:
        self._plan = plan
        self._gpus = share_out_gpus(plan, count_gpus(plan.environment))
        self._suspended: set[int] = set()
        self._logs, self._cache = plan.run_dir / "logs", plan.run_dir / "compile-cache"
        self._logs.mkdir(exist_ok=True)
        if not any(self._gpus):  # in JAX 0.12, CPU ranks can deadlock on entries from two versions of a script
            shutil.rmtree(self._cache, ignore_errors=True)
        self._cache.mkdir(mode=0o700, exist_ok=True)  # it holds code that workers run
        self._workers = Zygote("elastic_fsm.launch.worker", policy, plan.environment)
        self._scribes = Zygote("elastic_fsm.launch.scribe", policy, {**plan.environment, "JAX_PLATFORMS": "cpu"})

    def health(self) -> Mapping[int, bool]:
        return {index: index not in self._suspended for index in range(self._plan.slices)}

    def suspend(self, name: int) -> None:
        self._suspended.add(name)

    def resume(self, name: int) -> None:
        self._suspended.discard(name)

    def start_workers(self, attempt: int, slices: Sequence[int]) -> Sequence[tuple[int, Process]]:
        plan, each = self._plan, self._plan.workers_per_slice
        seats = [index * each + place for index in slices for place in range(each)]
        slice_of_rank = [seat // each for seat in seats]
        common = {
            "command": plan.command,
            "port": _free_port(),
            "cache": str(self._cache),
            "cpu_devices": plan.devices_per_slice and plan.devices_per_slice // each,
        }
        workers = []
        for rank, seat in enumerate(seats):
            output = Output(f"[rank {rank}] ", self._logs / f"rank-{rank}.log")
            output.write(f"--- attempt {attempt}, slice {slice_of_rank[rank]} ---".encode(), None)
            assignment = asdict(Assignment(attempt, rank, slice_of_rank, plan.slices))
            task = common | {"assignment": assignment, "gpus": self._gpus[seat]}
            workers.append((slice_of_rank[rank], self._workers.fork(task, output)))
        return workers

    def start_scribe(self) -> Process:
        output = Output("[checkpoint] ", self._logs / "checkpoint.log")
        return self._scribes.fork({"run_dir": str(self._plan.run_dir)}, output)

    def warm_up(self, modules: Mapping[str, str]) -> None:
        self._workers.warm_up(modules)

    async def aclose(self) -> None:
        await self._workers.close()
        await self._scribes.close()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
