"""Messages between the supervisor and an agent. A process is known by a number that the supervisor gives it."""

from collections.abc import Mapping
from typing import Any

from elastic_fsm.rpc.codec import Message, record
from elastic_fsm.rpc.file_messages import Address
from elastic_fsm.rpc.handover_messages import SnapshotRecord
from elastic_fsm.rpc.process_messages import AttemptSpec


@record
class Attach(Message):
    """The first message of a coordinator that connects to a host's port: process 0, or a rescuer."""


# Supervisor to agent.


@record
class Ping(Message):
    serial: int


@record
class WorkerPlacement:
    process: int
    rank: int
    gpus: tuple[int, ...]


@record
class StartWorkers(Message):
    attempt: AttemptSpec
    workers: tuple[WorkerPlacement, ...]


@record
class StartWriter(Message):
    """Start a checkpoint writer, and give it its task with those of these files that this host has."""

    process: int
    names: tuple[str, ...]
    task: Message


@record
class Send(Message):
    """Pass the message on to each of these processes."""

    processes: tuple[int, ...]
    message: Message


@record
class Deliver(Message):
    """As `Send`, with those of these files that this host has."""

    processes: tuple[int, ...]
    names: tuple[str, ...]
    message: Message


@record
class Kill(Message):
    processes: tuple[int, ...]


@record
class DumpStacks(Message):
    """Have each process print its stacks and exit. This works on a frozen process too."""

    processes: tuple[int, ...]


@record
class UsePolicy(Message):
    """The policy has been reloaded. Processes that start from now on get this one."""

    policy: Mapping[str, Any]  # packed


@record
class Preload(Message):
    """Import these in the fork server, so that later workers start with them. Each name has its file."""

    modules: Mapping[str, str]


@record
class Fetch(Message):
    """Copy a file from another agent, and keep it. The answer is `Fetched`."""

    name: str
    holder: Address


@record
class Release(Message):
    names: tuple[str, ...]


@record
class Shutdown(Message):
    exit_code: int = 0
    reason: str = ""  # for the agent's log
    is_final: bool = False  # the run is over for good
    continues: bool = False  # the run has stopped, and its next launch will go on with it


# Agent to supervisor.


@record
class AgentReady(Message):
    host: str  # the address that its workers listen on
    port: int | None  # at which other agents get its files; None if there are no others
    free_port: int
    files: tuple[str, ...]  # from before this connection, as are the next two
    records: tuple[SnapshotRecord, ...] = ()
    first_free_number: int = 0  # lower ones belong to processes that have been killed, and have not exited yet


@record
class Pong(Message):
    """Also comes unasked whenever the free port has to be renewed."""

    serial: int  # of the newest `Ping`
    free_port: int  # for JAX's coordinator, should rank 0 come to this host


@record
class ProcessStarted(Message):
    process: int
    pid: int


@record
class FromProcess(Message):
    process: int
    message: Message
    kept: tuple[str, ...] = ()  # the files that came with it


@record
class ProcessOutput(Message):
    process: int | None  # None for a fork server's
    stream: str  # "stdout" or "stderr"
    data: bytes  # whole lines


@record
class ProcessDisconnected(Message):
    """Its channel has closed, which is usually the first sign of its death."""

    process: int


@record
class ProcessExited(Message):
    """The process has been reaped, and its process group killed."""

    process: int
    code: int  # negative for a signal
    lost_with_fork_server: bool = False


@record
class Fetched(Message):
    name: str
    error: str | None = None


@record
class Leaving(Message):
    """The agent has been told to exit. It waits for `Shutdown`, until its grace period is over."""


@record
class AgentStopping(Message):
    """Comes before its workers' deaths, so that no new attempt is started on this host."""


@record
class WorkingCopyKept(Message):
    """The script wrote into its copy of the project, so the copy was not deleted."""

    path: str
