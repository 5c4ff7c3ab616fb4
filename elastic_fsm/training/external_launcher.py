"""`run_with_policy` in each process of a job that another launcher started, such as `srun` or a JobSet.

Each process has a machine of its own, and they save and stop together. JAX cannot rejoin a broken job, so the
answer to every `Abort` is `Stranded`.
"""

import contextlib
import functools
import itertools
import queue
import signal
import threading
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from jax.experimental.multihost_utils import reached_preemption_sync_point

from elastic_fsm.machine import events, timing
from elastic_fsm.machine.actions import Action, Resume
from elastic_fsm.policy.loader import override
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.rpc import handshake
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.file_messages import Address
from elastic_fsm.rpc.peer_messages import (
    LastSaveWritten,
    PeerDataEnded,
    PeerLeaving,
    PeerLost,
    PeerNumbersBad,
    PeerSignalled,
)
from elastic_fsm.rpc.process_messages import WriterSpec
from elastic_fsm.rpc.sync_messages import HoldSteps, StepBound, SyncAt, SyncWanted
from elastic_fsm.runtime import endings, journal
from elastic_fsm.runtime.history import History
from elastic_fsm.runtime.in_process_executor import InProcessExecutor
from elastic_fsm.runtime.listeners import ListenerDispatcher
from elastic_fsm.runtime.peers import PeerChannels, own_address
from elastic_fsm.runtime.step_sync import StepSync, SyncFollower, SyncLeader
from elastic_fsm.runtime.typed_json import from_json, to_json
from elastic_fsm.training import collective, jax_patches
from elastic_fsm.training.embedded_host import EmbeddedHost, Peer
from elastic_fsm.training.job import Context, TrainingJob
from elastic_fsm.training.run_context import RunContext
from elastic_fsm.training.single_process import FIXED_SIZE, SingleProcessRun
from elastic_fsm.training.training_commands import Worker

LINGER_SECONDS = 3.0
"""JAX aborts every process soon after process 0 has gone, so that one lets the others exit first."""

_sync_points = itertools.count()  # JAX misses a notice unless these start at 0 and skip none


class LaunchedRun(SingleProcessRun):
    def __init__(self, job: TrainingJob, policy: Policy, slices: int | None, listeners: ListenerDispatcher) -> None:
        super().__init__(job, override(policy, FIXED_SIZE, origin="the launcher"), slices, listeners)
        self._leads = jax.process_index() == 0
        self._peers = PeerChannels(jax.process_index(), jax.process_count(), jax_patches.coordinator_host(), _share)
        self._sync_leader = SyncLeader(jax.process_count(), self._peers.broadcast)
        self._sync_follower = SyncFollower(self._commands, self._peers.to_leader.send, self._step_begun, self._leads)
        self._broken = threading.Event()  # a process has died or given up
        self._leader_done = threading.Event()  # process 0 has written the last checkpoint, or never will
        self._leaving = 0  # in process 0: how many have said that they will disconnect, and have not yet
        self._own_signals: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._signals_heard = 0
        if "SIGTERM" in self._signals and _jax_has_sigterm():
            self._signals = tuple(name for name in self._signals if name != "SIGTERM")
            self._job = replace(job, step_fn=functools.partial(self._step, job.step_fn))

    def start(self, stack: contextlib.ExitStack, run_dir: Path | None, location: str | None) -> Worker:
        stack.callback(self._leave_peers)
        return super().start(stack, run_dir, location)

    def _leave_peers(self) -> None:
        self._own_signals.put(None)
        if not self._broken.is_set():  # else the others wait for this process's exit to break them
            self._peers.close()

    def _step(self, step_fn: Callable[[Any, Context], Any], state: Any, ctx: Context) -> Any:
        state = step_fn(state, ctx)
        if reached_preemption_sync_point(next(_sync_points)):
            self._sync_follower.stop()
            self._event_queue.deliver(events.Signalled("SIGTERM"))
        return state

    def _step_begun(self) -> int:
        return self._worker.step if self._worker.progress() else 0

    def _open_run_dir(
        self, run_dir: Path, location: str | None, stack: contextlib.ExitStack
    ) -> tuple[History, journal.Journal | None]:
        journal_writers = []

        def open_here() -> dict[str, Any]:
            history, journal_writer = super(LaunchedRun, self)._open_run_dir(run_dir, location, stack)
            journal_writers.append(journal_writer)
            return to_json(history)  # type: ignore[no-any-return]

        return from_json(History, collective.from_leader(open_here)), next(iter(journal_writers), None)

    def _obstacle(self, kind: Trigger) -> str | None:
        return "each process of this job has a machine of its own; use SIGTERM, or run it under `elastic-fsm run`"

    def _probe(self) -> Callable[[Collection[int]], frozenset[int]]:
        return lambda busy: frozenset(self._topology.slices)  # a channel that breaks tells of a loss

    def _in_process_0(self, work: Callable[[], Any]) -> Any:
        return collective.from_leader(work)

    def _writer_spec(self) -> WriterSpec:
        return WriterSpec(own_address(jax_patches.coordinator_host()), _share(handshake.new_token()))

    def _find_peers(self) -> list[Peer]:
        slices = self._topology.slices
        slice_of = {device.process_index: index for index, devices in slices.items() for device in devices}
        addresses = collective.gather(vars(self._host.listen()))
        return [Peer(slice_of[process], Address(**fields)) for process, fields in enumerate(addresses)]

    def _make_step_sync(self) -> StepSync:
        return self._sync_follower

    def _make_executor(self, run: RunContext) -> InProcessExecutor:
        return _LaunchedExecutor(run, self._host, self._worker, self._report_loss, self._broken)

    def _start_threads(self, stack: contextlib.ExitStack) -> None:
        self._peers.listen(self._on_message_at_leader, self._on_message)
        threading.Thread(target=self._forward_signals, name="elastic-fsm signals", daemon=True).start()
        super()._start_threads(stack)

    def _on_signal(self, name: str) -> None:
        self._own_signals.put(name)  # a handler may have interrupted a send, so another thread sends this

    def _forward_signals(self) -> None:
        for count, name in enumerate(iter(self._own_signals.get, None), start=1):
            self._peers.to_leader.send(PeerSignalled(name, count))

    def _on_message_at_leader(self, message: Message) -> None:
        match message:
            case SyncWanted() | StepBound():
                self._sync_leader.on_message(message)
            case PeerLeaving():
                self._leaving += 1
            case PeerLost(has_disconnected=True) if self._leaving:
                self._leaving -= 1
            case _:
                self._peers.broadcast(message)

    def _on_message(self, message: Message) -> None:
        match message:
            case HoldSteps() | SyncAt():
                self._sync_follower.on_message(message)
            case PeerSignalled():
                # A launcher signals every process, and one Ctrl-C in each must not count as a second one.
                if message.count > self._signals_heard:
                    self._signals_heard = message.count
                    super()._on_signal(message.name)
            case PeerDataEnded():
                self._event_queue.post(events.DataEnded(self._driver.state.budget.attempt, message.step))
            case PeerNumbersBad():
                self._event_queue.post(events.NumbersBad(self._driver.state.budget.attempt, message.fault))
            case LastSaveWritten():
                self._leader_done.set()
            case PeerLost() if not self._leader_done.is_set():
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
            self._peers.to_leader.send(PeerLeaving())
            if self._leads:
                self._peers.broadcast(LastSaveWritten())
            self._leader_done.wait()  # the save is over only when process 0 has written it
            if self._broken.is_set() and self._driver_thread.error is None:
                self._driver_thread.error = SystemExit(self._policy.exit_codes.restart)
        else:
            self._broken.set()
            if (data_end := self._driver.state.data_end) is not None:
                self._peers.to_leader.send(PeerDataEnded(data_end))  # for the journal, which tells the next launch
            if (fault := self._driver.state.numerics.fault) and self._driver.state.numerics.must_discard:
                self._peers.to_leader.send(PeerNumbersBad(fault))  # likewise
            self._peers.to_leader.send(PeerLost())
        if self._broken.is_set():
            self._peers.wait_for_others_to_exit(LINGER_SECONDS)
            if isinstance(self._driver_thread.error, SystemExit):
                self._listeners.close(timing.STEP_GRACE_SECONDS / 10)
                endings.exit_now(endings.exit_code(self._driver_thread.error))
            # At exit, JAX would wait for the other processes.
            endings.exit_despite(lambda: True, endings.exit_code(self._driver_thread.error))


class _LaunchedExecutor(InProcessExecutor):
    """The processes cannot start an attempt again, nor begin one once a peer has gone."""

    def __init__(
        self,
        run: RunContext,
        host: EmbeddedHost,
        worker: Worker,
        report_loss: Callable[[], None],
        broken: threading.Event,
    ) -> None:
        super().__init__(worker, run.commands, run.event_queue, run.probe_runner, host, can_retry=False)
        self._report_loss, self._broken = report_loss, broken

    def carry_out(self, action: Action, time_left: float) -> None:
        if isinstance(action, Resume) and self._broken.is_set():
            self._report_loss()  # it came before there was an attempt to lose
        else:
            super().carry_out(action, time_left)


def _share(value: Any) -> Any:
    return collective.gather(value)[0]


def _jax_has_sigterm() -> bool:
    """Whether JAX's own handler is in place in every process. A script's handler may have replaced it."""
    mine = jax.config.values["jax_enable_preemption_service"] and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return all(collective.gather(bool(mine)))
