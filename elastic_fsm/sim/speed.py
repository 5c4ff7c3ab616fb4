"""When a simulated job times its workers, and what it then reports."""

from collections.abc import Mapping, Sequence

from elastic_fsm.machine import events, stragglers
from elastic_fsm.policy.model import Stragglers
from elastic_fsm.sim.costs import Costs


def steps_to_time(has_slow_slice: bool) -> int:
    """One round clears a healthy job, and it takes several to name a slice."""
    return stragglers.STEPS_PER_ROUND * (stragglers.ROUNDS if has_slow_slice else 1)


def timed(
    rules: Stragglers, costs: Costs, attempt: int, active: Sequence[int], slow: Mapping[int, float], now: float
) -> events.Timed:
    """The real rule judges the slices, each as one worker whose probe shows its factor exactly."""
    factors = [slow.get(index, 1.0) for index in active]
    step = costs.step * max(factors)
    timings = [
        stragglers.WorkerTiming(
            rank, index, role=0, step_seconds=step, host_seconds=0.0, least_host_seconds=0.0, probe_seconds=factor
        )
        for rank, (index, factor) in enumerate(zip(active, factors, strict=True))
    ]
    if not (found := stragglers.find_stragglers(rules, timings)):
        return events.Timed(attempt, step, time=now)
    return events.Timed(
        attempt,
        step,
        stragglers.worst_of(found),
        slow_for=step * (stragglers.BURSTS_TO_NOTICE + steps_to_time(has_slow_slice=True)),
        restart_seconds=costs.restart + costs.restore + costs.compile,
        time=now,
    )
