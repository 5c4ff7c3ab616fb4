"""A worker's part in finding a slow host: it asks for a timing, and times a few steps and a probe when told to."""

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from elastic_fsm.machine.stragglers import BURSTS_TO_NOTICE, SETTLING_STEPS, STEPS_PER_ROUND, Suspicion
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.rpc import speed_messages as wire
from elastic_fsm.training.host_time import HostTimer
from elastic_fsm.training.job import Context
from elastic_fsm.training.run_context import RunContext

logger = logging.getLogger("elastic_fsm")

_square = jax.jit(lambda matrix: matrix @ matrix)


class SpeedChecks:
    """Each attempt has one. Its step loop calls it after every burst of steps."""

    def __init__(self, run: RunContext, ctx: Context) -> None:
        self.host_timer = HostTimer()
        self.injected_slowdowns: dict[int, float] = {}  # by slice, from `elastic_fsm.testing`
        self._run = run
        self._ctx = ctx
        rules = run.policy.stragglers
        # One process has no peers, so it is timed without a suspicion only for the sake of evictions.
        self._asks_once_settled = jax.process_count() > 1 or rules.evict
        has_peers = self._asks_once_settled or len(ctx.slices) > 1
        self._asks = has_peers and rules.slower_by != NEVER and jax.process_index() == 0
        self._settled_at = ctx.step + SETTLING_STEPS
        self._suspicion = Suspicion()
        self._first_step_ended: float | None = None
        self._samples: list[tuple[float, float]] = []  # each timed step's whole time, and its host time

    @property
    def is_timing(self) -> bool:
        """If so, a burst must be one step, under `host_timer`."""
        return (order := self._run.timing_requests.order) is not None and order.attempt == self._ctx.attempt

    def after_burst(self, steps: int, seconds: float) -> None:
        """For steps that were not timed. It may ask for a timing."""
        if not self._asks:
            return
        now = time.monotonic()
        self._first_step_ended = self._first_step_ended or now
        stepping_for = now - self._first_step_ended
        if self._ctx.step < self._settled_at:
            return
        if self._asks_once_settled:
            self._asks_once_settled = False
            self._run.timing_requests.send(wire.TimingWanted(stepping_for, stepping_for))
        if self._suspicion.is_raised_by(seconds / steps, now):
            self._run.timing_requests.send(wire.TimingWanted(stepping_for, BURSTS_TO_NOTICE * seconds))

    def after_timed_step(self, seconds: float) -> bool:
        """Returns whether enough have been timed. If so, wait for the devices, and call `report`."""
        self._samples.append((seconds, self.host_timer.seconds))
        return len(self._samples) == STEPS_PER_ROUND

    def report(self, on_progress: Callable[[], None]) -> None:
        run, ctx, order = self._run, self._ctx, self._run.timing_requests.order
        assert order
        probes = []
        for index in ctx.slices:
            if devices := [each for each in run.topology.slices[index] if each.process_index == jax.process_index()]:
                seconds = _probe(devices, order.probe_seconds) * self.injected_slowdowns.get(index, 1.0)
                probes.append(wire.ProbeTime(index, seconds))
                on_progress()
        whole, host = zip(*self._samples, strict=True)
        steps_left = None if run.job.num_steps is None else int(run.job.num_steps) - ctx.step
        self._samples = []
        run.timing_requests.order = None
        run.timing_requests.send(
            wire.StepsTimed(statistics.median(whole), statistics.median(host), min(host), tuple(probes), steps_left)
        )


def _probe(devices: Sequence[Any], duration: float) -> float:
    """The seconds that these devices take over a matrix product each. It is 0 if they cannot spare the memory."""
    size = 256 if devices[0].platform == "cpu" else 2048
    try:
        with jax.set_mesh(None):
            matrices = [jax.device_put(np.eye(size, dtype=np.float32), device) for device in devices]
            jax.block_until_ready(list(map(_square, matrices)))  # compiles
            began, count = time.monotonic(), 0
            while (seconds := time.monotonic() - began) < duration:
                jax.block_until_ready(list(map(_square, matrices)))
                count += 1
    except Exception as error:  # a fault of the devices will show in the next step
        logger.debug("the timed probe failed: %s", error)
        return 0.0
    return seconds / max(1, count)
