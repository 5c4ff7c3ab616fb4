"""What the machine asks of whoever drives it."""

from elastic_fsm.machine.state import Decision
from elastic_fsm.machine.values import value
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
    """Write the newest snapshot to disk again, behind the steps. Answer `Stored` or `WriteFailed`."""


@value
class Poll:
    """Ask which slices are healthy. Answer `Polled`. These come from the schedule, not from a step."""

    attempt: int
    phase: State
    busy: tuple[int, ...]


@value
class Close:
    """Write the newest snapshot to disk, and give the attempt `timeout` seconds to stop. Answer `Closed`.

    With `salvage`, first let the step finish and take one more snapshot.
    """

    attempt: int
    salvage: bool
    timeout: float


Action = Decision | Resume | Run | Save | Abort | Write | Poll | Close
