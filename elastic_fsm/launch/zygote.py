"""A process that has imported JAX but started no backend, and forks each worker from that."""

import contextlib
import ctypes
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

import numpy as np

from elastic_fsm.launch.processes import DUMP_SIGNAL, end_group
from elastic_fsm.policy.packing import unpack_policy
from elastic_fsm.runtime.channel import Channel, Message

_PR_SET_PDEATHSIG = 1


def main() -> None:
    """Returns only in a child, once its work is done, so that the interpreter exits as usual there."""
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    requests = _Server(channel)
    setup = requests.next()
    policy = unpack_policy(setup["policy"])
    # Blocked, not ignored: a scheduler's signal must not end this process, and a child must not miss one.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.Signals[name] for name in policy.preemption.signals])
    role = importlib.import_module(setup["role"])
    gc.freeze()
    while True:
        request = requests.next()
        if request["kind"] == "import":
            _import(request["modules"])
        elif requests.fork(request["id"]):
            role.main(_settle_in(request), policy, request["task"])
            return
        del request  # closes this process's copies of the child's files


class _Server:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._waiting: list[Message] = []
        self._children: dict[int, int] = {}
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def next(self) -> Message:
        """Reports the children's exits while it waits. Once the supervisor has gone, ends them and itself."""
        while not self._waiting:
            readable = select.select([self._channel.connection, self._alarm], [], [])[0]
            if self._alarm in readable:
                self._alarm.recv(4096)
                self._reap()
            elif (messages := self._channel.receive()) is not None:
                self._waiting = messages
            else:
                for pid in self._children:
                    end_group(pid)
                for pid in self._children:
                    os.waitpid(pid, 0)
                os._exit(0)
        return self._waiting.pop(0)

    def fork(self, number: int) -> bool:
        """True in the child."""
        parent = os.getpid()
        with warnings.catch_warnings(action="ignore"):  # of NumPy's idle threads, which survive a fork
            pid = os.fork()
        with contextlib.suppress(OSError):  # both sides, so that neither can be ahead of it
            os.setpgid(pid, 0)
        if pid:
            self._children[pid] = number
            self._channel.send("forked", id=number, pid=pid)
            return False
        _die_with(parent)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._waiting.clear()
        for connection in (self._channel.connection, self._alarm, self._bell):
            connection.close()
        return True

    def _reap(self) -> None:
        while self._children and (child := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = child
            end_group(pid)  # such as its data loaders
            if pid in self._children:
                self._channel.send("exited", id=self._children.pop(pid), code=os.waitstatus_to_exitcode(status))


def _die_with(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _settle_in(request: Message) -> Channel:
    control, out, err = request.pop("files")
    os.dup2(out.fd, 1)
    os.dup2(err.fd, 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable(2)
    faulthandler.register(DUMP_SIGNAL, 2, chain=True)
    np.random.seed()  # else every worker would draw the same numbers
    return Channel(socket.socket(fileno=os.dup(control.fd)))


def _import(modules: dict[str, str]) -> None:
    for name, file in modules.items():
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            # The script's folder may hold another copy, which this process does not see.
            if name not in sys.modules and (spec := importlib.util.find_spec(name)) and spec.origin == file:
                importlib.import_module(name)
    gc.freeze()
