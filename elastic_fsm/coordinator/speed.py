"""Has an attempt's workers timed, round after round, until a slow one is named or none is suspect."""

import asyncio
import statistics
from collections.abc import Callable, Sequence

from elastic_fsm.coordinator.hosts import Participant, places_in_slices
from elastic_fsm.coordinator.rank_reports import RankReports
from elastic_fsm.machine import events, stragglers
from elastic_fsm.policy.model import Policy
from elastic_fsm.rpc import speed_messages as wire
from elastic_fsm.rpc.codec import Message
from elastic_fsm.runtime.driver import PostEvent

RETIME_SECONDS = 60.0
"""How often a slow worker that stays in the job is timed again, since it may recover or a spare may come."""

_SHORT_PROBE_SECONDS = 0.04
_LONG_PROBE_SECONDS = 0.2  # to confirm a suspicion
_MOST_ROUNDS = 2 * stragglers.ROUNDS


class SpeedMonitor:
    def __init__(
        self,
        policy: Policy,
        attempt: int,
        workers: Sequence[Participant],
        broadcast: Callable[[Message], None],
        post: PostEvent,
    ) -> None:
        """Create it as the attempt begins. `workers` are in the order of their ranks."""
        self._policy = policy
        self._attempt = attempt
        self._roles = _roles(workers)
        self._broadcast = broadcast
        self._post = post
        self._reports = RankReports(len(workers))
        self._counter = stragglers.RoundCounter()
        self._loop = asyncio.get_running_loop()
        self._began_at = self._loop.time()
        self._restart_seconds: float | None = None
        self._slow_since = self._began_at
        self._healthy_step = 0.0
        self._rounds = 0  # of the timing that is under way
        self._timer: asyncio.TimerHandle | None = None

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()

    def on_message(self, rank: int, message: wire.SpeedMessage) -> None:
        if isinstance(message, wire.TimingWanted):
            now = self._loop.time()
            self._restart_seconds = self._restart_seconds or now - message.stepping_for - self._began_at
            self._begin_timing(now - message.slow_for)
        elif isinstance(message, wire.StepsTimed) and (reports := self._reports.collect(rank, message)):
            self._judge(reports)

    def _begin_timing(self, slow_since: float) -> None:
        if not self._rounds:
            self.end()
            self._slow_since = slow_since
            self._begin_round()

    def _begin_round(self) -> None:
        self._rounds += 1
        probe_seconds = _LONG_PROBE_SECONDS if self._counter.has_candidate else _SHORT_PROBE_SECONDS
        self._broadcast(wire.TimeSteps(self._attempt, probe_seconds))

    def _judge(self, reports: Sequence[wire.StepsTimed]) -> None:
        step_seconds = statistics.median(report.step_seconds for report in reports)
        timings = [
            stragglers.WorkerTiming(
                rank=rank,
                slice=probe.slice,
                role=role,
                step_seconds=step_seconds,
                host_seconds=report.host_seconds,
                least_host_seconds=report.least_host_seconds,
                probe_seconds=probe.seconds,
            )
            for rank, (role, report) in enumerate(zip(self._roles, reports, strict=True))
            for probe in report.probes
        ]
        named = self._counter.named(stragglers.find_stragglers(self._policy.stragglers, timings, self._healthy_step))
        if not named and self._counter.has_candidate and self._rounds < _MOST_ROUNDS:
            self._begin_round()
            return
        self._rounds = 0
        if not named:
            self._counter = stragglers.RoundCounter()
            self._healthy_step = step_seconds
            self._post(events.Timed(self._attempt, step_seconds), None)
            return
        now, steps_left = self._loop.time(), reports[0].steps_left
        seconds_left = None if steps_left is None else steps_left * step_seconds
        slow_for, restart_seconds = now - self._slow_since, self._restart_seconds or 0.0
        self._post(events.Timed(self._attempt, step_seconds, named, slow_for, seconds_left, restart_seconds), None)
        self._timer = self._loop.call_later(RETIME_SECONDS, self._begin_timing, now)


def _roles(workers: Sequence[Participant]) -> list[int]:
    """Each worker's place in its slice. In a job of one slice, its workers can only be compared with each other."""
    has_several_slices = len({worker.slice for worker in workers}) > 1
    return places_in_slices(workers) if has_several_slices else [0] * len(workers)
