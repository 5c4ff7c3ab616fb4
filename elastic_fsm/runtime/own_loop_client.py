"""The worker's side of an attempt whose script has its own loop and checkpoints. See `supervisor/own_loop.py`."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from elastic_fsm.policy.vocabulary import Outcome
from elastic_fsm.rpc import process_messages as wire
from elastic_fsm.rpc.codec import Message
from elastic_fsm.runtime.supervisor_client import SupervisorClient


class OwnLoopClient:
    def __init__(self, client: SupervisorClient, on_message: Callable[[Message], None]) -> None:
        """`on_message` hears the messages that ask the script to stop, on a thread that must never be kept busy."""
        self._client = client
        self._on_message = on_message
        self._may_begin = threading.Event()
        self._outcome: Future[Outcome | None] = Future()

    def join(self, found_step: int | None = None) -> None:
        """Returns once every rank has joined, and the machine has said to run."""
        client = self._client
        client.has_joined = True
        threading.Thread(target=self._listen, name="elastic-fsm control", daemon=True).start()
        # The process index only orders the parts of a state, and asking for it would start JAX's backend.
        client.report(
            wire.Joined(client.rank, has_probe=False, num_steps=None, saves_itself=True, found_step=found_step)
        )
        self._may_begin.wait()
        if self._outcome.done():
            client.wait_to_be_killed()

    def wait_for_outcome(self) -> Outcome:
        """Does not return if the run goes on in new workers."""
        outcome = self._outcome.result()
        self._client.has_ended = True
        self._client.has_completed = outcome is Outcome.COMPLETED
        return outcome or self._client.wait_to_be_killed()

    def _listen(self) -> None:
        for message in self._client.channel:
            match message:
                case wire.StartStepping():
                    self._may_begin.set()
                case wire.ListImports():
                    self._client.report(wire.ImportsListed(self._client.list_imports()))
                case wire.EndAttempt() if not self._outcome.done():
                    self._outcome.set_result(message.outcome)
                    self._may_begin.set()
                case _:
                    self._on_message(message)
