"""The supervisor's side of a zygote, and of the processes that it forks."""

import asyncio
import contextlib
import functools
import itertools
import os
import signal
import socket
import subprocess
from collections.abc import Mapping
from typing import Any

from elastic_fsm.launch.link import Link
from elastic_fsm.launch.output import Sink
from elastic_fsm.launch.processes import DUMP_SIGNAL, end_group, python_command
from elastic_fsm.launch.pump import Pump
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.packing import pack_policy
from elastic_fsm.runtime.channel import Message, SharedFile

_EXIT_SECONDS = 5.0
_OUTPUT_SECONDS = 2.0


class Child:
    def __init__(self, link: Link, output: Sink) -> None:
        self.link = link
        self.output = output
        self.exited: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self.lost_with: str | None = None
        self._pid: int | None = None
        self._doomed = False

    def kill(self) -> None:
        self._doomed = True
        if self._pid and not self.exited.done():
            end_group(self._pid)

    def dump_stacks_and_exit(self) -> None:
        if self._pid and not self.exited.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, DUMP_SIGNAL)
                os.kill(self._pid, signal.SIGCONT)

    def record(self, text: str, show: bool) -> None:
        self.output.write(text.encode(errors="replace"), "stderr" if show else None)

    def on_fork(self, pid: int) -> None:
        self._pid = pid
        if self._doomed:
            self.kill()

    def on_exit(self, code: int) -> None:
        self.link.drain()  # its last words come first
        self.link.close()
        self.exited.set_result(code)


class Zygote:
    """Started again when it is next needed, if it has died."""

    def __init__(self, role: str, policy: Policy, environment: Mapping[str, str]) -> None:
        """`role` is the module whose `main` each child runs."""
        self._setup: Message = {"role": role, "policy": pack_policy(policy)}
        self._environment = environment
        self._children: dict[int, Child] = {}
        self._pump = Pump()
        self._numbers = itertools.count()
        self._modules: Mapping[str, str] = {}
        self._start()

    def fork(self, task: Mapping[str, Any], output: Sink) -> Child:
        self._link.drain()
        if not self._link.is_open:
            self._start()
        ours, theirs = socket.socketpair()
        files = [SharedFile(theirs.detach())]
        files += (self._pump.pipe(functools.partial(output.write, stream=name)) for name in ("stdout", "stderr"))
        number = next(self._numbers)
        child = self._children[number] = Child(Link(ours), output)
        self._link.send("fork", files, id=number, task=task)
        return child

    def warm_up(self, modules: Mapping[str, str]) -> None:
        self._modules = modules
        self._link.send("import", modules=modules)

    async def close(self) -> None:
        exits = [child.exited for child in self._children.values()]
        for child in self._children.values():
            child.kill()
        if exits:
            await asyncio.wait(exits, timeout=_EXIT_SECONDS)
        self._link.close()
        self._pump.close(_OUTPUT_SECONDS)

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*python_command("elastic_fsm.launch.zygote"), str(theirs.fileno())],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the supervisor alone
            )
        self._link = Link(ours)
        self._link.listen(self._hear)
        self._link.send("setup", **self._setup)
        self.warm_up(self._modules)

    def _hear(self, message: Message) -> None:
        match message["kind"]:
            case "forked":
                self._children[message["id"]].on_fork(message["pid"])
            case "exited":
                self._children.pop(message["id"]).on_exit(message["code"])
            case "gone":
                self._process.kill()
                self._process.wait()
                while self._children:
                    _, child = self._children.popitem()
                    child.kill()
                    child.lost_with = "the process that forked it"
                    child.on_exit(-signal.SIGKILL)
