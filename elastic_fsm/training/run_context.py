"""The objects that all the attempts of a run share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from elastic_fsm.checkpoint.resharding import Resharder
from elastic_fsm.checkpoint.snapshot import StateSnapshot
from elastic_fsm.checkpoint.tree_structure import Template
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime.commands import CommandQueue
from elastic_fsm.runtime.event_queue import EventSink
from elastic_fsm.runtime.listeners import ListenerDispatcher
from elastic_fsm.runtime.probe_runner import ProbeRunner
from elastic_fsm.runtime.step_sync import StepSync
from elastic_fsm.runtime.watchdog import TimeLimit
from elastic_fsm.training.job import TrainingJob
from elastic_fsm.training.topology import Topology


class SnapshotStore(Protocol):
    """Where the step loop saves its state, and restores it from. `LocalSnapshotStore` documents each member."""

    last_checkpoint: Progress

    @property
    def has_disk(self) -> bool: ...
    @property
    def wants_start(self) -> bool: ...
    @property
    def would_wait(self) -> bool: ...
    def load(self, learn_template: Callable[[], Template | None]) -> StateSnapshot | None: ...
    def holds(self, step: int) -> bool: ...
    def take(self, flattened: StateSnapshot) -> None: ...
    def write_as_scheduled(self) -> None: ...
    def write_and_wait(self, give_up: Callable[[], bool]) -> None: ...
    def check_deadline(self) -> None: ...


class HangDetector(Protocol):
    """Enforces a time limit on progress: the `Watchdog` in one process, or the supervisor for its workers."""

    def watch(self, limit: TimeLimit | None, /) -> None: ...


@dataclass(frozen=True)
class RunContext:
    """Everything that the step loop needs from its surroundings.

    The fields whose types are protocols are what differs between a single process and a supervised worker.
    """

    job: TrainingJob
    policy: Policy
    topology: Topology
    resharder: Resharder
    probe_runner: ProbeRunner
    snapshot_store: SnapshotStore
    event_queue: EventSink
    commands: CommandQueue
    step_sync: StepSync
    listeners: ListenerDispatcher
    watchdog: HangDetector
