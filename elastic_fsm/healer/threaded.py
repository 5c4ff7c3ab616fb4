"""Carries out the healer's decisions. Each call to the outside has a thread of its own, so none holds up another."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, Protocol

from elastic_fsm.machine import healing
from elastic_fsm.machine.healing import HealerState, HealStage
from elastic_fsm.machine.values import replace
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import format_duration
from elastic_fsm.runtime.faults import summarize
from elastic_fsm.runtime.healing_log import log_changes

MAX_STUCK_POLLS = 64

logger = logging.getLogger("elastic_fsm")

_BUSY = (HealStage.SUSPENDING, HealStage.RESUMING, HealStage.AWAITING_VERDICT)


class SliceBackend(Protocol):
    """Each method may block or raise."""

    def health(self) -> Mapping[Any, bool | None]:
        """Of every slice. None if that is unknown, or the slice is suspended."""

    def suspend(self, name: Any, /) -> None: ...
    def resume(self, name: Any, /) -> None: ...


class Healer:
    def __init__(
        self,
        policy: Policy,
        backend: SliceBackend,
        on_change: Callable[[Any, HealStage], None] = lambda name, stage: None,
        *,
        noun: str = "slice",
        externally_managed: bool = False,
        needs_resume: Collection[Hashable] = (),
        on_owed: Callable[[Collection[Any]], None] = lambda names: None,
    ) -> None:
        """`on_change` hears of each slice's every new stage, and must not block.

        `externally_managed` slices are managed by others too. `on_owed` hears which may be suspended, before any is.
        """
        self._policy, self._backend, self._on_change, self._on_owed = policy, backend, on_change, on_owed
        self._noun, self._state, self._inherited = (
            noun,
            HealerState(externally_managed=externally_managed),
            frozenset(needs_resume),
        )
        self._changed = threading.Condition()
        self._stopped = False
        self._failing: bool | None = None  # None until the first poll has ended
        self._examining: float | None = None  # when the poll under way began
        self._next_exam, self._polls_out = 0.0, 0
        self._thread = threading.Thread(target=self._keep_time, name="elastic-fsm healer", daemon=True)

    def __enter__(self) -> "Healer":
        self._step(healing.FoundSuspended(self._inherited))
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def stop(self) -> frozenset[Any]:
        """Resumes what it has suspended, for up to `timeouts.drain`, and gives what is left."""
        with self._changed:
            if not self._stopped:
                self._step(healing.HealerStopping())
                patience = min(self._policy.timeouts.drain, threading.TIMEOUT_MAX)
                self._changed.wait_for(lambda: not self._state.needs_resume, patience)
                for name in self._state.needs_resume:
                    logger.error("%s %r may still be suspended: it could not be resumed in time", self._noun, name)
            self._stopped = True
            self._changed.notify_all()
        self._thread.join()
        return self._state.needs_resume

    def unwell(self, patience: float = 0.0) -> frozenset[Any]:
        """The slices that must not be used. Waits up to `patience` for heals that may end at any moment."""
        with self._changed:
            self._changed.wait_for(
                lambda: all(status.stage not in _BUSY for status in self._state.slices.values()), patience
            )
            return frozenset(
                name for name, status in self._state.slices.items() if status.stage is not HealStage.HEALTHY
            )

    def report_sick(self, names: Iterable[Hashable], at_start: bool = False) -> None:
        with self._changed:
            self._step(healing.HealthObserved(dict.fromkeys(names, False), time.monotonic(), at_start))

    def look_now(self) -> None:
        with self._changed:
            self._next_exam = 0.0
            self._changed.notify_all()

    def report_progress(self, names: Iterable[Hashable], committed: bool) -> None:
        self._step(healing.Progressed(frozenset(names), committed))

    def _step(self, event: healing.HealerEvent) -> None:
        with self._changed:
            if self._stopped:
                return
            before = self._state
            self._state, actions = healing.step(self._policy.healing, before, replace(event, time=time.monotonic()))
            self._announce(before, self._state)
            for action in actions:
                if isinstance(action, healing.Heal):
                    _spawn(self._treat, action)
                else:
                    self._next_exam = 0.0
            self._changed.notify_all()

    def _keep_time(self) -> None:
        slices = self._policy.slices
        with self._changed:
            while not self._stopped:
                now, due = time.monotonic(), self._state.next_deadline
                exam = self._next_exam if self._examining is None else self._examining + slices.probe_timeout
                if due <= now:
                    self._step(healing.HealerEvent())
                elif now < exam or self._state.stopping:
                    wake = due if self._state.stopping else min(due, exam)
                    self._changed.wait(min(wake - now, threading.TIMEOUT_MAX))
                elif self._examining is not None:
                    self._end_exam(self._examining, f"no answer within {format_duration(slices.probe_timeout)}")
                else:
                    self._examining, self._next_exam = now, now + slices.poll_interval
                    if self._polls_out < MAX_STUCK_POLLS:
                        self._polls_out += 1
                        _spawn(self._examine, now)

    def _examine(self, as_of: float) -> None:
        answer: Mapping[Hashable, bool | None] | str
        try:
            answer = _checked(self._backend.health())
        except Exception as error:
            answer = summarize(error)
        with self._changed:
            self._polls_out -= 1
            if self._examining == as_of:  # else it has been given up, and its news is stale
                self._end_exam(as_of, answer)

    def _end_exam(self, as_of: float, answer: Mapping[Hashable, bool | None] | str) -> None:
        was_failing, self._failing, self._examining = self._failing, isinstance(answer, str), None
        if isinstance(answer, str):
            if not was_failing:
                logger.warning("the health poll failed (%s); health is unknown until it answers", answer)
            self._changed.notify_all()
            return
        if was_failing or (was_failing is None and self._state.externally_managed):
            sick = sum(well is False for well in answer.values())
            logger.info("watching %d %ss, of which %d are sick", len(answer), self._noun, sick)
        self._step(healing.HealthObserved(answer, as_of, whole=True))

    def _treat(self, heal: healing.Heal) -> None:
        suspending = heal.stage is HealStage.SUSPENDING
        try:
            (self._backend.suspend if suspending else self._backend.resume)(heal.slice)
        except Exception as error:
            logger.warning("%s %s %r failed: %s", heal.stage, self._noun, heal.slice, summarize(error))
            self._step(healing.HealAnswered(heal, worked=None if isinstance(error, TimeoutError) else False))
        else:
            self._step(healing.HealAnswered(heal, worked=True))

    def _announce(self, before: HealerState, state: HealerState) -> None:
        if state.needs_resume != before.needs_resume:
            self._on_owed(state.needs_resume)
        log_changes(self._policy, self._noun, before, state)
        for name, status in state.slices.items():
            if status.stage is not before.stage_of(name):
                self._on_change(name, status.stage)


def _checked(health: Mapping[Any, Any]) -> dict[Hashable, bool | None]:
    if not isinstance(health, Mapping) or not all(well is None or well in (True, False) for well in health.values()):
        raise TypeError("the list must map each name to True, False or None")
    return {name: None if well is None else bool(well) for name, well in health.items()}


def _spawn(work: Callable[[Any], None], argument: object) -> None:
    try:
        threading.Thread(target=work, args=(argument,), name="elastic-fsm healing", daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no thread at exit, where the last resumes are made
        work(argument)
