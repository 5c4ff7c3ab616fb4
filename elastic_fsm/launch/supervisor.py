"""Runs a script as one `jax.distributed` job, under the same machine and driver as a single process."""

import asyncio
import contextlib
import resource
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from elastic_fsm.launch.fleet import Fleet
from elastic_fsm.launch.local import LocalPool
from elastic_fsm.launch.plan import Plan
from elastic_fsm.launch.pool import Pool
from elastic_fsm.lint.linter import require_sound
from elastic_fsm.machine import events
from elastic_fsm.machine.observation import CTRL_C
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import Outcome
from elastic_fsm.runtime import endings, journal, signals
from elastic_fsm.runtime.driver import Driver, EventQueue
from elastic_fsm.runtime.errors import Preempted
from elastic_fsm.runtime.listeners import ListenerDispatcher
from elastic_fsm.runtime.progress import progress_bar

_Result = TypeVar("_Result")


def supervise(plan: Plan, policy: Policy, make_pool: Callable[[Plan, Policy], Pool] = LocalPool) -> None:
    """Returns once the work is complete and every script has ended. Else raises as `run_with_policy` does."""
    require_sound(policy).sizes(plan.slices)  # refuses a policy that this job can never satisfy
    _allow_many_files()
    event_queue, told_to_leave = EventQueue(), []

    def on_signal(name: str) -> None:
        event_queue.post(events.Signalled(name))
        told_to_leave.append(name)

    with (
        journal.open_run_dir(plan.run_dir) as (history, journal_writer),
        signals.report_signals((*policy.preemption.signals, CTRL_C, *signals.hang_up()), on_signal),
    ):
        (plan.run_dir / "logs").mkdir(exist_ok=True)
        try:
            error = asyncio.run(
                _supervise(plan, policy, make_pool, event_queue, history, journal_writer, told_to_leave)
            )
        except _ToldToLeave as leaving:
            error = leaving.args[0]
    if error:
        raise error


async def _supervise(
    plan: Plan,
    policy: Policy,
    make_pool: Callable[[Plan, Policy], Pool],
    event_queue: EventQueue,
    history: journal.History,
    journal_writer: journal.Journal,
    told_to_leave: list[str],
) -> BaseException | None:
    async with contextlib.aclosing(make_pool(plan, policy)) as pool:
        fleet = Fleet(policy, pool, event_queue, history, plan)
        await _unless_told_to_leave(pool.open(fleet.on_hosts, fleet.base.report), policy, told_to_leave)
        driver = Driver(policy, event_queue, _Relay(fleet.from_any_thread(fleet.relay)), journal_writer)
        work_left = history.outcome is not Outcome.COMPLETED
        started = events.Started(
            plan.slices, history.budget, history.outcome, history.mid_attempt, work_left, supervised=True
        )
        bar = progress_bar(lambda: (fleet.step, fleet.base.num_steps, driver.state))
        with fleet.base.healer, fleet.base.watchdog, bar:
            await asyncio.to_thread(driver.run, fleet, started)
        if error := endings.ending_error(policy, driver.state, driver.verdict, driver.cause):
            endings.warn_of_unsaved_steps(fleet.step, fleet.base.archive.stored_step)
            return error
        code = await _unless_told_to_leave(fleet.epilogue(), policy, told_to_leave)
        return SystemExit(code) if code else None


class _ToldToLeave(Exception):
    """Carries the ending out of the event loop, which would take a `SystemExit` for its own."""


async def _unless_told_to_leave(work: Coroutine[Any, Any, _Result], policy: Policy, heard: list[str]) -> _Result:
    """For the waits before and after the run, in which there is no machine to hear a signal."""
    task = asyncio.create_task(work)
    while not (await asyncio.wait([task], timeout=0.1))[0]:
        if heard:
            task.cancel()
            raise _ToldToLeave(KeyboardInterrupt() if CTRL_C in heard else Preempted(policy.exit_codes.preempted))
    return task.result()


class _Relay(ListenerDispatcher):
    """The listeners are in the workers."""

    def __init__(self, relay: Callable[..., object]) -> None:
        super().__init__(())
        self._relay = relay

    def dispatch(self, method: str, *arguments: Any) -> None:
        self._relay(*arguments)


def _allow_many_files() -> None:
    """Each worker costs a handful, and a shell's usual limit is 1,024."""
    with contextlib.suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
