"""How each outcome reaches the caller, or the scheduler."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from elastic_fsm.machine.observation import CTRL_C
from elastic_fsm.machine.state import MachineState
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import Outcome, Trigger
from elastic_fsm.runtime.errors import ElasticRuntimeError, Preempted

_EXIT_SECONDS = 0.5
_SHOW_CURSOR = b"\x1b[?25h"  # the progress bar hides it


def ending_error(
    policy: Policy, state: MachineState, verdict: str, cause: BaseException | None
) -> BaseException | None:
    """What the call raises; None if the work is complete."""
    assert state.ending
    match state.ending.outcome:
        case Outcome.PREEMPTED:
            return KeyboardInterrupt() if state.signal == CTRL_C else Preempted(policy.exit_codes.preempted)
        case Outcome.RESTART:
            return SystemExit(policy.exit_codes.restart)
        case Outcome.COMPLETED if state.finished:
            return None
        case Outcome.COMPLETED:
            verdict += f", says {state.ending.row}, but steps remain"
    if cause and state.ending.trigger in (Trigger.FATAL, Trigger.OUT_OF_MEMORY):
        return cause
    error = ElasticRuntimeError(verdict)
    error.__cause__ = cause
    return error


def warn_of_unsaved_steps(reached: int, on_disk: int) -> None:
    if reached > on_disk:
        message = "the run ends at step %d, with %d steps on disk; the next call repeats the other %d"
        logging.getLogger("elastic_fsm").warning(message, reached, on_disk, reached - on_disk)


def exit_code(error: BaseException | None) -> int:
    if error is None:
        return 0
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    return error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1


def exit_despite(is_stuck: Callable[[], bool], code: int) -> None:
    """Python waits at exit for a thread pool's threads, even those stuck in storage. This ends that wait."""

    def leave_soon() -> None:
        if is_stuck():
            exiting.set()

    def leave() -> None:
        exiting.wait()
        time.sleep(_EXIT_SECONDS)
        exit_now(code)

    exiting = threading.Event()
    threading.Thread(target=leave, name="elastic-fsm exit", daemon=True).start()
    threading._register_atexit(leave_soon)  # type: ignore[attr-defined]  # `atexit` runs only after that wait


def exit_now(code: int) -> NoReturn:
    """Ends the process from any thread, whatever the others are doing."""
    if sys.__stderr__ and sys.__stderr__.isatty():
        os.write(2, _SHOW_CURSOR)
    for stream in (*logging.getLogger().handlers, sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(code)
