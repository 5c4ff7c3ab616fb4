"""The agent: starts and kills a host's processes, keeps their snapshots, and relays their messages and output.

It decides nothing. It exits, with its processes, once the supervisor or the process that started it has gone.
"""

import asyncio
import functools
import os
import socket
import sys
import traceback
from collections.abc import Mapping

from elastic_fsm.agent.fork_client import ChildProcess, ForkServerClient
from elastic_fsm.agent.processes import block_preemption_signals, free_port
from elastic_fsm.agent.workspace import Workspace
from elastic_fsm.checkpoint.host_files import HostFiles
from elastic_fsm.machine import timing
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.serialization import unpack_policy
from elastic_fsm.rpc import agent_messages as wire
from elastic_fsm.rpc.channel import AsyncChannel, Channel
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.helper_messages import AgentListening, AgentSpec, FileKept, SupervisorConnection
from elastic_fsm.rpc.lease import Lease
from elastic_fsm.rpc.process_messages import WorkerSpec, WriterSpec
from elastic_fsm.rpc.server import Server
from elastic_fsm.runtime.background import in_background
from elastic_fsm.runtime.background_tasks import BackgroundTasks

MAX_OUTPUT_BACKLOG_BYTES = 64 * 2**20
"""Output is dropped while this much waits for the supervisor, so that no process ever blocks on a `print`."""

_EXIT_SECONDS = 1.0


def main() -> None:
    """Standard input is a socket to the process that started the agent."""
    parent = Channel(socket.socket(fileno=os.dup(0)))
    spec = parent.receive()
    assert isinstance(spec, AgentSpec)
    policy = unpack_policy(spec.policy)
    block_preemption_signals(policy)
    # Ray kills the children of an ending actor outright, and an agent there has a working copy to delete first.
    if not spec.is_local and (child := os.fork()):
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    asyncio.run(_serve(spec, policy, parent))


async def _serve(spec: AgentSpec, policy: Policy, parent: Channel) -> None:
    await Agent(spec, policy, AsyncChannel(parent)).run()


class Agent:
    def __init__(self, spec: AgentSpec, policy: Policy, parent: AsyncChannel) -> None:
        self._spec = spec
        self._policy = policy
        self._parent = parent
        self._supervisor: AsyncChannel | None = None
        self._lease: Lease | None = None
        self._last_ping = 0
        self._dropped_bytes = 0
        self._files = HostFiles(spec.token, policy.slices.lease, self._tell_parent)
        self._stopping = asyncio.Event()
        self._tasks = BackgroundTasks(self._on_own_error)
        self._workspace = None if spec.is_local else Workspace()
        environment = spec.worker_environment
        self._workers = None if environment is None else self._fork_server(spec.worker_module, environment)
        self._writers = self._fork_server("elastic_fsm.agent.checkpoint_writer", environment or {})
        self._fork_servers = [server for server in (self._workers, self._writers) if server]
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, context: self._on_own_error(context.get("exception")))
        self._server = Server(
            spec.token,
            policy.slices.lease,
            self._files.find,
            lambda channel: loop.call_soon_threadsafe(self._attach, channel),
        )
        self._port = self._server.listen(spec.host).port if spec.listens else None

    async def run(self) -> None:
        self._parent.listen(self._on_parent_message, self._stopping.set)
        self._parent.send(AgentListening(self._port))
        await self._stopping.wait()
        self._send(wire.AgentStopping())
        for server in self._fork_servers:
            await server.close(_EXIT_SECONDS)
        if self._workspace and (kept := self._workspace.delete_unless_written()):
            self._send(wire.WorkingCopyKept(str(kept)))
        if self._supervisor:
            self._supervisor.flush_and_close(_EXIT_SECONDS)

    def _fork_server(self, module: str, environment: Mapping[str, str]) -> ForkServerClient:
        return ForkServerClient(module, self._policy, {**os.environ, **environment}, self._send)

    def _on_parent_message(self, message: Message) -> None:
        match message:
            case FileKept():
                self._files.by_name[message.name] = message.file
            case SupervisorConnection():
                self._server.serve(socket.socket(fileno=os.dup(message.connection.fd)))

    def _attach(self, channel: Channel) -> None:
        if self._supervisor is None:
            self._supervisor = AsyncChannel(channel)
            self._supervisor.listen(self._on_supervisor_message, self._stopping.set)
            if not self._spec.is_local:  # on the supervisor's own host, its death always closes the channel
                self._lease = Lease(timing.supervisor_silence_limit(self._policy), self._stopping.set)
            files = tuple(self._files.by_name)
            self._send(wire.AgentReady(self._spec.host, self._port, free_port(self._spec.host), files))

    def _send(self, message: Message) -> None:
        if (supervisor := self._supervisor) is None:
            return
        if isinstance(message, wire.ProcessOutput):
            if supervisor.backlog_bytes > MAX_OUTPUT_BACKLOG_BYTES:
                self._dropped_bytes += len(message.data)
                return
            if self._dropped_bytes:
                note = f"elastic-fsm: the supervisor fell behind; dropped {self._dropped_bytes} bytes of output"
                supervisor.send(wire.ProcessOutput(message.process, "stderr", note.encode()))
                self._dropped_bytes = 0
        supervisor.send(message)

    def _on_supervisor_message(self, message: Message) -> None:
        if self._lease:
            self._lease.renew()
        match message:
            case wire.Send():
                for _, child in self._children(message.processes):
                    child.channel.send(message.message)
            case wire.Ping():
                self._last_ping = message.serial
                self._pong()
            case wire.StartWorkers():
                self._start_workers(message)
            case wire.StartWriter():
                self._start_writer(message)
            case wire.Deliver():
                for _, child in self._children(message.processes):
                    child.channel.send(self._files.attach(message.names, message.message))
            case wire.Kill():
                for server, child in self._children(message.processes):
                    server.kill(child)
                self._pong()  # gives the next attempt a new free port
            case wire.DumpStacks():
                for _, child in self._children(message.processes):
                    child.dump_stacks_and_exit()
            case wire.Preload() if self._workers:
                self._workers.preload(message)
            case wire.Fetch():
                self._tasks.spawn(self._fetch(message))
            case wire.Release():
                self._files.release(message)
            case wire.Shutdown():
                self._stopping.set()

    def _children(self, numbers: tuple[int, ...]) -> list[tuple[ForkServerClient, ChildProcess]]:
        """Those of these processes that have not exited."""
        servers = self._fork_servers
        return [(server, child) for number in numbers for server in servers if (child := server.children.get(number))]

    def _pong(self) -> None:
        self._send(wire.Pong(self._last_ping, free_port(self._spec.host)))

    def _start_workers(self, request: wire.StartWorkers) -> None:
        assert self._workers
        cache = str(self._workspace.compile_cache if self._workspace else self._spec.compile_cache)
        for worker in request.workers:
            spec = WorkerSpec(
                attempt=request.attempt,
                rank=worker.rank,
                gpus=worker.gpus,
                variables=worker.variables,
                host=self._spec.host,
                compile_cache=cache,
                token=self._spec.token,
            )
            self._workers.fork(worker.process, spec, functools.partial(self._relay, worker.process))

    def _start_writer(self, request: wire.StartWriter) -> None:
        spec = WriterSpec(self._spec.host, self._spec.token)
        self._writers.fork(request.process, spec, functools.partial(self._relay, request.process))
        self._writers.children[request.process].channel.send(self._files.attach(request.names, request.task))

    def _relay(self, process: int, message: Message) -> None:
        self._send(self._files.keep_from(process, message))

    def _tell_parent(self, message: Message) -> None:
        if self._spec.is_local:
            self._parent.send(message)

    async def _fetch(self, request: wire.Fetch) -> None:
        self._send(await self._files.fetch(request))

    def _on_own_error(self, error: BaseException | None) -> None:
        """The agent exits, and is started again like one that was killed."""
        self._stopping.set()
        in_background(functools.partial(traceback.print_exception, error))  # standard error may be a full pipe
