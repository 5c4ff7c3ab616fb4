"""Runs on each node: forks its workers, keeps their snapshots, and relays for the supervisor. It decides nothing.

It ends, and its workers and snapshots with it, when its supervisor or the process that started it has gone.
"""

import asyncio
import contextlib
import functools
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

from elastic_fsm.launch.forks import Child, Zygote
from elastic_fsm.launch.link import Link
from elastic_fsm.launch.plan import WORKER
from elastic_fsm.launch.processes import free_port, python_command
from elastic_fsm.launch.remote import gate
from elastic_fsm.launch.remote.lease import Lease
from elastic_fsm.launch.remote.workspace import Workspace
from elastic_fsm.launch.tasks import Tasks
from elastic_fsm.machine.events import Faulted
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.packing import unpack_policy
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.runtime import journal
from elastic_fsm.runtime.background import off_loop
from elastic_fsm.runtime.channel import Message, SharedFile
from elastic_fsm.runtime.errors import ElasticRuntimeError

LEASES_TO_WAIT = 6
"""For a silent supervisor. It has given this node up long before, so this only clears away what is left."""

Ref = Sequence[Any]
"""A file on some node: the address of its agent, and its number there."""


def start_agent(order: Mapping[str, Any]) -> tuple["subprocess.Popen[bytes]", Sequence[Any]]:
    """The process, which lives as long as its standard input is open, and its address."""
    if order["version"] != (ours := version("elastic-fsm")):
        raise ElasticRuntimeError(f"this node has elastic-fsm {ours}, and the supervisor has {order['version']}")
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    process = subprocess.Popen(python_command(__name__), start_new_session=True, **pipes)
    assert process.stdin and process.stdout
    process.stdin.write(json.dumps(order).encode() + b"\n")
    with process.stdout:
        if not (address := process.stdout.readline()):
            raise ElasticRuntimeError(f"the agent exited with code {process.wait()} as it started")
    return process, json.loads(address)


def main() -> None:
    order = json.loads(sys.stdin.readline())
    policy = unpack_policy(order["policy"])
    # A scheduler's signal to the whole node is a notice for the worker, whose drain needs the agent.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.Signals[name] for name in policy.preemption.signals])
    if child := os.fork():  # Ray kills an ending actor's children outright, and the agent must clear up first
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    asyncio.run(_Agent(order, policy).serve())


class _Forwarded:
    def __init__(self, forward: Callable[[str, str | None], object]) -> None:
        self._forward, self._loop = forward, asyncio.get_running_loop()

    def write(self, data: bytes, stream: str | None) -> None:
        if data:
            with contextlib.suppress(RuntimeError):  # the agent has ended
                self._loop.call_soon_threadsafe(self._forward, data.decode("latin-1"), stream)


class _Agent:
    def __init__(self, order: Mapping[str, Any], policy: Policy) -> None:
        self._order, self._policy = order, policy
        self._workspace = Workspace(with_script=order["role"] == WORKER)
        self._patience = self._policy.slices.lease
        self._files: dict[int, SharedFile] = {}
        self._numbers = itertools.count(gate.CONTROL + 1)
        self._children: dict[int, tuple[Child, asyncio.Lock]] = {}
        self._link: Link | None = None
        self._over = asyncio.Event()
        self._tasks = Tasks(self._on_own_fault)

    async def serve(self) -> None:
        order, loop = self._order, asyncio.get_running_loop()

        def on_control(connection: socket.socket) -> None:
            loop.call_soon_threadsafe(self._attach, connection)

        self._gate = gate.Gate(order["host"], order["token"], self._patience, on_control, self._files.get)
        print(json.dumps(self._gate.address), flush=True)
        os.dup2(2, 1)
        self._zygote = Zygote(order["role"], self._policy, os.environ | order["environment"])
        self._lease = Lease(LEASES_TO_WAIT * self._patience, self._over.set)
        loop.add_reader(sys.stdin, self._over.set)
        await self._over.wait()
        loop.remove_reader(sys.stdin)
        self._send("leaving")  # before its worker dies, or the next attempt would be started here
        await self._zygote.close()
        await asyncio.sleep(0)  # for the last of the output
        if folder := self._workspace.clear():
            self._send("left", folder=str(folder))
        if self._link:
            self._link.finish(self._patience)

    def _attach(self, connection: socket.socket) -> None:
        if self._link is None:
            self._link = Link(connection)
            self._link.listen(self._hear)
            self._offer_port()

    def _send(self, kind: str, /, **fields: Any) -> None:
        if self._link:
            self._link.send(kind, **fields)

    def _offer_port(self) -> None:
        """For JAX's coordinator, should rank 0 come here."""
        self._send("beat", port=free_port(self._order["host"]))

    def _hear(self, message: Message) -> None:
        self._lease.renew()
        number = message.get("id", -1)
        child, turn = self._children.get(number, (None, None))
        match message["kind"]:
            case "beat":
                self._offer_port()
            case "fork":
                self._fork(number, message["task"] | {"cache": str(self._workspace.cache)})
            case "files" | "to" if child and turn:
                self._tasks.spawn(self._deliver(child, turn, message))
            case "kill" if child:
                child.kill()
            case "dump" if child:
                child.dump_stacks_and_exit()
            case "warm":
                self._zygote.warm_up(message["modules"])
            case "copy":
                self._tasks.spawn(self._copy(number, message["ref"]))
            case "release":
                self._files.pop(number, None)
            case "close" | "gone":
                self._over.set()

    def _fork(self, number: int, task: Mapping[str, Any]) -> None:
        output = _Forwarded(lambda text, stream: self._send("output", id=number, text=text, stream=stream))
        child = self._zygote.fork(task, output)
        self._children[number] = child, asyncio.Lock()

        def relay(message: Message) -> None:
            kept = [self._keep(file) for file in message.pop("files", ())]
            self._send("from", id=number, message=message, kept=kept)

        def report_exit(exited: asyncio.Future[int]) -> None:
            del self._children[number]
            self._send("exited", id=number, code=exited.result())

        child.link.listen(relay)
        child.exited.add_done_callback(report_exit)
        self._offer_port()

    def _keep(self, file: SharedFile) -> tuple[int, int]:
        self._files[number := next(self._numbers)] = file
        return number, file.size

    async def _deliver(self, child: Child, turn: asyncio.Lock, message: Message) -> None:
        async with turn:  # what follows a file waits for it
            if message["kind"] == "to":
                child.link.send(message["name"], **message["fields"])
                return
            try:
                child.link.send_files([await self._get(ref) for ref in message["refs"]])
            except OSError as error:
                fault = Faulted(None, Trigger.TRANSIENT, f"could not fetch the snapshot from another node: {error}")
                failure = {"kind": "failed", "input": journal.event_fields(fault), "traceback": ""}
                self._send("from", id=message["id"], message=failure, kept=[])
                await asyncio.wait([child.exited])  # it must not go on without the files
            self._send("delivered", id=message["id"])

    async def _copy(self, request: int, ref: Ref) -> None:
        try:
            self._send("copied", id=request, kept=self._keep(await self._get(ref)))
        except OSError as error:
            self._send("copied", id=request, error=str(error))

    async def _get(self, ref: Ref) -> SharedFile:
        address, number = ref
        if tuple(address) == self._gate.address and number in self._files:
            return self._files[number]
        return await off_loop(functools.partial(gate.fetch, address, self._order["token"], self._patience, number))

    def _on_own_fault(self, error: BaseException) -> None:
        print(f"elastic-fsm agent: {error!r}", file=sys.stderr)
        self._over.set()
