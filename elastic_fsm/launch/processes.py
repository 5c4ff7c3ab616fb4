"""What both sides must know: how processes show that they are alive, and how they are ended."""

import contextlib
import os
import signal

from elastic_fsm.policy.model import Policy

DUMP_SIGNAL = signal.SIGVTALRM  # fatal by default, without a core file, and hardly ever used


def heartbeat_seconds(policy: Policy) -> float:
    return min(0.25, policy.timeouts.step / 10)


def end_group(pid: int) -> None:
    """Each child leads a process group, so that what it starts ends with it."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by {signal.Signals(-code).name if -code in set(signal.Signals) else f'signal {-code}'}"
