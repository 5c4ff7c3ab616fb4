"""What to run, and what each of its processes is told, whichever pool starts them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from elastic_fsm.launch.output import Output
from elastic_fsm.runtime.errors import ElasticRuntimeError

WORKER, SCRIBE = "elastic_fsm.launch.worker", "elastic_fsm.launch.scribe"

Task = tuple[dict[str, Any], Output]


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]  # the script, then its arguments
    run_dir: Path
    slices: int
    workers_per_slice: int | None = None  # by default, as the pool sees fit
    devices_per_slice: int | None = None
    environment: Mapping[str, str] = field(default_factory=os.environ.copy)
    checkpoint_dir: str | None = None

    def worker_tasks(self, attempt: int, slice_of_rank: Sequence[int], host: str, port: int) -> Iterator[Task]:
        """`host` and `port` are the coordinator's."""
        slices = sorted(set(slice_of_rank))
        each, devices = len(slice_of_rank) // len(slices), self.devices_per_slice
        if devices and devices % each:
            raise ElasticRuntimeError(f"{devices} devices cannot be shared among the {each} workers of a slice")
        common = {"command": self.command, "coordinator": (host, port), "cpu_devices": devices and devices // each}
        # As text, which is encoded once and not again for every worker.
        common |= {"attempt": attempt, "slice_of_rank": " ".join(map(str, slice_of_rank)), "total_slices": self.slices}
        for rank, index in enumerate(slice_of_rank):
            output = self._output(f"[rank {rank}] ", f"rank-{rank}.log")
            output.write(f"--- attempt {attempt}, slice {index} ---".encode(), None)
            yield common | {"rank": rank}, output

    def scribe_task(self) -> Task:
        task = {"run_dir": str(self.run_dir), "location": self.checkpoint_dir}
        return task, self._output("[checkpoint] ", "checkpoint.log")

    def _output(self, prefix: str, name: str) -> Output:
        return Output(prefix, self.run_dir / "logs" / name)
