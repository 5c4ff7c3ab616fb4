"""Starting our helper processes, and making sure that no process outlives the one responsible for it."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from elastic_fsm.policy.model import Policy
from elastic_fsm.rpc.handshake import address_family
from elastic_fsm.rpc.shared_file import SharedFile

DUMP_SIGNAL = signal.SIGVTALRM
"""Makes a worker print its stacks and exit. It is fatal by default, leaves no core file, and is hardly ever used."""


def python_command(module: str) -> list[str]:
    """Runs the module's `main` from this very copy of the package, whatever the working directory holds."""
    start = f"import sys; sys.path.append(sys.argv.pop(1)); from {module} import main; main()"
    return [sys.executable, "-P", "-c", start, str(Path(__file__).parents[2])]


@contextlib.contextmanager
def preemption_signals_blocked(policy: Policy) -> Iterator[None]:
    """A scheduler signals every process of a job. The workers drain, and need their helpers alive for that.

    The signals are blocked and not ignored, so that a worker forked just then still gets its own.
    """
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.Signals[name] for name in policy.preemption.signals])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def has_accelerators() -> bool:
    """Whether this host has the device files of a GPU or a TPU, and JAX may use them."""
    is_there = any(any(Path("/dev").glob(pattern)) for pattern in ("nvidia[0-9]*", "kfd", "accel*", "vfio/[0-9]*"))
    return is_there and os.environ.get("JAX_PLATFORMS", "").lower() != "cpu"


def free_port(host: str) -> int:
    with socket.create_server((host, 0), family=address_family(host)) as server:
        return int(server.getsockname()[1])


def new_pipe() -> tuple[SharedFile, SharedFile]:
    """The end to read from, and the end to write to."""
    reader, writer = os.pipe()
    return SharedFile(reader), SharedFile(writer)


def kill_group(leader: int) -> None:
    """Each process that we start leads a process group, so that whatever it starts can be killed with it."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_and_reap(process: "subprocess.Popen[bytes]") -> None:
    """Kills its group. A thread waits for the exit, since that of a stuck process may never come."""
    if process.poll() is None:
        kill_group(process.pid)
        threading.Thread(target=process.wait, name="elastic-fsm reaper", daemon=True).start()


def kill_group_when_closed(leader: int, pipe: tuple[SharedFile, ...]) -> None:
    """Has Linux kill the process group as soon as either end of this pipe is closed for the last time.

    The group's leader keeps one end, and the process responsible for it the other. That leaves no orphan even if
    all our processes are killed at once, since none of them has to act.
    """
    if sys.platform == "linux":
        for end in pipe:
            fcntl.fcntl(end.fd, fcntl.F_SETOWN, -leader)
            fcntl.fcntl(end.fd, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end.fd, fcntl.F_SETFL, os.O_ASYNC)
