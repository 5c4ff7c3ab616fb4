"""The faults that can be injected into a job."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Loss:
    """The step fails with a lost slice's error. The slice is down for a duration, `"10 steps"`, or `"ever"`."""

    step: int
    slice: int = 0
    down_for: str = "100ms"


@dataclass(frozen=True)
class Notice:
    """A preemption notice for the slice arrives during the step. The slice then goes down, as for `Loss`."""

    step: int
    slice: int = 0
    down_for: str = "100ms"


@dataclass(frozen=True)
class Hang:
    """The step never returns. The watchdog fires after 0.3 s, in place of the policy's `timeouts.step`."""

    step: int


@dataclass(frozen=True)
class Sigterm:
    """The process gets a real SIGTERM during the step. The run is then started again, as a scheduler would do."""

    step: int


@dataclass(frozen=True)
class PassingNaN:
    """The step's result turns to NaN, once."""

    step: int


@dataclass(frozen=True)
class BadBatch:
    """The step's result turns to NaN whenever it uses the data of this `ctx.data_step`."""

    step: int


@dataclass(frozen=True)
class Corrupt:
    """From this step on, every result turns to NaN while the slice takes part."""

    step: int
    slice: int = 0


@dataclass(frozen=True)
class BitFlip:
    """One bit flips in the slice's copy of the largest array that is replicated across slices."""

    step: int
    slice: int = 0


@dataclass(frozen=True)
class Slow:
    """From this step on, a step takes `factor` times as long while the slice takes part."""

    step: int
    slice: int = 0
    factor: float = 3.0


Fault = Loss | Notice | Hang | Sigterm | PassingNaN | BadBatch | Corrupt | BitFlip | Slow
