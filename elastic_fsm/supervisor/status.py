"""Publishes the status of a supervised run, with its hosts and its workers.

This runs on the publisher's thread, so that thousands of workers do not hold up the event loop. It therefore changes
nothing of the supervisor's, and iterates over nothing that the loop changes.
"""

import asyncio
import contextlib
import statistics

from elastic_fsm.coordinator.agent_client import AgentClient
from elastic_fsm.machine import timing
from elastic_fsm.machine.healing import HealStage
from elastic_fsm.machine.state import MachineState
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import State
from elastic_fsm.runtime.status_file import Health, RunStatus, WorkerRow
from elastic_fsm.runtime.status_publisher import publishing
from elastic_fsm.runtime.step_timer import StepTimer
from elastic_fsm.supervisor.attempt import SupervisedAttempt
from elastic_fsm.supervisor.core import Supervisor


def publishing_status(supervisor: Supervisor) -> contextlib.AbstractContextManager[None]:
    return publishing(supervisor.state.job.run_dir, supervisor.driver, _SupervisorView(supervisor).add_to)


class _SupervisorView:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._loop_time = asyncio.get_running_loop().time
        self._timed_attempt = 0
        self._timers: list[StepTimer] = []  # by rank

    def add_to(self, status: RunStatus, machine: MachineState) -> None:
        status.step = self._supervisor.executor.step
        status.num_steps = self._supervisor.state.num_steps
        self._add_hosts(status)
        attempt = self._supervisor.executor.attempt
        # After an ending, the workers still run the rest of their scripts.
        if attempt and attempt.number == status.attempt and (machine.live or machine.ending):
            status.workers = self._workers(status, attempt, machine)
        for worker in status.workers:
            row = status.slices[worker.slice]
            row.step_seconds = max(row.step_seconds or 0, worker.step_seconds or 0) or None
        if timed := [worker.step_seconds for worker in status.workers if worker.step_seconds]:
            status.step_seconds = statistics.median(timed)

    def _add_hosts(self, status: RunStatus) -> None:
        """Also says why a slice is not in use, where the machine knows only that it was not offered."""
        state = self._supervisor.state
        names = {index: name for name, index in state.assembly.indices.items()}
        healer = state.health.healer
        suspects = state.health.suspects.at(status.updated_at)
        for row in status.slices:
            slots = state.membership.slices.get(row.slice, ())
            row.name = names.get(row.slice)
            row.hosts = tuple(dict.fromkeys(self._host(slot.agent, status) for slot in slots))
            if row.health not in (Health.DOWN, Health.UNKNOWN, Health.SPARE):
                continue
            stage = healer.stage_of(row.slice)
            if not slots:
                row.health = Health.ABSENT
            elif stage is not HealStage.HEALTHY:
                row.health = Health.QUARANTINED if stage is HealStage.QUARANTINED else Health.HEALING
            elif row.slice in suspects:
                row.health = Health.SUSPECT

    def _workers(self, status: RunStatus, attempt: SupervisedAttempt, machine: MachineState) -> tuple[WorkerRow, ...]:
        count = len(attempt.group.workers)
        if attempt.number != self._timed_attempt:
            self._timed_attempt = attempt.number
            self._timers = [StepTimer() for _ in range(count)]
        silent_if_heard_before = self._loop_time() - timing.silence_limit(self._supervisor.driver.policy, count, NEVER)
        slow_rank = machine.straggler.rank if machine.straggler else None
        rows = []
        for worker in attempt.group.living:
            process, step, timer = worker.process, worker.step, self._timers[worker.rank]
            if process.pid is None:  # it has not been forked yet
                continue
            step_seconds = None
            if machine.phase is State.RUNNING and step is not None:
                timer.observe(step, process.heard_at)
                step_seconds = timer.step_seconds or status.step_seconds
            if machine.phase is State.RESUMING:
                health = Health.STARTING
            elif process.heard_at < silent_if_heard_before:
                health = Health.SILENT
            else:
                health = Health.SLOW if worker.rank == slow_rank else Health.ACTIVE
            host = self._host(process.agent, status)
            rows.append(
                WorkerRow(worker.rank, worker.slice, host, process.pid, health, step, step_seconds, worker.location)
            )
        return tuple(rows)

    def _host(self, agent: AgentClient, status: RunStatus) -> str:
        """The host's own name. An agent's name may have a number added, and the local agent's is no host's."""
        if not self._supervisor.state.has_other_hosts:
            return status.host or agent.name
        joined = self._supervisor.state.assembly.host_of(agent)
        return joined.join.name if joined else agent.name
