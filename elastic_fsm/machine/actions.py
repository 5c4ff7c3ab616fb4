"""What the machine asks of whoever drives it."""

from dataclasses import dataclass

from elastic_fsm.machine.state import Decision
from elastic_fsm.policy.vocabulary import State


@dataclass(frozen=True)
class Resume:
    """Build a mesh on these slices and restore. Answer `Measured`, then `Resumed`."""

    attempt: int
    slices: tuple[int, ...]


@dataclass(frozen=True)
class Run:
    """Step until the next action. Answer `Finished` after the last step."""

    attempt: int


@dataclass(frozen=True)
class Save:
    """Finish the step, then save. Answer `Drained`."""

    attempt: int
    to_disk: bool


@dataclass(frozen=True)
class Abort:
    """Stop the attempt without saving, and clean up. Answer `Drained`."""

    attempt: int


@dataclass(frozen=True)
class Poll:
    """Ask which slices are healthy. Answer `Polled`. These come from the schedule, not from a step."""

    attempt: int
    phase: State
    busy: tuple[int, ...]


@dataclass(frozen=True)
class Close:
    """Write the newest snapshot to disk, and give the attempt `patience` seconds to stop. Answer `Closed`.

    With `salvage`, first let the step finish and take one more snapshot.
    """

    attempt: int
    salvage: bool
    patience: float


Action = Decision | Resume | Run | Save | Abort | Poll | Close
