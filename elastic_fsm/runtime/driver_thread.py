"""The driver's own thread, so that deadlines and signals are met whatever the user's code is doing."""

import logging
import sys
import threading
from collections.abc import Callable

from elastic_fsm.machine import events
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime import endings
from elastic_fsm.runtime.command_loop import CommandLoop
from elastic_fsm.runtime.driver import Driver
from elastic_fsm.runtime.executor import GRACE_PERIOD_SECONDS, InProcessExecutor

logger = logging.getLogger("elastic_fsm")


class DriverThread:
    def __init__(self, policy: Policy, driver: Driver, executor: InProcessExecutor, command_loop: CommandLoop) -> None:
        self.error: BaseException | None = None  # what the call must raise
        self._policy, self._driver, self._executor, self._command_loop = policy, driver, executor, command_loop

    def start(self, started: events.Started, at_the_end: Callable[[], None] = lambda: None) -> None:
        arguments = (started, at_the_end)
        self._thread = threading.Thread(target=self._run, args=arguments, name="elastic-fsm driver", daemon=True)
        self._thread.start()

    def join(self) -> None:
        self._thread.join()

    def _run(self, started: events.Started, at_the_end: Callable[[], None]) -> None:
        driver, command_loop = self._driver, self._command_loop
        try:
            driver.run(self._executor, started)
            self.error = endings.ending_error(self._policy, driver.state, driver.verdict, driver.cause)
        except BaseException as error:  # a fault of our own must not leave the caller waiting for orders
            self.error = error
        self._executor.stop()
        at_the_end()
        command_loop.cancel(driver.state.budget.attempt)
        command_loop.interrupter.interrupt(command_loop.command)
        # At a prompt or in a notebook, Ctrl-C must not cost the interpreter.
        at_a_prompt = isinstance(self.error, KeyboardInterrupt) and hasattr(sys, "ps1")
        if not command_loop.stopped.wait(GRACE_PERIOD_SECONDS) and not at_a_prompt:
            code = endings.exit_code(self.error)
            logger.critical("the step cannot be interrupted, so the process exits %d", code)
            endings.exit_now(code)
