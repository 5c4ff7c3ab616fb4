"""What the world tells the machine. An event that names an attempt is dropped once that attempt is over."""

from dataclasses import dataclass, field

from elastic_fsm.machine.state import Budget
from elastic_fsm.policy.vocabulary import Outcome, State, Trigger


@dataclass(frozen=True)
class Event:
    time: float = field(default=0.0, kw_only=True)


@dataclass(frozen=True)
class Started(Event):
    """A call begins. All but `total_slices` tell what earlier calls left in the run folder."""

    total_slices: int
    budget: Budget | None = None
    outcome: Outcome | None = None
    mid_attempt: bool = False
    work_left: bool = True


@dataclass(frozen=True)
class Tick(Event):
    """The state's next deadline has come."""


@dataclass(frozen=True)
class Polled(Event):
    """The answer to a `Poll`. `healthy` is None if the probe gave none."""

    attempt: int
    phase: State
    healthy: frozenset[int] | None


@dataclass(frozen=True)
class Measured(Event):
    """The numbers of slices over which the state cannot be divided."""

    attempt: int
    ruled_out: frozenset[int]


@dataclass(frozen=True)
class Resumed(Event):
    attempt: int
    step: int
    work_left: bool = True


@dataclass(frozen=True)
class Committed(Event):
    """A whole snapshot is in host memory."""

    attempt: int
    step: int


@dataclass(frozen=True)
class Stored(Event):
    """A whole checkpoint is on disk. Never late: it is there, whichever attempt began it."""

    step: int


@dataclass(frozen=True)
class Finished(Event):
    attempt: int


@dataclass(frozen=True)
class Drained(Event):
    """The answer to a `Save` (`saved`) or to an `Abort`."""

    attempt: int
    saved: bool


@dataclass(frozen=True)
class Stranded(Event):
    """The answer to an `Abort` from a process that cannot rejoin its peers."""

    attempt: int


@dataclass(frozen=True)
class Faulted(Event):
    """A classified error, or a hang. `healthy` is what a probe said just after, if one was asked."""

    attempt: int | None
    kind: Trigger
    message: str = ""
    rule: str = ""
    healthy: frozenset[int] | None = None


@dataclass(frozen=True)
class Noticed(Event):
    """These slices will soon be taken away."""

    slices: frozenset[int]


@dataclass(frozen=True)
class Replaced(Event):
    """These slices have been healed, which ends any notice on them."""

    slices: frozenset[int]


@dataclass(frozen=True)
class Signalled(Event):
    name: str


@dataclass(frozen=True)
class Closed(Event):
    """The answer to a `Close`."""
