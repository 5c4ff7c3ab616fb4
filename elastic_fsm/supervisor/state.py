"""What all the attempts of a supervised run share."""

import functools
from dataclasses import dataclass, field

from elastic_fsm.coordinator.checkpoints import CheckpointCoordinator
from elastic_fsm.coordinator.handover import Handover
from elastic_fsm.coordinator.programs import ProgramRegistry
from elastic_fsm.coordinator.registry import SnapshotRegistry
from elastic_fsm.coordinator.saves import Coordinator
from elastic_fsm.machine import events
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime.background_tasks import BackgroundTasks
from elastic_fsm.runtime.driver import PostEvent
from elastic_fsm.runtime.error_to_event import describe_fault
from elastic_fsm.supervisor.assembly import SliceAssembly
from elastic_fsm.supervisor.departures import Departures
from elastic_fsm.supervisor.health import SliceHealth
from elastic_fsm.supervisor.job import JobSpec
from elastic_fsm.supervisor.membership import Membership


@dataclass
class SupervisorState:
    policy: Policy
    job: JobSpec
    post: PostEvent
    membership: Membership
    health: SliceHealth
    snapshots: SnapshotRegistry
    checkpoints: CheckpointCoordinator
    assembly: SliceAssembly
    handover: Handover | None  # None if the slices share the supervisor's host, and so die with it
    step: int  # where the newest attempt began or, before that is known, where the one before it ended
    saved_at: int | None  # the step at which the last attempt stopped and saved, if it did
    has_stepped: bool  # some attempt of this run has completed a step
    num_steps: int | None = None
    tried_hosts: set[str] = field(default_factory=set)  # those that have completed a step in this launch
    saves_itself: bool | None = (
        None  # the script has its own checkpoints; None until a worker of this launch has joined
    )
    saves_when_told: bool = False  # such a script has answered SIGTERM with a checkpoint
    may_not_outgrow: frozenset[int] | None = None  # the slices of an attempt that would lose work if it were stopped
    has_warned_of_script: bool = False  # that it does not seem to use this package

    def __post_init__(self) -> None:
        self.post = functools.partial(self._post_without_growth, self.post)
        self.tasks = BackgroundTasks(self.report_own_error)
        self.coordinator = Coordinator(self.policy, self.membership, self.snapshots, self.checkpoints, self.handover)
        self.programs = ProgramRegistry(self.membership)
        self.departures = Departures(
            self.policy, self.assembly, self.snapshots, self.checkpoints, self.tasks, lambda: self.health.prober
        )

    @property
    def has_other_hosts(self) -> bool:
        return self.handover is not None

    def report_own_error(self, error: BaseException) -> None:
        """A bug in the supervisor must end the run, and not leave the machine waiting."""
        self.post(describe_fault(self.policy, error, attempt=None), error)

    def _post_without_growth(self, post: PostEvent, event: events.Event, cause: BaseException | None) -> None:
        """The machine grows a job whenever it sees room, so it is shown none while that would lose work."""
        if self.may_not_outgrow and isinstance(event, events.Polled) and event.healthy is not None:
            event = replace(event, healthy=event.healthy & self.may_not_outgrow)
        post(event, cause)
