"""Holds the job back while hosts are arriving, so that it does not start on the quickest of them alone.

That would be at a smaller size than it need be, and perhaps without the hosts that have the newest snapshot.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Set

from elastic_fsm.machine import timing
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import format_duration

logger = logging.getLogger("elastic_fsm")


class Gathering:
    """The wait for hosts to join. It begins when the supervisor does, and again if every slice is cut off."""

    def __init__(self, policy: Policy, total_slices: int, on_end: Callable[[], None]) -> None:
        self.expected: Set[str] = frozenset()  # the names of slices that are known to be on their way
        self.lacks_snapshot: Callable[[], bool] = lambda: False
        self._policy = policy
        self._total_slices = total_slices
        self._on_end = on_end
        self._ended = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_over(self) -> bool:
        return self._ended.is_set()

    def on_arrival(self, complete: Set[str]) -> None:
        """Gathering ends once the slices that are `complete` fill the job, or when no host has joined for a while."""
        if self._timer:
            self._timer.cancel()
        if len(complete) >= self._total_slices and complete >= self.expected:
            self.end()
        else:
            self._timer = asyncio.get_running_loop().call_later(self._policy.slices.lease, self._on_quiet)

    def begin_again(self) -> None:
        self._ended.clear()

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
        if not self.is_over:
            self._ended.set()
            self.expected = frozenset()
            self._on_end()

    async def wait_for_expected(self, timeout: float) -> None:
        if self.expected:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), timeout)

    def _on_quiet(self) -> None:
        if not self.lacks_snapshot():
            self.end()
            return
        seconds = timing.snapshot_holder_wait(self._policy)
        logger.info("waiting up to %s for the hosts that hold the rest of the snapshot", format_duration(seconds))
        self._timer = asyncio.get_running_loop().call_later(seconds, self.end)
