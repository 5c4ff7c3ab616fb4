"""What the benchmarks share. Import it before JAX."""

import logging
import math
import os
import statistics
import sys
import time

from elastic_fsm import load_policy
from elastic_fsm.policy.loader import override

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
logging.getLogger("elastic_fsm").setLevel(logging.ERROR)

_missed = []


def policy(name="pause_resume", **changes):
    return override(load_policy(name), changes, "benchmark")


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def interleave(contenders, rounds):
    """Each contender's seconds in each round. The order rotates, so that drift favours none."""
    names, seconds = list(contenders), {name: [] for name in contenders}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            seconds[name].append(contenders[name]())
    return seconds


def ratio(seconds, name, baseline):
    """The median of the rounds' own ratios."""
    return statistics.median(a / b for a, b in zip(seconds[name], seconds[baseline], strict=True))


def ratio_and_error(seconds, name, baseline):
    """That median, and the larger half of its 95% confidence interval, which is read off the sorted ratios."""
    ratios = sorted(a / b for a, b in zip(seconds[name], seconds[baseline], strict=True))
    middle, reach, median = len(ratios) // 2, math.ceil(0.98 * math.sqrt(len(ratios))), statistics.median(ratios)
    return median, max(median - ratios[middle - reach], ratios[middle + reach] - median)


def report(line, met):
    print(f"{'ok  ' if met else 'MISS'} {line}", flush=True)
    if not met:
        _missed.append(line)


def finish():
    sys.exit(bool(_missed))
