"""SIGKILL of a worker to the first finished step on all ranks, for a model that is slow to trace.

It compares `elastic_fsm.jit` with `jax.jit`, both under the supervisor, with a warm compile cache and a snapshot every
second.
"""

import argparse
import tempfile
from pathlib import Path

import common
import jobs

JOB = Path(__file__).with_name("nnx_job.py")
RANKS, TARGET = 2, 3


def time_recovery(scratch, mode, kills):
    environment = {"JAX_NUM_CPU_DEVICES": "1"} | jobs.compile_cache(scratch)  # shared, so that only one run compiles
    with jobs.Supervised(
        scratch / mode, JOB, mode, settings=jobs.EVERY_SECOND, ranks=RANKS, environment=environment
    ) as job:
        recoveries = job.recoveries(kills)
    print(f"     {jobs.MODES[mode]}: {jobs.describe(recoveries)}")
    jobs.show_phases(job, recoveries)
    return jobs.median_seconds(recoveries)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=3, help="for each figure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        without, ours = (time_recovery(Path(name), mode, options.kills) for mode in ("jax-jit", "ours"))
    line = f"24 NNX layers: recovery is {without / ours:.1f} x faster with elastic_fsm.jit (target {TARGET})"
    common.report(line, without / ours >= TARGET)
    common.finish()
