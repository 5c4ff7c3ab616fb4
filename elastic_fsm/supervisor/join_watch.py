"""Tells the user of a script that never puts itself under the supervisor what to do."""

import asyncio
import logging
from collections.abc import Callable

from elastic_fsm.machine.blame import Diagnosis
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.rpc import process_messages as wire
from elastic_fsm.runtime.supervisor_client import HOW_TO_JOIN
from elastic_fsm.supervisor.failure_detector import FailureDetector
from elastic_fsm.supervisor.state import SupervisorState
from elastic_fsm.supervisor.worker_group import WorkerGroup, WorkerHandle

_HEAD_START_SECONDS = 1.0  # on the machine's own timeout, which would retry

logger = logging.getLogger("elastic_fsm")


class JoinWatch:
    def __init__(
        self,
        state: SupervisorState,
        group: WorkerGroup,
        detector: FailureDetector,
        on_diagnosis: Callable[[Diagnosis, None], None],
    ) -> None:
        self._state = state
        self._group = group
        self._detector = detector
        self._on_diagnosis = on_diagnosis
        self._are_all_in_script = False
        self._timer: asyncio.TimerHandle | None = None
        has_ever_joined = state.saves_itself is not None or state.has_stepped
        if not has_ever_joined and (limit := state.policy.timeouts.resume) != NEVER:
            delay = limit - min(_HEAD_START_SECONDS, limit / 10)
            self._timer = asyncio.get_running_loop().call_later(delay, self._on_time_limit)

    def on_message(self, worker: WorkerHandle, message: wire.ScriptStarted | wire.PackageUnused) -> None:
        if isinstance(message, wire.ScriptStarted):
            self._are_all_in_script = bool(self._group.collect(worker, message))
        elif self._state.saves_itself is None and not self._state.has_warned_of_script:
            self._state.has_warned_of_script = True
            logger.warning("the script has not imported elastic_fsm so far, and is not protected: %s", HOW_TO_JOIN)

    def on_joined(self, joined: wire.Joined) -> None:
        self.end()
        if self._state.saves_itself is None and not joined.saves_itself and self._state.job.progress_timeout != NEVER:
            logger.warning("ignoring --progress-timeout, since this script's steps are timed by timeouts.step")

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _on_time_limit(self) -> None:
        """A worker that has frozen, or has not reached the script, says nothing of the script. That is retried."""
        limit, description = self._detector.policy_limit("resume")
        if self._are_all_in_script and not any(status.is_silent for status in self._detector.statuses(limit)):
            first = self._group.workers[0]
            message = (
                f"the script has not begun its run in time ({description}), and {first} is at {first.location}; "
                f"raise that limit if it only starts slowly; otherwise, {HOW_TO_JOIN}"
            )
            self._on_diagnosis(Diagnosis(Trigger.FATAL, message), None)
