"""Finds the first cause among all that a crew reports when it breaks."""

import signal
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from elastic_fsm.policy.vocabulary import Trigger

_BUGS = (Trigger.FATAL, Trigger.OUT_OF_MEMORY)


class WorkerError(Exception):
    """Stands for what happened in another process, whose exception is never unpickled."""

    def __init__(self, message: str, traceback: str = "", rank: int | None = None, code: int | None = None) -> None:
        """`code` is what the script gave `sys.exit` before its run began."""
        super().__init__(message)
        self.code = code
        self.details = textwrap.indent(traceback, "" if rank is None else f"[rank {rank}] ")


@dataclass(frozen=True)
class Evidence:
    rank: int
    kind: Trigger
    message: str
    rule: str = ""
    traceback: str = ""
    wanted_code: int | None = None
    exit_code: int | None = None  # None if the worker is alive


def first_cause(evidence: Sequence[Evidence]) -> Evidence:
    """`evidence` is in the order of its arrival. A death explains its peers' errors, which may outrun it."""

    def suspicion(item: Evidence) -> int:
        if item.exit_code is None:
            return 2 if item.kind in _BUGS else 0
        return 1 if item.exit_code == -signal.SIGABRT else 2  # JAX aborts those who lose their coordinator

    return max(evidence, key=suspicion)


def casualties(evidence: Sequence[Evidence]) -> set[int]:
    """The ranks that were lost, as opposed to those that only died of it."""
    cause = first_cause(evidence)
    killed = {item.rank for item in evidence if item.exit_code == -signal.SIGKILL}
    return killed if cause.exit_code is None else killed | {cause.rank}
