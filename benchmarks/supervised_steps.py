"""What a healthy step pays for running under the supervisor, beside plain JAX in as many processes."""

import contextlib
import functools
import signal
import statistics
import tempfile
from pathlib import Path

import common
import jobs


def seconds_a_step(job):
    """Lets a stopped job, its supervisor included, run for 20 steps."""
    start = len(job.steps())
    job.send(signal.SIGCONT)
    job.wait(lambda: len(job.steps()) > start + 23 * jobs.RANKS)
    job.send(signal.SIGSTOP)
    times = [step.time for step in job.steps()[start:] if step.rank == 0][2:]
    return (times[-1] - times[0]) / (len(times) - 1)


def compare(scratch, rounds=30):
    starts = {
        "bare": functools.partial(jobs.bare, port=21000),
        "control": functools.partial(jobs.bare, port=22000),
        "supervised": lambda folder: jobs.Supervised(folder, jobs.TRANSFORMER, "ours"),
    }
    with contextlib.ExitStack() as stack:
        timers = {}
        for name, start in starts.items():
            job = stack.enter_context(start(scratch / name))
            job.wait(lambda job=job: len(job.steps()) > 60 * jobs.RANKS)
            job.send(signal.SIGSTOP)
            timers[name] = functools.partial(seconds_a_step, job)
        seconds = common.interleave(timers, rounds)
    ours, control = (common.ratio(seconds, name, "bare") for name in ("supervised", "control"))
    length = statistics.median(seconds["bare"]) * 1e3
    common.report(f"a healthy step ({length:.0f} ms): {ours:.3f} x; control {control:.3f} (target 1.02)", ours <= 1.02)


if __name__ == "__main__":
    jobs.isolate_network()
    with tempfile.TemporaryDirectory() as name:
        compare(Path(name))
    common.finish()
