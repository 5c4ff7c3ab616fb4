"""Runs asyncio tasks that nobody awaits, and sees that their exceptions are reported."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


def report_loop_errors(loop: asyncio.AbstractEventLoop, on_error: Callable[[BaseException], None]) -> None:
    """Passes on the errors of the loop's callbacks, which asyncio would only log."""
    loop.set_exception_handler(
        lambda _, context: on_error(context.get("exception") or RuntimeError(context["message"]))
    )


class BackgroundTasks:
    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._running: dict[asyncio.Task[Any], None] = {}  # in order, so that a simulation repeats exactly

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._running[task] = None
        task.add_done_callback(self._forget)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)
