"""Turns pathwaysutils' arguments into a policy, and our endings into its exceptions."""

import functools
import math
from pathlib import Path
from typing import Any

import jax

from elastic_fsm.machine.state import MachineState
from elastic_fsm.policy.loader import load_policy, override
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.runtime.errors import ElasticRuntimeError

TABLE = Path(__file__).with_name("elastic_retry.yaml")

_STATUSES = ("DATA_LOSS", "DEADLINE_EXCEEDED", "INTERNAL", "NOT_FOUND", "UNAVAILABLE")

SHORTEST_WAIT = 1.0
"""A timeout also bounds the probe, and even a timeout of 0 must let healthy slices answer once."""


@functools.cache
def _table() -> Policy:
    return load_policy(TABLE)


def retry_table(
    fewest: int, total: int, poll_interval: float, timeout: float | None, attempts: float | None = None
) -> Policy:
    """`attempts` is infinity where a `retry_policy` is the limit, and None where there is none."""
    if poll_interval < 0:
        raise ValueError(f"poll_interval must be non-negative, got {poll_interval}")
    if timeout is not None and timeout < 0:
        raise ValueError(f"timeout must be non-negative, got {timeout}")
    if fewest > total:
        raise ValueError(f"cannot wait for {fewest} slices, because there are only {total}")
    changes: dict[str, Any] = {"slices": {"min": max(1, math.ceil(fewest))}}
    if timeout is not None and math.isfinite(timeout):
        wait = max(timeout, SHORTEST_WAIT)
        changes["timeouts"] = {"wait": _duration(wait)}
        poll_interval = poll_interval if poll_interval < wait else 0.9 * wait  # so that the wait is good for something
    changes["slices"]["poll_interval"] = _duration(min(max(poll_interval, 0.001), 1e9))
    if attempts is not None:
        changes["retries"] = {"total": math.ceil(attempts) if attempts < 1e9 else "never", "unexplained": "never"}
    return override(_table(), changes, "the call's arguments")


def as_pathways_error(state: MachineState, error: BaseException) -> BaseException:
    assert state.ending
    if state.ending.trigger is Trigger.TIMEOUT:
        return TimeoutError(f"Timed out waiting for slices {error}")
    if state.ending.trigger is not Trigger.DRAINED:
        return error
    refusal = ElasticRuntimeError(f"Elastic attempt {state.budget.attempt} failed.")
    refusal.__cause__ = error.__cause__
    return refusal


def _duration(seconds: float) -> str:
    return f"{seconds:.6f}".rstrip("0").rstrip(".") + "s" if seconds < 1e11 else "never"


def may_be_a_loss(error: BaseException) -> bool:
    """Of the errors that are not plainly a loss, whether to retry this one though every slice is healthy."""
    return isinstance(error, jax.errors.JaxRuntimeError) and any(status in str(error) for status in _STATUSES)
