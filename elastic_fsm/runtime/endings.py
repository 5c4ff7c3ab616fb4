"""Turns a run's outcome into an exception for the caller, or an exit code for the scheduler."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import NoReturn

from elastic_fsm.machine.control import STOP
from elastic_fsm.machine.observation import CTRL_C
from elastic_fsm.machine.state import MachineState
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import Outcome, Trigger
from elastic_fsm.runtime import background
from elastic_fsm.runtime.errors import ElasticRuntimeError, Preempted, Stopped

_EXIT_SECONDS = 0.5
_SHOW_CURSOR = b"\x1b[?25h"  # the progress bar hides it


def ending_error(
    policy: Policy, state: MachineState, verdict: str, cause: BaseException | None
) -> BaseException | None:
    """Returns the exception that an ended run must raise, or None if its work is complete.

    `verdict` says in words why the run ended. `cause` is the last error, if no progress followed it. The user's own
    bug and an out-of-memory error are returned unchanged, so that they keep their tracebacks.
    """
    assert state.ending
    match state.ending.outcome:
        case Outcome.PREEMPTED if state.signal == STOP:
            return Stopped(exit_code(KeyboardInterrupt()))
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
    """Logs a warning if the run ends past its newest checkpoint."""
    if reached > on_disk:
        message = "the run ends at step %d, with %d steps on disk; the next launch will repeat the %d unsaved steps"
        logging.getLogger("elastic_fsm").warning(message, reached, on_disk, reached - on_disk)


def exit_code(error: BaseException | None) -> int:
    """Returns the code with which Python would exit if `error` were not caught."""
    if error is None:
        return 0
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    return error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1


def exit_despite(is_stuck: Callable[[], bool], code: int) -> None:
    """Makes sure that the process can exit, although some of its threads may never return.

    At exit Python joins the threads of every thread pool, even one that is blocked on storage. If `is_stuck()` is
    true at that time, the process is ended with `code` shortly afterwards.
    """

    def on_interpreter_exit() -> None:
        if is_stuck():
            exiting.set()

    def force_exit() -> None:
        exiting.wait()
        time.sleep(_EXIT_SECONDS)
        exit_now(code)

    exiting = threading.Event()
    threading.Thread(target=force_exit, name="elastic-fsm exit", daemon=True).start()
    threading._register_atexit(on_interpreter_exit)  # type: ignore[attr-defined]  # plain `atexit` runs too late


def exit_now(code: int) -> NoReturn:
    """Flushes the logs and ends the process at once, from any thread. No `finally` or `atexit` code runs."""
    background.flush_all()
    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread while it exits
        wait([background.in_background(_flush_streams)], _EXIT_SECONDS)  # a stream that nobody reads would block
    os._exit(code)


def _flush_streams() -> None:
    if sys.__stderr__ and sys.__stderr__.isatty():
        os.write(2, _SHOW_CURSOR)
    for stream in (*logging.getLogger().handlers, sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
