"""The ranges of data that a run skips. They count in data steps: steps taken, plus steps' worth skipped."""

from collections.abc import Iterable, Sequence

from elastic_fsm.machine.frozen_dataclass import value
from elastic_fsm.machine.readings import SuspectSteps
from elastic_fsm.policy.model import Skip


@value
class SkippedRange:
    start: int
    stop: int  # the first data step that is used again
    batches_per_step: int = 1  # how far to move an iterator for each


def merged(ranges: Iterable[SkippedRange]) -> list[SkippedRange]:
    """The same data steps, in ascending ranges that do not touch."""
    result: list[SkippedRange] = []
    for each in sorted(ranges, key=lambda each: each.start):
        if result and each.start <= result[-1].stop:
            result[-1] = SkippedRange(result[-1].start, max(result[-1].stop, each.stop), result[-1].batches_per_step)
        else:
            result.append(each)
    return result


def total_steps(ranges: Iterable[SkippedRange]) -> int:
    return sum(each.stop - each.start for each in merged(ranges))


def plan_skip(
    rules: Skip, steps: SuspectSteps, data_step: int, earlier: Sequence[SkippedRange], recurrences: int, most_back: int
) -> tuple[int, int]:
    """The start and stop of the next range. `data_step` is that of `steps.first`.

    It begins at the last reading that passed, or as near it as the length allows. Once a skip has not helped, it
    reaches that reading, and grows both ways. It goes no more than `most_back` steps back, as the run cannot either.
    """
    length = round(rules.initial * rules.factor ** min(recurrences, 30))
    back = steps.first - steps.since
    if recurrences:
        length, back = max(length, back + 1), max(back, length // 2)
    back = max(0, min(back, length - 1, most_back))
    start = data_step - back
    for each in reversed(merged(earlier)):
        if start < each.stop <= data_step:
            start -= each.stop - each.start
    return start, data_step + length - back
