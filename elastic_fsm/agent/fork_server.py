"""A process that has imported JAX but started no backend. Each worker is forked from it, which saves the imports.

It has no threads, since a fork would not copy them.
"""

import contextlib
import faulthandler
import gc
import importlib
import importlib.util
import os
import select
import signal
import socket
import sys
import warnings
from collections.abc import Mapping

import numpy as np

from elastic_fsm.agent.processes import DUMP_SIGNAL, kill_group, kill_group_when_closed
from elastic_fsm.policy.serialization import unpack_policy
from elastic_fsm.rpc.agent_messages import Ping, Preload, ProcessExited, ProcessStarted
from elastic_fsm.rpc.channel import Channel
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.helper_messages import Fork, ForkServerIdle, ForkServerSpec


def main() -> None:
    """Returns only in a child, once its work is done, so that the interpreter exits in the usual way there."""
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    server = _ForkServer(channel)
    spec = server.next_request()
    assert isinstance(spec, ForkServerSpec)
    policy = unpack_policy(spec.policy)
    child_module = importlib.import_module(sys.argv[2])
    gc.freeze()  # so that collections in the children do not copy these pages
    channel.send(ForkServerIdle(after_import=True))
    while True:
        match request := server.next_request():
            case Ping():
                channel.send(ForkServerIdle(after_import=False))
            case ForkServerSpec():
                policy = unpack_policy(request.policy)
            case Preload():
                _import(request.modules)
                channel.send(ForkServerIdle(after_import=True))
            case Fork() if server.fork(request.process) == 0:
                child_channel, child_spec = _set_up_child(request), request.spec
                del request
                child_module.main(child_channel, policy, child_spec)
                return
        del request  # closes this process's copies of the child's files


class _ForkServer:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._children: dict[int, int] = {}  # from the pid to the supervisor's number for the process
        self._signal_reader, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def next_request(self) -> Message:
        """Reports the children's exits while it waits. Once the agent has gone, kills them and exits."""
        while not self._channel.has_buffered:
            if self._signal_reader not in select.select([self._channel.connection, self._signal_reader], [], [])[0]:
                break
            self._signal_reader.recv(4096)
            self._reap()
        try:
            return self._channel.receive()
        except OSError:
            for pid in self._children:
                kill_group(pid)
            os._exit(0)

    def fork(self, process: int) -> int:
        """As `os.fork`. The child leads a new process group."""
        with warnings.catch_warnings(action="ignore"):  # about NumPy's idle threads, which survive a fork
            pid = os.fork()
        with contextlib.suppress(OSError):  # in both, so that neither can run ahead of it
            os.setpgid(pid, 0)
        if pid:
            self._children[pid] = process
            self._channel.send(ProcessStarted(process, pid))
        else:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._channel.close()
            self._signal_reader.close()
            self._signal_writer.close()
        return pid

    def _reap(self) -> None:
        while self._children and (child := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = child
            kill_group(pid)  # such as its data loaders
            if pid in self._children:
                self._channel.send(ProcessExited(self._children.pop(pid), os.waitstatus_to_exitcode(status)))


def _set_up_child(request: Fork) -> Channel:
    kill_group_when_closed(os.getpid(), request.kill_on_close_pipe)
    os.dup(request.kill_on_close_pipe[0].fd)  # never closed: the agent has the other end
    os.dup2(request.stdout.fd, 1)
    os.dup2(request.stderr.fd, 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable(2)
    faulthandler.register(DUMP_SIGNAL, 2, chain=True)
    np.random.seed()  # otherwise every worker would draw the same numbers
    return Channel(socket.socket(fileno=os.dup(request.channel.fd)))


def _import(modules: Mapping[str, str]) -> None:
    known = len(sys.modules)
    for name, file in modules.items():
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            # The script's directory may hold another module of that name, which this process does not see.
            if name not in sys.modules and (spec := importlib.util.find_spec(name)) and spec.origin == file:
                importlib.import_module(name)
    if len(sys.modules) > known:  # each new supervisor asks again, and garbage that is frozen is never freed
        gc.freeze()
