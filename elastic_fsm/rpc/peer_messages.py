"""Messages between the processes of a job that another launcher started. Process 0 passes each on to all."""

from elastic_fsm.machine.numerics import NumericFault
from elastic_fsm.rpc.codec import Message, record


@record
class PeerSignalled(Message):
    name: str
    count: int  # of the signals that its sender has had


@record
class PeerDataEnded(Message):
    step: int


@record
class PeerNumbersBad(Message):
    fault: NumericFault


@record
class PeerLeaving(Message):
    """To process 0 only: this process has saved, so the closing of its connection will be no loss."""


@record
class LastSaveWritten(Message):
    """From process 0: the others may exit."""


@record
class PeerLost(Message):
    """A process has given up. A connection that closes is reported as this too."""

    has_disconnected: bool = False
