"""Notices that the other end of a channel has fallen silent."""

import asyncio
from collections.abc import Callable

_TICKS = 10


class Lease:
    """Expires unless it is renewed. It counts its own ticks, so a pause of this process does not use it up."""

    def __init__(
        self, seconds: float, on_expiry: Callable[[], object], on_tick: Callable[[], object] = lambda: None
    ) -> None:
        self._interval = seconds / _TICKS
        self._on_expiry = on_expiry
        self._on_tick = on_tick
        self._missed = 0
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(self._interval, self._tick)

    def renew(self) -> None:
        self._missed = 0

    def cancel(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        self._missed += 1
        if self._missed > _TICKS:
            self._on_expiry()
            return
        self._timer = self._loop.call_later(self._interval, self._tick)
        self._on_tick()
