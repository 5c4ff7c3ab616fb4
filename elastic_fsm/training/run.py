"""One call of `run_with_policy` with the machine in this process: puts the parts together, and sees it through."""

import contextlib
import logging
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from elastic_fsm.machine import events
from elastic_fsm.machine.observation import CTRL_C
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.runtime import endings, journal, signals
from elastic_fsm.runtime.control import Control
from elastic_fsm.runtime.driver import Driver, Inbox
from elastic_fsm.runtime.executor import COURTESY_SECONDS, InProcess
from elastic_fsm.runtime.health import Health
from elastic_fsm.runtime.listeners import Audience
from elastic_fsm.runtime.meetings import Solo, Team
from elastic_fsm.runtime.orders import Orders
from elastic_fsm.runtime.progress import progress_bar
from elastic_fsm.runtime.watchdog import Watch, Watchdog, format_stacks
from elastic_fsm.training.fitting import Fitting
from elastic_fsm.training.job import Job, Result
from elastic_fsm.training.probe import DeviceProbe, UserProbe
from elastic_fsm.training.saves import Saves
from elastic_fsm.training.topology import Topology, group_devices
from elastic_fsm.training.worker import Worker
from elastic_fsm.training.workshop import Workshop

if TYPE_CHECKING:
    from elastic_fsm.training.checkpoints import Checkpoints

logger = logging.getLogger("elastic_fsm")


class Run:
    def __init__(self, job: Job, policy: Policy, slices: int | None, audience: Audience) -> None:
        self._job = job
        self._policy = policy
        self._audience = audience
        self._topology = Topology(group_devices(jax.devices(), slices), job.mesh)
        self._sizes = policy.sizes(self._topology.total)  # refuses a policy that this job can never satisfy
        self._inbox, self._orders = Inbox(), Orders()
        self._signals = (*policy.preemption.signals, CTRL_C)
        self._caller = threading.get_ident()

    def see_through(self, run_dir: Path | None, location: str | None) -> Result:
        with contextlib.ExitStack() as stack:
            self._assemble(run_dir, location, stack)
            return self._serve()

    def _assemble(self, run_dir: Path | None, location: str | None, stack: contextlib.ExitStack) -> None:
        job, policy, topology = self._job, self._policy, self._topology
        history, book, checkpoints = journal.History(), None, None
        if run_dir:
            from elastic_fsm.training.checkpoints import Checkpoints  # Orbax takes seconds to import

            history, book = self._open_folder(run_dir, stack)
            checkpoints = Checkpoints(run_dir, policy, history.stored_step, location)
        probe = UserProbe(job.probe, topology.slices, policy.slices.probe_timeout) if job.probe else self._probe()
        self._saves = self._make_saves(checkpoints)
        self._watchdog = Watchdog(lambda: self._worker.progress(), self._on_hang)
        shop = Workshop(
            job=job,
            policy=policy,
            topology=topology,
            fitting=Fitting(topology, self._sizes, job.shardings),
            health=Health(policy, probe, self._inbox),
            saves=self._saves,
            inbox=self._inbox,
            orders=self._orders,
            team=self._make_team(),
            audience=self._audience,
            watchdog=self._watchdog,
        )
        self._worker: Worker = Worker(shop, history.step, history.saved_at)
        self._driver = Driver(policy, self._inbox, self._audience, book)
        self._control = Control(policy, self._driver, self._make_executor(shop), self._worker)
        work_left = not (checkpoints and checkpoints.is_complete(job.num_steps))
        self._started = events.Started(topology.total, history.budget, history.outcome, history.mid_attempt, work_left)

    def _open_folder(
        self, run_dir: Path, stack: contextlib.ExitStack
    ) -> tuple[journal.History, journal.Journal | None]:
        return stack.enter_context(journal.open_folder(run_dir))

    def _probe(self) -> Callable[[Collection[int]], frozenset[int]]:
        return DeviceProbe(self._topology.slices, self._policy.slices.probe_timeout)

    def _make_saves(self, checkpoints: "Checkpoints | None") -> Saves:
        return Saves(self._policy, checkpoints, self._inbox)

    def _make_team(self) -> Team:
        return Solo(self._orders)

    def _make_executor(self, shop: Workshop) -> InProcess:
        return InProcess(self._worker, shop.orders, shop.inbox, shop.health, self._saves)

    def _serve(self) -> Result:
        worker, audience, control = self._worker, self._audience, self._control
        with (
            signals.report_signals(self._signals, self._on_signal),
            worker.interrupter.installed(),
            self._watchdog,
            progress_bar(lambda: (worker.step, self._job.num_steps, self._driver.state)),
        ):
            audience.start()
            control.start(self._started, self._wind_down)
            state = worker.serve()
            control.join()
        if control.error is None and not self._saves.has_disk:
            audience.tell("on_commit", worker.step)
        elif self._saves.has_disk:
            endings.tell_of_unsaved_steps(worker.step, self._saves.stored_step or self._driver.state.budget.stored_step)
        time_left = min(self._driver.state.leave_by - self._driver.now(), self._policy.timeouts.save)
        audience.dismiss(max(COURTESY_SECONDS, time_left))
        if self._saves.is_stuck():
            endings.exit_despite(self._saves.is_stuck, endings.exit_code(control.error))
        if control.error is not None:
            raise control.error
        return Result(state, worker.step)

    def _wind_down(self) -> None:
        """Runs on the driver's thread once the run has closed."""

    def _on_signal(self, name: str) -> None:
        self._inbox.post(events.Signalled(name))
        self._orders.bell.rung = True

    def _on_hang(self, watch: Watch) -> None:
        message = f"no work finished in time: {watch.limit}"
        logger.warning(
            "at step %d, %s. The threads are at:\n%s", self._worker.step, message, format_stacks(self._caller)
        )
        self._inbox.post(events.Faulted(watch.attempt, Trigger.HANG, message), TimeoutError(message))
