"""Injects faults into your own job, so that you can test its recovery before a real cluster does.

def test_my_job_recovers():
    faults = [Loss(step=7), Hang(step=12), Notice(step=20), Sigterm(step=25)]
    assert_recovers(step_fn, "policy.yaml", faults, init_fn=init_fn, num_steps=30, slices=4)
"""

import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elastic_fsm.api import run_with_policy
from elastic_fsm.checkpoint import tree_structure
from elastic_fsm.policy.loader import PolicySource, load_policy
from elastic_fsm.testing.faults import BadBatch, BitFlip, Corrupt, Fault, Hang, Loss, Notice, PassingNaN, Sigterm, Slow
from elastic_fsm.testing.injector import FaultInjector
from elastic_fsm.training.job import Context, Result

__all__ = [
    "BadBatch",
    "BitFlip",
    "Corrupt",
    "Hang",
    "Loss",
    "Notice",
    "PassingNaN",
    "Sigterm",
    "Slow",
    "assert_recovers",
    "run_with_faults",
]


def run_with_faults(
    step_fn: Callable[[Any, Context], Any], policy: PolicySource, faults: Iterable[Fault], **options: Any
) -> Result:
    """Calls `run_with_policy`, with each fault injected and the policy's waits shortened.

    Raises `AssertionError` if the run ends before a fault's step.
    """
    injector = FaultInjector(step_fn, load_policy(policy), list(faults), options.get("slices"), options.get("probe"))
    options["probe"] = injector.probe
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if any(isinstance(fault, Sigterm) for fault in injector.pending):
            options["run_dir"] = options.get("run_dir") or scratch
        result = injector.run(options)
    if injector.pending:
        raise AssertionError(f"the run ended at step {result.step} without reaching {injector.pending}")
    return result


def assert_recovers(
    step_fn: Callable[[Any, Context], Any],
    policy: PolicySource,
    faults: Iterable[Fault],
    *,
    tolerance: float = 0.0,
    **options: Any,
) -> Result:
    """Runs the job without faults and then with them, and asserts that both end in the same state.

    The states must be bit-identical, unless a `tolerance` (relative and absolute) lets floats differ. They do differ
    after a resize, which sums in another order. A skip changes the result, so the first run has any `BadBatch` too.
    Returns the result of the run with faults.
    """
    unobserved: dict[str, Any] = options | {"run_dir": None, "listeners": ()}
    faults = list(faults)
    if bad_batches := [fault for fault in faults if isinstance(fault, BadBatch)]:
        unbroken = run_with_faults(step_fn, policy, bad_batches, **unobserved)
    else:
        unbroken = run_with_policy(step_fn, policy, **unobserved)
    expected = _on_host(unbroken.state)
    last_step = unbroken.step
    del unbroken  # free its device memory for the second run
    broken = run_with_faults(step_fn, policy, faults, **options)
    found = _on_host(broken.state)
    different = [path for path in {**expected, **found} if not _same(expected.get(path), found.get(path), tolerance)]
    if broken.step != last_step:
        raise AssertionError(f"with faults the run ends at step {broken.step}, and without them at {last_step}")
    if different:
        raise AssertionError(
            f"with faults, {len(different)} of {len(expected)} leaves end differently: {', '.join(different[:10])}. "
            "Does a step depend on anything but the state, ctx.step, ctx.data_step and ctx.data?"
        )
    return broken


def _on_host(state: Any) -> dict[str, Any]:
    def fetch(leaf: Any) -> Any:
        return np.array(
            None if callable(leaf) else jax.random.key_data(leaf) if tree_structure.is_prng_key(leaf) else leaf
        )

    paths, leaves, _ = tree_structure.flatten(state)
    return dict(zip(paths, map(fetch, leaves), strict=True))


def _same(expected: Any, found: Any, tolerance: float) -> bool:
    if expected is None or found is None or (expected.shape, expected.dtype) != (found.shape, found.dtype):
        return False
    if tolerance and jnp.issubdtype(expected.dtype, np.inexact):
        return np.allclose(found.astype(complex), expected.astype(complex), tolerance, tolerance, equal_nan=True)
    return bool(np.array_equal(expected, found) if expected.dtype.hasobject else expected.tobytes() == found.tobytes())
