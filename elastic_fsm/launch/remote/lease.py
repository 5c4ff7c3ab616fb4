"""Notices that the other end has fallen silent."""

import asyncio
from collections.abc import Callable

_TICKS = 10


class Lease:
    """It counts its own ticks and not the clock, so a pause of this process costs the other end nothing."""

    def __init__(
        self, seconds: float, on_end: Callable[[], object], on_tick: Callable[[], object] = lambda: None
    ) -> None:
        self._interval, self._on_end, self._on_tick = min(seconds / _TICKS, 1e6), on_end, on_tick
        self._missed = 0
        self._timer = asyncio.get_running_loop().call_soon(self._tick)

    def renew(self) -> None:
        self._missed = 0

    def cancel(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        if self._missed >= _TICKS:
            self._on_end()
            return
        self._missed += 1
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._tick)
        self._on_tick()
