"""Where a run's time went, be it simulated or real."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from elastic_fsm.policy.vocabulary import State


class BreakdownPart(StrEnum):
    GOODPUT = auto()
    START_UP = auto()  # starting and compiling the run's first attempt
    WAITING = auto()
    RESTARTING = auto()
    RESTORING = auto()
    SAVING = auto()
    LOST_WORK = auto()
    IDLE_SLICES = auto()  # down or spare, while the others are in an attempt
    STOPPED = auto()  # after a run has failed, or between two calls

    @property
    def label(self) -> str:
        """The name that people see. JSON and Prometheus use the value."""
        return "start-up" if self is BreakdownPart.START_UP else self.replace("_", " ")


class TimelineSpan(NamedTuple):
    """Lasts until the next one."""

    start: float
    state: State | None  # None while no run is under way
    slices: int  # in the attempt


@dataclass(frozen=True)
class GoodputResult:
    policy: str
    outcome: str
    slices: int
    duration: float
    shares: Mapping[BreakdownPart, float]  # of all slices over the whole duration; they sum to 1
    attempts: int
    retries: int
    ended_at: float | None = None  # if the run stopped before its work was done
    reason: str = ""  # why it did, with the policy's line
    timeline: Sequence[TimelineSpan] = ()

    @property
    def goodput(self) -> float:
        return self.shares[BreakdownPart.GOODPUT]


@dataclass(frozen=True)
class Incident:
    """What took a real run out of an attempt, until it had stepped again."""

    time: float  # since the first start
    step: int
    event: str
    cause: str
    recovery: float | None  # seconds until the next finished step; None if there was none
    lost_steps: int
    retries: int
