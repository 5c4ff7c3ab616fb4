"""Runs the supervisor in this process: gives it the run directory, the signals, the terminal and a cluster."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

from elastic_fsm.checkpoint.storage import storage_spec
from elastic_fsm.control.server import serving_requests
from elastic_fsm.lint.linter import require_sound
from elastic_fsm.machine import events
from elastic_fsm.machine.observation import CTRL_C
from elastic_fsm.policy.model import Policy
from elastic_fsm.rpc.agent_messages import Shutdown
from elastic_fsm.runtime import background, endings, signals
from elastic_fsm.runtime.background_tasks import report_loop_errors
from elastic_fsm.runtime.driver import steady_unix_time
from elastic_fsm.runtime.errors import Preempted, Stopped
from elastic_fsm.runtime.history import open_run_dir
from elastic_fsm.runtime.hooks import calling_hooks
from elastic_fsm.runtime.hosts_file import KnownHosts, read_hosts, write_hosts
from elastic_fsm.runtime.limits import allow_many_open_files
from elastic_fsm.runtime.logs import logging_in_background
from elastic_fsm.runtime.progress import progress_bar
from elastic_fsm.supervisor.control import control_target
from elastic_fsm.supervisor.core import Supervisor
from elastic_fsm.supervisor.errors import ScriptExit
from elastic_fsm.supervisor.job import JobSpec
from elastic_fsm.supervisor.logs import JobLogs
from elastic_fsm.supervisor.status import publishing_status

_Result = TypeVar("_Result")

logger = logging.getLogger("elastic_fsm")


class Cluster(Protocol):
    """Starts agents or lets them join, and passes on their notices. It does nothing else."""

    has_other_hosts: bool
    """Whether the workers run on hosts that can outlive the supervisor."""

    async def start(self, supervisor: Supervisor) -> None:
        """Returns once the run can begin. Hosts are added as they come."""

    def stop_starting(self) -> None:
        """No more agents are to be started or admitted."""

    async def release(self) -> None:
        """Lets go of the hosts, after their agents have been told to shut down."""


def supervise(job: JobSpec, policy: Policy, cluster: Cluster) -> None:
    """Returns once the work is complete and every script has ended. Otherwise raises as `run_with_policy` does."""
    require_sound(policy).sizes(job.slices)  # refuses a policy that this job can never satisfy
    allow_many_open_files()
    with open_run_dir(job.run_dir, job.checkpoint_dir, job.is_scheduled) as (history, journal_writer):
        known_hosts = None
        if cluster.has_other_hosts:
            write_hosts(job.run_dir, known_hosts := read_hosts(job.run_dir) or KnownHosts())
        terminal = background.BackgroundWriter("the terminal")
        hosts_writer = background.BackgroundWriter("the list of hosts")
        logs = JobLogs(job.run_dir, terminal)
        build = functools.partial(
            Supervisor,
            job,
            policy,
            history=history,
            storage=storage_spec(job.run_dir, job.checkpoint_dir),
            now=steady_unix_time(),
            record=journal_writer.append,
            output=logs.write,
            known_hosts=known_hosts,
            save_hosts=lambda known: hosts_writer.submit(functools.partial(write_hosts, job.run_dir, known), 0),
        )
        with (
            contextlib.closing(hosts_writer),
            contextlib.closing(logs),
            logging_in_background(terminal, logs.keep_record),
        ):
            error = asyncio.run(_supervise(build, cluster))
        if not background.flush_all():  # printing the error, or closing a file, would block for ever too
            endings.exit_now(endings.exit_code(error))
    if error:
        raise error


async def _supervise(build: Callable[[], Supervisor], cluster: Cluster) -> BaseException | None:
    """Gives the ending and does not raise it, because asyncio would take a `SystemExit` for its own."""
    loop = asyncio.get_running_loop()
    supervisor = build()
    policy = supervisor.state.policy
    report_loop_errors(loop, supervisor.state.report_own_error)
    told_to_leave: asyncio.Future[BaseException] = loop.create_future()

    def on_signal(name: str) -> None:
        supervisor.post(events.Signalled(name))
        if not told_to_leave.done():
            told_to_leave.set_result(KeyboardInterrupt() if name == CTRL_C else Preempted(policy.exit_codes.preempted))

    names = (*policy.preemption.signals, CTRL_C, *signals.hang_up())
    job = supervisor.state.job
    with (
        signals.report_signals(names, lambda name: loop.call_soon_threadsafe(on_signal, name)),
        calling_hooks(job.hooks, supervisor.driver, job.run_dir) as exits_with,
    ):
        order = Shutdown(1, "the supervisor has failed")
        try:
            with (
                publishing_status(supervisor),
                serving_requests(job.run_dir, supervisor.driver, control_target(supervisor)),
            ):
                error = await _run(supervisor, cluster, told_to_leave)
            exits_with(error)
            order = _order_to_exit(error)
            return error
        finally:
            cluster.stop_starting()
            await supervisor.membership.shut_down(order)
            await cluster.release()


async def _run(
    supervisor: Supervisor, cluster: Cluster, told_to_leave: asyncio.Future[BaseException]
) -> BaseException | None:
    def read_progress() -> tuple[int, int | None, Any]:
        return supervisor.executor.step, supervisor.state.num_steps, supervisor.driver.state

    # Before and after the run there is no machine to hear a signal.
    if not (await _until(told_to_leave, cluster.start(supervisor))).done():
        return told_to_leave.result()
    with progress_bar(read_progress):
        if error := await supervisor.run():
            return error
    if not (scripts := await _until(told_to_leave, supervisor.wait_for_scripts())).done():
        return told_to_leave.result()
    return ScriptExit(code) if (code := scripts.result()) else None


def _order_to_exit(error: BaseException | None) -> Shutdown:
    """Each agent exits as the supervisor does."""
    if error is None:
        return Shutdown(0, "the run is complete", is_final=True)
    if isinstance(error, KeyboardInterrupt | Stopped):
        return Shutdown(endings.exit_code(error), "the run was stopped", is_final=True)
    if isinstance(error, SystemExit) and not isinstance(error, ScriptExit):
        return Shutdown(
            endings.exit_code(error), "the run has stopped, and continues at its next launch", continues=True
        )
    return Shutdown(1, "the run has failed, and the supervisor's log says why", is_final=True)


async def _until(interruption: asyncio.Future[Any], work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
    """Runs `work` until it is done or interrupted, and raises what it raises. The task's `done` tells which."""
    task = asyncio.create_task(work)
    await asyncio.wait([task, interruption], return_when=asyncio.FIRST_COMPLETED)
    if not task.cancel():
        task.result()
    return task
