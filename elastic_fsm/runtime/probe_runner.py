"""Runs the health probe for the state machine's polls."""

import logging
import threading
from collections.abc import Callable, Collection

from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Poll
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import State, Trigger
from elastic_fsm.runtime.error_to_event import describe_fault
from elastic_fsm.runtime.event_queue import EventSink

logger = logging.getLogger("elastic_fsm")


class ProbeRunner:
    """Calls the probe, and turns its answers and its errors into events.

    The probe is given the slices that are busy training, and returns the ids of the healthy slices.
    """

    def __init__(
        self, policy: Policy, probe: Callable[[Collection[int]], frozenset[int]], event_queue: EventSink
    ) -> None:
        self._policy = policy
        self._probe = probe
        self._event_queue = event_queue
        self._has_worked = False
        self._error: Exception | None = None

    def start_poll(self, poll: Poll) -> None:
        """Runs the probe on a new thread, which posts a `Polled` event. Returns at once."""
        threading.Thread(target=self._poll, args=(poll,), name="elastic-fsm poll", daemon=True).start()

    def probe_now(self, busy: Collection[int] = ()) -> frozenset[int] | None:
        """Runs the probe on this thread. Returns the healthy slices, or None if the probe failed."""
        try:
            healthy = self._probe(busy)
        except Exception as error:
            self._report(error)
            return None
        self._has_worked, self._error = True, None
        return healthy

    def _poll(self, poll: Poll) -> None:
        healthy = self.probe_now(poll.busy)
        # If the wait for slices times out, the user must see the probe's error as the cause.
        cause = self._error if healthy is None and poll.phase is State.WAITING_FOR_SLICES else None
        self._event_queue.post(events.Polled(poll.attempt, poll.phase, healthy), cause)

    def _report(self, error: Exception) -> None:
        """Posts a fault if the probe has a bug. Otherwise warns, once for each streak of failures."""
        fault = describe_fault(self._policy, error, attempt=None)
        # A probe that has never worked has a bug, which must end the run.
        # One that worked before is only unavailable, and that says nothing about the slices.
        if fault.kind is Trigger.FATAL and not self._has_worked:
            self._event_queue.post(fault, error)
        elif self._error is None:
            logger.warning("the probe failed (%s); the slices' health is unknown until it works again", fault.message)
        self._error = error
