"""The worker processes of one attempt: starts them, collects a report from every rank, and ends them."""

import asyncio
import collections
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from elastic_fsm.coordinator.agent_client import AgentClient, RemoteProcess, send_to_agents
from elastic_fsm.coordinator.rank_reports import RankReports
from elastic_fsm.machine.actions import Resume
from elastic_fsm.machine.timing import Teardown
from elastic_fsm.policy.quantities import format_duration
from elastic_fsm.policy.vocabulary import Outcome
from elastic_fsm.rpc.agent_messages import DumpStacks, Kill, Send, StartWorkers, WorkerPlacement
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.process_messages import AttemptSpec, EndAttempt, ListImports, StopStepping, as_runs
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.supervisor.state import SupervisorState

_Report = TypeVar("_Report")

logger = logging.getLogger("elastic_fsm")


@dataclass(eq=False)
class WorkerHandle:
    rank: int
    slice: int
    process: RemoteProcess
    may_be_killed: asyncio.Future[None]  # done once its script is over, or it has died
    progress: tuple[int, ...] = ()  # the step first; empty before the state is restored
    location: str = ""
    process_index: int | None = None
    finished_at: int | None = None  # the step, once it has reported the last one
    is_abandoned: bool = False  # it was killed, and did not exit in time

    def __str__(self) -> str:
        return f"rank {self.rank} on slice {self.slice}"

    @property
    def host(self) -> str:
        return self.process.agent.name

    @property
    def step(self) -> int | None:
        return self.progress[0] if self.progress else None


class WorkerGroup:
    def __init__(self, state: SupervisorState, resume: Resume) -> None:
        """Has the agents of the attempt's slices start one worker in each slot."""
        self.slices = resume.slices
        self.workers: list[WorkerHandle] = []
        self._state = state
        self.spec = spec = _attempt_spec(state, resume)
        placements: dict[AgentClient, list[WorkerPlacement]] = collections.defaultdict(list)
        for index in resume.slices:
            for slot in state.membership.slices[index]:
                rank = len(self.workers)
                process = slot.agent.new_process(f"rank {rank}")
                process.log(f"--- attempt {spec.number}, slice {index} ---")
                self.workers.append(WorkerHandle(rank, index, process, asyncio.get_running_loop().create_future()))
                placements[slot.agent].append(WorkerPlacement(process.number, rank, slot.gpus))
        self.agents = list(placements)
        self._reports = RankReports(len(self.workers))
        for agent, workers in placements.items():
            agent.send(StartWorkers(spec, tuple(workers)))

    @property
    def living(self) -> list[WorkerHandle]:
        return [worker for worker in self.workers if not (worker.process.exited.done() or worker.is_abandoned)]

    def broadcast(self, message: Message) -> None:
        self.send_to_agents(lambda numbers: Send(numbers, message))

    def send_to_agents(self, build: Callable[[tuple[int, ...]], Message]) -> None:
        send_to_agents(_processes(self.workers), build)

    def note_first_progress(self) -> None:
        """The script has shown that it runs on these hosts, and has imported all that it needs to."""
        self._state.has_stepped = True
        self._state.tried_hosts.update(worker.host for worker in self.workers)
        if self._state.membership.preload is None:
            self.workers[0].process.send(ListImports())

    def collect(self, worker: WorkerHandle, report: _Report) -> list[_Report] | None:
        """The reports of this class from all ranks, in order, if this one was the last. Otherwise None."""
        return self._reports.collect(worker.rank, report)

    async def tear_down(self, plan: Teardown, outcome: Outcome | None, probe_worker: RemoteProcess | None) -> None:
        """Ends the workers that are still alive, except `probe_worker`. Returns within the plan's timeouts."""
        if plan.grace is not None and self.living:
            self.broadcast(EndAttempt(outcome))
            await _wait([worker.may_be_killed for worker in self.living], plan.grace)
        if plan.stack_dump is not None and self.living:
            logger.warning("asking each worker to print its stacks")
            send_to_agents(_processes(reversed(self.living)), DumpStacks)
            await _wait([worker.process.exited for worker in self.living], plan.stack_dump)
        if plan.kill is None:
            return
        if probe_worker:
            probe_worker.send(StopStepping())
        # Rank 0 goes last: it has JAX's coordinator, and the others would abort noisily without it.
        killed = [worker for worker in reversed(self.living) if worker.process is not probe_worker]
        send_to_agents(_processes(killed), Kill)
        await _wait([worker.process.exited for worker in killed], plan.kill)
        for worker in killed:
            if not worker.process.exited.done():
                self._abandon(worker, plan.kill)

    def _abandon(self, worker: WorkerHandle, waited: float) -> None:
        worker.is_abandoned = True
        process = worker.process
        logger.warning(
            "%s (pid %s on %s) has not exited %s after it was killed; going on without it",
            worker,
            process.pid or "unknown",
            process.agent.name,
            format_duration(waited),
        )
        self._state.health.on_unreaped(worker.slice, process)


def _attempt_spec(state: SupervisorState, resume: Resume) -> AttemptSpec:
    first_slice, devices = state.membership.slices[resume.slices[0]], state.job.devices_per_slice
    if devices and devices % len(first_slice):
        raise ElasticRuntimeError(f"{devices} devices cannot be shared among the {len(first_slice)} workers of a slice")
    # With a cache for each host, some ranks would load a program while the others wait for them to help compile it.
    share_a_cache = all(slot.sees_run_dir for index in resume.slices for slot in state.membership.slices[index])
    return AttemptSpec(
        number=resume.attempt,
        command=state.job.command,
        slice_runs=as_runs(resume.slices),
        workers_per_slice=len(first_slice),
        total_slices=state.job.slices,
        coordinator_host=first_slice[0].agent.host,
        coordinator_port=first_slice[0].agent.free_port,
        cpu_devices=devices and devices // len(first_slice),
        run_dir=str(state.job.run_dir),
        compile_cache=str(state.job.compile_cache) if share_a_cache else None,
        working_dir=state.job.working_dir,
        progress_from=state.job.progress_from,
    )


def _processes(workers: Iterable[WorkerHandle]) -> Iterable[RemoteProcess]:
    return (worker.process for worker in workers)


async def _wait(futures: Sequence[asyncio.Future[Any]], timeout: float) -> None:
    if pending := [future for future in futures if not future.done()]:
        await asyncio.wait(pending, timeout=timeout)
