"""Checks one attempt's watched values as they reach the host, and says which of its saves they show to be good."""

import collections
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax

from elastic_fsm.machine import events
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.machine.numerics import NumericFault
from elastic_fsm.machine.readings import SpikeRule, SuspectSteps
from elastic_fsm.training.data_skips import DataSkips
from elastic_fsm.training.job import Context
from elastic_fsm.training.metrics import as_number
from elastic_fsm.training.run_context import RunContext
from elastic_fsm.training.snapshot_store import BadNumbersError

MAX_STEPS_WITHOUT_READING = 1000
"""A save does not wait for a value that has not been logged for this long, or no save might ever count."""

_POINTS_PER_CURVE = 32
_READINGS_PER_CURVE = 4096

logger = logging.getLogger("elastic_fsm")


class NumericsWatch:
    def __init__(self, run: RunContext, ctx: Context, skips: DataSkips, saved: Mapping[str, Any]) -> None:
        """`saved` is what `to_json` gave for the restored step."""
        rules = run.policy.numerics
        self._run = run
        self._ctx = ctx
        self._skips = skips
        self._rules = {name: SpikeRule(rules.spike, name, saved.get(name)) for name in rules.watch}
        self._is_first_process = jax.process_index() == 0
        # Only process 0 is sure to have logged what was saved. A script may log nowhere else.
        self._last_reading = {name: ctx.step for name in saved if self._is_first_process and name in self._rules}
        self._unplotted: dict[str, list[tuple[int, float]]] = collections.defaultdict(list)
        self._unchecked_saves: collections.deque[int] = collections.deque()
        self._last_save = ctx.step
        self._has_warned = False

    def to_json(self) -> dict[str, Any]:
        return {name: rule.to_json() for name, rule in self._rules.items() if rule.last_passed is not None}

    def on_values(self, step: int, values: Mapping[str, Any]) -> None:
        """Raises `BadNumbersError` if they show a fault."""
        for name, rule in self._rules.items():
            if name in values:
                reading = as_number(values[name], f"numerics.watch names {name}")
                self._last_reading[name] = step
                self._unplotted[name].append((step, reading))
                if fault := rule.judge(step, reading):
                    raise self._bad_numbers(*fault)
                if len(self._unplotted[name]) >= _READINGS_PER_CURVE:
                    self._post_curves()
        self.report_good_saves()  # at once, since the next reading may end the attempt

    def rejection(self, step: int, reason: str) -> BadNumbersError:
        message = f"step {step} has rejected its result" + f" ({reason})" * bool(reason)
        return self._bad_numbers(SuspectSteps(step, step, step), message)

    def on_save(self, step: int) -> Callable[[str], BadNumbersError] | None:
        """Call it before each snapshot. Returns what makes the error for a leaf of it in which NaN has appeared."""
        if not self._rules:
            return None
        self._post_curves()
        self._warn_unless_logged(step)
        last = max(self._last_save, step - 1)
        since = max([self._last_save, *(rule.last_passed or 0 for rule in self._rules.values())])
        event = self._bad_numbers(SuspectSteps(since, last, last), "").event
        self._last_save = step

        def error(path: str) -> BadNumbersError:
            message = f"NaN has appeared in {path}, in the state at step {step}"
            return BadNumbersError(replace(event, fault=replace(event.fault, message=message)))

        return error

    def await_readings_after(self, step: int) -> None:
        if self._rules:
            self._unchecked_saves.append(step)

    def report_good_saves(self, is_last: bool = False) -> None:
        """With `is_last` no more readings will come, so the saves' own checks must do."""
        if is_last:
            self._judge_last_readings()
        if self._unchecked_saves:
            passed_through = math.inf if is_last else self._passed_through()
            while self._unchecked_saves and self._unchecked_saves[0] <= passed_through:
                self._run.snapshot_store.report_passed(self._unchecked_saves.popleft())

    def _judge_last_readings(self) -> None:
        for name, rule in self._rules.items():
            if rule.gross_spike:
                raise self._bad_numbers(*rule.gross_spike)
            if rule.is_in_doubt and self._is_first_process:
                logger.warning("the run ends on a suspect reading of %s, and too few follow it to judge by", name)

    def _passed_through(self) -> float:
        """By the value that is logged most often, as long as no other is in doubt."""
        oldest = self._ctx.step - MAX_STEPS_WITHOUT_READING
        current = [self._rules[name] for name, step in self._last_reading.items() if step >= oldest]
        if any(rule.is_in_doubt for rule in current):
            return -1
        return max((rule.passed_through for rule in current), default=math.inf)

    def _bad_numbers(self, steps: SuspectSteps, message: str) -> BadNumbersError:
        fault = NumericFault(steps, message, self._skips.data_step_of(steps.first), self._skips.batches_per_step())
        return BadNumbersError(events.NumbersBad(self._ctx.attempt, fault, self._take_curves()))

    def _post_curves(self) -> None:
        if (curves := self._take_curves()) and self._is_first_process:
            self._run.event_queue.post(events.Logged(self._ctx.attempt, curves))

    def _take_curves(self) -> tuple[events.Curve, ...]:
        curves = tuple(_thinned(name, readings) for name, readings in self._unplotted.items())
        self._unplotted.clear()
        return curves

    def _warn_unless_logged(self, step: int) -> None:
        if step and self._is_first_process and not (self._last_reading or self._has_warned):
            self._has_warned = True
            message = (
                "no step has given %s to ctx.log yet in process 0; if none does, saves are checked only for NaN (%s)"
            )
            logger.warning(message, " or ".join(self._rules), self._run.policy.cite("numerics.watch"))


def _thinned(name: str, readings: list[tuple[int, float]]) -> events.Curve:
    """Keeps the highest reading of each stretch, so that no spike is lost."""
    size = math.ceil(len(readings) / _POINTS_PER_CURVE)
    stretches = (readings[start : start + size] for start in range(0, len(readings), size))
    kept = [max(stretch, key=lambda each: each[1] if math.isfinite(each[1]) else math.inf) for stretch in stretches]
    values = (float(f"{reading:.6g}") if math.isfinite(reading) else None for _, reading in kept)
    return events.Curve(name, tuple(step for step, _ in kept), tuple(values))
