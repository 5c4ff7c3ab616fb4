"""How several processes agree on a step at which to save or stop, at no cost to the steps between.

The chair says `hold`. Each process answers at once with a `bound`, the step that it may have begun, and goes no
further. The chair says `meet` at the highest bound, and all step up to it.
"""

import collections
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol

from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.runtime.channel import Message
from elastic_fsm.runtime.orders import Orders


class Need(IntEnum):
    NOTHING = 0
    SNAPSHOT = 1
    CHECKPOINT = 2
    STOP = 3


class Team(Protocol):
    horizon: float
    """The step at which the loop must ask again, even if no bell has rung."""

    def agree(self, step: int, wish: Need) -> Need:
        """What every process does before this step. `wish` is what this one's own clock says."""


class Solo:
    horizon = NEVER

    def __init__(self, orders: Orders) -> None:
        self._orders = orders

    def agree(self, step: int, wish: Need) -> Need:
        return Need.STOP if self._orders.pending else wish


@dataclass
class _Meeting:
    step: int = 0
    need: Need = Need.STOP
    settled: threading.Event = field(default_factory=threading.Event)


class Delegate:
    """One process's side. Only the leader's clock counts for timed saves."""

    def __init__(self, orders: Orders, send: Callable[..., None], read_step: Callable[[], int], leads: bool) -> None:
        self.horizon = NEVER
        self._orders = orders
        self._send = send
        self._read_step = read_step
        self._leads = leads
        self._meetings: collections.deque[_Meeting] = collections.deque()
        self._latest = _Meeting()
        self._wished = Need.NOTHING
        self._stopped = False

    def hear(self, message: Message) -> None:
        """Takes the chair's `hold` and `meet`, on a thread that is never busy."""
        if message["kind"] == "hold":
            earlier, self._latest = self._latest, _Meeting()
            self._meetings.append(self._latest)
            self._orders.bell.rung = True  # before the step is read, so that it moves by one at most
            self._send("bound", step=max(self._read_step() + 1, earlier.step))
        else:
            self._latest.step, self._latest.need = message["step"], Need(message["need"])
            self._latest.settled.set()

    def stop(self) -> None:
        """Stops after this step with no meeting: all know of it by other means, or nothing will be saved."""
        self._stopped = self._orders.bell.rung = True

    def agree(self, step: int, wish: Need) -> Need:
        if self._stopped:
            return Need.STOP
        wish = Need.STOP if self._orders.pending else wish if self._leads else Need.NOTHING
        if wish > self._wished:
            self._wished = wish
            self._send("wish", need=wish)
        if not self._meetings:
            return Need.NOTHING
        meeting = self._meetings[0]
        meeting.settled.wait()
        if step < meeting.step:
            self.horizon = meeting.step
            return Need.NOTHING
        self._meetings.popleft()
        self.horizon, self._wished = NEVER, Need.NOTHING
        return meeting.need


class Chair:
    """Not for several threads at once."""

    def __init__(self, members: int, broadcast: Callable[..., None]) -> None:
        self._members = members
        self._broadcast = broadcast
        self._need = Need.NOTHING  # stays at STOP for good
        self._bounds: list[int] = []

    def call(self, need: Need) -> None:
        opening, self._need = not self._need, max(need, self._need)
        if opening:
            self._broadcast("hold")

    def hear(self, message: Message) -> None:
        """Takes a delegate's `wish` and `bound`."""
        if message["kind"] == "wish":
            self.call(Need(message["need"]))
            return
        self._bounds.append(message["step"])
        if len(self._bounds) == self._members:
            self._broadcast("meet", step=max(self._bounds), need=self._need)
            self._bounds = []
            self._need = Need.STOP if self._need is Need.STOP else Need.NOTHING
