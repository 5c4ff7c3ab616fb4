"""SIGKILL to the first finished step on all ranks, state restored, beside tuned torchrun.

It kills a worker, and then a whole host, each with and without `elastic_fsm.jit`, with a snapshot every second.
torchrun only ever loses a worker. It needs Linux, and `torchrun` on the PATH or in $TORCHRUN.
"""

import argparse
import tempfile
from pathlib import Path

import common
import jobs

TARGET = 12
FAULTS = {"worker": jobs.Supervised, "host": jobs.OnHosts}


def time_ours(scratch, fault, mode, kills):
    with FAULTS[fault](scratch / f"{fault}-{mode}", jobs.TRANSFORMER, mode, settings=jobs.EVERY_SECOND) as job:
        recoveries = job.recoveries(kills)
    print(f"     a killed {fault}, {jobs.MODES[mode]}: {jobs.describe(recoveries)}")
    jobs.show_phases(job, recoveries)
    return jobs.median_seconds(recoveries)


def time_torchrun(scratch, kills):
    with jobs.torchrun(scratch / "torchrun") as job:
        recoveries = job.recoveries(kills)
    print(f"     a killed worker, under torchrun: {jobs.describe(recoveries)}", flush=True)
    return jobs.median_seconds(recoveries)


def compare(scratch, kills):
    # The machine's speed drifts, so the two figures that have a target are taken on either side of torchrun's.
    ours = {("worker", mode): time_ours(scratch, "worker", mode, kills) for mode in ("jax-jit", "ours")}
    theirs = time_torchrun(scratch, kills)
    ours |= {("host", mode): time_ours(scratch, "host", mode, kills) for mode in ("ours", "jax-jit")}
    for fault in FAULTS:
        speedup, without = theirs / ours[fault, "ours"], theirs / ours[fault, "jax-jit"]
        line = f"a killed {fault}: {speedup:.1f} x faster than torchrun, and {without:.1f} x with jax.jit"
        common.report(f"{line} (target {TARGET})", speedup >= TARGET)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=jobs.KILLS, help="for each figure")
    parser.add_argument("--only", choices=FAULTS, help="time this fault alone, with elastic_fsm.jit and no baseline")
    options = parser.parse_args()
    jobs.isolate_network()
    with tempfile.TemporaryDirectory() as name:
        if options.only:
            time_ours(Path(name), options.only, "ours", options.kills)
        else:
            jobs.find_torchrun()
            compare(Path(name), options.kills)
    common.finish()
