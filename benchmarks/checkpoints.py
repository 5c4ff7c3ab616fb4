"""Writing and restoring a checkpoint from 4 workers, beside plain multi-process Orbax with no compression.

Our write runs from the step that asks for it to `on_checkpoint`, so it includes the snapshot. Our restore runs from the
call of `run_with_policy` to the first step's call. Each time is that of the slowest worker. Neither deletes anything.
"""

import statistics
from pathlib import Path

import common
import numpy as np
import orbax.checkpoint as ocp
from state_jobs import JOB, Supervised, records, scratch, write_policy

from elastic_fsm import load_checkpoint

STATES = {"1 GiB": {"leaves": 16, "shape": (4096, 4096)}, "10,000 leaves": {"leaves": 10_000, "shape": (4, 300)}}
ROUNDS = 3


def compare(name, options):
    with scratch() as folder:
        policy = write_policy(folder, snapshot={"every": "1h"}, checkpoint={"keep": "all"}, slices={"lease": "5m"})
        job = JOB | {"script": Path(__file__).with_name("checkpoint_job.py")}
        for number in range(ROUNDS + 1):
            run_dir = Supervised(folder, policy, ("--slices", 4), **job, **options, round=number).ends_with(0).run_dir
        times = records(folder, "times")
        with ocp.CheckpointManager(run_dir / "checkpoints") as manager:
            theirs = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore())
        ours = load_checkpoint(run_dir)
        common.report(f"{name}: plain Orbax opens it", all(np.array_equal(ours[key], theirs[key]) for key in ours))
    seconds = {
        kind: [max(x["seconds"] for x in times if (x["name"], x["round"]) == (kind, n + 1)) for n in range(ROUNDS)]
        for kind in {line["name"] for line in times}
    }
    for action in ("write", "restore"):
        ours, orbax = (statistics.median(seconds[f"{whose} {action}"]) for whose in ("our", "Orbax's"))
        ratio = common.ratio(seconds, f"our {action}", f"Orbax's {action}")
        common.report(f"{name}: {action} {ours:.2f} s, {ratio:.2f} x Orbax's {orbax:.2f} s (target 1)", ratio <= 1)


if __name__ == "__main__":
    for name, options in STATES.items():
        compare(name, options)
    common.finish()
