"""Carries out the healer's decisions. Each call to the outside has a thread of its own, so none holds up another."""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Protocol

from elastic_fsm.machine import healing
from elastic_fsm.machine.healing import Case, Stage
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import format_duration
from elastic_fsm.runtime.faults import summarize

logger = logging.getLogger("elastic_fsm")

_BUSY = (Stage.SUSPENDING, Stage.RESUMING, Stage.AWAITING_VERDICT)


class Patients(Protocol):
    """Each method may block or raise."""

    def health(self) -> Mapping[Any, bool]:
        """Leaves out a slice whose health is unknown."""

    def suspend(self, name: Any) -> None: ...
    def resume(self, name: Any) -> None: ...


class Healer:
    def __init__(self, policy: Policy, patients: Patients, on_change: Callable[[Any, Stage], None]) -> None:
        """`on_change` hears of each slice's every new stage, and must not block."""
        self._policy = policy
        self._patients = patients
        self._on_change = on_change
        self._ward: healing.Ward = {}
        self._changed = threading.Condition()
        self._stopped = self._examining = self._failing = False
        self._next_exam = 0.0
        self._thread = threading.Thread(target=self._keep_time, name="elastic-fsm healer", daemon=True)

    def __enter__(self) -> "Healer":
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        self._thread.join()

    def unwell(self, patience: float = 0.0) -> frozenset[Any]:
        """The slices that must not be used. Waits up to `patience` for heals that may end at any moment."""
        with self._changed:
            self._changed.wait_for(lambda: all(case.stage not in _BUSY for case in self._ward.values()), patience)
            return frozenset(name for name, case in self._ward.items() if case.stage is not Stage.WELL)

    def report_sick(self, names: Iterable[Hashable], at_start: bool = False) -> None:
        with self._changed:
            self._step(healing.Examined(dict.fromkeys(names, False), time.monotonic(), at_start))

    def report_progress(self, names: Iterable[Hashable], committed: bool) -> None:
        self._step(healing.Proved(frozenset(names), committed))

    def _step(self, event: healing.Event) -> None:
        with self._changed:
            if self._stopped:
                return
            before = self._ward
            self._ward, actions = healing.step(self._policy.healing, before, replace(event, time=time.monotonic()))
            for name, case in self._ward.items():
                if case.stage is not before.get(name, Case()).stage:
                    self._announce(name, case)
            for action in actions:
                if isinstance(action, healing.Treat):
                    _spawn(self._treat, action)
                else:
                    self._next_exam = 0.0
            self._changed.notify_all()

    def _keep_time(self) -> None:
        with self._changed:
            while not self._stopped:
                now, due = time.monotonic(), healing.next_deadline(self._ward)
                if due <= now:
                    self._step(healing.Event())
                elif self._next_exam <= now and not self._examining:
                    self._examining, self._next_exam = True, now + self._policy.slices.poll_interval
                    _spawn(self._examine, now)
                else:
                    wake = due if self._examining else min(due, self._next_exam)
                    self._changed.wait(min(wake - now, threading.TIMEOUT_MAX))

    def _examine(self, as_of: float) -> None:
        try:
            health, self._failing = self._patients.health(), False
        except Exception as error:
            if not self._failing:
                logger.warning("the health poll failed (%s); health is unknown until it answers", summarize(error))
            health, self._failing = {}, True
        with self._changed:
            self._examining = False
            self._step(healing.Examined(health, as_of))

    def _treat(self, treatment: healing.Treat) -> None:
        suspending = treatment.stage is Stage.SUSPENDING
        try:
            (self._patients.suspend if suspending else self._patients.resume)(treatment.slice)
        except Exception as error:
            logger.warning("%s slice %s failed: %s", treatment.stage, treatment.slice, summarize(error))
            self._step(healing.Treated(treatment, worked=False))
        else:
            self._step(healing.Treated(treatment, worked=True))

    def _announce(self, name: Hashable, case: Case) -> None:
        length = format_duration(case.until - case.since)
        match case.stage:
            case Stage.QUARANTINED:
                failures = f"{case.failed_heals} failed heals and {case.failed_starts} failed starts"
                limit = self._policy.cite("healing.quarantine.after")
                logger.warning("slice %s is quarantined after %s (%s); next try: %s", name, failures, limit, length)
            case Stage.BACKING_OFF:
                logger.warning("slice %s has failed again; healing it in %s", name, length)
            case Stage.SUSPENDED:
                logger.info("slice %s is suspended; resuming it in %s", name, length)
            case Stage.WELL:
                logger.info("slice %s is healed", name)
        self._on_change(name, case.stage)


def _spawn(work: Callable[[Any], None], argument: object) -> None:
    threading.Thread(target=work, args=(argument,), name="elastic-fsm healing", daemon=True).start()
