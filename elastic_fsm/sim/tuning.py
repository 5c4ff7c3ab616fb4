"""Searches a policy's settings, one at a time, for the most goodput on a trace."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, linear_regression
from typing import Any

from elastic_fsm.policy.findings import PolicyError
from elastic_fsm.policy.loader import override
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER, Interval, format_duration
from elastic_fsm.sim.costs import Costs, SnapshotSurvival
from elastic_fsm.sim.replay import simulate
from elastic_fsm.sim.trace import Trace, TraceError

ROUNDS = 3
MIN_GAIN = 1e-4
"""A setting whose change gains less goodput than this stays as the user wrote it."""

_NO_FIT = "no policy within these bounds fits the job and passes the linter; widen them"
_SIZES = ("slices.min", "slices.max")
_DAY = 86400.0
_GRID_END = 30 * _DAY  # the longest value tried in a range that goes up to `never`

Range = tuple[float, float]
Settings = Mapping[str, float]


@dataclass(frozen=True)
class SearchBounds:
    """The range that the user allows for each setting. None stands for a cautious default; see `_ranges`."""

    wait: Range | None = None
    min_slices: Range | None = None
    spares: Range | None = None
    snapshot_every: Range | None = None
    checkpoint_every: Range | None = None
    stable_for: Range | None = None


def format_setting(name: str, amount: float) -> int | str:
    """A setting's value as a policy file spells it."""
    return int(amount) if name in _SIZES else format_duration(amount)


def as_changes(settings: Settings) -> dict[str, dict[str, Any]]:
    """Turns `{"snapshot.every": 60}` into the nested form of a policy file."""
    changes: dict[str, dict[str, Any]] = {}
    for name, amount in sorted(settings.items()):
        section, key = name.split(".")
        changes.setdefault(section, {})[key] = format_setting(name, amount)
    return changes


class Tuner:
    """A coordinate search: each round tries other values for one setting at a time, and keeps the best.

    `accepts` rules out candidate policies, such as those with new linter findings.
    """

    def __init__(
        self, policy: Policy, trace: Trace, costs: Costs, bounds: SearchBounds, accepts: Callable[[Policy], bool]
    ) -> None:
        self._policy = policy
        self._trace = trace
        self._costs = costs
        self._accepts = accepts
        fewest, most = policy.bounds(trace.slices)
        self._original = {
            "timeouts.wait": policy.timeouts.wait,
            "slices.min": fewest,
            "slices.max": most,
            "snapshot.every": _seconds(policy.snapshot.every, costs),
            "checkpoint.every": _seconds(policy.checkpoint.every, costs),
            "slices.stable_for": policy.slices.stable_for,
        }
        self.ranges = _ranges(self._original, bounds, costs, trace.slices)
        if any(low > high for low, high in self.ranges.values()):
            raise TraceError(_NO_FIT)
        self._scores: dict[frozenset[tuple[str, float]], float] = {}

    def policy(self, settings: Settings) -> Policy:
        """The original policy with these settings changed."""
        return override(self._policy, as_changes(settings), self._policy.file)

    def search(self, progress: Callable[[float], object]) -> Settings:
        """The best settings, where they differ from the original. Calls `progress` with the share of work done."""
        best: Settings = {}
        for name, (low, high) in self.ranges.items():
            best = self._changed(best, name, min(high, max(low, self._original[name])))
        for round_index in range(ROUNDS):
            before = best
            for index, name in enumerate(self.ranges):
                best = self._changed(best, name, self._best_value(best, name))
                progress((round_index + (index + 1) / len(self.ranges)) / ROUNDS)
            if best == before:
                break
        if self._score(best) < 0:
            raise TraceError(_NO_FIT)
        return best

    def _best_value(self, settings: Settings, name: str) -> float:
        """The best value for one setting while the others are fixed: a coarse search, then a fine one around it."""
        low, high = self.ranges[name]
        current = settings.get(name, self._original[name])

        def score(amount: float) -> float:
            return self._score(self._changed(settings, name, amount))

        if name == "timeouts.wait":  # waiting longer never costs goodput, and the next outage may be the longest yet
            return _best_of([high], current, score)
        if name in _SIZES:
            stride = max(1, round(math.sqrt(high - low) / 2), int(high - low) // 16)
            near = _best_of([*range(int(high), int(low), -stride), low], current, score)
            sizes = range(int(min(high, near + stride)), int(max(low, near - stride)) - 1, -1 - stride // 16)
            return _best_of(sizes, near, score)
        if name == "slices.stable_for":
            return _best_of([low, *_grid(low, high, 1), high], current, score)
        near = _best_of([high, *reversed(_grid(low, high, 1)), low], current, score)
        if near == NEVER:
            return near
        around = _grid(max(low, near / 3), min(high, near * 3), 4)
        fitted = _fitted_best_interval({amount: score(amount) for amount in around}, score)
        if fitted is None:
            return _best_of(around, near, score)
        return current if abs(fitted / current - 1) < 0.04 else fitted

    def _changed(self, settings: Settings, name: str, amount: float) -> Settings:
        others = {key: value for key, value in settings.items() if key != name}
        return others if amount == self._original[name] else others | {name: amount}

    def _score(self, settings: Settings) -> float:
        """The simulated goodput with these settings, or -1 if they give no acceptable policy."""
        key = frozenset(settings.items())
        if key not in self._scores:
            try:
                policy = self.policy(settings)
                allowed = self._accepts(policy)
                self._scores[key] = simulate("", policy, self._trace, self._costs).goodput if allowed else -1
            except (PolicyError, TraceError):
                self._scores[key] = -1
        return self._scores[key]


def _seconds(every: Interval, costs: Costs) -> float:
    return min(every.seconds, every.steps * costs.step)


def _ranges(original: Settings, bounds: SearchBounds, costs: Costs, slices: int) -> dict[str, Range]:
    """The range to search for each setting. Those that cannot move are left out."""
    wait = original["timeouts.wait"]
    fewest = original["slices.min"]
    snapshot = original["snapshot.every"]
    checkpoint = original["checkpoint.every"]
    smallest = bounds.min_slices[0] if bounds.min_slices else fewest
    spares = bounds.spares or (slices - original["slices.max"], max(0, slices - smallest))
    # With snapshots, a checkpoint guards against the loss of the whole job, which a trace of slices does not show.
    longest = max(_DAY, checkpoint) if snapshot == NEVER else checkpoint
    checkpoints = bounds.checkpoint_every or (min(1.0, checkpoint), longest)
    rarest = (
        NEVER if costs.snapshot_survives is SnapshotSurvival.NEVER else max(snapshot, min(_DAY, checkpoints[1] / 2))
    )
    snapshots = (NEVER, NEVER) if snapshot == NEVER else (min(1.0, snapshot), rarest)
    ranges = {
        "timeouts.wait": bounds.wait or (wait, max(wait, 7 * _DAY)),
        "slices.min": bounds.min_slices or (fewest, fewest),
        "slices.max": (max(1, slices - spares[1]), slices - spares[0]),
        "snapshot.every": bounds.snapshot_every or snapshots,
        "checkpoint.every": checkpoints,
        "slices.stable_for": bounds.stable_for or (0.0, max(_DAY / 4, original["slices.stable_for"])),
    }
    return {
        name: (low, high) for name, (low, high) in ranges.items() if (low, high) != (original[name], original[name])
    }


def _best_of(candidates: Iterable[float], current: float, score: Callable[[float], float]) -> float:
    best = current
    for candidate in candidates:
        if score(candidate) > score(best) + MIN_GAIN:
            best = candidate
    return best


def _grid(low: float, high: float, per_doubling: int) -> list[float]:
    """Round numbers spaced evenly on a log scale. All grids share their points, so cached scores are reused."""
    if low == NEVER or high <= 0:
        return []
    first, last = (math.log2(end) * per_doubling for end in (low or 8.0, min(high, _GRID_END)))
    points = (_rounded(2 ** (power / per_doubling)) for power in range(math.ceil(first), math.floor(last) + 1))
    return [point for point in points if low <= point <= high]


def _rounded(seconds: float) -> float:
    """Rounds to two significant digits of seconds, minutes or hours."""
    unit = 3600 if seconds >= 36000 else 60 if seconds >= 3600 else 1
    return float(f"{seconds / unit:.2g}") * unit


def _fitted_best_interval(scores: Mapping[float, float], score: Callable[[float], float]) -> float | None:
    """The best save interval by a curve fitted to `scores`, or None if the curve does not fit them.

    On a finite trace, the best score is partly the luck of where each failure fell. Saving costs in proportion to 1 /
    interval, and lost work in proportion to the interval, so this fits that curve and takes its minimum.
    """
    points = {amount: goodput for amount, goodput in scores.items() if goodput > 0.5 * max(scores.values()) > 0}
    if len(points) < 6:
        return None
    lengths = list(points)
    rates = [1 / amount for amount in points]
    wastes = [1 / g for g in points.values()]
    saving, errors = _slope(_residuals(lengths, rates), _residuals(lengths, wastes))
    losing, _ = _slope(lengths, [waste - saving * rate for waste, rate in zip(wastes, rates, strict=True)])
    if saving <= 0 or losing <= 0 or not min(lengths) <= (best := _rounded(math.sqrt(saving / losing))) <= max(lengths):
        return None
    noise = math.sqrt(fmean(error**2 for error in errors))
    return best if score(best) > 0 and 1 / score(best) <= min(wastes) + 5 * noise else None


def _slope(xs: Sequence[float], ys: Sequence[float]) -> tuple[float, list[float]]:
    """The slope of the least-squares line, and its residuals."""
    slope, intercept = linear_regression(xs, ys)
    return slope, [y - intercept - slope * x for x, y in zip(xs, ys, strict=True)]


def _residuals(xs: Sequence[float], ys: Sequence[float]) -> list[float]:
    return _slope(xs, ys)[1]
