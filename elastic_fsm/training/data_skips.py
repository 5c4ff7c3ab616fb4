"""Moves an attempt past the ranges of data that the machine has decided to skip."""

import collections
from collections.abc import Sequence
from typing import Any, Self

from elastic_fsm.machine.skips import SkippedRange
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.training.job import Context

_END = object()


class DataEndedError(Exception):
    """The data has ended inside a range that was to be skipped."""


class CountingIterator:
    """Stands in for the iterator from `data=`, to learn how many batches a step draws."""

    def __init__(self, iterator: Any) -> None:
        vars(self).update(_iterator=iterator, _drawn=0)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        vars(self)["_drawn"] += 1
        return next(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._iterator, name, value)


class DataSkips:
    def __init__(self, ctx: Context, ranges: Sequence[SkippedRange]) -> None:
        """`ranges` are in ascending order. Create it once `ctx` has its restored step."""
        self._ctx = ctx
        self._ahead = collections.deque(each for each in ranges if each.stop > ctx.data_step)
        self._offsets = [(0, ctx._steps_skipped)]  # from each of these steps on, how many have been skipped
        self._first_step = ctx.step
        self._batches_skipped = 0

    @property
    def next_step(self) -> float:
        """The step before which the next range is to be skipped."""
        return self._ahead[0].start - self._ctx._steps_skipped if self._ahead else NEVER

    def skip(self) -> None:
        """Call it at `next_step`."""
        ctx, skipped = self._ctx, self._ahead.popleft()
        steps = skipped.stop - ctx.data_step
        if ctx.data is not None:
            for _ in range(steps * skipped.batches_per_step):
                if next(ctx.data, _END) is _END:
                    raise DataEndedError
                self._batches_skipped += 1
        ctx._steps_skipped += steps
        self._offsets.append((ctx.step, ctx._steps_skipped))

    def data_step_of(self, step: int) -> int:
        return step + next(offset for since, offset in reversed(self._offsets) if since <= step)

    def batches_per_step(self) -> int:
        """In this attempt so far. It is 1 if the batches have not been counted."""
        ctx = self._ctx
        drawn = ctx.data._drawn - self._batches_skipped if isinstance(ctx.data, CountingIterator) else 0
        return max(1, round(drawn / max(1, ctx.step - self._first_step)))
