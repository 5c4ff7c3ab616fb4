"""The rule that judges each reading of a watched value, such as the loss.

NaN and infinity are bad at once. A reading far above the recent median is only suspect, since healthy runs have many
lone blips: a spike is several of those in a row. Suspect readings stay out of the window, or a spike would soon pass.
"""

import bisect
import collections
import math
import statistics
from collections.abc import Mapping
from typing import Any

from elastic_fsm.machine.frozen_dataclass import value
from elastic_fsm.policy.model import Spike
from elastic_fsm.policy.quantities import NEVER

FEWEST_READINGS = 16
"""With fewer in the window, only a gross reading is suspect: one that is `GROSS` times the largest there."""
GROSS = 10

_DEVIATIONS_PER_MAD = 1.4826  # makes the median absolute deviation of normal data equal its standard deviation


@value
class SuspectSteps:
    """Where bad numbers showed. A loss is computed before its step's update, so the cause may lie at `since`."""

    since: int  # the last step known to be fine
    first: int  # the step of the first suspect reading
    last: int  # the step at which the fault was certain

    def overlaps(self, other: "SuspectSteps") -> bool:
        return self.since <= other.last and other.since <= self.last


class SpikeRule:
    """Judges the readings of one name, in the order of their steps."""

    def __init__(self, rules: Spike, name: str, saved: Mapping[str, Any] | None = None) -> None:
        """`saved` is from `to_json`, so that a replay judges each reading as the first attempt did."""
        saved = saved or {}
        self.last_passed: int | None = saved.get("last_passed")
        self.gross_spike: tuple[SuspectSteps, str] | None = None  # of the newest reading, if that is gross
        self._rules = rules
        self._name = name
        self._window = collections.deque[float](saved.get("window", ()), maxlen=rules.window)
        self._sorted = sorted(self._window)
        self._suspect_steps: list[int] = list(saved.get("suspect_steps", ()))
        self._passed_steps = collections.deque[int](maxlen=rules.in_a_row)  # since the last suspect one

    def to_json(self) -> dict[str, Any]:
        return {"window": [*self._window], "suspect_steps": [*self._suspect_steps], "last_passed": self.last_passed}

    @property
    def is_in_doubt(self) -> bool:
        return bool(self._suspect_steps)

    @property
    def passed_through(self) -> int:
        """The readings show that the states up to this step are good. It is -1 while they show that of none."""
        return self._passed_steps[0] if len(self._passed_steps) == self._rules.in_a_row else -1

    def judge(self, step: int, reading: float) -> tuple[SuspectSteps, str] | None:
        """If this reading shows a fault, returns where it began, and the evidence in words."""
        if not math.isfinite(reading):
            return self._suspect(step), f"{self._name} is {reading} at step {step}"
        if reading <= (limit := self._limit(reading)):
            self._accept(step, reading)
            return None
        steps = self._suspect(step)
        spike = (
            steps,
            (
                f"{self._name} has spiked since step {steps.first}: it is {reading:.4g} at step {step}, "
                f"against a median of {self._median():.4g} and a limit of {limit:.4g}"
            ),
        )
        self.gross_spike = spike if reading > self._gross_limit() else None
        return spike if len(self._suspect_steps) >= self._rules.in_a_row else None

    def _suspect(self, step: int) -> SuspectSteps:
        self._suspect_steps.append(step)
        self._passed_steps.clear()
        return SuspectSteps(self.last_passed or 0, self._suspect_steps[0], step)

    def _accept(self, step: int, reading: float) -> None:
        if len(self._window) == self._rules.window:
            del self._sorted[bisect.bisect_left(self._sorted, self._window[0])]
        self._window.append(reading)
        bisect.insort(self._sorted, reading)
        self._suspect_steps.clear()
        self.gross_spike = None
        self._passed_steps.append(step)
        self.last_passed = step

    def _median(self) -> float:
        return (self._sorted[len(self._sorted) // 2] + self._sorted[(len(self._sorted) - 1) // 2]) / 2

    def _limit(self, reading: float) -> float:
        if len(self._window) < FEWEST_READINGS or self._rules.deviations == NEVER:
            return self._gross_limit()
        median = self._median()
        limit = median + self._rules.rise * abs(median)
        if reading <= limit:  # as nearly all are, which saves the pass over the window
            return limit
        deviation = _DEVIATIONS_PER_MAD * statistics.median(abs(each - median) for each in self._window)
        return max(limit, median + self._rules.deviations * deviation) or NEVER  # zeros give no scale to go by

    def _gross_limit(self) -> float:
        if not self._sorted or self._rules.deviations == NEVER:
            return NEVER
        return max(GROSS, 1 + self._rules.rise) * max(-self._sorted[0], self._sorted[-1]) or NEVER
