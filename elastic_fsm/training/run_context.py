"""The objects that all the attempts of a run share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from elastic_fsm.checkpoint.resharding import Resharder
from elastic_fsm.policy.model import Policy
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.speed_messages import TimeSteps
from elastic_fsm.runtime.commands import CommandQueue
from elastic_fsm.runtime.event_queue import EventSink
from elastic_fsm.runtime.listeners import ListenerDispatcher
from elastic_fsm.runtime.probe_runner import ProbeRunner
from elastic_fsm.runtime.step_sync import StepSync
from elastic_fsm.runtime.watchdog import TimeLimit
from elastic_fsm.training.job import TrainingJob
from elastic_fsm.training.programs.checks import ProgramChecks
from elastic_fsm.training.snapshot_store import SnapshotStore
from elastic_fsm.training.topology import Topology


class HangDetector(Protocol):
    """Enforces a time limit on progress: the `Watchdog` in one process, or the supervisor for its workers."""

    def watch(self, limit: TimeLimit | None, /) -> None: ...


@dataclass
class TimingRequests:
    """The link to the coordinator's `SpeedMonitor`."""

    send: Callable[[Message], None]
    order: TimeSteps | None = None  # that is still to be carried out; another thread sets it


@dataclass(frozen=True)
class RunContext:
    """Everything that the step loop needs from its surroundings.

    The fields whose types are protocols are what differs between a single process and a supervised worker.
    """

    job: TrainingJob
    policy: Policy
    run_dir: Path | None
    retries_in_process: bool  # otherwise each attempt has new processes
    topology: Topology
    resharder: Resharder
    probe_runner: ProbeRunner
    snapshot_store: SnapshotStore
    event_queue: EventSink
    commands: CommandQueue
    step_sync: StepSync
    listeners: ListenerDispatcher
    watchdog: HangDetector
    timing_requests: TimingRequests
    program_checks: ProgramChecks = field(default_factory=ProgramChecks)  # only a supervised worker ever has any
