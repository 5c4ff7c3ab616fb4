"""Wraps a job's step and probe, so that each fault strikes at its step."""

import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax

from elastic_fsm.api import run_with_policy
from elastic_fsm.policy.loader import override
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER, Interval
from elastic_fsm.runtime.errors import Preempted
from elastic_fsm.runtime.signals import on_main_thread
from elastic_fsm.testing.corruption import with_flipped_bit, with_nan
from elastic_fsm.testing.faults import BadBatch, BitFlip, Corrupt, Fault, Hang, Loss, Notice, PassingNaN, Sigterm, Slow
from elastic_fsm.training.job import Context, Result
from elastic_fsm.training.topology import group_devices

_HANG_SECONDS = 0.3
_SPARE_WAIT_SECONDS = 30
_SHORTEST_SLOW_STEP_SECONDS = 0.005  # a slowdown of a step that takes microseconds would be lost in the noise


@dataclass
class _InjectedOutage:
    """A slice that the probe reports as down, until either its time or its steps run out."""

    slice: int
    until_time: float
    steps_left: float


class FaultInjector:
    """Wraps the user's `step_fn` and probe, to inject each fault at its step. `pending` are those still to come."""

    def __init__(
        self,
        step_fn: Callable[[Any, Context], Any],
        policy: Policy,
        faults: list[Fault],
        slices: int | None,
        probe: Callable[[], Iterable[int]] | None,
    ) -> None:
        self.pending = faults
        self._step_fn = step_fn
        self._devices = group_devices(jax.devices(), slices)
        self._slices = self._devices.keys()
        self._lasting = [fault for fault in faults if isinstance(fault, BadBatch | Corrupt | Slow)]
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
        began = time.monotonic()
        state = self._step_fn(state, ctx)  # before the fault, so that the old state is already donated
        for outage in self._outages:
            outage.steps_left -= 1
        for lasting in self._lasting:
            if _strikes(lasting, ctx):
                state = _slow_down(lasting, state, ctx, began) if isinstance(lasting, Slow) else with_nan(state)
        while fault := next((fault for fault in self.pending if _strikes(fault, ctx)), None):
            self.pending.remove(fault)
            state = self._inject(fault, state, ctx)
        return state

    def _inject(self, fault: Fault, state: Any, ctx: Context) -> Any:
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
            case PassingNaN():
                return with_nan(state)
            case BitFlip():
                return with_flipped_bit(state, self._devices[fault.slice])
        return state

    def _take_down(self, fault: Loss | Notice) -> None:
        length = _outage_length(fault)
        self._outages.append(_InjectedOutage(fault.slice, time.monotonic() + length.seconds, length.steps))

    def _check(self, fault: Fault, policy: Policy) -> None:
        if not isinstance(fault, Fault):
            raise TypeError(f"{fault!r} is not one of the faults in elastic_fsm.testing")
        if isinstance(fault, Loss | Notice | Corrupt | BitFlip | Slow) and fault.slice not in self._slices:
            raise ValueError(f"{fault} names a slice that the job lacks; it has {list(self._slices)}")
        if setting := _setting_that_hides(fault, policy):
            raise ValueError(f"this policy would never notice {fault}: {policy.cite(setting)}")
        if isinstance(fault, Sigterm) and not on_main_thread():
            raise ValueError(f"{fault} needs the main thread, where signals are handled")


def _strikes(fault: Fault, ctx: Context) -> bool:
    if isinstance(fault, Corrupt | Slow | BitFlip):
        return ctx.step >= fault.step and fault.slice in ctx.slices
    return fault.step == (ctx.data_step if isinstance(fault, BadBatch) else ctx.step)


def _slow_down(fault: Slow, state: Any, ctx: Context, began: float) -> Any:
    jax.block_until_ready(state)
    time.sleep(max(0.0, fault.factor - 1) * max(time.monotonic() - began, _SHORTEST_SLOW_STEP_SECONDS))
    ctx._controls.slow_down_probe(fault.slice, fault.factor)
    return state


def _setting_that_hides(fault: Fault, policy: Policy) -> str | None:
    match fault:
        case Hang() if policy.timeouts.step == NEVER:
            return "timeouts.step"
        case PassingNaN() | BadBatch() | Corrupt() if not policy.numerics.watch:
            return "numerics.watch"
        case BitFlip() if not policy.numerics.compare_replicas:
            return "numerics.compare_replicas"
        case Slow() if policy.stragglers.slower_by == NEVER:
            return "stragglers.slower_by"
    return None


def _outage_length(fault: Loss | Notice) -> Interval:
    return Interval() if fault.down_for == "ever" else Interval.parse(fault.down_for)


def _with_short_waits(policy: Policy, faults: list[Fault]) -> Policy:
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
