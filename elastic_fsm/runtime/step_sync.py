"""How several processes agree on a step at which to save or stop, at no cost to the steps in between.

1. The leader sends `HoldSteps`.
2. Each follower answers at once with a `StepBound`: the step count that it reaches if it finishes the step that it
   may have begun. It goes no further for now.
3. The leader sends `SyncAt` with the highest bound. All step up to it, and then carry out the request.
"""

import collections
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.sync_messages import HoldSteps, StepBound, SyncAt, SyncRequest, SyncWanted
from elastic_fsm.runtime.commands import CommandQueue


class StepSync(Protocol):
    horizon: float
    """The step at which the loop must call `agree` again, even if the interrupt flag is not set."""

    def agree(self, step: int, wanted: SyncRequest) -> SyncRequest:
        """What every process does before this step. `wanted` is what this process's own clock calls for."""

    def ask_for_checkpoint(self, step: int) -> None:
        """Call it before `step` is reached. The checkpoint is of that step if every process asks, else soon after."""


class SingleProcessSync:
    horizon = NEVER

    def __init__(self, commands: CommandQueue) -> None:
        self._commands = commands
        self._wants_checkpoint = False

    def agree(self, step: int, wanted: SyncRequest) -> SyncRequest:
        if self._wants_checkpoint:  # cleared only when set, since another thread may set it at any time
            self._wants_checkpoint = False
            wanted = SyncRequest.CHECKPOINT
        return SyncRequest.STOP if self._commands.pending else wanted

    def ask_for_checkpoint(self, step: int) -> None:
        self._wants_checkpoint = True


@dataclass
class _SyncPoint:
    step: int = 0
    request: SyncRequest = SyncRequest.STOP
    is_settled: threading.Event = field(default_factory=threading.Event)  # `SyncAt` has come


class SyncFollower:
    """Each process has one. Clocks differ, so only the process with `keeps_time` asks for timed saves."""

    def __init__(
        self, commands: CommandQueue, send: Callable[[Message], None], read_step: Callable[[], int], keeps_time: bool
    ) -> None:
        self.horizon = NEVER
        self._commands = commands
        self._send = send
        self._read_step = read_step
        self._keeps_time = keeps_time
        self._sync_points: collections.deque[_SyncPoint] = collections.deque()
        self._latest = _SyncPoint()
        self._asked_for = SyncRequest.NOTHING
        self._is_stopped = False
        self._checkpoint_at = NEVER  # the step at which this process waits for the checkpoint that it has asked for
        self._exchange_begun = threading.Condition()

    def on_message(self, message: HoldSteps | SyncAt) -> None:
        """Call it on a thread that is never busy, since all processes wait for the answer."""
        if isinstance(message, HoldSteps):
            with self._exchange_begun:
                earlier, self._latest = self._latest, _SyncPoint()
                self._sync_points.append(self._latest)
                self._commands.interrupt.is_set = True  # before the step is read, so that it moves by one at most
                self._send(StepBound(max(int(min(self._read_step() + 1, self._checkpoint_at)), earlier.step)))
                self._exchange_begun.notify()
        else:
            self._latest.step = message.step
            self._latest.request = message.request
            self._latest.is_settled.set()

    def stop(self) -> None:
        """Stops after this step without agreement: all know of it by other means, or nothing will be saved."""
        self._is_stopped = True
        self._commands.interrupt.is_set = True
        self._latest.is_settled.set()  # a `SyncAt` may never come now
        with self._exchange_begun:
            self._exchange_begun.notify()

    def ask_for_checkpoint(self, step: int) -> None:
        self._checkpoint_at = min(step, self._checkpoint_at)

    def agree(self, step: int, wanted: SyncRequest) -> SyncRequest:
        if step >= self._checkpoint_at:
            self._wait_for_exchange()
        if self._is_stopped:
            return SyncRequest.STOP
        if self._commands.pending:
            wanted = SyncRequest.STOP
        elif not self._keeps_time or self._asked_for or self._sync_points:
            wanted = SyncRequest.NOTHING  # the save that is being agreed on may be all that the clock calls for
        if wanted > self._asked_for:
            self._asked_for = wanted
            self._send(SyncWanted(wanted))
        if not self._sync_points:
            return SyncRequest.NOTHING
        sync_point = self._sync_points[0]
        sync_point.is_settled.wait()
        if step < sync_point.step:
            self.horizon = sync_point.step
            return SyncRequest.NOTHING
        self._sync_points.popleft()
        self.horizon = NEVER
        self._asked_for = SyncRequest.NOTHING
        if sync_point.request >= SyncRequest.CHECKPOINT:
            self._checkpoint_at = NEVER
        return sync_point.request

    def _wait_for_exchange(self) -> None:
        # Under the lock, so that the request cannot arrive after the exchange that it caused, and start another.
        with self._exchange_begun:
            if not self._sync_points:
                self._send(SyncWanted(SyncRequest.CHECKPOINT))
                self._exchange_begun.wait_for(lambda: self._sync_points or self._is_stopped)


class SyncLeader:
    """The supervisor has it or, without one, process 0. It is not for several threads at once."""

    def __init__(self, followers: int, broadcast: Callable[[Message], None]) -> None:
        self._followers = followers
        self._broadcast = broadcast
        self._request = SyncRequest.NOTHING  # once it is STOP, it stays so
        self._bounds: list[int] = []

    def request(self, request: SyncRequest) -> None:
        """Starts an exchange, or raises the request of the one that is under way."""
        is_under_way = self._request is not SyncRequest.NOTHING
        self._request = max(request, self._request)
        if not is_under_way:
            self._broadcast(HoldSteps())

    def on_message(self, message: SyncWanted | StepBound) -> None:
        if isinstance(message, SyncWanted):
            self.request(message.request)
            return
        self._bounds.append(message.step)
        if len(self._bounds) == self._followers:
            self._broadcast(SyncAt(max(self._bounds), self._request))
            self._bounds = []
            if self._request is not SyncRequest.STOP:
                self._request = SyncRequest.NOTHING
