"""Turns the way in which one process ends into the exit code that the whole job should have.

A bug ends one process with 1 and its peers with 42, and a scheduler acts on the first code or the highest. Only a
parent sees every ending, so the script runs in a child. The keeper never starts it twice.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from typing import NoReturn

from elastic_fsm.export.restarts import loss_codes
from elastic_fsm.policy.model import Policy
from elastic_fsm.task.arguments import Task
from elastic_fsm.task.ledger import Ledger

PATIENCE_SECONDS = 10.0
"""For the other tasks' endings. A failure that is recorded later still stops the next start."""

_SPENT = "too many starts in a row have ended before the run began; see their output"


def fork_and_keep(task: Task, ledger: Ledger) -> None:
    """Returns only in the child."""
    if ledger.has_failed():  # the journal alone would take this for a new call, with fresh retries
        _fail(ledger, "this job has already failed; submit it again to go on")
    if ledger.is_spent(task.restarts):
        _fail(ledger, _SPENT)
    try:
        ledger.record_start()
    except OSError as error:
        _fail(ledger, f"cannot use {task.run_dir} as the run folder: {error}")
    warnings = {signal.Signals[name] for name in task.policy.preemption.signals}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, warnings)
    lifeline, held_by_keeper = os.pipe()
    if child := os.fork():
        _conclude(task, ledger, _exit_code(task.policy, _wait(child, warnings)))
    os.close(held_by_keeper)
    threading.Thread(target=_end_with_keeper, args=(lifeline,), name="elastic-fsm lifeline", daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _end_with_keeper(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGKILL)


def _wait(child: int, warnings: set[signal.Signals]) -> int:
    def pass_on(number: int, frame: object) -> None:  # Kubernetes signals only a container's first process
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, number)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the child gets its own, and would take a second as "do not save"
    for number in warnings:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, warnings)
    while (ended := os.wait())[0] != child:  # a container's first process also inherits the orphans
        pass
    signal.pthread_sigmask(signal.SIG_BLOCK, warnings)
    return os.waitstatus_to_exitcode(ended[1])


def _exit_code(policy: Policy, status: int) -> int:
    if status >= 0:  # the script's own `sys.exit(-1)` must not pass for a death
        return 1 if status in loss_codes(policy) and status != policy.exit_codes.restart else status
    if any(signal.Signals[name] == -status for name in policy.preemption.signals):
        return policy.exit_codes.preempted  # warned before the run began, with nothing to save
    code = 128 - status
    return code if code in loss_codes(policy) or status == -signal.SIGINT else policy.exit_codes.restart


def _conclude(task: Task, ledger: Ledger, code: int) -> NoReturn:
    restartable = code in (task.policy.exit_codes.preempted, *loss_codes(task.policy))
    if code and not restartable:
        ledger.record_failure()
    ledger.record_exit(code)
    if restartable:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (ledger.all_have_exited() or ledger.has_failed()) and time.monotonic() < deadline:
            time.sleep(0.1)
        if ledger.has_failed():
            _fail(ledger, "the job has failed, so it is not restarted")
        if ledger.is_spent(task.restarts + 1):
            _fail(ledger, _SPENT)
    sys.exit(code)


def _fail(ledger: Ledger, reason: str) -> NoReturn:
    ledger.record_failure()
    sys.exit(f"elastic-fsm: {reason}")
