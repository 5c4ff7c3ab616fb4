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
from elastic_fsm.runtime.commands import CommandQueue


class SyncRequest(IntEnum):
    NOTHING = 0
    SNAPSHOT = 1
    CHECKPOINT = 2
    STOP = 3


class StepSync(Protocol):
    horizon: float
    """The step at which the loop must ask again, even if no bell has rung."""

    def agree(self, step: int, wish: SyncRequest) -> SyncRequest:
        """What every process does before this step. `wish` is what this one's own clock says."""


class SingleProcessSync:
    horizon = NEVER

    def __init__(self, commands: CommandQueue) -> None:
        self._commands = commands

    def agree(self, step: int, wish: SyncRequest) -> SyncRequest:
        return SyncRequest.STOP if self._commands.pending else wish


@dataclass
class _SyncPoint:
    step: int = 0
    need: SyncRequest = SyncRequest.STOP
    settled: threading.Event = field(default_factory=threading.Event)


class SyncFollower:
    """One process's side. Only the leader's clock counts for timed saves."""

    def __init__(
        self, commands: CommandQueue, send: Callable[..., None], read_step: Callable[[], int], leads: bool
    ) -> None:
        self.horizon = NEVER
        self._commands = commands
        self._send = send
        self._read_step = read_step
        self._leads = leads
        self._sync_points: collections.deque[_SyncPoint] = collections.deque()
        self._latest = _SyncPoint()
        self._wished = SyncRequest.NOTHING
        self._stopped = False

    def hear(self, message: Message) -> None:
        """Takes the chair's `hold` and `meet`, on a thread that is never busy."""
        if message["kind"] == "hold":
            earlier, self._latest = self._latest, _SyncPoint()
            self._sync_points.append(self._latest)
            self._commands.interrupt.is_set = True  # before the step is read, so that it moves by one at most
            self._send("bound", step=max(self._read_step() + 1, earlier.step))
        else:
            self._latest.step, self._latest.need = message["step"], SyncRequest(message["need"])
            self._latest.settled.set()

    def stop(self) -> None:
        """Stops after this step with no meeting: all know of it by other means, or nothing will be saved."""
        self._stopped = self._commands.interrupt.is_set = True

    def agree(self, step: int, wish: SyncRequest) -> SyncRequest:
        if self._stopped:
            return SyncRequest.STOP
        wish = SyncRequest.STOP if self._commands.pending else wish if self._leads else SyncRequest.NOTHING
        if wish > self._wished:
            self._wished = wish
            self._send("wish", need=wish)
        if not self._sync_points:
            return SyncRequest.NOTHING
        sync_point = self._sync_points[0]
        sync_point.settled.wait()
        if step < sync_point.step:
            self.horizon = sync_point.step
            return SyncRequest.NOTHING
        self._sync_points.popleft()
        self.horizon, self._wished = NEVER, SyncRequest.NOTHING
        return sync_point.need


class SyncLeader:
    """Not for several threads at once."""

    def __init__(self, members: int, broadcast: Callable[..., None]) -> None:
        self._members = members
        self._broadcast = broadcast
        self._need = SyncRequest.NOTHING  # stays at STOP for good
        self._bounds: list[int] = []

    def call(self, need: SyncRequest) -> None:
        opening, self._need = not self._need, max(need, self._need)
        if opening:
            self._broadcast("hold")

    def hear(self, message: Message) -> None:
        """Takes a delegate's `wish` and `bound`."""
        if message["kind"] == "wish":
            self.call(SyncRequest(message["need"]))
            return
        self._bounds.append(message["step"])
        if len(self._bounds) == self._members:
            self._broadcast("meet", step=max(self._bounds), need=self._need)
            self._bounds = []
            self._need = SyncRequest.STOP if self._need is SyncRequest.STOP else SyncRequest.NOTHING
