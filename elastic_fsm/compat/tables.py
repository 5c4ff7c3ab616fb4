"""Translates for the drop-in: pathwaysutils' arguments into a policy, and a failed run into its exceptions."""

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

_RETRIED_STATUSES = ("DATA_LOSS", "DEADLINE_EXCEEDED", "INTERNAL", "NOT_FOUND", "UNAVAILABLE")

SHORTEST_WAIT = 1.0
"""In seconds. The timeout also cuts off the probe, and even a timeout of 0 must let healthy slices answer once."""


@functools.cache
def _base_policy() -> Policy:
    return load_policy(TABLE)


def retry_table(
    min_slices: int, total: int, poll_interval: float, timeout: float | None, attempts: float | None = None
) -> Policy:
    """The policy in `elastic_retry.yaml`, with one call's arguments as its settings.

    `attempts` is the limit on attempts in all. It is infinity if the caller's `retry_policy` decides instead, and
    None if the caller set no limit, in which case the policy's own limit on unexplained errors applies.
    """
    if poll_interval < 0:
        raise ValueError(f"poll_interval must be non-negative, got {poll_interval}")
    if timeout is not None and timeout < 0:
        raise ValueError(f"timeout must be non-negative, got {timeout}")
    if min_slices > total:
        raise ValueError(f"cannot wait for {min_slices} slices, because there are only {total}")
    changes: dict[str, Any] = {"slices": {"min": max(1, math.ceil(min_slices))}}
    if timeout is not None and math.isfinite(timeout):
        wait = max(timeout, SHORTEST_WAIT)
        changes["timeouts"] = {"wait": _duration(wait)}
        if poll_interval >= wait:  # poll once more before the timeout, or the wait could never succeed
            poll_interval = 0.9 * wait
    changes["slices"]["poll_interval"] = _duration(min(max(poll_interval, 0.001), 1e9))
    if attempts is not None:
        changes["retries"] = {"total": math.ceil(attempts) if attempts < 1e9 else "never", "unexplained": "never"}
    return override(_base_policy(), changes, "the call's arguments")


def as_pathways_error(state: MachineState, error: BaseException) -> BaseException:
    """The exception that pathwaysutils raises where our run ended in `state`, with `error`."""
    assert state.ending
    if state.ending.trigger is Trigger.TIMEOUT:
        return TimeoutError(f"Timed out waiting for slices {error}")
    if state.ending.trigger is not Trigger.DRAINED:
        return error
    out_of_retries = ElasticRuntimeError(f"Elastic attempt {state.budget.attempt} failed.")
    out_of_retries.__cause__ = error.__cause__
    return out_of_retries


def _duration(seconds: float) -> str:
    return f"{seconds:.6f}".rstrip("0").rstrip(".") + "s" if seconds < 1e11 else "never"


def may_be_a_loss(error: BaseException) -> bool:
    """Whether to retry an error that the classification cannot explain, even though every slice is healthy."""
    return isinstance(error, jax.errors.JaxRuntimeError) and any(status in str(error) for status in _RETRIED_STATUSES)
