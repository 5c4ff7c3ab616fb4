"""Traces kept programs behind the steps, and knows when every rank has found them right."""

import functools
import threading
from collections.abc import Callable

from elastic_fsm.machine.timing import INTERRUPTIBLE_WAIT_SECONDS
from elastic_fsm.rpc import program_messages as wire
from elastic_fsm.rpc.codec import Message
from elastic_fsm.runtime.background import in_background
from elastic_fsm.runtime.error_to_event import summarize

HEAD_START_SECONDS = 1.0
"""A trace would slow the first step down, so it waits for that step, but no longer: a stale program may never end."""


class ProgramChecks:
    """While `are_pending`, nothing that the steps have computed may be logged or saved."""

    def __init__(self, send: Callable[[Message], None] = lambda message: None) -> None:
        self.are_pending = False
        self.is_open = False  # this worker may still begin to run a program unchecked
        self._send = send
        self._lock = threading.Lock()
        self._unfinished = 0
        self._has_stepped = threading.Event()
        self._confirmed = threading.Event()

    def open(self) -> None:
        self.are_pending = True
        self.is_open = True

    def add(self, find_difference: Callable[[], str | None]) -> bool:
        """Runs the check on a thread of its own. If it is too late for that, returns False."""
        with self._lock:
            if not self.is_open:
                return False
            self._unfinished += 1
        self._send(wire.RunningUnchecked())
        in_background(functools.partial(self._check, find_difference))
        return True

    def on_first_step(self) -> None:
        self._has_stepped.set()
        self._report_if_done()

    def on_confirmed(self) -> None:
        self.are_pending = False
        self._confirmed.set()

    def wait(self) -> None:
        """If a check fails, the supervisor ends the attempt, and this never returns."""
        self.on_first_step()  # there may be none
        while self.are_pending:
            self._confirmed.wait(INTERRUPTIBLE_WAIT_SECONDS)

    def _check(self, find_difference: Callable[[], str | None]) -> None:
        self._has_stepped.wait(HEAD_START_SECONDS)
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
            if not self.is_open or self._unfinished or not self._has_stepped.is_set():
                return
            self.is_open = False
        self._send(wire.ProgramsAgree())
