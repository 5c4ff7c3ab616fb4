"""The results that `simulate`, `tune` and `report` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from elastic_fsm.policy.vocabulary import State


class BreakdownPart(StrEnum):
    """What a slice's time was spent on. Every second of every slice goes to exactly one part."""

    GOODPUT = auto()
    START_UP = auto()  # starting and compiling the run's first attempt
    WAITING = auto()
    RESTARTING = auto()
    RESTORING = auto()
    SAVING = auto()
    LOST_WORK = auto()
    IDLE_SLICES = auto()  # down or spare, while the others are in an attempt
    STOPPED = auto()  # after a run has failed, or between two launches

    @property
    def label(self) -> str:
        """The name that people see. JSON and Prometheus use the value."""
        return "start-up" if self is BreakdownPart.START_UP else self.replace("_", " ")


class TimelineSpan(NamedTuple):
    """A stretch of a run in one state. It lasts until the next span starts."""

    start: float
    state: State | None  # None while no run is under way
    slices: int  # how many the attempt uses


@dataclass(frozen=True)
class GoodputResult:
    """How one policy did, in a simulation or in a real run."""

    policy: str
    outcome: str
    slices: int
    duration: float
    shares: Mapping[BreakdownPart, float]  # of all slices over the whole duration; they sum to 1
    attempts: int
    retries: int
    ended_at: float | None = None  # if the run stopped before its work was done
    reason: str = ""  # why it stopped, with the line of the policy that decided so
    timeline: Sequence[TimelineSpan] = ()

    @property
    def goodput(self) -> float:
        return self.shares[BreakdownPart.GOODPUT]


@dataclass(frozen=True)
class Incident:
    """One event that interrupted a real run, and what it cost."""

    time: float  # since the first start
    step: int
    event: str
    cause: str
    recovery: float | None  # seconds until the next finished step; None if there was none
    lost_steps: int
    retries: int
