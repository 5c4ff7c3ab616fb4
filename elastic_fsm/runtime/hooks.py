"""Tells commands, functions and people of a run's incidents and of its ending."""

import contextlib
import functools
import inspect
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from elastic_fsm.policy.vocabulary import Outcome
from elastic_fsm.runtime import notifications
from elastic_fsm.runtime.background import BackgroundWriter
from elastic_fsm.runtime.driver import Driver
from elastic_fsm.runtime.hook_calls import HookCaller, ShellCommand
from elastic_fsm.runtime.hook_events import HookEvent, HookEvents
from elastic_fsm.runtime.hook_limit import HookLimit
from elastic_fsm.runtime.journal import Line

ENDING_SECONDS = 8.0
"""How long a run that has ended waits for its hooks."""

Hook = str | Callable[[Mapping[str, Any]], object]
"""A shell command, or a function."""


@dataclass(frozen=True)
class Hooks:
    on_event: tuple[Hook, ...] = ()
    notify: tuple[str, ...] = field(default=(), repr=False)  # Apprise's URLs, which hold secrets

    @classmethod
    def of(cls, on_event: Hook | Iterable[Hook], notify: str | Iterable[str]) -> "Hooks":
        """Takes one of each, or several. Raises `ValueError`, which shows no URL, if a URL cannot be used."""
        hooks = (on_event,) if isinstance(on_event, str) or callable(on_event) else tuple(on_event)
        for hook in hooks:
            if not (isinstance(hook, str) or callable(hook)) or inspect.iscoroutinefunction(hook):
                raise TypeError("on_event takes shell commands as text, and functions that are not async")
        urls = (notify,) if isinstance(notify, str) else tuple(notify)
        notifications.check_urls(urls)
        return cls(hooks, urls)


@contextlib.contextmanager
def calling_hooks(
    hooks: Hooks, driver: Driver, run_dir: Path | None
) -> Iterator[Callable[[BaseException | None], None]]:
    """Tells the hooks of the driver's incidents, and of one ending, for which the end of the block waits.

    Yields a function that takes the error with which the run will exit, for a block that does not raise it.
    """
    if not (hooks.on_event or hooks.notify):
        yield lambda error: None
        return
    dispatcher = _HookDispatcher(hooks, driver, run_dir)
    driver.observers.append(dispatcher.on_line)
    try:
        yield dispatcher.on_error
    except BaseException as error:
        dispatcher.on_error(error)
        raise
    finally:
        dispatcher.close()


class _HookDispatcher(BackgroundWriter):
    """Passes each event that the limit lets through to every hook.

    It is the writer of the limit's file. A process whose step is stuck exits without leaving any `with` block, and
    only flushes its writers first, so `flush` is where the ending is waited for.
    """

    def __init__(self, hooks: Hooks, driver: Driver, run_dir: Path | None) -> None:
        self._driver = driver
        self._run_dir = run_dir
        self._events = HookEvents(driver, run_dir)
        self._limit = HookLimit(run_dir, lambda write: self.submit(write, 0))
        self._commands: list[ShellCommand] = []
        self._callers: list[HookCaller] = []
        # A command may hold a secret too, so the log names each hook by its number.
        for number, hook in enumerate(hooks.on_event, 1):
            if isinstance(hook, str):
                self._commands.append(hook := ShellCommand(hook))
            self._callers.append(HookCaller(f"on-event hook {number}", hook))
        for number, url in enumerate(hooks.notify, 1):
            self._callers.append(HookCaller(f"notify URL {number}", functools.partial(notifications.send, url)))
        self._error: BaseException | None = None
        self._ending = threading.Lock()  # taken for good by whoever tells the ending
        self._wait_until: float | None = None
        super().__init__("the hooks' file")

    def on_line(self, line: Line) -> None:
        if self._ending.locked():
            return
        if incident := self._events.incident(line):
            self._tell(incident)
        state = self._driver.state
        # A completed run is told of last, since the rest of the script may still fail.
        if state.closed and state.ending and state.ending.outcome is not Outcome.COMPLETED:
            self._tell_ending()

    def on_error(self, error: BaseException | None) -> None:
        self._error = error

    def flush(self) -> bool:
        self._tell_ending()
        self._wait_until = self._wait_until or time.monotonic() + ENDING_SECONDS
        try:
            for caller in self._callers:
                caller.wait(self._wait_until)
        finally:
            for command in self._commands:
                command.stop()
        return super().flush()

    def _tell_ending(self) -> None:
        if self._ending.acquire(blocking=False):
            self._tell(self._events.ending(self._error))

    def _tell(self, event: HookEvent) -> None:
        now = self._driver.now()
        if admitted := self._limit.admit(event, now):
            for caller in self._callers:
                caller.submit(admitted | {"time": now, "run_dir": self._run_dir and str(self._run_dir)})
