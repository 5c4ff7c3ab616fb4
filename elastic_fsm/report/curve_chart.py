"""Draws a watched value against steps as SVG. The markup grows with the chart's columns, and not with the run."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from elastic_fsm.machine.skips import SkippedRange, merged
from elastic_fsm.report import charts
from elastic_fsm.report.curves import Readings, WatchedValue

LEGEND: charts.Legend = {
    "kept": "kept readings",
    "abandoned": "abandoned readings",
    "went_back": "steps gone back on",
    "rollback": "rollback to here",
    "skip": "data skipped",
    "not_finite": "NaN or infinity",
}
STYLE = """
path.kept,path.abandoned,path.rollback,path.skip,path.not_finite{fill:none;vector-effect:non-scaling-stroke}
path.kept,path.abandoned{stroke-width:1.5;stroke-linecap:round;stroke-linejoin:round}
.kept{fill:#0072b2;stroke:#0072b2}.abandoned{fill:#d55e00;stroke:#d55e00}.went_back{fill:#e69f00;opacity:.25}
.rollback{fill:#8c959f;stroke:#8c959f}path.rollback{stroke-width:1.5;stroke-dasharray:4 3}
.skip{fill:#009e73;stroke:#009e73}path.skip{stroke-width:2}
.not_finite{fill:#cc79a7;stroke:#cc79a7}path.not_finite{stroke-width:8;stroke-linecap:round}
"""

_COLUMNS = 900
_HEIGHT = 180
_PADDING = 8
_MOST_ABANDONED_BYTES = 30_000  # of one chart's lines; older stretches are then only shaded
_MOST_TICKS = 6


@dataclass(frozen=True)
class _Scale:
    first_step: int
    last_step: int
    low: float
    high: float

    def x(self, step: int) -> int:
        share = (step - self.first_step) / (self.last_step - self.first_step)
        return round(min(1.0, max(0.0, share)) * _COLUMNS)

    def y(self, value: float) -> int:
        """A value out of range is drawn at the edge."""
        if not self.low <= value <= self.high:
            return 0 if value > self.high else _HEIGHT
        span = self.high / 2 - self.low / 2  # in halves, which cannot overflow
        share = (self.high / 2 - value / 2) / span if span else 0.5
        return _PADDING + round(share * (_HEIGHT - 2 * _PADDING))


def draw(watched: WatchedValue, rollbacks: Sequence[int], skips: Sequence[SkippedRange]) -> charts.Drawing:
    """`rollbacks` are the steps that the run went back to."""
    stretches = [watched.kept, *watched.abandoned]
    scale = _scale(watched)
    not_finite = (
        step for each in stretches for step, value in zip(each.steps, each.values, strict=True) if math.isnan(value)
    )
    paths = {
        "went_back": _shading(watched.abandoned, scale),
        "rollback": _at_each(rollbacks, scale, f"0V{_HEIGHT}"),
        "skip": _at_each(_steps_of(skips), scale, f"0V{_HEIGHT}"),
        "abandoned": _newest_lines(watched.abandoned, scale),
        "kept": _line(watched.kept, scale),
        "not_finite": _at_each(not_finite, scale, "4v2"),
    }
    markup = "".join(
        f'<path class="{kind}" d="{path}"><title>{LEGEND[kind]}</title></path>' for kind, path in paths.items() if path
    )
    return charts.stack(
        [
            charts.caption(watched.name, f"from {scale.low:.4g} at the bottom to {scale.high:.4g} at the top"),
            charts.plot(markup, _COLUMNS, _HEIGHT),
            _step_axis(scale),
        ]
    )


def _scale(watched: WatchedValue) -> _Scale:
    """An abandoned spike may at most double the range each way, or it would flatten the readings that were kept."""
    stretches = [each for each in (watched.kept, *watched.abandoned) if each.steps]
    first = min((min(each.steps) for each in stretches), default=0)
    last = max((max(each.steps) for each in stretches), default=0)
    low, high = _range_of(stretches)
    kept_low, kept_high = _range_of([watched.kept])
    if room := kept_high - kept_low:
        low, high = max(low, kept_low - room), min(high, kept_high + room)
    margin = math.ceil((last - first) / 100)  # so that a mark at the last step is not cut in half
    return _Scale(first, last + max(1, margin), low, high)


def _range_of(stretches: Sequence[Readings]) -> tuple[float, float]:
    def finite() -> Iterable[float]:
        return filter(math.isfinite, itertools.chain.from_iterable(each.values for each in stretches))

    return min(finite(), default=0.0), max(finite(), default=0.0)


def _line(readings: Readings, scale: _Scale) -> str:
    """Through the highest and the lowest reading of each column, so that no spike is lost."""
    extremes: dict[int, tuple[float, float]] = {}
    for step, value in zip(readings.steps, readings.values, strict=True):
        if not math.isnan(value):
            low, high = extremes.get(column := scale.x(step), (value, value))
            extremes[column] = min(low, value), max(high, value)
    points = (
        f"{column} {scale.y(low)}" + f"V{scale.y(high)}" * (high > low)
        for column, (low, high) in sorted(extremes.items())
    )
    return f"M{'L'.join(points)}h0" if extremes else ""


def _newest_lines(stretches: Sequence[Readings], scale: _Scale) -> str:
    path = ""
    for stretch in reversed(stretches):
        if len(path) > _MOST_ABANDONED_BYTES:
            break
        path += _line(stretch, scale)
    return path


def _shading(stretches: Sequence[Readings], scale: _Scale) -> str:
    shaded = [0.0] * (_COLUMNS + 1)
    for left, right in {(scale.x(min(each.steps)), scale.x(max(each.steps))) for each in stretches}:
        shaded[left : right + 1] = [1.0] * (right + 1 - left)
    return charts.area(shaded, _HEIGHT) if stretches else ""


def _at_each(steps: Iterable[int], scale: _Scale, mark: str) -> str:
    """Draws `mark`, a path that starts with its y, once in each column that holds one of the steps."""
    return "".join(f"M{column} {mark}" for column in sorted(set(map(scale.x, steps))))


def _steps_of(skips: Sequence[SkippedRange]) -> Iterable[int]:
    """The step at which each range is skipped. Ranges count in data steps, which include the earlier skips."""
    skipped = 0
    for each in merged(skips):
        yield each.start - skipped
        skipped += each.stop - each.start


def _step_axis(scale: _Scale) -> charts.Drawing:
    span = scale.last_step - scale.first_step
    intervals = (count * 10**power for power in itertools.count() for count in (1, 2, 5))
    interval = next(each for each in intervals if span / each < _MOST_TICKS)
    first_tick = -(-scale.first_step // interval) * interval
    ticks = range(first_tick, scale.last_step + 1, interval)
    return charts.axis(
        {(step - scale.first_step) / span: f"{'step ' * (step == first_tick)}{step:,}" for step in ticks}
    )
