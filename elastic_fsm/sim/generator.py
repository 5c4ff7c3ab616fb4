"""Generates a random failure trace. The same seed gives the same trace."""

import heapq
import math
import random
from dataclasses import replace
from operator import itemgetter

from elastic_fsm.sim.trace import MAX_DURATION, MAX_SLICES, Change, ChangeKind, Trace, TraceError

MAX_EVENTS = 4_000_000  # so that what is written can be read back
MIN_SHAPE = 0.1
MAX_SHAPE = 100.0


def generate(
    slices: int,
    duration: float,
    mtbf: float,
    repair: float,
    *,
    shape: float = 1.0,
    fixed_repair: bool = False,
    correlated: float = 0.0,
    group_size: int | None = None,
    seed: int = 0,
) -> Trace:
    """Each slice is up for a Weibull time of mean `mtbf`, then down for a time of mean `repair`.

    The time down is exponential, or constant with `fixed_repair`. The share `correlated` of failures takes down every
    slice that is up in the same group of `group_size` neighbours (by default, all), until one common repair. Failures
    are made rarer to match, so that a slice's mean time up stays about `mtbf`.
    """
    size = slices if group_size is None else min(group_size, slices)
    for is_valid, rule in (
        (1 <= slices <= MAX_SLICES, f"--slices must be 1 to {MAX_SLICES:,}"),
        (0 < duration <= MAX_DURATION, "--duration must be above 0 and at most 20 years"),
        (mtbf > 0, "--mtbf must be above 0"),
        (repair >= 0, "--repair must not be negative"),
        (MIN_SHAPE <= shape <= MAX_SHAPE, f"--shape must be {MIN_SHAPE:g} to {MAX_SHAPE:g}"),
        (0 <= correlated <= 1, "--correlated must be 0 to 1"),
        (size >= 1, "--group-size must be at least 1"),
    ):
        if not is_valid:
            raise TraceError(rule)
    too_many = TraceError(f"that makes over {MAX_EVENTS:,} events; give a shorter --duration or a longer --mtbf")
    if 2 * slices * duration / (mtbf + repair) > MAX_EVENTS:
        raise too_many

    rng = random.Random(seed)
    groups = [range(first, min(first + size, slices)) for first in range(0, slices, size)]
    scale = mtbf / math.gamma(1 + 1 / shape)

    def lifetime(index: int) -> float:
        # The first of n Weibull lifetimes is n ** (1 / shape) times shorter than one.
        failure_sources = 1 + correlated * (len(groups[index // size]) - 1)
        return rng.weibullvariate(scale * math.pow(failure_sources, 1 / shape), shape)

    due = [(lifetime(index), index, ChangeKind.DOWN) for index in range(slices)]  # each slice's next change
    queue = sorted(due)
    changes: list[Change] = []
    while queue[0][0] < duration:
        entry = heapq.heappop(queue)
        time, index, kind = entry
        if entry is not due[index]:  # a neighbour took the slice down first
            continue
        if kind is ChangeKind.UP:
            affected = [index]
            next_time = time + lifetime(index)
            next_kind = ChangeKind.DOWN
        else:
            group = groups[index // size] if correlated and rng.random() < correlated else [index]
            affected = [other for other in group if due[other][2] is ChangeKind.DOWN]
            next_time = time + repair * (1.0 if fixed_repair else rng.expovariate(1.0))
            next_kind = ChangeKind.UP
        for other in affected:
            changes.append(Change(time, other, kind))
            due[other] = (next_time, other, next_kind)
            heapq.heappush(queue, due[other])
        if len(changes) > MAX_EVENTS:
            raise too_many
    return Trace(slices, changes, duration, [f"generated with seed {seed}"])


def add_silent_faults(
    trace: Trace,
    *,
    slow: float = 0.0,
    corrupt: float = 0.0,
    bad_batch_every: float = math.inf,
    nan_every: float = math.inf,
    seed: int = 0,
) -> Trace:
    """In the shares `slow` and `corrupt` of the failures, the slice stays up with that fault until its repair.

    Bad batches and passing NaNs come at random, with these mean times between them.
    """
    if not (slow >= 0 and corrupt >= 0 and slow + corrupt <= 1):
        raise TraceError("--slow and --corrupt must be 0 to 1, and at most 1 together")
    if not (bad_batch_every > 0 and nan_every > 0):
        raise TraceError("--bad-batch-every and --nan-every must be above 0")
    if len(trace.changes) + trace.duration / bad_batch_every + trace.duration / nan_every > MAX_EVENTS:
        raise TraceError(f"that makes over {MAX_EVENTS:,} events; give a longer --bad-batch-every or --nan-every")
    rng = random.Random(f"silent faults {seed}")  # not the numbers that drew the failures
    changes = list(trace.changes)
    for place, change in enumerate(trace.changes if slow or corrupt else ()):
        if change.kind is ChangeKind.DOWN and (draw := rng.random()) < slow + corrupt:
            changes[place] = change._replace(kind=ChangeKind.SLOW if draw < slow else ChangeKind.CORRUPT)
    for kind, every in ((ChangeKind.BAD_BATCH, bad_batch_every), (ChangeKind.NAN, nan_every)):
        time = 0.0
        while (time := time + every * rng.expovariate(1.0)) < trace.duration:
            changes.append(Change(time, None, kind))
    return replace(trace, changes=sorted(changes, key=itemgetter(0)))
