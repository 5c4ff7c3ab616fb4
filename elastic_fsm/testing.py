"""Injects faults into your own job, so that you can test its recovery before a real cluster does.

def test_my_job_recovers():
    faults = [Loss(step=7), Hang(step=12), Notice(step=20), Sigterm(step=25)]
    assert_recovers(step_fn, "policy.yaml", faults, init_fn=init_fn, num_steps=30, slices=4)
"""

import signal
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elastic_fsm.api import run_with_policy
from elastic_fsm.checkpoint import tree_structure
from elastic_fsm.policy.loader import PolicySource, load_policy, override
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER, Interval
from elastic_fsm.runtime.errors import Preempted
from elastic_fsm.runtime.signals import on_main_thread
from elastic_fsm.training.job import Context, Result
from elastic_fsm.training.topology import group_devices

__all__ = ["Hang", "Loss", "Notice", "Sigterm", "assert_recovers", "run_with_faults"]

_HANG_SECONDS = 0.3
_SPARE_WAIT_SECONDS = 30


@dataclass(frozen=True)
class Loss:
    """The step fails with a lost slice's error. The slice is down for a duration, `"10 steps"`, or `"ever"`."""

    step: int
    slice: int = 0
    down_for: str = "100ms"


@dataclass(frozen=True)
class Notice:
    """A preemption notice for the slice arrives during the step. The slice then goes down, as for `Loss`."""

    step: int
    slice: int = 0
    down_for: str = "100ms"


@dataclass(frozen=True)
class Hang:
    """The step never returns. The watchdog fires after 0.3 s, in place of the policy's `timeouts.step`."""

    step: int


@dataclass(frozen=True)
class Sigterm:
    """The process gets a real SIGTERM during the step. The run is then started again, as a scheduler would do."""

    step: int


_Fault = Loss | Notice | Hang | Sigterm


def run_with_faults(
    step_fn: Callable[[Any, Context], Any], policy: PolicySource, faults: Iterable[_Fault], **options: Any
) -> Result:
    """Calls `run_with_policy`, with each fault injected once and the policy's waits shortened.

    Raises `AssertionError` if the run ends before a fault's step.
    """
    injector = _FaultInjector(step_fn, load_policy(policy), list(faults), options.get("slices"), options.get("probe"))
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
    faults: Iterable[_Fault],
    *,
    tolerance: float = 0.0,
    **options: Any,
) -> Result:
    """Runs the job without faults and then with them, and asserts that both end in the same state.

    The states must be bit-identical, unless a `tolerance` (relative and absolute) lets floats differ. They do differ
    after a resize, which sums in another order. Returns the result of the run with faults.
    """
    unobserved: dict[str, Any] = options | {"run_dir": None, "listeners": ()}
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
            "Does a step depend on anything but the state, ctx.step and ctx.data?"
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


@dataclass
class _InjectedOutage:
    """A slice that the probe reports as down, until either its time or its steps run out."""

    slice: int
    until_time: float
    steps_left: float


class _FaultInjector:
    """Wraps the user's `step_fn` and probe, to inject each fault at its step. `pending` are those still to come."""

    def __init__(
        self,
        step_fn: Callable[[Any, Context], Any],
        policy: Policy,
        faults: list[_Fault],
        slices: int | None,
        probe: Callable[[], Iterable[int]] | None,
    ) -> None:
        self.pending = faults
        self._step_fn = step_fn
        self._slices = group_devices(jax.devices(), slices).keys()
        self._probe = probe or (lambda: self._slices)
        self._outages: list[_InjectedOutage] = []
        self._sent_sigterm = False
        for fault in faults:
            self._check(fault, policy)
        self._policy = _with_short_waits(policy, faults)

    def run(self, options: dict[str, Any]) -> Result:
        while True:
            try:
                return run_with_policy(self._step, self._policy, **options)
            except Preempted:
                if not self._sent_sigterm:
                    raise
                self._sent_sigterm = False

    def probe(self) -> set[int]:
        now = time.monotonic()
        return set(self._probe()) - {out.slice for out in self._outages if now < out.until_time and out.steps_left > 0}

    def _step(self, state: Any, ctx: Context) -> Any:
        state = self._step_fn(state, ctx)  # before the fault, so that the old state is already donated
        for outage in self._outages:
            outage.steps_left -= 1
        while fault := next((fault for fault in self.pending if fault.step == ctx.step), None):
            self.pending.remove(fault)
            self._inject(fault, ctx)
        return state

    def _inject(self, fault: _Fault, ctx: Context) -> None:
        match fault:
            case Loss():
                self._take_down(fault)
                if fault.slice in ctx.slices:
                    raise jax.errors.JaxRuntimeError(f"DATA_LOSS: injected loss of slice {fault.slice}")
            case Notice():
                ctx._controls.notice(fault.slice)
                self._take_down(fault)
            case Hang():
                ctx._controls.allow(_HANG_SECONDS, "the injected hang")
                while True:
                    time.sleep(0.01)
            case Sigterm():
                self._sent_sigterm = True
                signal.raise_signal(signal.Signals[self._policy.preemption.signals[0]])

    def _take_down(self, fault: Loss | Notice) -> None:
        length = _outage_length(fault)
        self._outages.append(_InjectedOutage(fault.slice, time.monotonic() + length.seconds, length.steps))

    def _check(self, fault: _Fault, policy: Policy) -> None:
        if not isinstance(fault, _Fault):
            raise TypeError(f"{fault!r} is not a Loss, a Notice, a Hang or a Sigterm")
        if isinstance(fault, Loss | Notice) and fault.slice not in self._slices:
            raise ValueError(f"{fault} names a slice that the job lacks; it has {list(self._slices)}")
        if isinstance(fault, Hang) and policy.timeouts.step == NEVER:
            raise ValueError(f"this policy would never notice {fault}: {policy.cite('timeouts.step')}")
        if isinstance(fault, Sigterm) and not on_main_thread():
            raise ValueError(f"{fault} needs the main thread, where signals are handled")


def _outage_length(fault: Loss | Notice) -> Interval:
    return Interval() if fault.down_for == "ever" else Interval.parse(fault.down_for)


def _with_short_waits(policy: Policy, faults: list[_Fault]) -> Policy:
    """Returns a policy that makes the same decisions, with waits short enough for a test."""
    outages = [_outage_length(fault).seconds for fault in faults if isinstance(fault, Loss | Notice)]
    wait = _SPARE_WAIT_SECONDS + max((seconds for seconds in outages if seconds != NEVER), default=0)
    changes: dict[str, Any] = {
        "slices": {"poll_interval": "20ms", "stable_for": "0s"},
        "retries": {"backoff": {"max": "20ms"}},
        "preemption": {"grace": "100ms"},
    }
    if wait < policy.timeouts.wait:
        changes["timeouts"] = {"wait": f"{wait:.3f}s"}
    return override(policy, changes, origin="elastic_fsm.testing")
