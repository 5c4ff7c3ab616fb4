"""Runs the supervisor in this process: gives it the run directory, the signals, the terminal and a cluster."""

import asyncio
import contextlib
import logging
import resource
from collections.abc import Coroutine
from typing import Any, Protocol, TypeVar

from elastic_fsm.checkpoint.storage import storage_spec
from elastic_fsm.lint.linter import require_sound
from elastic_fsm.machine import events
from elastic_fsm.machine.observation import CTRL_C
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime import background, endings, journal, signals
from elastic_fsm.runtime.driver import steady_unix_time
from elastic_fsm.runtime.errors import Preempted
from elastic_fsm.runtime.logs import logging_in_background
from elastic_fsm.runtime.progress import progress_bar
from elastic_fsm.supervisor.core import Supervisor
from elastic_fsm.supervisor.job import JobSpec
from elastic_fsm.supervisor.logs import JobLogs
from elastic_fsm.supervisor.membership import Membership

_Result = TypeVar("_Result")

logger = logging.getLogger("elastic_fsm")


class Cluster(Protocol):
    """Starts agents, and starts them again when they are lost. It does nothing else."""

    async def start(self, membership: Membership) -> None:
        """Returns once the hosts that are there already have been added. Later ones are added as they come."""

    def stop_starting(self) -> None:
        """No more agents are to be started."""

    async def release(self) -> None:
        """Lets go of the hosts, after their agents have been told to shut down."""


def supervise(job: JobSpec, policy: Policy, cluster: Cluster) -> None:
    """Returns once the work is complete and every script has ended. Otherwise raises as `run_with_policy` does."""
    require_sound(policy).sizes(job.slices)  # refuses a policy that this job can never satisfy
    allow_many_open_files()
    with journal.open_run_dir(job.run_dir, job.checkpoint_dir) as (history, journal_writer):
        terminal = background.BackgroundWriter("the terminal")
        logs = JobLogs(job.run_dir, terminal)
        with contextlib.closing(logs), logging_in_background(terminal, logs.keep_record):
            error = asyncio.run(_supervise(job, policy, cluster, history, journal_writer, logs))
        if not background.flush_all():  # printing the error, or closing a file, would block for ever too
            endings.exit_now(endings.exit_code(error))
    if error:
        raise error


async def _supervise(
    job: JobSpec,
    policy: Policy,
    cluster: Cluster,
    history: journal.History,
    journal_writer: journal.Journal,
    logs: JobLogs,
) -> BaseException | None:
    """Gives the ending and does not raise it, because asyncio would take a `SystemExit` for its own."""
    loop = asyncio.get_running_loop()
    supervisor = Supervisor(
        job,
        policy,
        history=history,
        storage=storage_spec(job.run_dir, job.checkpoint_dir),
        now=steady_unix_time(),
        record=journal_writer.append,
        output=logs.write,
    )
    loop.set_exception_handler(
        lambda _, context: supervisor.state.report_own_error(
            context.get("exception") or RuntimeError(context["message"])
        )
    )
    told_to_leave: asyncio.Future[BaseException] = loop.create_future()

    def on_signal(name: str) -> None:
        supervisor.post(events.Signalled(name))
        if not told_to_leave.done():
            told_to_leave.set_result(KeyboardInterrupt() if name == CTRL_C else Preempted(policy.exit_codes.preempted))

    def read_progress() -> tuple[int, int | None, Any]:
        return supervisor.executor.step, supervisor.state.num_steps, supervisor.driver.state

    names = (*policy.preemption.signals, CTRL_C, *signals.hang_up())
    with signals.report_signals(names, lambda name: loop.call_soon_threadsafe(on_signal, name)):
        try:
            # Before and after the run there is no machine to hear a signal.
            if not (await _until(told_to_leave, cluster.start(supervisor.membership))).done():
                return told_to_leave.result()
            with progress_bar(read_progress):
                if error := await supervisor.run():
                    return error
            if not (scripts := await _until(told_to_leave, supervisor.wait_for_scripts())).done():
                return told_to_leave.result()
            return SystemExit(code) if (code := scripts.result()) else None
        finally:
            cluster.stop_starting()
            await supervisor.membership.shut_down()
            await cluster.release()


async def _until(interruption: asyncio.Future[Any], work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
    """Runs `work` until it is done or interrupted, and raises what it raises. The task's `done` tells which."""
    task = asyncio.create_task(work)
    await asyncio.wait([task, interruption], return_when=asyncio.FIRST_COMPLETED)
    if not task.cancel():
        task.result()
    return task


def allow_many_open_files() -> None:
    """Each worker costs its agent a handful, and a shell's usual limit is 1,024. Child processes inherit this."""
    with contextlib.suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
