"""Messages within one host: between an agent and the process that started it, and between it and a fork server."""

from collections.abc import Mapping
from typing import Any

from elastic_fsm.rpc.codec import Message, record
from elastic_fsm.rpc.shared_file import SharedFile

# Between an agent and the process that started it.


@record
class AgentSpec(Message):
    """An agent's first message."""

    token: str
    policy: Mapping[str, Any]  # packed
    host: str
    listens: bool  # on `host`, for the supervisor and other agents
    worker_environment: Mapping[str, str] | None  # added to the agent's own; None if it runs no workers
    is_local: bool = False  # on the supervisor's host; otherwise it works in a private copy of its directory
    compile_cache: str = ""  # for a local agent's workers; any other agent makes a temporary one
    worker_module: str = "elastic_fsm.agent.worker"  # its `main` is what each worker runs


@record
class SupervisorConnection(Message):
    """To a local agent, in place of a connection to its port."""

    connection: SharedFile


@record
class AgentListening(Message):
    port: int | None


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
