"""The agent of a training process that has no supervisor. It keeps the process's files, and runs writers on threads."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future

from elastic_fsm.checkpoint import tasks
from elastic_fsm.checkpoint.host_files import HostFiles
from elastic_fsm.policy.model import Policy
from elastic_fsm.rpc import agent_messages as wire
from elastic_fsm.rpc.channel import Link
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.process_messages import WriterSpec
from elastic_fsm.runtime.background import in_background
from elastic_fsm.runtime.background_tasks import BackgroundTasks

WORKER = 0
"""The number by which the coordinator knows the training process itself."""


class EmbeddedAgent:
    """Apart from `running_writers`, its methods are for the event loop."""

    def __init__(
        self,
        policy: Policy,
        spec: WriterSpec,
        to_worker: Callable[[Message], None],
        on_own_error: Callable[[BaseException], None],
    ) -> None:
        self.files = HostFiles(spec.token, policy.slices.lease)
        self.has_heard = threading.Event()  # set by each message from the coordinator, and when its link closes
        self._policy = policy
        self._spec = spec
        self._to_worker = to_worker
        self._tasks = BackgroundTasks(on_own_error)
        self._link: Link | None = None
        self._unsent: list[Message] = []
        self._writers: dict[int, tuple[Future[None], threading.Event]] = {}  # each with the flag that cancels it

    def attach(self, link: Link, on_close: Callable[[], None]) -> None:
        self._link = link
        link.listen(self._on_message, on_close)
        while self._unsent:
            link.send(self._unsent.pop(0))

    def from_process(self, process: int, message: Message) -> None:
        self._send(self.files.keep_from(process, message))

    def close(self) -> None:
        self._tasks.cancel()
        for _, cancelled in self._writers.values():
            cancelled.set()
        self.files.by_name.clear()
        if self._link:
            self._link.close()

    def running_writers(self) -> list[Future[None]]:
        """After `close`, these are blocked on storage. Any thread may ask."""
        return [writer for writer, _ in list(self._writers.values()) if not writer.done()]

    def _send(self, message: Message) -> None:
        if self._link:
            self._link.send(message)
        else:
            self._unsent.append(message)

    def _on_message(self, message: Message) -> None:
        self.has_heard.set()
        match message:
            case wire.Send():
                self._to_worker(message.message)
            case wire.Deliver():
                self._to_worker(self.files.attach(message.names, message.message))
            case wire.Ping():
                self._send(wire.Pong(message.serial, free_port=0))
            case wire.StartWriter():
                self._start_writer(message)
            case wire.Kill():
                for process in self._writers.keys() & message.processes:
                    self._writers[process][1].set()
            case wire.Fetch():
                self._tasks.spawn(self._fetch(message))
            case wire.Release():
                self.files.release(message)

    def _start_writer(self, request: wire.StartWriter) -> None:
        loop, cancelled = asyncio.get_running_loop(), threading.Event()

        def on_loop(callback: Callable[..., None], *arguments: object) -> None:
            with contextlib.suppress(RuntimeError):  # the run has ended, and its loop with it
                loop.call_soon_threadsafe(callback, request.process, *arguments)

        task = self.files.attach(request.names, request.task)
        answer = functools.partial(on_loop, self.from_process)
        writer = in_background(functools.partial(tasks.carry_out, task, self._policy, self._spec, answer, cancelled))
        self._writers[request.process] = writer, cancelled
        writer.add_done_callback(lambda _: on_loop(self._on_writer_ended))

    def _on_writer_ended(self, process: int) -> None:
        writer, _ = self._writers.pop(process)
        self._send(wire.ProcessExited(process, code=1 if writer.exception() else 0))

    async def _fetch(self, request: wire.Fetch) -> None:
        self._send(await self.files.fetch(request))


class LoopLink:
    """One end of a `Link` between two objects on the same event loop. Messages pass as they are."""

    def __init__(self, other: "LoopLink | None" = None) -> None:
        self._other = other or LoopLink(self)
        self._is_open = True
        self._on_message: Callable[[Message], None] = lambda message: None
        self._on_close: Callable[[], None] = lambda: None

    @classmethod
    def pair(cls) -> tuple["LoopLink", "LoopLink"]:
        return (first := cls()), first._other

    def listen(self, on_message: Callable[[Message], None], on_close: Callable[[], None]) -> None:
        self._on_message = on_message
        self._on_close = on_close

    def send(self, message: Message) -> None:
        if self._is_open:
            asyncio.get_running_loop().call_soon(self._other._receive, message)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._on_close()
            self._other.close()

    def _receive(self, message: Message) -> None:
        if self._is_open:
            self._on_message(message)
