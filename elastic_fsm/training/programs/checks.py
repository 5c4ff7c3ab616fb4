"""Traces kept programs behind the steps, and knows when every rank has found them right."""

import functools
import threading
from collections.abc import Callable

from elastic_fsm.machine.timing import INTERRUPTIBLE_WAIT_SECONDS
from elastic_fsm.rpc import program_messages as wire
from elastic_fsm.rpc.codec import Message
from elastic_fsm.runtime.background import in_background
from elastic_fsm.runtime.error_to_event import summarize

HEAD_START_SECONDS = 30.0
"""A trace would slow the first step down, so it waits for that step, but no longer: a stale program may never end."""

_Check = Callable[[], str | None]
"""Says why the program cannot be trusted, if so."""


class ProgramChecks:
    """While `are_pending`, nothing that the steps have computed may be logged or saved."""

    def __init__(self, send: Callable[[Message], None] = lambda message: None) -> None:
        self.are_pending = False
        self.is_open = False  # this worker may still begin to run a program unchecked
        self._send = send
        self._lock = threading.Lock()
        self._unfinished = 0
        self._after_step: list[Callable[[], None]] = []
        self._has_stepped = False
        self._may_trace = threading.Event()
        self._confirmed = threading.Event()

    def open(self) -> None:
        self.are_pending = True
        self.is_open = True

    def add(self, key: str, *, behind_steps: _Check, after_step: _Check) -> bool:
        """Runs one check on a thread of its own, and one when this step has ended. If it is too late, returns False."""
        with self._lock:
            if not self.is_open:
                return False
            self._unfinished += 2
        self._send(wire.RunningUnchecked(key))
        self.call_after_step(functools.partial(self._check, after_step))
        in_background(functools.partial(self._check_behind_steps, behind_steps))
        return True

    def call_after_step(self, work: Callable[[], None]) -> None:
        self._after_step.append(work)

    def after_steps(self) -> None:
        """Call it on the thread that runs the steps, after each burst of them."""
        while self._after_step:
            self._after_step.pop(0)()
        if not self._has_stepped:
            self._has_stepped = True
            self.trace_now()
            self._report_if_done()

    def trace_now(self) -> None:
        self._may_trace.set()

    def on_confirmed(self) -> None:
        self.are_pending = False
        self._confirmed.set()

    def wait(self) -> None:
        """If a check fails, the supervisor ends the attempt, and this never returns."""
        self.after_steps()  # there may be none
        while self.are_pending:
            self._confirmed.wait(INTERRUPTIBLE_WAIT_SECONDS)

    def _check_behind_steps(self, find_difference: _Check) -> None:
        self._may_trace.wait(HEAD_START_SECONDS)
        self._check(find_difference)

    def _check(self, find_difference: _Check) -> None:
        try:
            difference = find_difference()
        except BaseException as error:  # the next attempt raises it where `jax.jit` would
            difference = f"its trace has raised {summarize(error)}"
        if difference:
            self._send(wire.ProgramDiffers(difference))
            return
        with self._lock:
            self._unfinished -= 1
        self._report_if_done()

    def _report_if_done(self) -> None:
        with self._lock:
            if not self.is_open or self._unfinished or not self._has_stepped:
                return
            self.is_open = False
        self._send(wire.ProgramsAgree())
