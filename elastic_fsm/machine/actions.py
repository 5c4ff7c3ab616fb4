"""The actions that the machine asks its driver to carry out. Each says which event must answer it."""

from dataclasses import field

from elastic_fsm.machine.frozen_dataclass import value
from elastic_fsm.machine.skips import SkippedRange
from elastic_fsm.machine.state import Decision
from elastic_fsm.policy.vocabulary import State


@value
class StepPlan:
    """What an attempt's step loop must know of the attempts before it."""

    data_end: int | None = None  # the step at which the data is known to run out
    good_step: int | None = None  # under `numerics.watch`, the saves up to this step are good
    skips: tuple[SkippedRange, ...] = ()
    trial_end: int | None = None  # makes the attempt a trial: it stops at this step, and commits nothing
    hung_at: int | None = None  # under `timeouts.step: auto`, the learned limit applies only after this step
    save_at: int | None = None  # just past the last bad numbers, so that getting there counts as progress


@value
class Resume:
    """Build a mesh on these slices and restore. Answer `Measured`, then `Resumed`."""

    attempt: int
    slices: tuple[int, ...]
    plan: StepPlan = field(default_factory=StepPlan)


@value
class Run:
    """Step until the next action. Answer `Finished` after the last step."""

    attempt: int


@value
class Save:
    """Finish the step, then save. Answer `Drained`."""

    attempt: int
    to_disk: bool


@value
class Abort:
    """Stop the attempt without saving, and clean up. Answer `Drained`."""

    attempt: int


@value
class Write:
    """Write the newest snapshot to disk again, in the background. Answer `Stored` or `WriteFailed`."""


@value
class SaveNow:
    """Have a checkpoint written with no stop: of the step under way if `is_stepping`, else of the newest snapshot."""

    is_stepping: bool


@value
class Discard:
    """Give up the snapshots after this step, and set aside the checkpoints after it, before any restore or write."""

    after: int


@value
class Poll:
    """Ask which slices are healthy. Answer `Polled`. `schedule.poll` makes these; `Machine.step` never does."""

    attempt: int
    phase: State
    busy: tuple[int, ...]  # the slices that an attempt is using


@value
class Close:
    """Write the newest snapshot to disk, and give the attempt `timeout` seconds to stop. Answer `Closed`.

    With `salvage`, first let the step finish and take one more snapshot.
    """

    attempt: int
    salvage: bool
    timeout: float


Action = Decision | Resume | Run | Save | Abort | Write | SaveNow | Discard | Poll | Close
