"""The events that the machine reacts to. An event that names an attempt is ignored once that attempt is over."""

from dataclasses import field

from elastic_fsm.machine.control import ControlState
from elastic_fsm.machine.frozen_dataclass import value
from elastic_fsm.machine.numerics import NumericFault, NumericsState
from elastic_fsm.machine.state import Budget
from elastic_fsm.machine.stragglers import SpeedState, Straggler
from elastic_fsm.policy.vocabulary import Outcome, State, Trigger


@value
class Event:
    """The base of all events. The driver sets `time`, since the machine has no clock."""

    time: float = field(default=0.0, kw_only=True)


@value
class Started(Event):
    """A call begins. The fields from `budget` to `work_left` hold what earlier calls left in the run directory."""

    total_slices: int
    budget: Budget | None = None
    outcome: Outcome | None = None
    mid_attempt: bool = False
    work_left: bool = True
    supervised: bool = False  # only the journal uses it
    data_end: int | None = None  # see `DataEnded`; set when the last call asked for a new process to replay
    numerics: NumericsState | None = None
    speed: SpeedState | None = None
    control: ControlState | None = None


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
    """The restore has found the numbers of slices over which the training state cannot be divided."""

    attempt: int
    ruled_out: frozenset[int]


@value
class Resumed(Event):
    """The answer to a `Resume`: the training state of this step is on the devices."""

    attempt: int
    step: int
    work_left: bool = True


@value
class Stepped(Event):
    """An attempt's first step is done. Only the journal uses it. `seconds` is the stepping time of all kept steps."""

    attempt: int
    step: int
    seconds: float


@value
class Committed(Event):
    """A whole snapshot is in host memory, with its replicas."""

    attempt: int
    step: int
    seconds: float | None = None


@value
class Stored(Event):
    """A whole checkpoint is on disk. It names no attempt, since it counts whichever attempt began it."""

    step: int
    new_nan: str = ""  # the path of a leaf in which NaN has newly appeared
    step_without_nan: int = 0  # with `new_nan`: the newest checkpoint that has none, or 0


@value
class Checked(Event):
    """Under `numerics.watch`: the readings after the save of this step have passed, so it is good."""

    step: int


@value
class SetAside(Event):
    """The answer to a `Discard` that found checkpoints. The newest that is left is of this step, or 0."""

    step: int


@value
class Rewound(Event):
    """The newer checkpoints have been taken away, so the run goes on from this step as if it had got no further."""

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
class ProgramStale(Event):
    """The attempt ran a kept program of `elastic_fsm.jit` that its function may no longer trace to."""

    attempt: int
    message: str = ""


@value
class Curve:
    """Some readings of one watched value, thinned out for a plot. None stands for NaN and infinity."""

    name: str
    steps: tuple[int, ...]
    values: tuple[float | None, ...]


@value
class Logged(Event):
    """The watched values since the last such event. Only the journal uses it."""

    attempt: int
    curves: tuple[Curve, ...]


@value
class NumbersBad(Event):
    """The attempt's results are wrong. `curves` has the readings that no `Logged` has had."""

    attempt: int
    fault: NumericFault
    curves: tuple[Curve, ...] = ()


@value
class TrialPassed(Event):
    """A trial has reached its last step with no fault."""

    attempt: int


@value
class Timed(Event):
    """The workers have been timed. The fields after `step_seconds` are set only if one of them is slow."""

    attempt: int
    step_seconds: float
    straggler: Straggler | None = None
    slow_for: float = 0.0  # the seconds since the job is thought to have slowed down
    seconds_left: float | None = None  # until the last step, at this speed
    restart_seconds: float = 0.0  # how long this attempt took to start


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
    step: int = 0  # of a hang


@value
class Noticed(Event):
    """These slices will soon be taken away."""

    slices: frozenset[int]


@value
class Replaced(Event):
    """These slices have been healed, which ends any notice on them. New hosts also end a quarantine or an eviction."""

    slices: frozenset[int]
    same_hosts: frozenset[int] = frozenset()  # those of them that have only been restarted


@value
class Signalled(Event):
    """The run was told to save and exit, by Ctrl-C or by one of `preemption.signals`."""

    name: str


@value
class Requested(Event):
    """A command of `elastic-fsm ctl`. `kind` is one of `REQUESTS`."""

    kind: Trigger
    slice: int | None = None  # to drain or to undrain
    needs_new_attempt: bool = False  # for a reload: it changes something that an attempt goes by
    name: str = ""  # by which the answer finds whoever asked


@value
class Reloaded(Event):
    """From this event on, the run has another policy. Its journal line holds that policy."""


@value
class Closed(Event):
    """The answer to a `Close`."""
