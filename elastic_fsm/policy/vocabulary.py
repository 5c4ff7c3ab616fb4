"""The words that a policy may use. `schemas/policy.schema.json` explains each one."""

from enum import StrEnum, auto
from typing import NamedTuple


class State(StrEnum):
    """What a row's `from` and `to` name."""

    WAITING_FOR_SLICES = "WAITING_FOR_SLICES"
    RESUMING = "RESUMING"
    RUNNING = "RUNNING"
    DRAINING = "DRAINING"
    FAILED = "FAILED"


class ErrorKind(StrEnum):
    """What classification makes of an exception."""

    SLICE_DOWN = auto()
    PREEMPTED = auto()
    TRANSIENT = auto()
    OUT_OF_MEMORY = auto()
    FATAL = auto()
    UNKNOWN = auto()


class Trigger(StrEnum):
    """What a row's `on` names. Every `ErrorKind` is one."""

    POLLED = auto()
    RESUMED = auto()
    MISFIT = auto()
    FINISHED = auto()
    DRAINED = auto()
    NOTICE = auto()
    TERMINATE = auto()
    INTERRUPT = auto()
    TIMEOUT = auto()
    JOB_TIMEOUT = auto()
    CRASHED = auto()
    STRANDED = auto()
    WRITE_FAILED = auto()
    DATA_ENDED = auto()
    STALE_PROGRAM = auto()
    BAD_NUMBERS = auto()
    TRIAL_ENDED = auto()
    SLOW_SLICE = auto()
    STILL_SLOW = auto()
    CTL_CHECKPOINT = auto()
    CTL_PAUSE = auto()
    CTL_RESUME = auto()
    CTL_DRAIN = auto()
    CTL_UNDRAIN = auto()
    CTL_RESTART = auto()
    CTL_RELOAD = auto()
    CTL_STOP = auto()
    HANG = auto()
    SLICE_DOWN = auto()
    PREEMPTED = auto()
    TRANSIENT = auto()
    UNKNOWN = auto()
    OUT_OF_MEMORY = auto()
    FATAL = auto()


LOSSES = (Trigger.SLICE_DOWN, Trigger.PREEMPTED, Trigger.TRANSIENT, Trigger.UNKNOWN, Trigger.HANG)
"""What `on: loss` stands for."""

VERDICTS = frozenset({Trigger.BAD_NUMBERS, Trigger.TRIAL_ENDED})
"""After these, the run must go back to a good save."""

REQUESTS = tuple(trigger for trigger in Trigger if trigger.startswith("ctl_"))
"""What `on: request` stands for: the commands of `elastic-fsm ctl`. One that no row takes is refused."""


class Effect(StrEnum):
    """What a row's `do` names."""

    CHARGE = auto()
    ABORT = auto()
    SNAPSHOT = auto()
    CHECKPOINT = auto()
    ROLLBACK = auto()
    BISECT = auto()
    QUARANTINE = auto()
    SKIP = auto()
    EVICT = auto()
    READMIT = auto()


class Outcome(StrEnum):
    """How a run ends."""

    COMPLETED = auto()
    PREEMPTED = auto()
    RESTART = auto()
    FAILED = auto()


class Facts(NamedTuple):
    """The variables of a guard. A limit of `never` is infinity."""

    retries: int
    max_retries: float
    total_retries: int
    max_total_retries: float
    unexplained_retries: int
    max_unexplained_retries: float
    healthy_slices: int
    usable_slices: int
    active_slices: int
    lost_slices: int
    min_slices: int
    max_slices: int
    total_slices: int
    backing_off: bool
    progressed: bool
    noticed: bool
    saving: bool
    finished: bool
    leaving: bool
    retry_refused: bool
    failed_writes: int
    rollbacks: int
    max_rollbacks: float
    can_bisect: bool
    slice_blamed: bool
    data_blamed: bool
    can_skip: bool
    eviction_pays: bool
    interrupts: bool
