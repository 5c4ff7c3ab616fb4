"""Messages on a new connection to a supervisor's port. The supervisor sends `Welcome`, and the caller one request."""

from collections.abc import Mapping
from typing import Any

from elastic_fsm.rpc.agent_messages import AgentReady
from elastic_fsm.rpc.codec import Message, record


@record
class Welcome(Message):
    policy: Mapping[str, Any]  # packed
    run_dir: str
    lineage: str  # see `runtime/hosts_file.py`; a host that finds the same in `run_dir` shares that directory


@record
class Join(Message):
    """An agent offers its host. The connection then carries the messages of `agent_messages.py`."""

    instance: str  # random, and the same for as long as the agent's process lives
    name: str  # of the host
    slice_name: str
    place: int  # orders the hosts of a slice
    ready: AgentReady
    sees_run_dir: bool = True
    has_accelerators: bool = False


@record
class StillJoined(Message):
    """An agent whose first connection has fallen silent asks whether it still counts. The answer is `Answer`."""

    instance: str


@record
class GiveNotice(Message):
    """From `elastic-fsm notice`. The answer is `Answer`."""

    slice_name: str


@record
class Answer(Message):
    refusal: str | None = None  # None for yes
