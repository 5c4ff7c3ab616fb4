"""What all the attempts of a supervised run share."""

from dataclasses import dataclass, field

from elastic_fsm.machine.schedule import Progress
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime.background_tasks import BackgroundTasks
from elastic_fsm.runtime.driver import PostEvent
from elastic_fsm.runtime.error_to_event import describe_fault
from elastic_fsm.supervisor.checkpoints import CheckpointCoordinator
from elastic_fsm.supervisor.health import SliceHealth
from elastic_fsm.supervisor.job import JobSpec
from elastic_fsm.supervisor.membership import Membership
from elastic_fsm.supervisor.snapshots import SnapshotRegistry


@dataclass
class SupervisorState:
    policy: Policy
    job: JobSpec
    post: PostEvent
    membership: Membership
    health: SliceHealth
    snapshots: SnapshotRegistry
    checkpoints: CheckpointCoordinator
    step: int  # where the newest attempt began or, before that is known, where the one before it ended
    saved_at: int | None  # the step at which the last attempt stopped and saved, if it did
    has_stepped: bool  # some attempt of this run has completed a step
    num_steps: int | None = None
    last_checkpoint: Progress = field(default_factory=Progress)
    write_next_commit: bool = False  # the machine has asked for a write while there was no snapshot to write

    def __post_init__(self) -> None:
        self.tasks = BackgroundTasks(self.report_own_error)

    def report_own_error(self, error: BaseException) -> None:
        """A bug in the supervisor must end the run, and not leave the machine waiting."""
        self.post(describe_fault(self.policy, error, attempt=None), error)
