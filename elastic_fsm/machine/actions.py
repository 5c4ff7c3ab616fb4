"""The actions that the machine asks its driver to carry out. Each says which event must answer it."""

from elastic_fsm.machine.frozen_dataclass import value
from elastic_fsm.machine.state import Decision
from elastic_fsm.policy.vocabulary import State


@value
class Resume:
    """Build a mesh on these slices and restore. Answer `Measured`, then `Resumed`."""

    attempt: int
    slices: tuple[int, ...]
    data_end: int | None = None  # the step at which the data is known to run out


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


Action = Decision | Resume | Run | Save | Abort | Write | Poll | Close
