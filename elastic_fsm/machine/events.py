"""What the world tells the machine. An event that names an attempt is dropped once that attempt is over."""

from dataclasses import field

from elastic_fsm.machine.state import Budget
from elastic_fsm.machine.values import value
from elastic_fsm.policy.vocabulary import Outcome, State, Trigger


@value
class Event:
    time: float = field(default=0.0, kw_only=True)


@value
class Started(Event):
    """A call begins. `budget` to `work_left` tell what earlier calls left in the run folder."""

    total_slices: int
    budget: Budget | None = None
    outcome: Outcome | None = None
    mid_attempt: bool = False
    work_left: bool = True
    supervised: bool = False  # only for the record
    data_end: int | None = None  # see `DataEnded`; set when the last call asked for a new process to replay


@value
class Tick(Event):
    """The state's next deadline has come."""


@value
class Polled(Event):
    """The answer to a `Poll`. `healthy` is None if the probe gave none."""

    attempt: int
    phase: State
    healthy: frozenset[int] | None


@value
class Measured(Event):
    """The numbers of slices over which the state cannot be divided."""

    attempt: int
    ruled_out: frozenset[int]


@value
class Resumed(Event):
    attempt: int
    step: int
    work_left: bool = True


@value
class Stepped(Event):
    """An attempt's first step is done. Only for the record, as is `seconds`: the stepping time of all kept steps."""

    attempt: int
    step: int
    seconds: float


@value
class Committed(Event):
    """A whole snapshot is in host memory."""

    attempt: int
    step: int
    seconds: float | None = None


@value
class Stored(Event):
    """A whole checkpoint is on disk. Never late: it is there, whichever attempt began it."""

    step: int


@value
class WriteFailed(Event):
    """A checkpoint could not be written. `kind` and `rule` classify the error."""

    kind: Trigger
    message: str = ""
    rule: str = ""


@value
class DataEnded(Event):
    """The data iterator ended inside this step, so only the steps before it can be completed."""

    attempt: int
    step: int


@value
class Finished(Event):
    """The attempt has done the last step."""

    attempt: int


@value
class Drained(Event):
    """The answer to a `Save` (`saved`) or to an `Abort`."""

    attempt: int
    saved: bool
    retry_refused: bool = False


@value
class Stranded(Event):
    """The answer to an `Abort` from a process that cannot rejoin its peers."""

    attempt: int


@value
class Faulted(Event):
    """A classified error, or a hang. `healthy` is what a probe said just after, if one was asked."""

    attempt: int | None
    kind: Trigger
    message: str = ""
    rule: str = ""
    healthy: frozenset[int] | None = None


@value
class Noticed(Event):
    """These slices will soon be taken away."""

    slices: frozenset[int]


@value
class Replaced(Event):
    """These slices have been healed, which ends any notice on them."""

    slices: frozenset[int]


@value
class Signalled(Event):
    name: str


@value
class Closed(Event):
    """The answer to a `Close`."""
