"""Calls a hook on threads of its own, so that it holds up neither the run nor another hook."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any

from elastic_fsm.runtime.background import in_background

NOTIFY_VARIABLE = "ELASTIC_FSM_NOTIFY"
LIMIT_SECONDS = 30
"""How long a command or a notification may take."""
ORDER_SECONDS = 2.0
"""How long a call waits for the hook's earlier calls. After that it begins anyway, or an ending might never be told."""

logger = logging.getLogger("elastic_fsm")


class HookFailed(Exception):
    """Its message is fit for the log: it shows no command and no URL."""


class HookCaller:
    def __init__(self, name: str, hook: Callable[[Mapping[str, Any]], object]) -> None:
        """`name` is for the log."""
        self._name = name
        self._hook = hook
        self._calls: list[futures.Future[None]] = []

    def submit(self, event: Mapping[str, Any]) -> None:
        earlier = [call for call in self._calls if not call.done()]
        try:
            self._calls = [*earlier, in_background(lambda: self._call(event, earlier))]
        except RuntimeError as error:  # no thread can be started
            logger.warning("%s was not told of `%s`: %s", self._name, event["event"], error)

    def wait(self, deadline: float) -> None:
        """Waits for the calls so far, until `time.monotonic` reaches the deadline."""
        if futures.wait(self._calls, max(0.0, deadline - time.monotonic())).not_done:
            logger.warning("%s has not finished, and the run waits no longer for it", self._name)

    def _call(self, event: Mapping[str, Any], earlier: list[futures.Future[None]]) -> None:
        futures.wait(earlier, ORDER_SECONDS)
        try:
            self._hook(event)
        except BaseException as error:
            is_explained = isinstance(error, HookFailed)
            logger.warning("%s failed on `%s`: %s", self._name, event["event"], error, exc_info=not is_explained)


class ShellCommand:
    """Gives the command each event on standard input, so that no text of an error ever reaches the shell."""

    def __init__(self, command: str, limit: float = LIMIT_SECONDS) -> None:
        self._command = command
        self._limit = limit
        self._running: set[subprocess.Popen[bytes]] = set()
        self._is_stopped = False

    def __call__(self, event: Mapping[str, Any]) -> None:
        # In a session of its own, Ctrl-C does not reach it, and it can be killed with all its children.
        with subprocess.Popen(
            self._command, shell=True, stdin=subprocess.PIPE, env=hook_environment(), start_new_session=True
        ) as process:
            self._running.add(process)
            try:
                if self._is_stopped:
                    _kill(process)
                process.communicate(f"{json.dumps(event)}\n".encode(), self._limit)
            except subprocess.TimeoutExpired:
                _kill(process)
                raise HookFailed(f"it was killed after {self._limit:g}s") from None
            finally:
                self._running.discard(process)
        if process.returncode and not self._is_stopped:
            raise HookFailed(f"it exited with code {process.returncode}")

    def stop(self) -> None:
        """Kills the calls that still run, since nothing would once this process has gone."""
        self._is_stopped = True
        for process in self._running.copy():
            _kill(process)


def hook_environment() -> dict[str, str]:
    return {name: text for name, text in os.environ.items() if name != NOTIFY_VARIABLE}


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
