"""The supervisor's side of an agent, and of the processes and files that it has."""

import asyncio
import contextlib
import itertools
import logging
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from elastic_fsm.launch.link import Link
from elastic_fsm.launch.output import Output
from elastic_fsm.launch.remote.lease import Lease
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime.channel import Message

_EXIT_SECONDS = 8.0
_KEPT_OUTPUTS = 8  # of processes that have ended, whose last lines may still come

logger = logging.getLogger("elastic_fsm")


class RemoteFile:
    """Stays in its node's memory while this object lives."""

    def __init__(self, node: "Node", number: int, size: int) -> None:
        self.node, self.size, self.ref = node, size, (node.address, number)

    def __del__(self) -> None:
        self.node.release(self.ref[1])


class RemoteProcess:
    """Is its own link."""

    def __init__(self, line: Link, number: int, output: Output) -> None:
        self.link, self.is_open = self, True
        self.exited: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self.lost_with: str | None = None
        self.on_the_way: list[Sequence[RemoteFile]] = []
        self._line, self._number, self._output = line, number, output
        self._hear: Callable[[Message], None] = lambda message: None

    def listen(self, hear: Callable[[Message], None]) -> None:
        self._hear = hear

    def send(self, kind: str, /, **fields: Any) -> None:
        self._line.send("to", id=self._number, name=kind, fields=fields)

    def send_files(self, files: Sequence[RemoteFile]) -> None:
        self.on_the_way.append(files)
        self._line.send("files", id=self._number, refs=[file.ref for file in files])

    def drain(self) -> None:
        self._line.drain()

    def kill(self) -> None:
        self._line.send("kill", id=self._number)

    def dump_stacks_and_exit(self) -> None:
        self._line.send("dump", id=self._number)

    def record(self, text: str, show: bool) -> None:
        self._output.write(text.encode(errors="replace"), "stderr" if show else None)

    def on_message(self, message: Message) -> None:
        if self.is_open:
            self.is_open = message["kind"] != "gone"
            self._hear(message)

    def on_exit(self, code: int) -> None:
        self.on_message({"kind": "gone"})
        self.on_the_way.clear()
        self._hear = lambda message: None
        self.exited.set_result(code)


class Node:
    def __init__(self, connection: socket.socket, address: Sequence[Any], policy: Policy) -> None:
        self.address, self.port = address, 0  # the port is free there
        self.answered, self._closed = asyncio.Event(), asyncio.Event()
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # and why
        self.on_loss: Callable[[str], None] = lambda reason: None
        self._loop = asyncio.get_running_loop()
        self._link, self._numbers = Link(connection), itertools.count()
        self._processes: dict[int, RemoteProcess] = {}
        self._outputs: dict[int, Output] = {}
        self._copies: dict[int, asyncio.Future[RemoteFile]] = {}
        self._link.listen(self._hear)
        silence = f"it has been silent too long ({policy.cite('slices.lease')})"
        self._lease = Lease(policy.slices.lease, lambda: self.lose(silence), lambda: self._link.send("beat"))

    def fork(self, task: Mapping[str, Any], output: Output) -> RemoteProcess:
        number = next(self._numbers)
        process = self._processes[number] = RemoteProcess(self._link, number, output)
        self._outputs = dict([*self._outputs.items(), (number, output)][-_KEPT_OUTPUTS:])
        self._link.send("fork", id=number, task=task)
        if self.lost.done():
            self._loop.call_soon(self._end_processes)
        return process

    def warm_up(self, modules: Mapping[str, str]) -> None:
        self._link.send("warm", modules=modules)

    async def copy(self, file: RemoteFile) -> RemoteFile:
        """Has this node fetch it. Raises `OSError`."""
        if self.lost.done():
            raise ConnectionError(self.lost.result())
        self._copies[number := next(self._numbers)] = self._loop.create_future()
        self._link.send("copy", id=number, ref=file.ref)
        return await self._copies[number]

    def release(self, number: int) -> None:
        """From any thread."""
        with contextlib.suppress(RuntimeError):  # the run has ended
            self._loop.call_soon_threadsafe(lambda: self._link.send("release", id=number))

    def lose(self, reason: str) -> None:
        """An agent that is only slow finds its line closed, and ends."""
        self._give_up(reason)
        self._lease.cancel()
        self._link.close()
        self._closed.set()

    async def close(self) -> None:
        self.on_loss = lambda reason: None
        self._link.send("close")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._closed.wait(), _EXIT_SECONDS)
        self.lose("the run has ended")

    def _give_up(self, reason: str) -> None:
        if self.lost.done():
            return
        self.lost.set_result(reason)
        self.answered.set()
        self.on_loss(reason)
        self._end_processes()
        while self._copies:
            self._settle(self._copies.popitem()[1], ConnectionError(reason))

    def _hear(self, message: Message) -> None:
        self._lease.renew()
        number = message.get("id", -1)
        match message["kind"], self._processes.get(number):
            case "from", RemoteProcess() as process:
                process.on_message(message["message"] | {"files": [RemoteFile(self, *f) for f in message["kept"]]})
            case "delivered", RemoteProcess() as process:
                process.on_the_way.pop(0)
            case "exited", RemoteProcess():
                self._processes.pop(number).on_exit(message["code"])
            case "output", _ if number in self._outputs:
                self._outputs[number].write(message["text"].encode("latin-1"), message["stream"])
            case "copied", _ if number in self._copies:
                result = RemoteFile(self, *message["kept"]) if "kept" in message else OSError(message["error"])
                self._settle(self._copies.pop(number), result)
            case "beat", _:
                self.port = message["port"]
                self.answered.set()
            case "left", _:
                logger.warning("the script wrote files on %s; they are in %s there", self.address[0], message["folder"])
            case "leaving", _:  # the line stays open for its last words
                self._give_up("its agent is ending")
            case "gone", _:
                self.lose("its agent has gone")

    def _end_processes(self) -> None:
        while self._processes:
            _, process = self._processes.popitem()
            process.lost_with = f"its node ({self.lost.result()})"
            process.on_exit(-signal.SIGKILL)

    @staticmethod
    def _settle(answer: "asyncio.Future[RemoteFile]", result: RemoteFile | OSError) -> None:
        if not answer.cancelled():
            answer.set_exception(result) if isinstance(result, OSError) else answer.set_result(result)
