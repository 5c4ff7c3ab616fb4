"""What all the attempts of a supervised run share."""

from dataclasses import dataclass, field

from elastic_fsm.healer.threaded import Healer
from elastic_fsm.launch.archive import Archive
from elastic_fsm.launch.lookout import Lookout
from elastic_fsm.launch.pool import Pool
from elastic_fsm.launch.tasks import Tasks
from elastic_fsm.launch.vault import Vault
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime.driver import EventQueue
from elastic_fsm.runtime.faults import describe_fault
from elastic_fsm.runtime.watchdog import Watchdog


@dataclass
class Base:
    policy: Policy
    pool: Pool
    event_queue: EventQueue
    vault: Vault
    archive: Archive
    healer: Healer
    lookout: Lookout
    watchdog: Watchdog
    step: int  # where the newest attempt that got so far began
    saved_at: int | None  # the step at which the last attempt stopped and saved, if it did
    num_steps: int | None = None
    last_checkpoint: Progress = field(default_factory=Progress)
    owes_checkpoint: bool = False
    ruled_out: frozenset[int] = frozenset()
    is_warm: bool = False

    def __post_init__(self) -> None:
        self.spawn = Tasks(self.report).spawn

    def report(self, error: BaseException) -> None:
        """A fault of the supervisor's own must not leave the machine waiting."""
        self.event_queue.post(describe_fault(self.policy, error, attempt=None), error)
