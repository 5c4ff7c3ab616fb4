"""The agent's side of a fork server, and of the processes that it forks. A fork server that fails is replaced."""

import asyncio
import contextlib
import functools
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping

from elastic_fsm.agent.output import OutputPipe
from elastic_fsm.agent.processes import (
    DUMP_SIGNAL,
    kill_and_reap,
    kill_group,
    kill_group_when_closed,
    new_pipe,
    preemption_signals_blocked,
    python_command,
)
from elastic_fsm.machine import timing
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.serialization import pack_policy
from elastic_fsm.rpc.agent_messages import (
    Ping,
    Preload,
    ProcessDisconnected,
    ProcessExited,
    ProcessOutput,
    ProcessStarted,
)
from elastic_fsm.rpc.channel import AsyncChannel, Channel
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.helper_messages import Fork, ForkServerIdle, ForkServerSpec
from elastic_fsm.rpc.lease import Lease
from elastic_fsm.rpc.shared_file import SharedFile

_STREAMS = ("stdout", "stderr")

Report = Callable[[Message], None]
"""Sends a message to the supervisor."""


class ChildProcess:
    """A worker or a checkpoint writer."""

    def __init__(
        self, number: int, channel: AsyncChannel, outputs: list[OutputPipe], kill_on_close_pipe: SharedFile
    ) -> None:
        self.number = number
        self.channel = channel
        self.pid: int | None = None  # None until it has been forked
        self.is_killed = False
        self.outputs = outputs
        self._kill_on_close_pipe = kill_on_close_pipe  # only held open: closing it kills the process

    def dump_stacks_and_exit(self) -> None:
        if self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, DUMP_SIGNAL)
                os.kill(self.pid, signal.SIGCONT)

    def signal_group(self, number: signal.Signals) -> None:
        if self.pid:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def kill(self) -> None:
        self.is_killed = True
        if self.pid:
            kill_group(self.pid)

    def close(self) -> None:
        """Call it after the exit. The channel's callbacks refer back to this object, so its files would stay open."""
        self.channel.close()
        for pipe in self.outputs:
            pipe.close()
        del self._kill_on_close_pipe


class ForkServerClient:
    def __init__(self, module: str, policy: Policy, environment: Mapping[str, str], report: Report) -> None:
        """`module` is the one whose `main` each child runs."""
        self.children: dict[int, ChildProcess] = {}  # those that have not exited, by the supervisor's number
        self._module = module  # on the command line, so that `ps` tells the fork servers apart
        self._policy = policy
        self._environment = environment
        self._report = report
        self._preload: Preload | None = None
        self._answers_due: dict[float, Lease] = {}  # by their timeouts
        self._no_children = asyncio.Event()
        self._start()

    def fork(self, number: int, spec: Message, on_message: Callable[[Message], None]) -> None:
        self._channel.read_available()
        if not self._channel.is_open:
            self._start()
        ours, theirs = socket.socketpair()
        outputs, kill_on_close_pipe = self._output_pipes(number), new_pipe()
        child = ChildProcess(number, AsyncChannel(Channel(ours)), outputs, kill_on_close_pipe[1])
        child.channel.listen(on_message, functools.partial(self._on_disconnect, child))
        self.children[number] = child
        stdout, stderr = (pipe.take_writer() for pipe in outputs)
        self._channel.send(Fork(number, spec, SharedFile(theirs.detach()), stdout, stderr, kill_on_close_pipe))
        # Imports can take minutes on a slow file system.
        self._expect_answer(self._policy.timeouts.resume if self._imports_under_way else self._policy.slices.lease)

    def kill(self, child: ChildProcess) -> None:
        child.kill()
        self._expect_answer(timing.fork_server_kill_timeout(self._policy))

    def share_policy(self) -> None:
        self._channel.send(ForkServerSpec(pack_policy(self._policy)))

    def preload(self, preload: Preload) -> None:
        self._preload = preload
        self._imports_under_way += 1
        self._channel.send(preload)

    async def wait_for_children(self, timeout: float) -> None:
        """Returns once they have exited, and their last output has been reported."""
        if self.children:
            self._no_children.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._no_children.wait(), min(timeout, threading.TIMEOUT_MAX))

    def close(self) -> None:
        """Kills the fork server, and any children that it still has."""
        self._channel.close()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        self._outputs, kill_on_close_pipe = self._output_pipes(None), new_pipe()
        stdout, stderr = (pipe.take_writer() for pipe in self._outputs)
        with theirs, preemption_signals_blocked(self._policy):  # the fork server inherits that
            self._process = subprocess.Popen(
                [*python_command("elastic_fsm.agent.fork_server"), str(theirs.fileno()), self._module],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout.fd,
                stderr=stderr.fd,
                pass_fds=[theirs.fileno(), kill_on_close_pipe[0].fd],
                start_new_session=True,
            )
        kill_group_when_closed(self._process.pid, kill_on_close_pipe)
        self._kill_on_close_pipe = kill_on_close_pipe[1]  # only held open: closing it kills the fork server
        self._imports_under_way = 1
        self._channel: AsyncChannel = AsyncChannel(Channel(ours))
        self._channel.listen(self._on_message, self._on_loss)
        self.share_policy()
        if self._preload:
            self.preload(self._preload)

    def _output_pipes(self, number: int | None) -> list[OutputPipe]:
        def forward(stream: str, data: bytes) -> None:
            self._report(ProcessOutput(number, stream, data))

        return [OutputPipe(functools.partial(forward, stream)) for stream in _STREAMS]

    def _expect_answer(self, timeout: float) -> None:
        """A fork server is checked only when it is needed, since a frozen one does running workers no harm."""
        if self._channel.is_open and timeout not in self._answers_due:
            self._answers_due[timeout] = Lease(timeout, self._replace_frozen)
            self._channel.send(Ping(0))

    def _replace_frozen(self) -> None:
        self._report(ProcessOutput(None, "stderr", f"pid {self._process.pid} does not answer; replacing it".encode()))
        self._channel.close()

    def _on_message(self, message: Message) -> None:
        for lease in self._answers_due.values():
            lease.renew()
        match message:
            case ForkServerIdle(after_import=True):
                self._imports_under_way -= 1
            case ForkServerIdle():
                self._expect_nothing()
            case ProcessStarted():
                child = self.children[message.process]
                child.pid = message.pid
                if child.is_killed:
                    child.kill()
                self._report(message)
            case ProcessExited():
                self._on_exit(message)

    def _expect_nothing(self) -> None:
        while self._answers_due:
            self._answers_due.popitem()[1].cancel()

    def _on_disconnect(self, child: ChildProcess) -> None:
        # Without a pid, it has been dropped by a dying fork server, or has died so fast that its exit comes next.
        if child.number in self.children and child.pid:
            self._report(ProcessDisconnected(child.number))
            self._expect_answer(timing.fork_server_kill_timeout(self._policy))

    def _on_exit(self, exited: ProcessExited) -> None:
        child = self.children.pop(exited.process)
        child.channel.read_available()  # its last messages and output come before its exit
        child.close()
        self._report(exited)
        if not self.children:
            self._no_children.set()

    def _on_loss(self) -> None:
        """Nobody else could report its children's exits, so they go with it. The next `fork` starts a new one."""
        self._expect_nothing()
        kill_and_reap(self._process)
        for pipe in self._outputs:
            pipe.close()
        for child in reversed(list(self.children.values())):
            child.kill()
        for number in list(self.children):
            self._on_exit(ProcessExited(number, -signal.SIGKILL, lost_with_fork_server=True))
