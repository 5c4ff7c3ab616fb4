"""Messages by which the processes of a job agree on a step. `runtime/step_sync.py` explains the exchange."""

from enum import IntEnum

from elastic_fsm.rpc.codec import Message, record


class SyncRequest(IntEnum):
    """What the processes do at the agreed step. A higher request includes the lower ones."""

    NOTHING = 0
    READY = 1  # note that there is a free buffer, so that the next counted snapshot is not put off
    SNAPSHOT = 2
    CHECKPOINT = 3
    STOP = 4


@record
class SyncWanted(Message):
    """Follower to leader: please have all processes do this."""

    request: SyncRequest


@record
class HoldSteps(Message):
    """Leader to followers: answer with a `StepBound`, and do not step past it."""


@record
class StepBound(Message):
    """Follower to leader: the step count that this process may reach, given the step that it has begun."""

    step: int


@record
class SyncAt(Message):
    """Leader to followers: step up to here, then carry out the request."""

    step: int
    request: SyncRequest
