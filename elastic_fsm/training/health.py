"""Answers the machine's polls."""

import logging
import threading
from collections.abc import Callable, Collection

from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Poll
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.runtime.driver import Postbox
from elastic_fsm.runtime.faults import describe_fault

logger = logging.getLogger("elastic_fsm")


class Health:
    def __init__(self, policy: Policy, probe: Callable[[Collection[int]], frozenset[int]], inbox: Postbox) -> None:
        self._policy = policy
        self._probe = probe
        self._inbox = inbox
        self._has_worked = False
        self._failing = False

    def answer(self, poll: Poll) -> None:
        """Does not block."""
        threading.Thread(target=self._answer, args=(poll,), name="elastic-fsm poll", daemon=True).start()

    def ask(self, busy: Collection[int] = ()) -> frozenset[int] | None:
        """The healthy slices, or None if the probe gave no answer."""
        try:
            healthy = self._probe(busy)
        except Exception as error:
            self._report(error)
            return None
        self._has_worked, self._failing = True, False
        return healthy

    def _answer(self, poll: Poll) -> None:
        self._inbox.post(events.Polled(poll.attempt, poll.phase, self.ask(poll.busy)))

    def _report(self, error: Exception) -> None:
        fault = describe_fault(self._policy, error, attempt=None)
        # A probe that has never worked has a bug. One that stops working says nothing about the slices.
        if fault.kind is Trigger.FATAL and not self._has_worked:
            self._inbox.post(fault, error)
        elif not self._failing:
            logger.warning("the probe failed (%s); health is unknown until it answers again", fault.message)
        self._failing = True
