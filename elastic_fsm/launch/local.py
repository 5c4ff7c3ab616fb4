"""A pool of processes on this machine."""

import functools
import os
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence

from elastic_fsm.launch.forks import Zygote
from elastic_fsm.launch.plan import SCRIBE, WORKER, Plan
from elastic_fsm.launch.pool import Process
from elastic_fsm.launch.processes import free_port
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime.background import off_loop
from elastic_fsm.runtime.channel import SharedFile
from elastic_fsm.runtime.errors import ElasticRuntimeError

_LOOPBACK = "127.0.0.1"
_COPY_BYTES = 2**24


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
    workers = plan.slices * (plan.workers_per_slice or 1)
    each = plan.devices_per_slice * plan.slices // workers if plan.devices_per_slice else max(1, gpus // workers)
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
        self._cache = plan.run_dir / "compile-cache"
        if not any(self._gpus):  # in JAX 0.12, CPU ranks can deadlock on entries from two versions of a script
            shutil.rmtree(self._cache, ignore_errors=True)
        self._cache.mkdir(mode=0o700, exist_ok=True)  # it holds code that workers run
        self._workers = Zygote(WORKER, policy, plan.environment)
        self._scribes = Zygote(SCRIBE, policy, {**plan.environment, "JAX_PLATFORMS": "cpu"})

    async def open(self, on_change: Callable[[int, bool], None], on_fault: Callable[[Exception], None]) -> None:
        """This host is always there."""

    def absent(self) -> frozenset[int]:
        return frozenset()

    def health(self) -> Mapping[int, bool]:
        return {index: index not in self._suspended for index in range(self._plan.slices)}

    def suspend(self, name: int) -> None:
        self._suspended.add(name)

    def resume(self, name: int) -> None:
        self._suspended.discard(name)

    def start_workers(self, attempt: int, slices: Sequence[int]) -> Sequence[tuple[int, Process]]:
        each = self._plan.workers_per_slice or 1
        seats = [index * each + place for index in slices for place in range(each)]
        tasks = self._plan.worker_tasks(attempt, [seat // each for seat in seats], _LOOPBACK, free_port(_LOOPBACK))
        here = {"host": _LOOPBACK, "cache": str(self._cache)}
        return [
            (seat // each, self._workers.fork(task | here | {"gpus": self._gpus[seat]}, output))
            for seat, (task, output) in zip(seats, tasks, strict=True)
        ]

    def start_scribe(self) -> Process:
        return self._scribes.fork(*self._plan.scribe_task())

    async def hand_over(self, file: SharedFile, index: int) -> SharedFile:
        return file

    async def copy(self, file: SharedFile, index: int) -> SharedFile:
        return await off_loop(functools.partial(_copy, file))

    def warm_up(self, modules: Mapping[str, str]) -> None:
        self._workers.warm_up(modules)

    async def aclose(self) -> None:
        await self._workers.close()
        await self._scribes.close()


def _copy(source: SharedFile) -> SharedFile:
    target = SharedFile.in_memory()
    with open(target.fd, "wb", closefd=False) as file:
        while data := os.pread(source.fd, _COPY_BYTES, file.tell()):
            file.write(data)
    return target
