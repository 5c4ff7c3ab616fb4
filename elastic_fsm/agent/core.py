"""The agent: starts and kills a host's processes, keeps their snapshots, and relays their messages and output.

It decides nothing, and obeys one coordinator at a time. `main.py` and `joining.py` connect it to one.
"""

import asyncio
import contextlib
import functools
import os
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from elastic_fsm.agent.fork_client import ChildProcess, ForkServerClient
from elastic_fsm.agent.processes import free_port
from elastic_fsm.checkpoint.host_files import HostFiles
from elastic_fsm.policy import reload
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.serialization import unpack_policy
from elastic_fsm.rpc import agent_messages as wire
from elastic_fsm.rpc.channel import AsyncChannel
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.file_messages import Address
from elastic_fsm.rpc.handover_messages import KeepRecord
from elastic_fsm.rpc.process_messages import WorkerSpec, WriterSpec
from elastic_fsm.runtime.background_tasks import BackgroundTasks

MAX_OUTPUT_BACKLOG_BYTES = 64 * 2**20
"""Output is dropped while this much waits for the supervisor, so that no process ever blocks on a `print`."""

_EXIT_SECONDS = 1.0


@dataclass(frozen=True)
class AgentSettings:
    policy: Policy
    token: str = field(repr=False)
    host: str  # the address that it and its processes listen on
    port: int | None  # at which a `Server` gives other hosts its files
    worker_module: str | None  # None if it runs no workers
    environment: Mapping[str, str] = field(default_factory=dict)  # added to its own, for its processes
    private_compile_cache: str | None = None


class Agent:
    def __init__(
        self, settings: AgentSettings, files: HostFiles, on_own_error: Callable[[BaseException], None]
    ) -> None:
        self.settings = settings
        self.files = files
        self._link: AsyncChannel | None = None
        self._held: list[Message] | None = None  # while suspended: the orders that wait
        self._last_ping = 0
        self._dropped_bytes = 0
        self._tasks = BackgroundTasks(on_own_error)
        self._workers = self._fork_server(settings.worker_module) if settings.worker_module else None
        self._writers = self._fork_server("elastic_fsm.agent.checkpoint_writer")
        self._fork_servers = [server for server in (self._workers, self._writers) if server]

    @property
    def address(self) -> Address | None:
        return None if self.settings.port is None else Address(self.settings.host, self.settings.port)

    def describe(self) -> wire.AgentReady:
        return wire.AgentReady(
            host=self.settings.host,
            port=self.settings.port,
            free_port=free_port(self.settings.host),
            files=tuple(self.files.by_name),
            records=tuple(self.files.records.values()),
            first_free_number=1 + max((child.number for _, child in self._all_children()), default=-1),
        )

    def attach(self, link: AsyncChannel, on_message: Callable[[Message], None], on_close: Callable[[], None]) -> None:
        """Obeys the coordinator at the other end, in place of any other. `on_message` hears all that it sends too."""

        def receive(message: Message) -> None:
            on_message(message)
            self._obey(message)

        def close() -> None:
            self._forget_coordinator()
            on_close()

        self.detach()
        self._link = link
        link.listen(receive, close)

    def detach(self) -> None:
        """Closes the link. Like any end of it, that kills the processes and keeps the files."""
        if self._link:
            self._link.close()

    def suspend(self) -> None:
        """Stops every process where it is, and carries out no order, until `resume`."""
        self._held = self._held or []
        for _, child in self._all_children():
            child.signal_group(signal.SIGSTOP)

    def resume(self) -> None:
        held, self._held = self._held or [], None
        for _, child in self._all_children():
            child.signal_group(signal.SIGCONT)
        for message in held:
            self._obey(message)

    async def wait_for_processes(self, timeout: float) -> None:
        await asyncio.gather(*(server.wait_for_children(timeout) for server in self._fork_servers))

    async def close(self, last_words: Callable[[], Message | None] = lambda: None) -> None:
        """Ends every process. `last_words` is called after that, for a last message to the coordinator."""
        self.send(wire.AgentStopping())
        for _, child in self._all_children():
            child.kill()
        await self.wait_for_processes(_EXIT_SECONDS)
        for server in self._fork_servers:
            server.close()
        if message := last_words():
            self.send(message)
        if self._link:
            self._link.flush_and_close(_EXIT_SECONDS)

    def send(self, message: Message) -> None:
        if (link := self._link) is None:
            return
        if isinstance(message, wire.ProcessOutput):
            if link.backlog_bytes > MAX_OUTPUT_BACKLOG_BYTES:
                self._dropped_bytes += len(message.data)
                return
            if self._dropped_bytes:
                note = f"elastic-fsm: the supervisor fell behind; dropped {self._dropped_bytes} bytes of output"
                link.send(wire.ProcessOutput(message.process, "stderr", note.encode()))
                self._dropped_bytes = 0
        link.send(message)

    def _fork_server(self, module: str) -> ForkServerClient:
        return ForkServerClient(module, self.settings.policy, {**os.environ, **self.settings.environment}, self.send)

    def _forget_coordinator(self) -> None:
        self._link = self._held = None
        self._last_ping = 0
        self._tasks.cancel()
        for server, child in self._all_children():
            server.kill(child)
            child.channel.close()

    def _obey(self, message: Message) -> None:
        if self._held is not None:
            self._held.append(message)
            self._pong()  # with the last serial: it renews the lease, and confirms nothing
            return
        match message:
            case wire.Ping():
                self._last_ping = message.serial
                self._pong()
            case wire.Send():
                for _, child in self._children(message.processes):
                    child.channel.send(message.message)
            case wire.StartWorkers():
                self._start_workers(message)
            case wire.StartWriter():
                self._start_writer(message)
            case wire.Deliver():
                for _, child in self._children(message.processes):
                    child.channel.send(self.files.attach(message.names, message.message))
            case wire.Kill():
                for server, child in self._children(message.processes):
                    server.kill(child)
                self._pong()  # gives the next attempt a new free port
            case wire.DumpStacks():
                for _, child in self._children(message.processes):
                    child.dump_stacks_and_exit()
            case wire.Preload() if self._workers:
                self._workers.preload(message)
            case wire.UsePolicy():
                reload.overwrite(self.settings.policy, unpack_policy(message.policy))
                for server in self._fork_servers:
                    server.share_policy()
            case wire.Fetch():
                self._tasks.spawn(self._fetch(message))
            case wire.Release():
                self.files.release(message)
            case KeepRecord():
                self.files.records[message.record.name] = message.record

    def _all_children(self) -> list[tuple[ForkServerClient, ChildProcess]]:
        return [(server, child) for server in self._fork_servers for child in server.children.values()]

    def _children(self, numbers: tuple[int, ...]) -> list[tuple[ForkServerClient, ChildProcess]]:
        """Those of these processes that have not exited."""
        servers = self._fork_servers
        return [(server, child) for number in numbers for server in servers if (child := server.children.get(number))]

    def _pong(self) -> None:
        self.send(wire.Pong(self._last_ping, free_port(self.settings.host)))

    def _start_workers(self, request: wire.StartWorkers) -> None:
        assert self._workers
        if not request.attempt.compile_cache and (cache := self.settings.private_compile_cache):
            with contextlib.suppress(OSError):
                Path(cache).mkdir(mode=0o700)
        for worker in request.workers:
            spec = WorkerSpec(
                attempt=request.attempt,
                rank=worker.rank,
                gpus=worker.gpus,
                host=self.settings.host,
                private_compile_cache=self.settings.private_compile_cache,
                token=self.settings.token,
            )
            self._workers.fork(worker.process, spec, functools.partial(self._relay, worker.process))

    def _start_writer(self, request: wire.StartWriter) -> None:
        spec = WriterSpec(self.settings.host, self.settings.token)
        self._writers.fork(request.process, spec, functools.partial(self._relay, request.process))
        self._writers.children[request.process].channel.send(self.files.attach(request.names, request.task))

    def _relay(self, process: int, message: Message) -> None:
        self.send(self.files.keep_from(process, message))

    async def _fetch(self, request: wire.Fetch) -> None:
        self.send(await self.files.fetch(request))
