"""What the job file and the scheduler tell a task."""

import argparse
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.serialization import unpack_policy


@dataclass(frozen=True)
class Task:
    policy: Policy
    run_dir: Path
    checkpoint_dir: str | None
    slices: int
    workers_per_slice: int
    command: Sequence[str]
    job: str  # the same over restarts, and another for each submission
    restarts: int
    coordinator: str
    rank: int

    @property
    def workers(self) -> int:
        return self.slices * self.workers_per_slice


def read_task(words: Sequence[str], environment: Mapping[str, str]) -> Task:
    parser = argparse.ArgumentParser("python -m elastic_fsm.task", description="Started by an exported job.")
    for flag, kind in (("--slices", int), ("--workers-per-slice", int), ("--run-dir", Path), ("--policy", str)):
        parser.add_argument(flag, type=kind, required=True)
    parser.add_argument("--checkpoint-dir")
    end = words.index("--") if "--" in words else len(words)
    flags = parser.parse_args(words[:end])
    if "ELASTIC_FSM_WORKER" in environment:  # a JobSet numbers the pods of each slice apart
        rank = int(environment["ELASTIC_FSM_SLICE"]) * flags.workers_per_slice + int(environment["ELASTIC_FSM_WORKER"])
    else:
        rank = int(environment.get("SLURM_PROCID", 0))
    return Task(
        policy=unpack_policy(json.loads(flags.policy)),  # checked at the export
        run_dir=flags.run_dir,
        checkpoint_dir=flags.checkpoint_dir,
        slices=flags.slices,
        workers_per_slice=flags.workers_per_slice,
        command=words[end + 1 :],
        job=environment["ELASTIC_FSM_JOB"],
        restarts=int(environment["ELASTIC_FSM_RESTARTS"]),
        coordinator=environment["ELASTIC_FSM_COORDINATOR"],
        rank=rank,
    )
