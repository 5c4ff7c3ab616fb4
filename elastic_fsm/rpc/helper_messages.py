"""Messages within one host: between an agent and the process that started it, and between it and a fork server."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any

from elastic_fsm.rpc.codec import Message, record
from elastic_fsm.rpc.file_messages import Address
from elastic_fsm.rpc.shared_file import SharedFile

WORKER_MODULE = "elastic_fsm.agent.worker"
"""Its `main` is what each worker runs."""

# Between an agent and the process that started it.


@record
class LocalAgentSpec(Message):
    """The first message to the agent on the supervisor's own host."""

    token: str
    policy: Mapping[str, Any]  # packed
    host: str
    listens: bool  # on `host`, for other agents
    worker_module: str | None  # None if this agent runs no workers


@record
class SupervisorConnection(Message):
    """To a local agent, once it has been sent the files that the agent before it kept."""

    connection: SharedFile


@record
class JoinSpec(Message):
    """What an agent needs in order to join a supervisor. It is the first message to one that Ray starts."""

    supervisor: Address
    token: str = field(repr=False)
    slice_name: str
    name: str  # of its host
    place: int = 0
    address: str | None = None  # at which others reach it; by default, its end of the connection to the supervisor
    wait: float | None = None  # for a supervisor; by default, the policy says
    outlasts_launches: bool = False  # it stays when a supervisor ends with the run unfinished, since the next will come
    rejoins: bool = True  # false if no later supervisor will have the token
    environment: Mapping[str, str] = field(default_factory=dict)  # added to the agent's own, for its workers


@record
class FileKept(Message):
    """From a local agent to its parent, which holds the file open for the next agent, should this one die."""

    name: str
    file: SharedFile


@record
class FilesReleased(Message):
    names: tuple[str, ...]


# Between an agent and a fork server, which also takes `Preload` and `Ping`.


@record
class ForkServerSpec(Message):
    policy: Mapping[str, Any]  # packed


@record
class Fork(Message):
    """The answer is `ProcessStarted`, and later `ProcessExited`."""

    process: int
    spec: Message
    channel: SharedFile
    stdout: SharedFile
    stderr: SharedFile
    kill_on_close_pipe: tuple[SharedFile, ...]  # both ends; see `kill_group_when_closed`


@record
class ForkServerIdle(Message):
    """The answer to a `Ping`, and the sign that a `ForkServerSpec` or a `Preload` has been carried out."""

    after_import: bool
