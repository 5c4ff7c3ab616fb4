"""The costs that a simulation assumes."""

from dataclasses import dataclass, fields
from enum import StrEnum, auto

from elastic_fsm.policy.quantities import format_duration


class SnapshotSurvival(StrEnum):
    """When a snapshot in memory outlives the loss of a slice."""

    ALWAYS = auto()
    PEERS = auto()  # while any slice of its attempt is left
    NEVER = auto()


class ReturnDetection(StrEnum):
    """How a job learns that a slice is back."""

    POLLED = auto()
    ANNOUNCED = auto()


@dataclass(frozen=True)
class Costs:
    """Times are in seconds. The defaults are round numbers for a large job."""

    step: float = 1.0
    snapshot: float = 1.0  # how long a snapshot pauses the step loop
    save: float = 30.0  # how long a checkpoint pauses it
    write: float = 0.0  # how long a checkpoint is then written in the background
    restore: float = 60.0  # loading the state, in each attempt but the first
    restart: float = 120.0  # starting any attempt
    compile: float = 0.0  # what an attempt's first step takes beyond a step
    cold_start: float = 0.0  # what the first attempt takes beyond a restart
    detect: float = 0.0  # from a loss until the job finds out
    notice: float = 0.0  # the warning before each loss that has no notice in the trace
    snapshot_survives: SnapshotSurvival = SnapshotSurvival.ALWAYS
    returns: ReturnDetection = ReturnDetection.POLLED

    def __str__(self) -> str:
        values = ((field.name.replace("_", " "), getattr(self, field.name)) for field in fields(self))
        return ", ".join(f"{name} {v if isinstance(v, str) else format_duration(v)}" for name, v in values)
