"""Which slices may be used: those that have hosts, that the healer has no case against, and that the probe accepts."""

import asyncio
import functools
import time
from collections.abc import Collection
from typing import Any

from elastic_fsm.healer.threaded import Healer
from elastic_fsm.launch.crew import Member
from elastic_fsm.launch.pool import Pool
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime.background import off_loop

HEAL_SECONDS = 0.5
"""How long an answer waits for a heal that is under way. A job must not shrink around one that takes no time."""


class Lookout:
    def __init__(self, policy: Policy, total_slices: int, healer: Healer, pool: Pool) -> None:
        self.prober: Member | None = None  # the worker that runs the script's probe, if it has one
        self._policy = policy
        self._slices = frozenset(range(total_slices))
        self._healer, self._pool = healer, pool
        self._accepted, self._accepted_at = self._slices, 0.0
        self._answered = asyncio.Event()

    def healthy_now(self, lost: Collection[int] = ()) -> frozenset[int]:
        return self._accepted.difference(self._healer.unwell(), self._pool.absent(), lost)

    async def healthy(self) -> frozenset[int]:
        await self._ask_probe()
        await off_loop(functools.partial(self._healer.unwell, HEAL_SECONDS))
        return self.healthy_now()

    def hear(self, accepted: frozenset[int] | None) -> None:
        if accepted is not None:
            self._accepted, self._accepted_at = accepted, time.monotonic()
        self._answered.set()

    async def _ask_probe(self) -> None:
        if self.prober and self.prober.process.link.is_open:
            self._answered.clear()
            self.prober.process.link.send("poll")
            answered = asyncio.ensure_future(self._answered.wait())
            waits: list[asyncio.Future[Any]] = [answered, self.prober.process.exited]
            limit = self._policy.slices.probe_timeout
            await asyncio.wait(waits, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
            answered.cancel()
        elif time.monotonic() - self._accepted_at > self._policy.slices.poll_interval:
            self._accepted = self._slices  # only new workers can ask again
