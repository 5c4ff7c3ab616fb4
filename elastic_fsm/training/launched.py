"""`run_with_policy` in each process of a job that another launcher started, such as `srun` or a JobSet.

Each process has a machine of its own, and they save and stop together. JAX cannot rejoin a broken job, so the
answer to every `Abort` is `Stranded`.
"""

import contextlib
import functools
import itertools
import signal
import threading
from collections.abc import Callable, Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
from jax.experimental.multihost_utils import reached_preemption_sync_point

from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Abort, Action, Resume
from elastic_fsm.machine.state import Budget
from elastic_fsm.policy.loader import override
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import Outcome, Trigger
from elastic_fsm.runtime import endings, journal
from elastic_fsm.runtime.channel import Message
from elastic_fsm.runtime.executor import GRACE_PERIOD_SECONDS, InProcessExecutor
from elastic_fsm.runtime.listeners import ListenerDispatcher
from elastic_fsm.runtime.peers import Links
from elastic_fsm.runtime.step_sync import StepSync, SyncFollower, SyncLeader
from elastic_fsm.training import collective, jax_patches
from elastic_fsm.training.job import Context, Result, TrainingJob
from elastic_fsm.training.run import SingleProcessRun
from elastic_fsm.training.run_context import RunContext
from elastic_fsm.training.snapshot_store import LocalSnapshotStore
from elastic_fsm.training.worker import Worker

if TYPE_CHECKING:
    from elastic_fsm.checkpoint.store import CheckpointStore

LINGER_SECONDS = 3.0
"""JAX aborts every process soon after process 0 has gone, so that one lets the others exit first."""

_FIXED_SIZE = {"slices": {"min": "all", "max": "all", "sizes": "any"}}
_sync_points = itertools.count()  # JAX misses a notice unless these start at 0 and skip none


class LaunchedRun(SingleProcessRun):
    def __init__(self, job: TrainingJob, policy: Policy, slices: int | None, listeners: ListenerDispatcher) -> None:
        super().__init__(job, override(policy, _FIXED_SIZE, origin="the launcher"), slices, listeners)
        self._leads = jax.process_index() == 0
        self._links = Links(jax.process_index(), jax.process_count(), jax_patches.coordinator_host(), _share)
        self._sync_leader = SyncLeader(jax.process_count(), self._links.broadcast)
        self._sync_follower = SyncFollower(self._commands, self._links.hub.send, self._step_begun, self._leads)
        self._broken, self._leader_done = threading.Event(), threading.Event()
        self._goodbyes = self._signals_sent = self._signals_heard = 0
        if "SIGTERM" in self._signals and _jax_has_sigterm():
            self._signals = tuple(name for name in self._signals if name != "SIGTERM")
            self._job = replace(job, step_fn=functools.partial(self._step, job.step_fn))

    def run(self, run_dir: Path | None, location: str | None) -> Result:
        try:
            return super().run(run_dir, location)
        finally:
            if not self._broken.is_set():  # else the others wait for this process's exit to break them
                self._links.close()

    def _step(self, step_fn: Callable[[Any, Context], Any], state: Any, ctx: Context) -> Any:
        state = step_fn(state, ctx)
        if reached_preemption_sync_point(next(_sync_points)):
            self._sync_follower.stop()
            self._event_queue.deliver(events.Signalled("SIGTERM"))
        return state

    def _step_begun(self) -> int:
        return self._worker.step if self._worker.progress() else 0

    def _open_run_dir(
        self, run_dir: Path, stack: contextlib.ExitStack
    ) -> tuple[journal.History, journal.Journal | None]:
        journal_writers = []

        def open_here() -> dict[str, Any]:
            history, journal_writer = stack.enter_context(journal.open_run_dir(run_dir))
            journal_writers.append(journal_writer)
            return asdict(history)

        fields = collective.from_leader(open_here)
        budget, outcome = (
            fields["budget"] and Budget(**fields["budget"]),
            fields["outcome"] and Outcome(fields["outcome"]),
        )
        return journal.History(**fields | {"budget": budget, "outcome": outcome}), next(iter(journal_writers), None)

    def _probe(self) -> Callable[[Collection[int]], frozenset[int]]:
        return lambda busy: frozenset(self._topology.slices)  # the links tell of a loss

    def _make_snapshot_store(self, checkpoints: "CheckpointStore | None") -> LocalSnapshotStore:
        return collective.CollectiveSaves(self._policy, checkpoints, self._event_queue)

    def _make_step_sync(self) -> StepSync:
        return self._sync_follower

    def _make_executor(self, run: RunContext) -> InProcessExecutor:
        return _Stranding(run, self._snapshot_store, self._worker, self._report_loss, self._broken)

    def _serve(self) -> Result:
        self._links.listen(self._hear_at_hub, self._hear)
        return super()._serve()

    def _on_signal(self, name: str) -> None:
        self._signals_sent += 1
        self._links.hub.send("signal", name=name, count=self._signals_sent)

    def _hear_at_hub(self, message: Message) -> None:
        match message["kind"]:
            case "wish" | "bound":
                self._sync_leader.hear(message)
            case "signal":
                self._links.broadcast("signal", name=message["name"], count=message["count"])
            case "goodbye":
                self._goodbyes += 1
            case "gone" if self._goodbyes:
                self._goodbyes -= 1
            case _:
                self._links.broadcast("lost")

    def _hear(self, message: Message) -> None:
        match message["kind"]:
            case "hold" | "meet":
                self._sync_follower.hear(message)
            case "signal":
                # A launcher signals every process, and one Ctrl-C in each must not count as a second one.
                if message["count"] > self._signals_heard:
                    self._signals_heard = message["count"]
                    super()._on_signal(message["name"])
            case "done":
                self._leader_done.set()
            case _ if not self._leader_done.is_set():
                self._broken.set()
                self._leader_done.set()
                self._report_loss()

    def _report_loss(self) -> None:
        message = "another process of the job has died or given up"
        fault = events.Faulted(self._driver.state.budget.attempt, Trigger.SLICE_DOWN, message)
        self._event_queue.post(fault, ConnectionError(message))

    def _wind_down(self) -> None:
        ending = self._driver.state.ending
        if ending and ending.trigger is Trigger.DRAINED and not self._broken.is_set():
            self._links.hub.send("goodbye")
            if self._leads:
                self._links.broadcast("done")
            self._leader_done.wait()  # the save is over only when process 0 has written it
            if self._broken.is_set() and self._driver_thread.error is None:
                self._driver_thread.error = SystemExit(self._policy.exit_codes.restart)
        else:
            self._broken.set()
            self._links.hub.send("lost")
        if self._broken.is_set():
            self._links.outlast_peers(LINGER_SECONDS)
            if isinstance(self._driver_thread.error, SystemExit):
                self._listeners.close(GRACE_PERIOD_SECONDS / 10)
                endings.exit_now(endings.exit_code(self._driver_thread.error))
            endings.exit_despite(
                lambda: True, endings.exit_code(self._driver_thread.error)
            )  # JAX would wait for the others


class _Stranding(InProcessExecutor):
    def __init__(
        self,
        run: RunContext,
        snapshot_store: LocalSnapshotStore,
        worker: Worker,
        report_loss: Callable[[], None],
        broken: threading.Event,
    ) -> None:
        super().__init__(worker, run.commands, run.event_queue, run.probe_runner, snapshot_store)
        self._report_loss, self._broken = report_loss, broken

    def carry_out(self, action: Action, time_left: float) -> None:
        if isinstance(action, Abort):
            self._event_queue.post(events.Stranded(action.attempt))
        elif isinstance(action, Resume) and self._broken.is_set():
            self._report_loss()  # it came before there was an attempt to lose
        else:
            super().carry_out(action, time_left)


def _share(value: Any) -> Any:
    return collective.gather(value)[0]


def _jax_has_sigterm() -> bool:
    """Whether JAX's own handler is in place in every process. A script's handler may have replaced it."""
    mine = jax.config.values["jax_enable_preemption_service"] and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return all(collective.gather(bool(mine)))
