"""Gathers the evidence when an attempt's workers die, raise or hang. `machine/blame.py` judges it."""

import asyncio
import collections
from collections.abc import Callable, Iterable

from elastic_fsm.machine import blame, timing
from elastic_fsm.machine.blame import Diagnosis, FailureContext, FailureReport, LostWith, WorkerStatus
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.rpc.process_messages import ErrorRaised
from elastic_fsm.runtime.background_tasks import BackgroundTasks
from elastic_fsm.supervisor.state import SupervisorState
from elastic_fsm.supervisor.worker_group import WorkerGroup, WorkerHandle

_Limit = tuple[float, str]
"""Seconds, and the words that name the limit in a message."""


class FailureDetector:
    def __init__(
        self,
        state: SupervisorState,
        group: WorkerGroup,
        on_diagnosis: Callable[[Diagnosis, ErrorRaised | None], None],
    ) -> None:
        """`on_diagnosis` also gets the error that is the root cause, if one is."""
        self.has_stepped = False  # every worker has completed a step
        self.may_have_died: list[WorkerHandle] = []  # they are gone, and their exit codes will say if that is a fault
        self._state = state
        self._group = group
        self._on_diagnosis = on_diagnosis
        self._tasks = BackgroundTasks(state.report_own_error)
        self._failures: list[tuple[WorkerHandle, ErrorRaised | None]] = []  # in order of arrival; None is a death
        self._limits: dict[WorkerHandle, tuple[bool, _Limit]] = {}  # with whether the worker is at work
        self._limit_counts = collections.Counter[tuple[bool, _Limit]]()  # so that a change needs no pass over all
        self._clock_generation = 0  # goes up whenever the hang clock is restarted
        self._timer: asyncio.TimerHandle | None = None

    def stop(self) -> None:
        self._tasks.cancel()
        self.stop_hang_clock()

    def on_error(self, worker: WorkerHandle, error: ErrorRaised) -> None:
        self._add_failure(worker, error)

    def on_death(self, worker: WorkerHandle) -> None:
        self._add_failure(worker, None)

    def set_limit(self, workers: Iterable[WorkerHandle], limit: _Limit | None, waits_for_peers: bool = False) -> None:
        """Restarts the hang clock. The longest limit counts: all wait for, say, the one rank that evaluates.

        The limit of a worker that only waits for its peers counts when all of them do.
        """
        entry = not waits_for_peers, limit or self._write_limit()
        for worker in workers:
            if worker in self._limits:
                self._limit_counts[self._limits[worker]] -= 1
            self._limits[worker] = entry
            self._limit_counts[entry] += 1
        self._limit_counts = +self._limit_counts  # drops the limits that no worker has
        self.stop_hang_clock()
        _, longest = max(self._limit_counts)
        self._schedule_check(longest, progress=None, stalled_for=0.0)

    def watch_heartbeats(self) -> None:
        """Finds a frozen worker among those whose steps we cannot time."""
        # Native code that holds the GIL stops the heartbeat too, so it may take as long as a step may.
        policy = self._state.policy
        limit = max(self.policy_limit("step"), (policy.slices.lease, policy.cite("slices.lease")))
        if limit[0] != NEVER:
            self._tasks.spawn(self._watch_heartbeats(limit))

    def policy_limit(self, key: str) -> _Limit:
        policy = self._state.policy
        return getattr(policy.timeouts, key), policy.cite(f"timeouts.{key}")

    def _write_limit(self) -> _Limit:
        """For a worker that has set no limit, as it waits for a save. That save's own timeout must come first."""
        seconds, description = self.policy_limit("save")
        return seconds + self._state.policy.timeouts.drain, description

    def stop_hang_clock(self) -> None:
        self._clock_generation += 1
        if self._timer:
            self._timer.cancel()

    def statuses(self, passed_limit: float = NEVER) -> list[WorkerStatus]:
        silence = timing.silence_limit(self._state.policy, len(self._group.workers), passed_limit)
        return [
            WorkerStatus(
                rank=worker.rank,
                slice=worker.slice,
                step=worker.step,
                location=worker.location,
                # Measured against its agent, so that a slow network or a paused supervisor makes nobody silent.
                is_silent=bool(worker.process.pid)
                and worker.process.is_connected
                and worker.process.agent.heard_at - worker.process.heard_at > silence,
                has_finished=worker.finished_at is not None,
            )
            for worker in self._group.workers
        ]

    def _add_failure(self, worker: WorkerHandle, error: ErrorRaised | None) -> None:
        self._failures.append((worker, error))
        if len(self._failures) == 1:
            self._tasks.spawn(self._diagnose_failure())

    async def _diagnose_failure(self) -> None:
        await self._wait_for_exit_codes(self._failures[:1])
        if not any(report.is_conclusive for report in self._reports()):
            # Errors and aborts can outrun the news of the death that caused them.
            await asyncio.sleep(timing.EVIDENCE_SECONDS)
            await self._sync_with_agents()
            self._failures += [(worker, None) for worker in self.may_have_died]
            await self._wait_for_exit_codes(self._failures[1:])
        state, tried = self._state, self._state.tried_hosts
        untried = frozenset(worker.rank for worker, _ in self._failures if tried and worker.host not in tried)
        context = FailureContext(state.has_stepped, self.has_stepped, state.health.unreaped_slices, untried)
        diagnosis = blame.diagnose_failure(self._state.policy.healing.blame, self._reports(), context)
        errors = (error for worker, error in self._failures if error and worker.rank == diagnosis.rank)
        self._on_diagnosis(diagnosis, next(errors, None))

    async def _wait_for_exit_codes(self, failures: Iterable[tuple[WorkerHandle, ErrorRaised | None]]) -> None:
        exits = [worker.process.exited for worker, error in failures if error is None]
        if pending := [exited for exited in exits if not exited.done()]:
            await asyncio.wait(pending, timeout=timing.EXIT_CODE_SECONDS)

    async def _sync_with_agents(self) -> None:
        await asyncio.wait([agent.sync() for agent in self._group.agents])

    def _reports(self) -> list[FailureReport]:
        return [_error_report(worker, error) if error else _death_report(worker) for worker, error in self._failures]

    def _schedule_check(self, limit: _Limit, progress: object, stalled_for: float) -> None:
        # The stall is counted in checks and not by the clock, so a pause of the supervisor is not taken for a hang.
        if limit[0] != NEVER:
            interval = timing.hang_check_interval(limit[0])
            arguments = (limit, progress, stalled_for + interval)
            self._timer = asyncio.get_running_loop().call_later(interval, self._check, *arguments)

    def _check(self, limit: _Limit, earlier: object, stalled_for: float) -> None:
        progress = self._slowest_progress()
        if earlier is not None and progress != earlier:
            self._schedule_check(limit, progress, 0.0)
        elif stalled_for < limit[0] or earlier is None:
            self._schedule_check(limit, progress, stalled_for)
        else:
            self._tasks.spawn(self._diagnose_hang(limit, progress, self._clock_generation))

    async def _diagnose_hang(self, limit: _Limit, progress: object, generation: int) -> None:
        await self._sync_with_agents()  # the news of progress may only be late
        if generation != self._clock_generation or self._failures:
            return
        self._schedule_check(limit, self._slowest_progress(), 0.0)
        if self._slowest_progress() == progress:
            self._on_diagnosis(blame.diagnose_hang(self.statuses(limit[0]), limit[1]), None)

    async def _watch_heartbeats(self, limit: _Limit) -> None:
        interval, silent_for = timing.hang_check_interval(limit[0]), 0.0
        while not self._failures:
            if silent_for >= limit[0]:
                self._on_diagnosis(blame.diagnose_hang(self.statuses(limit[0]), limit[1]), None)
                silent_for = 0.0
            await asyncio.sleep(interval)
            is_any_silent = any(status.is_silent for status in self.statuses(limit[0]))
            silent_for = silent_for + interval if is_any_silent else 0.0

    def _slowest_progress(self) -> object:
        return min(worker.progress for worker in self._group.workers)


def _error_report(worker: WorkerHandle, error: ErrorRaised) -> FailureReport:
    return FailureReport(worker.rank, worker.slice, error.kind, f"{worker}: {error.message}", error.rule, error.traits)


def _death_report(worker: WorkerHandle) -> FailureReport:
    if not worker.process.exited.done():
        return FailureReport(worker.rank, worker.slice, Trigger.SLICE_DOWN, f"{worker} has died", has_died=True)
    end = worker.process.exited.result()
    kind = Trigger.TRANSIENT if end.lost_with is LostWith.FORK_SERVER else Trigger.SLICE_DOWN
    message = f"{worker} {end.description}"
    return FailureReport(
        worker.rank, worker.slice, kind, message, has_died=True, exit_code=end.code, lost_with=end.lost_with
    )
