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
from elastic_fsm.runtime.executor import COURTESY_SECONDS, InProcess
from elastic_fsm.runtime.listeners import Audience
from elastic_fsm.runtime.meetings import Chair, Delegate, Team
from elastic_fsm.runtime.peers import Links
from elastic_fsm.training import collective, private
from elastic_fsm.training.job import Context, Job, Result
from elastic_fsm.training.run import Run
from elastic_fsm.training.saves import Saves
from elastic_fsm.training.worker import Worker
from elastic_fsm.training.workshop import Workshop

if TYPE_CHECKING:
    from elastic_fsm.training.checkpoints import Checkpoints

LINGER_SECONDS = 3.0
"""JAX aborts every process soon after process 0 has gone, so that one lets the others exit first."""

_FIXED_SIZE = {"slices": {"min": "all", "max": "all", "sizes": "any"}}
_sync_points = itertools.count()  # JAX misses a notice unless these start at 0 and skip none


class LaunchedRun(Run):
    def __init__(self, job: Job, policy: Policy, slices: int | None, audience: Audience) -> None:
        super().__init__(job, override(policy, _FIXED_SIZE, origin="the launcher"), slices, audience)
        self._leads = jax.process_index() == 0
        self._links = Links(jax.process_index(), jax.process_count(), private.coordinator_host(), _share)
        self._chair = Chair(jax.process_count(), self._links.broadcast)
        self._delegate = Delegate(self._orders, self._links.hub.send, self._step_begun, self._leads)
        self._broken, self._leader_done = threading.Event(), threading.Event()
        self._goodbyes = self._signals_sent = self._signals_heard = 0
        if "SIGTERM" in self._signals and _jax_has_sigterm():
            self._signals = tuple(name for name in self._signals if name != "SIGTERM")
            self._job = replace(job, step_fn=functools.partial(self._step, job.step_fn))

    def see_through(self, run_dir: Path | None, location: str | None) -> Result:
        try:
            return super().see_through(run_dir, location)
        finally:
            if not self._broken.is_set():  # else the others wait for this process's exit to break them
                self._links.close()

    def _step(self, step_fn: Callable[[Any, Context], Any], state: Any, ctx: Context) -> Any:
        state = step_fn(state, ctx)
        if reached_preemption_sync_point(next(_sync_points)):
            self._delegate.stop()
            self._inbox.deliver(events.Signalled("SIGTERM"))
        return state

    def _step_begun(self) -> int:
        return self._worker.step if self._worker.progress() else 0

    def _open_folder(
        self, run_dir: Path, stack: contextlib.ExitStack
    ) -> tuple[journal.History, journal.Journal | None]:
        books = []

        def open_here() -> dict[str, Any]:
            history, book = stack.enter_context(journal.open_folder(run_dir))
            books.append(book)
            return asdict(history)

        fields = collective.from_leader(open_here)
        budget, outcome = (
            fields["budget"] and Budget(**fields["budget"]),
            fields["outcome"] and Outcome(fields["outcome"]),
        )
        return journal.History(**fields | {"budget": budget, "outcome": outcome}), next(iter(books), None)

    def _probe(self) -> Callable[[Collection[int]], frozenset[int]]:
        return lambda busy: frozenset(self._topology.slices)  # the links tell of a loss

    def _make_saves(self, checkpoints: "Checkpoints | None") -> Saves:
        return collective.CollectiveSaves(self._policy, checkpoints, self._inbox)

    def _make_team(self) -> Team:
        return self._delegate

    def _make_executor(self, shop: Workshop) -> InProcess:
        return _Stranding(shop, self._saves, self._worker, self._report_loss, self._broken)

    def _serve(self) -> Result:
        self._links.listen(self._hear_at_hub, self._hear)
        return super()._serve()

    def _on_signal(self, name: str) -> None:
        self._signals_sent += 1
        self._links.hub.send("signal", name=name, count=self._signals_sent)

    def _hear_at_hub(self, message: Message) -> None:
        match message["kind"]:
            case "wish" | "bound":
                self._chair.hear(message)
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
                self._delegate.hear(message)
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
        self._inbox.post(fault, ConnectionError(message))

    def _wind_down(self) -> None:
        ending = self._driver.state.ending
        if ending and ending.trigger is Trigger.DRAINED and not self._broken.is_set():
            self._links.hub.send("goodbye")
            if self._leads:
                self._links.broadcast("done")
            self._leader_done.wait()  # the save is over only when process 0 has written it
            if self._broken.is_set() and self._control.error is None:
                self._control.error = SystemExit(self._policy.exit_codes.restart)
        else:
            self._broken.set()
            self._links.hub.send("lost")
        if self._broken.is_set():
            self._links.outlast_peers(LINGER_SECONDS)
            if isinstance(self._control.error, SystemExit):
                self._audience.dismiss(COURTESY_SECONDS / 10)
                endings.exit_now(endings.exit_code(self._control.error))
            endings.exit_despite(lambda: True, endings.exit_code(self._control.error))  # JAX would wait for the others


class _Stranding(InProcess):
    def __init__(
        self, shop: Workshop, saves: Saves, worker: Worker, report_loss: Callable[[], None], broken: threading.Event
    ) -> None:
        super().__init__(worker, shop.orders, shop.inbox, shop.health, saves)
        self._report_loss, self._broken = report_loss, broken

    def carry_out(self, action: Action, time_left: float) -> None:
        if isinstance(action, Abort):
            self._inbox.post(events.Stranded(action.attempt))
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
