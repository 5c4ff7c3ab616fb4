"""Lets both the supervisor and a script that knows nothing of us hear SIGTERM.

A process has one handler, and three parties want it: we, JAX's preemption service, and the script. We keep JAX's aside
until the script must stop. If the script sets its own, Python's wake-up socket still tells us of each signal.
"""

import contextlib
import ctypes
import os
import signal
from collections.abc import Callable, Iterator

from jax.experimental import multihost_utils

from elastic_fsm.runtime import signals

# The `signal` module can neither see a native handler, nor set one from another thread.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))


class SigtermRelay:
    def __init__(self, on_notice: Callable[[str], None]) -> None:
        """Make it just after `jax.distributed.initialize`, which sets JAX's handler."""
        self.was_signalled = False  # by anyone; it is certain only once `listening` is over
        self._on_notice = on_notice
        self._jax_handler = _get_handler(signal.SIGTERM)
        self._our_handler: object = None
        self._asks_jax = False
        self._script_has_heard = False
        self._is_passed_on = False

    @contextlib.contextmanager
    def listening(self, notice_signals: tuple[str, ...]) -> Iterator[None]:
        """The script runs inside this block."""
        ask = multihost_utils.reached_preemption_sync_point

        def note_and_ask(step_id: int) -> bool:
            self._asks_jax = True
            return ask(step_id)

        multihost_utils.reached_preemption_sync_point = note_and_ask
        with signals.report_signals((*notice_signals, "SIGTERM"), self._on_signal):
            self._our_handler = signal.getsignal(signal.SIGTERM)
            yield

    def pass_on(self) -> bool:
        """Sends the script SIGTERM. Returns whether anything in it listens. Any thread may call it."""
        self._is_passed_on = self.was_signalled = True
        has_own_handler = self._has_own_handler()
        if not has_own_handler:
            _set_handler(signal.SIGTERM, self._jax_handler)
        if not self._script_has_heard:  # many a handler takes a second signal to mean "exit without saving"
            os.kill(os.getpid(), signal.SIGTERM)
        return has_own_handler or self._asks_jax

    def _has_own_handler(self) -> bool:
        return signal.getsignal(signal.SIGTERM) not in (self._our_handler, signal.SIG_IGN)

    def _on_signal(self, name: str) -> None:
        if not self._is_passed_on:
            self.was_signalled = True
            self._script_has_heard |= name == "SIGTERM" and self._has_own_handler()
            self._on_notice(name)
