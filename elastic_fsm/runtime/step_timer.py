"""Measures the recent time of a step from a step count that is looked at now and then."""

_WINDOW_SECONDS = 15.0


class StepTimer:
    """For one attempt. It times from one change of the count to another, so the first step's compilation is left out.

    The mean is over the last one to two windows, or over the last step if that is longer.
    """

    def __init__(self) -> None:
        self.step_seconds: float | None = None
        self._step: int | None = None
        self._marks: list[tuple[int, float]] = []  # the step and the time at which the last two windows began

    def observe(self, step: int, now: float) -> None:
        earlier, self._step = self._step, step
        if earlier is None or step <= earlier:
            return
        if self._marks and step > (first := self._marks[0])[0] and now > first[1]:
            self.step_seconds = (now - first[1]) / (step - first[0])
        if not self._marks or now - self._marks[-1][1] > _WINDOW_SECONDS:
            self._marks = [*self._marks[-1:], (step, now)]
