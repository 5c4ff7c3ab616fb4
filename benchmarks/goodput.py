"""Goodput under a kill every 20 s, with a snapshot every second, beside tuned torchrun at its best checkpoint interval.

Goodput is the steps that are saved at the end, over those that undisturbed plain JAX takes in the same time. The time
runs from the first kill to the moment when one more would be due, so it holds as many whole recoveries as kills.
It needs Linux, and `torchrun` on the PATH or in $TORCHRUN.
"""

import argparse
import contextlib
import itertools
import math
import statistics
import tempfile
import time
from pathlib import Path

import common
import jobs

TARGET = 0.9
KILL_EVERY = 20
TRIAL_INTERVAL, TRIAL_SAVES = 40, 4


def plain_rate(folder, seconds):
    """The steps a second of plain JAX, with no faults and no saves."""
    with jobs.bare(folder, port=21000) as job:
        job.wait(lambda: len(job.steps()) > 20 * jobs.RANKS)
        first = job.steps()[-1]
        job.wait(lambda: job.steps()[-1].time > first.time + seconds)
        last = job.steps()[-1]
    rate = (last.number - first.number) / (last.time - first.time)
    print(f"     plain JAX: {rate:.2f} steps a second", flush=True)
    return rate


def best_interval(folder):
    """The steps between torchrun's checkpoints, by Young's formula, from the costs that a short trial measures."""
    with jobs.torchrun(folder, TRIAL_INTERVAL) as job:
        job.wait_for_save()  # the first is slower than the rest
        written_at = {job.wait_for_save(): time.time() for _ in range(TRIAL_SAVES)}
        recovery = job.recover(rank=0)
    ended_at = {step.number + 1: step.time for step in job.steps() if step.rank == 0 and step.time < recovery.killed}
    step_times, save_costs = [], []
    for saved in written_at:
        ends = [ended_at[saved + number] for number in range(TRIAL_INTERVAL + 1)]
        # Orbax writes behind the steps and slows them, so only the last steps before the next save are undisturbed.
        step_times.append((ends[-1] - ends[-11]) / 10)
        save_costs.append(ends[-1] - ends[0] - TRIAL_INTERVAL * step_times[-1])
    cost = max(0, statistics.median(save_costs))
    write = statistics.median(when - ended_at[saved] for saved, when in written_at.items())
    restart = recovery.stepped - recovery.killed
    # A save that began before the last was written would only wait for it.
    seconds = max(math.sqrt(2 * cost * max(0, KILL_EVERY - restart)), write - cost)
    interval = max(1, round(seconds / statistics.median(step_times)))
    print(
        f"     torchrun: a save costs {cost:.2f} s and is written after {write:.2f} s, and a restart takes "
        f"{restart:.1f} s, so it saves every {interval} steps",
        flush=True,
    )
    return interval


def kept_rate(job, kills):
    """Kills each rank in turn. Returns the steps kept for each second, and how many kills found a stepping worker."""
    with job:
        job.wait_for_save()
        first_step, start = job.wait_for_save(), time.monotonic()
        killed = set()
        for number, rank in zip(range(kills), itertools.cycle(range(jobs.RANKS))):
            # A job that is still recovering is spared.
            with contextlib.suppress(ProcessLookupError):
                if (pid := job.worker_pid(rank)) not in killed:
                    job.kill(rank)
                    killed.add(pid)
            job.wait(lambda due=start + (number + 1) * KILL_EVERY: time.monotonic() >= due)
        return (job.newest_save() - first_step) / (time.monotonic() - start), len(killed)


def compare(scratch, kills, plain_seconds, interval):
    # The machine's speed drifts, so each job is compared with the plain rates just before and after it.
    before = plain_rate(scratch / "before", plain_seconds)
    supervised = jobs.Supervised(scratch / "ours", jobs.TRANSFORMER, "ours", settings=jobs.EVERY_SECOND)
    our_rate, our_kills = kept_rate(supervised, kills)
    between = plain_rate(scratch / "between", plain_seconds)
    ours = our_rate / statistics.mean([before, between])
    line = f"goodput under {our_kills} kills in {kills * KILL_EVERY} s: {ours:.1%} (target {TARGET:.0%})"
    common.report(line, ours >= TARGET and our_kills == kills)

    interval = interval or best_interval(scratch / "trial")
    their_rate, their_kills = kept_rate(jobs.torchrun(scratch / "torchrun", interval), kills)
    theirs = their_rate / statistics.mean([between, plain_rate(scratch / "after", plain_seconds)])
    print(f"     torchrun's, under {their_kills} kills, with a checkpoint every {interval} steps: {theirs:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=15, help=f"of each job, {KILL_EVERY} s apart")
    parser.add_argument("--plain-seconds", type=float, default=20, help="for each measurement of the plain rate")
    parser.add_argument("--interval", type=int, help="the steps between torchrun's checkpoints, in place of the trial")
    options = parser.parse_args()
    jobs.find_torchrun()
    jobs.isolate_network()
    with tempfile.TemporaryDirectory() as name:
        compare(Path(name), options.kills, options.plain_seconds, options.interval)
    common.finish()
