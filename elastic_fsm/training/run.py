"""One call of `run_with_policy`: puts the parts together, and sees the run to its end."""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterable
from pathlib import Path

import jax

from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Close
from elastic_fsm.machine.observation import CTRL_C
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.runtime import endings, journal, signals
from elastic_fsm.runtime.driver import Driver, Inbox
from elastic_fsm.runtime.listeners import Audience, Listener
from elastic_fsm.runtime.lock import lock_folder
from elastic_fsm.runtime.orders import Orders
from elastic_fsm.runtime.progress import progress_bar
from elastic_fsm.runtime.watchdog import Watch, Watchdog, format_stacks
from elastic_fsm.training.executor import COURTESY_SECONDS, InProcess
from elastic_fsm.training.fitting import Fitting
from elastic_fsm.training.health import Health
from elastic_fsm.training.job import Job, Result
from elastic_fsm.training.probe import DeviceProbe, UserProbe
from elastic_fsm.training.saves import Saves
from elastic_fsm.training.topology import Topology, group_devices
from elastic_fsm.training.worker import Worker
from elastic_fsm.training.workshop import Workshop

logger = logging.getLogger("elastic_fsm")


def run_job(
    job: Job, policy: Policy, run_dir: Path | None, slices: int | None, listeners: Iterable[Listener]
) -> Result:
    if jax.process_count() > 1:
        raise NotImplementedError("run_with_policy needs one controlling process; this job has several")
    topology = Topology(group_devices(jax.devices(), slices), job.mesh)
    policy.sizes(len(topology.slices))  # refuses a policy that this job can never satisfy
    audience = Audience(listeners)
    with contextlib.ExitStack() as stack:
        if run_dir:
            stack.enter_context(lock_folder(run_dir))
        return _Run(job, policy, topology, audience, run_dir, stack).see_through()


class _Run:
    """The driver has a thread of its own, so deadlines and signals are met whatever a step is doing."""

    def __init__(
        self,
        job: Job,
        policy: Policy,
        topology: Topology,
        audience: Audience,
        run_dir: Path | None,
        stack: contextlib.ExitStack,
    ) -> None:
        inbox, history, book, checkpoints = Inbox(), journal.History(), None, None
        if run_dir:
            from elastic_fsm.training.checkpoints import Checkpoints  # Orbax takes seconds to import

            history = journal.read_history(run_dir / journal.FILE_NAME)
            book = stack.enter_context(contextlib.closing(journal.Journal(run_dir / journal.FILE_NAME)))
            checkpoints = Checkpoints(run_dir, policy, history.budget.stored_step if history.budget else 0)
        total, timeout = len(topology.slices), policy.slices.probe_timeout
        probe = UserProbe(job.probe, topology.slices, timeout) if job.probe else DeviceProbe(topology, timeout)
        self._shop = Workshop(
            job=job,
            policy=policy,
            topology=topology,
            fitting=Fitting(topology, policy.sizes(total), job.shardings),
            health=Health(policy, probe, inbox),
            saves=Saves(policy, checkpoints, inbox),
            inbox=inbox,
            orders=Orders(),
            audience=audience,
            watchdog=Watchdog(lambda: self._worker.progress(), self._on_hang),
        )
        self._worker: Worker = Worker(self._shop, history.step, history.saved_at)
        self._executor = InProcess(self._shop, self._worker)
        self._driver = Driver(policy, inbox, audience, book)
        work_left = not (checkpoints and checkpoints.is_complete(job.num_steps))
        self._started = events.Started(total, history.budget, history.outcome, history.mid_attempt, work_left)
        self._caller = threading.get_ident()
        self._error: BaseException | None = None

    def see_through(self) -> Result:
        shop, worker = self._shop, self._worker
        control = threading.Thread(target=self._control, name="elastic-fsm driver", daemon=True)
        with (
            signals.report_signals((*shop.policy.preemption.signals, CTRL_C), self._on_signal),
            worker.interrupter.installed(),
            shop.watchdog,
            progress_bar(shop.job.num_steps, lambda: (worker.step, self._driver.state)),
        ):
            shop.audience.start()
            control.start()
            state = worker.serve()
            control.join()
        if self._error is None and not shop.saves.has_disk:
            shop.audience.tell("on_commit", worker.step)
        shop.audience.dismiss(COURTESY_SECONDS if self._driver.state.signal else shop.policy.timeouts.save)
        if shop.saves.is_stuck():
            endings.exit_despite(shop.saves.is_stuck, endings.exit_code(self._error))
        if self._error is not None:
            raise self._error
        return Result(state, worker.step)

    def _control(self) -> None:
        shop, worker, driver = self._shop, self._worker, self._driver
        try:
            driver.run(self._executor, self._started)
            self._error = endings.ending_error(shop.policy, driver.state, driver.verdict, driver.cause)
        except BaseException as error:  # a fault of our own must not leave the caller waiting for orders
            self._error = error
            shop.orders.give(Close(0, salvage=False, patience=0))
        self._executor.cancel_timer()
        shop.saves.close()
        worker.cancelled = driver.state.budget.attempt
        worker.interrupter.interrupt(worker.order)
        # At a prompt or in a notebook, Ctrl-C must not cost the interpreter.
        at_a_prompt = isinstance(self._error, KeyboardInterrupt) and hasattr(sys, "ps1")
        if not worker.stopped.wait(COURTESY_SECONDS) and not at_a_prompt:
            code = endings.exit_code(self._error)
            logger.critical("the step cannot be interrupted, so the process exits %d", code)
            endings.exit_now(code)

    def _on_signal(self, name: str) -> None:
        self._shop.inbox.post(events.Signalled(name))
        self._shop.orders.bell.rung = True

    def _on_hang(self, watch: Watch) -> None:
        message = f"no work finished in time: {watch.limit}"
        logger.warning(
            "at step %d, %s. The threads are at:\n%s", self._worker.step, message, format_stacks(self._caller)
        )
        self._shop.inbox.post(events.Faulted(watch.attempt, Trigger.HANG, message), TimeoutError(message))
