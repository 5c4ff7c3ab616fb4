"""What both sides must know: how processes are started, show that they are alive, and are ended."""

import contextlib
import os
import signal
import socket
import sys
from pathlib import Path

from elastic_fsm.policy.model import Policy

DUMP_SIGNAL = signal.SIGVTALRM  # fatal by default, without a core file, and hardly ever used
_BEATS_A_SECOND = 400  # of all workers together
_LONG_SILENCE = 5.0


def python_command(module: str) -> list[str]:
    """Runs the module's `main` from this very copy of the package, whatever the working folder holds."""
    start = f"import sys; sys.path.append(sys.argv.pop(1)); from {module} import main; main()"
    return [sys.executable, "-P", "-c", start, str(Path(__file__).parents[2])]


def family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def free_port(host: str) -> int:
    with socket.create_server((host, 0), family=family(host)) as server:
        return int(server.getsockname()[1])


def heartbeat_seconds(policy: Policy, workers: int) -> float:
    """Rarer in a large job, whose supervisor would else do little but listen."""
    return min(max(0.25, workers / _BEATS_A_SECOND), policy.timeouts.step / 10)


def silence_seconds(policy: Policy, workers: int, limit: float) -> float:
    """Once a time limit has passed, a worker that was not heard from for this long is taken to be frozen."""
    return max(4 * heartbeat_seconds(policy, workers), min(_LONG_SILENCE, limit / 2))


def end_group(pid: int) -> None:
    """Each child leads a process group, so that what it starts ends with it."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by {signal.Signals(-code).name if -code in set(signal.Signals) else f'signal {-code}'}"
