"""Messages by which the coordinator has the workers timed, to find one that is slow."""

from elastic_fsm.rpc.codec import Message, record


@record
class SpeedMessage(Message):
    """The base of this module's messages."""


@record
class TimingWanted(SpeedMessage):
    """From process 0: the attempt has settled down, or its steps have become slower."""

    stepping_for: float  # the seconds since the attempt's first step ended
    slow_for: float  # the seconds for which it may have been slow


@record
class TimeSteps(SpeedMessage):
    """To the workers: time the next few steps, and run the probe. The answer is `StepsTimed`."""

    attempt: int
    probe_seconds: float


@record
class ProbeTime:
    slice: int
    seconds: float


@record
class StepsTimed(SpeedMessage):
    """`machine/stragglers.py` explains the times."""

    step_seconds: float
    host_seconds: float
    least_host_seconds: float
    probes: tuple[ProbeTime, ...]  # for each slice in which the worker has devices
    steps_left: int | None
