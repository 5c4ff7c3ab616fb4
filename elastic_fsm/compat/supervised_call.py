"""A decorated function in a supervised worker. It is called once: the supervisor's machine decides on any retry."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from elastic_fsm.compat.call import asks_to_grow
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Outcome, Trigger
from elastic_fsm.rpc import process_messages as wire
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.sync_messages import HoldSteps, StepBound, SyncAt
from elastic_fsm.runtime import signals
from elastic_fsm.runtime.error_to_event import describe_fault
from elastic_fsm.runtime.errors import ElasticRuntimeError, Preempted
from elastic_fsm.runtime.own_loop_client import OwnLoopClient
from elastic_fsm.runtime.supervisor_client import SupervisorClient

logger = logging.getLogger("elastic_fsm")


class SupervisedCall:
    """The ranks agree on when to stop as in `runtime/step_sync.py`, with the calls of `should_stop` for steps."""

    current: ClassVar["SupervisedCall | None"] = None

    def __init__(self, client: SupervisorClient) -> None:
        self._client = client
        self._own_loop = OwnLoopClient(client, self._on_message)
        self._agreement = threading.Condition()
        self._questions = 0  # the calls of `should_stop` so far
        self._stop_at: float | None = NEVER  # the first call that returns True; None while the ranks agree on it
        self._told_to_stop = False

    @classmethod
    def run(cls, client: SupervisorClient, function: Callable[[], Any], before: Callable[[], Any] | None = None) -> Any:
        """Returns the function's result once the run is complete. Raises as `run_with_policy` does."""

        def attempt() -> Any:
            if before:
                before()
            return function()

        if client.has_joined:
            if client.has_ended and client.rank == 0:
                logger.warning("a script has one supervised run, which is over; this call will not be retried")
            return attempt()
        cls.current = cls(client)
        try:
            return cls.current._supervise(attempt)
        finally:
            cls.current = None

    def report_progress(self, step: int) -> None:
        self._client.report(wire.OwnCheckpointSaved(step))

    def should_stop(self) -> bool:
        if not self._questions and self._client.rank == 0:
            self._client.report(wire.StopsWhenTold())
        with self._agreement:
            while self._stop_at is None:
                self._agreement.wait()
            self._questions += 1
            self._told_to_stop = self._questions >= self._stop_at
        return self._told_to_stop

    def _supervise(self, function: Callable[[], Any]) -> Any:
        client, policy, result = self._client, self._client.policy, None
        # The script may have replaced the handlers that the worker started with.
        with signals.report_signals(policy.preemption.signals, client.on_signal):
            self._own_loop.join()
            try:
                result = function()
            except BaseException as error:
                self._report_error(error)
            else:
                client.report(wire.OwnLoopEnded(self._told_to_stop))
            outcome = self._own_loop.wait_for_outcome()
        if outcome is Outcome.PREEMPTED:
            raise Preempted(policy.exit_codes.preempted)
        if outcome is not Outcome.COMPLETED:
            raise client.cause or ElasticRuntimeError("the run has stopped; the supervisor's log says why")
        return result

    def _report_error(self, error: BaseException) -> None:
        client = self._client
        fault = describe_fault(client.policy, error, client.attempt.number)
        if not asks_to_grow(error):
            client.report_error(fault, error)
        elif self._told_to_stop:
            client.report(wire.OwnLoopEnded(was_told_to_stop=True))
        else:
            client.report_error(replace(fault, kind=Trigger.TRANSIENT, rule="scale-up"), error)

    def _on_message(self, message: Message) -> None:
        with self._agreement:
            if isinstance(message, HoldSteps):
                self._stop_at = None
                self._client.channel.send(StepBound(self._questions + 1))
            elif isinstance(message, SyncAt):
                self._stop_at = message.step
                self._agreement.notify_all()


def attempt_devices(client: SupervisorClient, devices: Sequence[Any]) -> dict[int, list[Any]]:
    """Groups the devices by the job's slices. A slice that this attempt does not use has none."""
    attempt = client.attempt
    groups: dict[int, list[Any]] = {index: [] for index in range(attempt.total_slices)}
    for device in devices:
        if device.platform == "tpu":  # its process index need not be the rank
            groups[attempt.slices[getattr(device, "slice_index", 0)]].append(device)
        else:
            groups[attempt.slice_of(device.process_index)].append(device)
    return groups
