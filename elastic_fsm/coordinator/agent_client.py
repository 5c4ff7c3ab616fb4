"""The coordinator's end of the channel to one agent, with a proxy for each process on that agent's host."""

import asyncio
import itertools
import logging
import signal
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from elastic_fsm.machine.blame import LostWith
from elastic_fsm.policy.model import Policy
from elastic_fsm.rpc import agent_messages as wire
from elastic_fsm.rpc.channel import Link
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.file_messages import Address
from elastic_fsm.rpc.lease import Lease
from elastic_fsm.rpc.program_messages import PROGRAM_PREFIX

OutputSink = Callable[[str, bytes, str | None], None]
"""Takes a process's name, whole lines of its output, and the stream to show them on (None to only keep them)."""

logger = logging.getLogger("elastic_fsm")


@dataclass(frozen=True)
class ProcessExit:
    code: int  # negative for a signal
    description: str  # completes a sentence that begins with the process's name
    lost_with: LostWith | None = None

    @classmethod
    def from_code(cls, code: int) -> "ProcessExit":
        if code >= 0:
            return cls(code, f"exited with code {code}")
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        return cls(code, f"was killed by {name}")


class RemoteProcess:
    """A proxy for a worker or a checkpoint writer. Its owner sets the two callbacks."""

    def __init__(self, agent: "AgentClient", number: int, name: str) -> None:
        self.agent = agent
        self.number = number
        self.name = name  # of its log
        self.pid: int | None = None  # None until it has been forked
        self.heard_at = 0.0
        self.is_connected = True
        self.exited: asyncio.Future[ProcessExit] = asyncio.get_running_loop().create_future()
        self.on_message: Callable[[Message], None] = lambda message: None
        self.on_disconnect: Callable[[], None] = lambda: None

    def send(self, message: Message) -> None:
        self.agent.send(wire.Send((self.number,), message))

    def log(self, text: str) -> None:
        """Adds to the process's log file, without showing it."""
        self.agent.output(self.name, text.encode(errors="replace"), None)

    def _disconnect(self) -> None:
        if self.is_connected:
            self.is_connected = False
            self.on_message = lambda message: None
            on_disconnect, self.on_disconnect = self.on_disconnect, lambda: None
            on_disconnect()

    def _exit(self, end: ProcessExit) -> None:
        self.exited.set_result(end)
        self._disconnect()


def send_to_agents(processes: Iterable[RemoteProcess], build: Callable[[tuple[int, ...]], Message]) -> None:
    """Sends each agent one message, built from the numbers of those of its processes that have not exited."""
    numbers: dict[AgentClient, list[int]] = {}
    for process in processes:
        if not process.exited.done():
            numbers.setdefault(process.agent, []).append(process.number)
    for agent, own in numbers.items():
        agent.send(build(tuple(own)))


class AgentClient:
    """An agent that stays silent for `slices.lease` is lost, and its processes with it."""

    def __init__(
        self, name: str, link: Link, ready: wire.AgentReady, policy: Policy, output: OutputSink, has_lease: bool = True
    ) -> None:
        """An agent inside a training process has no lease, since a step may keep its thread from running."""
        self.name = name  # of the host; an agent that is restarted there has the same
        self.host = ready.host
        self.address = None if ready.port is None else Address(ready.host, ready.port)
        self.free_port = ready.free_port
        self.files: set[str] = set()  # the names of the snapshot files that it holds
        self.programs: set[str] = set()  # and those of the compiled programs
        self._note_held(ready.files)
        self.records = ready.records  # of the snapshots that it held when it connected
        self.output = output
        self._loop = asyncio.get_running_loop()
        self.heard_at = self._loop.time()
        self.lost: asyncio.Future[str] = self._loop.create_future()  # with the reason
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self.on_loss: Callable[[], None] = lambda: None  # called before any of its processes is reported dead
        self.after_loss: Callable[[], None] = lambda: None
        self.on_leaving: Callable[[], None] = lambda: None
        self._link = link
        self._numbers = itertools.count(ready.first_free_number)
        self._processes: dict[int, RemoteProcess] = {}
        self._fetches: dict[str, asyncio.Future[str | None]] = {}  # each gives the error, if any
        self._pings = 0
        self._syncs: dict[int, asyncio.Future[None]] = {}  # by the serial of their ping
        silence = f"it has been silent too long; {policy.cite('slices.lease')}"
        self._lease = Lease(policy.slices.lease, lambda: self.disconnect(silence), on_tick=self._ping)
        if not has_lease:
            self._lease.cancel()
        link.listen(self._on_message, lambda: self.disconnect("its connection has closed"))

    @property
    def processes(self) -> Collection[RemoteProcess]:
        """Those that have not exited."""
        return self._processes.values()

    def send(self, message: Message) -> None:
        self._link.send(message)

    def new_process(self, name: str) -> RemoteProcess:
        """A proxy for a process that the caller then has the agent start."""
        process = RemoteProcess(self, next(self._numbers), name)
        self._processes[process.number] = process
        return process

    def sync(self) -> asyncio.Future[None]:
        """Done once all that the agent had to report by now has arrived, or the agent is lost."""
        answered: asyncio.Future[None] = self._loop.create_future()
        if self.lost.done():
            answered.set_result(None)
        else:
            self._syncs[self._pings + 1] = answered
            self._ping()
        return answered

    async def fetch(self, name: str, holder: Address) -> None:
        """Has the agent copy a file from another, and keep it. Raises `ConnectionError`."""
        if self.lost.done():
            raise ConnectionError(self.lost.result())
        if name not in self._fetches:
            self._fetches[name] = self._loop.create_future()
            self.send(wire.Fetch(name, holder))
        if error := await asyncio.shield(self._fetches[name]):
            raise ConnectionError(error)

    def release(self, names: set[str]) -> None:
        if names := (names & self.files) | (names & self.programs):
            self.files -= names
            self.programs -= names
            self.send(wire.Release(tuple(sorted(names))))

    def dismiss(self, exit_code: int, reason: str) -> None:
        """Has the agent exit, while the run goes on."""
        self.send(wire.Shutdown(exit_code, reason))
        self._lose(reason)  # the channel stays open for its last messages

    def disconnect(self, reason: str) -> None:
        """An agent that was only slow finds its channel closed, and kills its workers."""
        self._lose(reason)
        self._lease.cancel()
        if not self.closed.done():
            self.closed.set_result(None)
            self._link.close()

    def _note_held(self, names: Iterable[str]) -> None:
        for name in names:
            (self.programs if name.startswith(PROGRAM_PREFIX) else self.files).add(name)

    def _ping(self) -> None:
        self._pings += 1
        self.send(wire.Ping(self._pings))

    def _lose(self, reason: str) -> None:
        if self.lost.done():
            return
        self.lost.set_result(reason)
        self.files.clear()
        self.programs.clear()
        self.on_loss()
        processes, self._processes = self._processes, {}
        for process in processes.values():
            process._exit(ProcessExit(-signal.SIGKILL, f"was lost with its host ({reason})", LostWith.HOST))
        while self._fetches:
            self._fetches.popitem()[1].set_result(reason)
        self._finish_syncs(self._pings)
        self.after_loss()

    def _finish_syncs(self, serial: int) -> None:
        for earlier in [number for number in self._syncs if number <= serial]:
            if not (answered := self._syncs.pop(earlier)).done():
                answered.set_result(None)

    def _on_message(self, message: Message) -> None:
        self._lease.renew()
        self.heard_at = self._loop.time()
        if process := self._processes.get(getattr(message, "process", -1)):
            self._on_process_message(process, message)
            return
        match message:
            case wire.Pong():
                self.free_port = message.free_port
                self._finish_syncs(message.serial)
            case wire.Fetched() if message.name in self._fetches:
                if message.error is None:
                    self._note_held([message.name])
                self._fetches.pop(message.name).set_result(message.error)
            case wire.ProcessOutput():
                self.output("fork server", message.data, message.stream)
            case wire.Leaving() if not self.lost.done():
                self.on_leaving()
            case wire.AgentStopping():  # the channel stays open for its last messages
                self._lose("its agent is shutting down")
            case wire.WorkingCopyKept():
                logger.warning("the script wrote files on %s; they are in %s there", self.host, message.path)

    def _on_process_message(self, process: RemoteProcess, message: Message) -> None:
        match message:
            case wire.FromProcess():
                process.heard_at = self.heard_at
                self._note_held(message.kept)
                process.on_message(message.message)
            case wire.ProcessOutput():
                self.output(process.name, message.data, message.stream)
            case wire.ProcessStarted():
                process.pid = message.pid
                process.heard_at = self.heard_at
            case wire.ProcessDisconnected():
                process._disconnect()
            case wire.ProcessExited():
                del self._processes[process.number]
                lost = ProcessExit(message.code, "was lost with its fork server", LostWith.FORK_SERVER)
                process._exit(lost if message.lost_with_fork_server else ProcessExit.from_code(message.code))
