"""`timeouts.step: auto`: learns how long a step may take from the steps seen.

A step that is slow by design, such as an evaluation, may trip the learned limit once. The replay then has
`timeouts.first_step` for each step up to that one, and so learns how long it takes.
"""

from elastic_fsm.policy.model import Timeouts

TIMES_THE_LONGEST = 5
_COMPILING_STEPS = 2  # the second often compiles again, for the shardings that the first has returned


class LearnedLimit:
    def __init__(self, timeouts: Timeouts, start: int, longest: float, hung_at: int | None) -> None:
        """`start` is the attempt's first step. `longest` is what was saved with its state."""
        self.longest = longest
        self._timeouts = timeouts
        self._hung_at = hung_at
        self._applies_from = max(start + _COMPILING_STEPS, hung_at or 0) + 1
        # If the step that tripped the limit is among those that compile, it is learned, compilation and all.
        is_hang_near = hung_at is not None and start <= hung_at <= start + 2 * _COMPILING_STEPS
        self._learns_from = start if is_hang_near else start + _COMPILING_STEPS

    def applies_at(self, step: int) -> bool:
        return step >= self._applies_from

    @property
    def seconds(self) -> float:
        return max(self._timeouts.step, TIMES_THE_LONGEST * self.longest)

    def learn(self, first_step: int, seconds: float, is_tracing: bool = False) -> bool:
        """Notes how long a burst of steps took. Returns whether the limit has grown.

        Steps beside a trace are slower than usual, so they count only if they may have tripped the limit.
        """
        before = self.seconds
        is_replay = self._hung_at is not None and first_step <= self._hung_at
        if first_step >= self._learns_from and (is_replay or not is_tracing):
            self.longest = max(seconds, self.longest)
        return self.seconds > before
