"""What things cost in the simulated world. ParsedTimes are in seconds."""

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
    step: float = 1.0
    snapshot: float = 1.0
    save: float = 30.0
    write: float = 0.0  # what a checkpoint still needs once it has released the loop
    restore: float = 60.0
    restart: float = 120.0
    compile: float = 0.0  # what an attempt's first step takes beyond a step
    cold_start: float = 0.0  # what the first attempt takes beyond a restart
    detect: float = 0.0
    notice: float = 0.0
    snapshot_survives: SnapshotSurvival = SnapshotSurvival.ALWAYS
    returns: ReturnDetection = ReturnDetection.POLLED

    def __str__(self) -> str:
        values = ((field.name.replace("_", " "), getattr(self, field.name)) for field in fields(self))
        return ", ".join(f"{name} {v if isinstance(v, str) else format_duration(v)}" for name, v in values)
