"""Runs the healer on threads. Each call to the backend gets a thread of its own, so a stuck one delays no other."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, Protocol

from elastic_fsm.machine import healing
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.machine.healing import HealerState, HealStage, ObservedHealth
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import format_duration
from elastic_fsm.runtime.error_to_event import summarize
from elastic_fsm.runtime.healing_log import log_changes

MAX_STUCK_POLLS = 64
"""A poll that never returns keeps its thread. With this many stuck, no more are started."""

logger = logging.getLogger("elastic_fsm")


class SliceBackend(Protocol):
    """The system whose slices are healed. Each method may block or raise."""

    def health(self) -> Mapping[Any, ObservedHealth]:
        """The health of every slice, by name."""

    def suspend(self, name: Any, /) -> None: ...
    def resume(self, name: Any, /) -> None: ...


class Healer:
    """Feeds polls, answers and the time to `machine.healing.step`, and carries out its actions.

    Args:
        policy: Its `healing` section decides, and its `slices` section times the polls.
        backend: Is polled, and is told to suspend and resume.
        noun: What the log calls a slice.
        found_suspended: The slices that an earlier healer left suspended. They are resumed at once.
        record_suspended: Is told which slices may be suspended, before the call that suspends one.
        read_exemptions: Gives the slices to leave alone. It is asked at the start, and after each poll.
    """

    def __init__(
        self,
        policy: Policy,
        backend: SliceBackend,
        *,
        noun: str,
        found_suspended: Collection[Hashable] = (),
        record_suspended: Callable[[Collection[Any]], None] = lambda names: None,
        read_exemptions: Callable[[], frozenset[Hashable]] = frozenset,
    ) -> None:
        self._policy = policy
        self._backend = backend
        self._noun = noun
        self._found_suspended = frozenset(found_suspended)
        self._record_suspended = record_suspended
        self._read_exemptions = read_exemptions
        self._thread = threading.Thread(target=self._run_timers, name="elastic-fsm healer", daemon=True)

        self._changed = threading.Condition()  # guards everything below
        self._state = HealerState(externally_managed=True)
        self._stopped = False
        self._last_poll_failed: bool | None = None  # None until the first poll has ended
        self._poll_started: float | None = None  # None while no poll is awaited
        self._next_poll = 0.0
        self._poll_threads = 0

    def __enter__(self) -> "Healer":
        self._step(healing.ExemptionsRead(self._read_exemptions()))
        self._step(healing.FoundSuspended(self._found_suspended))
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def stop(self) -> frozenset[Any]:
        """Resumes the slices that it has suspended, for up to `timeouts.drain`. Returns those that it could not."""
        with self._changed:
            if not self._stopped:
                self._step(healing.HealerStopping())
                timeout = min(self._policy.timeouts.drain, threading.TIMEOUT_MAX)
                self._changed.wait_for(lambda: not self._state.needs_resume, timeout)
                for name in self._state.needs_resume:
                    logger.error("%s %r may still be suspended: it could not be resumed in time", self._noun, name)
            self._stopped = True
            self._changed.notify_all()
        # A SIGTERM handler can call this before the thread has started, or while the interrupted code holds the lock.
        if self._thread.is_alive():
            self._thread.join(timeout=1.0)
        return self._state.needs_resume

    def _step(self, event: healing.HealerEvent) -> None:
        with self._changed:
            if self._stopped:
                return
            before = self._state
            self._state, actions = healing.step(self._policy.healing, before, replace(event, time=time.monotonic()))
            self._report_changes(before, self._state)
            for action in actions:
                if isinstance(action, healing.Heal):
                    _start_thread(self._call_backend, action)
                else:
                    self._next_poll = 0.0
            self._changed.notify_all()

    def _report_changes(self, before: HealerState, after: HealerState) -> None:
        if after.needs_resume != before.needs_resume:
            self._record_suspended(after.needs_resume)
        log_changes(self._policy, self._noun, before, after)

    def _run_timers(self) -> None:
        """Sleeps until the next deadline of a slice, the next poll, or the timeout of the poll under way."""
        probe_timeout = self._policy.slices.probe_timeout
        with self._changed:
            while not self._stopped:
                now = time.monotonic()
                slice_deadline = self._state.next_deadline
                poll_deadline = self._next_poll if self._poll_started is None else self._poll_started + probe_timeout
                if slice_deadline <= now:
                    self._step(healing.HealerEvent())
                elif now < poll_deadline:
                    self._changed.wait(min(slice_deadline - now, poll_deadline - now, threading.TIMEOUT_MAX))
                elif self._poll_started is None:
                    self._start_poll(now)
                else:
                    self._poll_failed(f"no answer within {format_duration(probe_timeout)}")

    def _start_poll(self, now: float) -> None:
        self._poll_started = now
        self._next_poll = now + self._policy.slices.poll_interval
        if self._poll_threads < MAX_STUCK_POLLS:
            self._poll_threads += 1
            _start_thread(self._poll, now)

    def _poll(self, started: float) -> None:
        health: Mapping[Hashable, ObservedHealth] = {}
        failure = None
        try:
            health = self._backend.health()
        except Exception as error:
            failure = summarize(error)
        # Read after the list: an operator who exempts a slice and then suspends it can never be overtaken.
        exempt = self._read_exemptions()
        with self._changed:
            self._poll_threads -= 1
            if self._poll_started != started:  # this poll has timed out, so its answer is stale
                return
            if exempt != self._state.exempt:
                self._step(healing.ExemptionsRead(exempt))
            if failure is None:
                self._poll_answered(health, started)
            else:
                self._poll_failed(failure)

    def _poll_answered(self, health: Mapping[Hashable, ObservedHealth], started: float) -> None:
        is_first = self._last_poll_failed is None
        if self._last_poll_failed or is_first:
            sick = sum(map(healing.is_sick, health.values()))
            logger.info("watching %d %ss, of which %d are sick", len(health), self._noun, sick)
        self._last_poll_failed = False
        self._poll_started = None
        self._step(healing.HealthObserved(health, as_of=started, whole=True))

    def _poll_failed(self, reason: str) -> None:
        if not self._last_poll_failed:
            logger.warning("the health poll failed (%s); health is unknown until it answers", reason)
        self._last_poll_failed = True
        self._poll_started = None
        self._changed.notify_all()

    def _call_backend(self, heal: healing.Heal) -> None:
        call = self._backend.suspend if heal.stage is HealStage.SUSPENDING else self._backend.resume
        try:
            call(heal.slice)
        except Exception as error:
            logger.warning("%s %s %r failed: %s", heal.stage, self._noun, heal.slice, summarize(error))
            self._step(healing.HealAnswered(heal, worked=None if isinstance(error, TimeoutError) else False))
        else:
            self._step(healing.HealAnswered(heal, worked=True))


def _start_thread(work: Callable[[Any], None], argument: object) -> None:
    try:
        threading.Thread(target=work, args=(argument,), name="elastic-fsm healing", daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no thread at exit, which is when the last resumes are made
        work(argument)
