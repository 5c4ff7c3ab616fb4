"""The retry budget: spending retries, earning them back with progress, and the backoff before each."""

import hashlib
import math

from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.machine.state import Budget
from elastic_fsm.policy.model import Backoff, Growth
from elastic_fsm.policy.vocabulary import Facts

_LONGEST_WAIT = 1e12  # keeps a backoff with no maximum within a float
_LIMITS = {
    "retries": "retries.max",
    "total_retries": "retries.total",
    "unexplained_retries": "retries.unexplained",
    "rollbacks": "numerics.max_rollbacks",
}


def charge(budget: Budget, unexplained: bool) -> Budget:
    """Spends one retry. `unexplained` is for an unknown error on slices that all probe healthy."""
    return replace(
        budget,
        retries=budget.retries + 1,
        total_retries=budget.total_retries + 1,
        unexplained_retries=budget.unexplained_retries + unexplained,
    )


def refill(budget: Budget, best_step: int) -> Budget:
    """Resets the counts of retries in a row, because a new best step was committed. The total stays."""
    return replace(budget, retries=0, unexplained_retries=0, best_step=best_step)


def exhausted_limits(facts: Facts, variables: frozenset[str]) -> tuple[str, ...]:
    """The names of the settings that have run out, among those that a guard on `variables` reads."""
    counted = tuple(
        setting
        for counter, setting in _LIMITS.items()
        if f"max_{counter}" in variables and getattr(facts, counter) >= getattr(facts, f"max_{counter}")
    )
    return (*counted, "numerics.skip.total") if "can_skip" in variables and not facts.can_skip else counted


def write_delay(backoff: Backoff, failed_writes: int) -> float:
    """The wait before a failed checkpoint write is retried. Even the first waits, as storage recovers slowly."""
    return min(backoff.max, grown_delay(backoff, failed_writes - 1))


def backoff_delay(backoff: Backoff, budget: Budget) -> float:
    """The wait before the retry that `budget` has just been charged for."""
    if budget.retries < 2:
        return 0.0
    # The first start is in the seed, so that two jobs with one policy do not retry in step.
    digest = hashlib.sha256(f"{backoff.seed} {budget.first_start:.3f} {budget.total_retries}".encode()).digest()
    chance = int.from_bytes(digest[:4]) / 2**32
    return min(backoff.max, grown_delay(backoff, budget.retries - 2) * (1 + backoff.jitter * chance))


def grown_delay(growth: Growth, times: int) -> float:
    """The initial wait, multiplied by the factor that many times. The caller applies the maximum."""
    exponent = min(times, math.log(_LONGEST_WAIT, growth.factor) if growth.factor > 1 else 0)
    return growth.initial * math.pow(growth.factor, exponent)
