"""The command loop of a `run_with_policy` job: it restores, steps and saves as the state machine commands."""

import contextlib
import logging
from dataclasses import replace
from typing import Any

import jax

from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Abort, Resume, Run, Save
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.runtime.command_loop import CommandLoop
from elastic_fsm.runtime.commands import Command
from elastic_fsm.runtime.error_to_event import describe_fault
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.training.attempt import Attempt
from elastic_fsm.training.cleanup import clean_up
from elastic_fsm.training.data_skips import DataEndedError
from elastic_fsm.training.job import Context, Result
from elastic_fsm.training.restore import Restorer, is_indivisible
from elastic_fsm.training.run_context import RunContext
from elastic_fsm.training.snapshot_store import BadNumbersError

logger = logging.getLogger("elastic_fsm")


class Worker(CommandLoop):
    """Executes commands on the training thread. Each `Resume` starts a new `Attempt`, and drops the last one."""

    def __init__(self, run: RunContext, step: int, saved_at: int | None) -> None:
        """`saved_at` is the step at which the last attempt stopped and saved, or None if it did not.

        An attempt that starts at any other step repeats work, and tells the listeners of a rollback.
        """
        super().__init__(run.commands)
        self._run = run
        self._restorer = Restorer(run)
        self._attempt: Attempt | None = None
        self._step = step  # between attempts
        self.saved_at = saved_at
        self._error: BaseException | None = None  # of the failed attempt, until it is cleaned up

    @property
    def step(self) -> int:
        attempt = self._attempt
        return attempt.ctx.step if attempt else self._step

    @property
    def step_seconds(self) -> float:
        attempt = self._attempt
        return attempt.limiter.step_seconds if attempt else 0.0

    def progress(self) -> tuple[int, ...] | None:
        """Returns a value that changes whenever work finishes, for the watchdog. It is None between attempts."""
        attempt = self._attempt
        return (attempt.ctx.step, attempt.limiter.markers_passed) if attempt else None

    def serve(self) -> Result:
        """Executes commands until the run closes, and returns the final state."""
        try:
            self.run_until_closed()
            return Result(self._attempt and self._attempt.state, self.step)
        finally:
            self._drop_attempt()
            self.stopped.set()

    def checkpoint_now(self) -> None:
        self._run.step_sync.ask_for_checkpoint(self.step + 1)
        self._run.commands.interrupt.is_set = True

    def cancel(self, attempt: int) -> None:
        super().cancel(attempt)
        self._run.watchdog.watch(None)

    def _execute(self, command: Resume | Run | Save | Abort) -> None:
        run = self._run
        match command:
            case Resume():
                self._resume(command)
            case Run() if self._attempt:
                self._step_on(self._attempt)
            case Save() if self._attempt:
                self._attempt.save(command.to_disk)
                self.saved_at = self.step
                if not run.commands.pending:  # else the machine is waiting for the answer to a later command
                    run.event_queue.post(events.Drained(command.attempt, saved=True))
            case Abort():
                self._drop_attempt()
                error = self._error
                self._error = None
                clean_up(run.policy.cleanup, error)
                run.event_queue.post(events.Drained(command.attempt, saved=False))

    def _step_on(self, attempt: Attempt) -> None:
        attempt.run()

    def _resume(self, command: Resume) -> None:
        """Starts an attempt: builds its mesh, restores its state and data, and posts `Resumed`."""
        run = self._run
        self._drop_attempt()
        if (mesh := self._restorer.mesh(command.attempt, command.slices)) is None:
            return
        attempt = Attempt(run, command.attempt, command.slices, mesh)
        ctx = attempt.ctx
        if (start := self._restorer.restore(ctx, command.plan)) is None:
            return
        attempt.begin(start, command.plan)
        if ctx.step != self.saved_at:
            run.listeners.dispatch("on_rollback", ctx.step)
        with jax.set_mesh(mesh):
            self._restorer.open_data(ctx, start)
            attempt.prepare_snapshots()
            if run.job.on_attempt:
                run.job.on_attempt(ctx)
        self._attempt = attempt
        self.saved_at = None
        run.event_queue.post(events.Resumed(command.attempt, ctx.step, attempt.work_left))

    def _report_error(self, command: Command, error: BaseException) -> None:
        run = self._run
        if self._attempt:
            if bad_numbers := _bad_numbers_behind(error, self._attempt):
                self._drop_attempt()
                run.event_queue.post(bad_numbers.event, ElasticRuntimeError(str(bad_numbers)))
                return
            ctx = self._attempt.ctx
            if self._is_end_of_data(error, ctx):
                # The step may have changed or donated the state already, so the steps before it must be repeated.
                ended = events.DataEnded(command.attempt, ctx.step)
                self._drop_attempt()
                run.event_queue.post(ended, ElasticRuntimeError(f"the data ran out in step {ended.step}"))
                return
            _log_advice(error, ctx)
        self._drop_attempt()
        self._error = error
        fault = describe_fault(run.policy, error, None if isinstance(command, Abort) else command.attempt)
        if fault.kind is Trigger.UNKNOWN:
            # The message does not say whether a slice was lost, so the machine needs the probe's answer.
            fault = replace(fault, healthy=run.probe_runner.probe_now())
        run.event_queue.post(fault, error)

    def _is_end_of_data(self, error: BaseException, ctx: Context) -> bool:
        if isinstance(error, DataEndedError):
            return True
        if not isinstance(error, StopIteration):
            return False
        if self._run.job.is_attached:  # it has left the user's loop, as it would with no library
            advice = "write `for batch in job.data`, or leave the loop before that"
        elif _is_exhausted(ctx.data):
            return True
        else:
            advice = "pass it as data=, or call ctx.finish() before it ends"
        logger.warning("an iterator ended in step %d; %s", ctx.step, advice)
        return False

    def _drop_attempt(self) -> None:
        self._run.watchdog.watch(None)
        if attempt := self._attempt:
            self._step = self.step
            self._attempt = None
            attempt.release()


def _bad_numbers_behind(error: BaseException, attempt: Attempt) -> BadNumbersError | None:
    """Delivers what was logged just before an error. That helps to find a bug, and may show that NaN has caused it."""
    if isinstance(error, BadNumbersError):
        return error
    with contextlib.suppress(Exception):
        try:
            attempt.logged_values.deliver(wait=False)
        except BadNumbersError as found:
            return found
    return None


def _is_exhausted(data: Any) -> bool:
    """Whether the iterator from `data=` has ended, as opposed to some other iterator of the step's."""
    try:
        next(data)
    except Exception as error:
        return isinstance(error, StopIteration)
    return False


def _log_advice(error: BaseException, ctx: Context) -> None:
    """Logs a hint for a common mistake. It is not added to the error, which the caller must get unchanged."""
    if isinstance(error, ValueError) and is_indivisible(error) and len(ctx.slices) < ctx.total_slices:
        advice = "size the batch with ctx.scale, or list the sizes that work in slices.sizes"
        logger.warning("an array of this step does not divide over %d slices; %s", len(ctx.slices), advice)
