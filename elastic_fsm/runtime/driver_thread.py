"""Runs the driver on a thread of its own, so that timeouts and signals work whatever the user's code is doing."""

import logging
import sys
import threading
from collections.abc import Callable

from elastic_fsm.machine import events, timing
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime import endings
from elastic_fsm.runtime.command_loop import CommandLoop
from elastic_fsm.runtime.driver import Driver
from elastic_fsm.runtime.event_queue import EventQueue
from elastic_fsm.runtime.in_process_executor import InProcessExecutor

logger = logging.getLogger("elastic_fsm")


class DriverThread:
    """Runs the driver until the run ends, and then makes sure that the training thread stops.

    If that thread is stuck in native code and cannot be interrupted, the whole process exits.
    """

    def __init__(
        self,
        policy: Policy,
        driver: Driver,
        event_queue: EventQueue,
        executor: InProcessExecutor,
        command_loop: CommandLoop,
    ) -> None:
        self.error: BaseException | None = None  # what the run must raise; None if it completed
        self._policy = policy
        self._driver = driver
        self._event_queue = event_queue
        self._executor = executor
        self._command_loop = command_loop

    def start(self, started: events.Started, at_the_end: Callable[[], None] = lambda: None) -> None:
        """Starts the run with the event `started`. `at_the_end` is called on this thread once the run has closed."""
        arguments = (started, at_the_end)
        self._thread = threading.Thread(target=self._run, args=arguments, name="elastic-fsm driver", daemon=True)
        self._thread.start()

    def join(self) -> None:
        self._thread.join()

    def _run(self, started: events.Started, at_the_end: Callable[[], None]) -> None:
        driver, command_loop = self._driver, self._command_loop
        try:
            self._event_queue.feed(driver, self._executor, started)
            self.error = endings.ending_error(self._policy, driver.state, driver.verdict, driver.cause)
        except BaseException as error:  # a bug in the driver must not leave the caller waiting for commands
            self.error = error
        self._executor.stop()
        at_the_end()
        command_loop.cancel(driver.state.budget.attempt)
        command_loop.interrupter.interrupt(command_loop.command)
        # At a prompt or in a notebook, Ctrl-C must not kill the interpreter, even if the step is stuck.
        at_a_prompt = isinstance(self.error, KeyboardInterrupt) and hasattr(sys, "ps1")
        if not command_loop.stopped.wait(timing.STEP_GRACE_SECONDS) and not at_a_prompt:
            code = endings.exit_code(self.error)
            logger.critical("the run has ended, but the step cannot be interrupted; exiting with code %d", code)
            endings.exit_now(code)
