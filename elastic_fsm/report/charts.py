"""Draws the breakdown and the timeline as SVG.

Horizontal positions are percentages and vertical ones pixels, so a chart fits any width and its text keeps its size.
"""

import html
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from elastic_fsm.policy.quantities import format_duration
from elastic_fsm.policy.vocabulary import State
from elastic_fsm.sim.results import BreakdownPart, GoodputResult

Value = TypeVar("Value")
Healthy = Sequence[tuple[float, int]]
Legend = Mapping[str, str]  # a label for each CSS class

# Mostly Okabe-Ito colours, which colour-blind readers can tell apart. A state has the colour of its main part.
STYLE = """
svg text{font:13px system-ui,sans-serif;fill:#1f2328}
svg .name{font-weight:600}svg .note{fill:#59636e;font-size:12px}svg .heading{font-size:16px;font-weight:600}
.goodput,.running{fill:#0072b2}.waiting,.waiting_for_slices{fill:#e69f00}.restarting,.resuming{fill:#cc79a7}
.start_up{fill:#7b3a63}.restoring{fill:#f0e442}.saving,.draining{fill:#009e73}.lost_work{fill:#d55e00}.stopped,.failed{fill:#30363d}
.idle_slices,.healthy{fill:#b8bfc7}.in_use{fill:#56b4e9}.blank{fill:#eef0f3}
.mark,.bound,.axis{fill:none;stroke:#1f2328;vector-effect:non-scaling-stroke}
.mark{shape-rendering:crispEdges}.bound{stroke-width:2;stroke-dasharray:4 2}.halo{stroke:#fff;stroke-width:4}
.axis{stroke:#8c959f}
"""

PART_LABELS = {part: part.label for part in BreakdownPart}
# From the bottom of a column to its top.
_STATE_LABELS = {
    State.RUNNING: "running",
    State.DRAINING: "draining",
    State.RESUMING: "resuming",
    State.WAITING_FOR_SLICES: "waiting",
    State.FAILED: "failed",
}
TIMELINE_LEGEND: Legend = {
    **{state.lower(): label for state, label in _STATE_LABELS.items()},
    "blank": "no run",
    "in_use": "slices in use",
    "healthy": "healthy slices",
    "mark": "interruption",
}

# Heights, in pixels.
_CAPTION = 20
_BAR = 20
_STATES = 20
_HEALTHY = 72
_SLICES = 36
_MARKS = 6
_GAP = 10
_AXIS = 22

_PICTURE_WIDTH = 900
_MARGIN = 20
_MOST_TICKS = 7  # so that their labels fit on a phone
_TICK_STEPS = [
    unit * count
    for unit, counts in {
        0.001: (1, 2, 5, 10, 20, 50, 100, 200, 500),
        1: (1, 2, 5, 10, 15, 30),
        60: (1, 2, 5, 10, 15, 30),
        3600: (1, 2, 3, 6, 12),
        86400: (1, 2, 5, 10, 20, 50, 100, 200, 365, 730, 1825),
    }.items()
    for count in counts
]


class Drawing(NamedTuple):
    """A piece of SVG, and its height in pixels."""

    markup: str
    height: int


def escape(text: str, limit: int = 2000) -> str:
    """Makes text one line that is safe in HTML and XML. Long text loses its middle, since paths differ at the end."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}…{text[-(limit // 2) :]}"
    line = " ".join(text.split())
    return html.escape("".join(letter if letter.isprintable() else "\N{REPLACEMENT CHARACTER}" for letter in line))


def percentage(share: float) -> str:
    """Formats a share as markup. A share that is only close to 0 or 1 is not rounded to it."""
    if 1e-12 < share < 0.00005:
        return "&lt;0.01%"
    if 1e-12 < 1 - share < 0.00005:
        return "&gt;99.99%"
    return f"{max(0.0, share):.2%}"


def breakdown_legend(upper_bound: float | None) -> Legend:
    bound = {} if upper_bound is None else {"bound": f"upper bound {percentage(upper_bound)}"}
    return {part.value: label for part, label in PART_LABELS.items()} | bound


def swatch(kind: str) -> str:
    """A legend's sample of a CSS class, 12 pixels square."""
    if kind in ("mark", "bound"):
        return f'<path class="{kind}" d="M6 1v10"/>'
    return f'<rect class="{kind}" width="12" height="12" rx="2"/>'


def breakdown(results: Sequence[GoodputResult], upper_bound: float | None) -> Drawing:
    """A stacked bar for each result."""
    rows = []
    for result in results:
        rows += [caption(result.policy, f"{percentage(result.goodput)} goodput"), _bar(result, upper_bound), _gap()]
    return stack([*rows[:-1], axis({quarter / 4: f"{quarter * 25}%" for quarter in range(5)})])


def timeline(results: Sequence[GoodputResult], healthy: Healthy, columns: int) -> Drawing:
    """A lane for the healthy slices and one for each result. The markup grows with `columns`, not with the spans."""
    duration = results[0].duration if results else 0.0
    if duration <= 0:
        return _line("No time has passed.", "note")
    times = _time_axis(duration)
    rows = [_healthy_lane(healthy, results[0].slices, duration, columns), times] if healthy else []
    for result in results:
        rows += [_gap(), _policy_lane(result, columns)]
    return stack([*rows, times])


def picture(results: Sequence[GoodputResult], healthy: Healthy, upper_bound: float | None) -> str:
    """Both charts as an SVG document of its own."""
    width = _PICTURE_WIDTH - 2 * _MARGIN
    charts = stack(
        [
            _line("Where the time went", "heading"),
            _legend(breakdown_legend(upper_bound)),
            breakdown(results, upper_bound),
            _gap(2 * _GAP),
            _line("Timeline", "heading"),
            _legend(TIMELINE_LEGEND),
            timeline(results, healthy, columns=width // 3),  # six policies take about 60 kB at worst
        ]
    )
    height = charts.height + 2 * _MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_PICTURE_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_PICTURE_WIDTH} {height}" role="img">'
        f"<title>Goodput and timeline of each policy</title><style>{STYLE}</style>"
        '<rect width="100%" height="100%" fill="#fff"/>'
        f'<svg x="{_MARGIN}" y="{_MARGIN}" width="{width}" height="{charts.height}">{charts.markup}</svg></svg>\n'
    )


def _bar(result: GoodputResult, upper_bound: float | None) -> Drawing:
    markup = ""
    left = 0.0
    for part, label in PART_LABELS.items():
        if (share := result.shares.get(part, 0.0)) > 0:
            markup += (
                f'<rect class="{part}" x="{left:.3%}" width="{share:.3%}" height="{_BAR}">'
                f"<title>{label}: {percentage(share)}</title></rect>"
            )
            left += share
    if upper_bound is not None:
        ends = f'x1="{upper_bound:.3%}" x2="{upper_bound:.3%}" y1="-1" y2="{_BAR + 1}"'
        markup += (
            f'<line class="halo" {ends}/>'  # keeps the bound visible on a dark part
            f'<line class="bound" {ends}><title>upper bound: {percentage(upper_bound)}</title></line>'
        )
    return Drawing(markup, _BAR)


def _healthy_lane(healthy: Healthy, slices: int, duration: float, columns: int) -> Drawing:
    counts = _shares_by_column(healthy, duration, columns)
    means = _means(counts)
    losses = (time for (_, before), (time, after) in itertools.pairwise(healthy) if after < before)
    fewest = min(itertools.chain.from_iterable(counts), default=0)
    outline = area([mean / slices for mean in means], _HEALTHY)
    return stack(
        [
            caption("Healthy slices", f"mean {_mean(means)} of {slices:,}, fewest {fewest:,}"),
            _marks(losses, duration, columns, "losses of slices"),
            plot(f'<path id="healthy" class="healthy" d="{outline}"/>', columns, _HEALTHY),
        ]
    )


def _policy_lane(result: GoodputResult, columns: int) -> Drawing:
    spans = result.timeline
    duration = result.duration
    if not spans:
        return caption(result.policy, "no timeline")
    states = _shares_by_column(((span.start, span.state) for span in spans), duration, columns)
    in_use = _means(_shares_by_column(((span.start, span.slices) for span in spans), duration, columns))
    stops = (
        after.start
        for before, after in itertools.pairwise(spans)
        if before.state is State.RUNNING and after.state is not State.RUNNING
    )
    outline = area([mean / result.slices for mean in in_use], _HEALTHY)
    slices = (  # drawn as the healthy slices are and then shrunk, so that equal counts have equal heights
        f'<g transform="scale(1 {_SLICES / _HEALTHY})"><use href="#healthy"/>'
        f'<path class="in_use" d="{outline}"><title>slices in use</title></path></g>'
    )
    return stack(
        [
            caption(result.policy, f"mean {_mean(in_use)} in use"),
            _marks(stops, duration, columns, "interruptions"),
            plot(_state_layers(states), columns, _STATES),
            _gap(2),
            plot(slices, columns, _SLICES),
        ]
    )


def _shares_by_column(steps: Iterable[tuple[float, Value]], duration: float, columns: int) -> list[dict[Value, float]]:
    """The share of each column's time that each value held. A value holds from its time until the next one's."""
    shares: list[dict[Value, float]] = [defaultdict(float) for _ in range(columns)]
    steps, later = itertools.tee(steps)
    ends = itertools.chain((time for time, _ in itertools.islice(later, 1, None)), [duration])
    for (start, value), end in zip(steps, ends, strict=False):
        left = max(0.0, start / duration) * columns
        right = min(1.0, end / duration) * columns
        while left < right:
            column = int(left)
            edge = min(right, column + 1)
            shares[column][value] += edge - left
            left = edge
    return shares


def _means(counts: Sequence[Mapping[int, float]]) -> list[float]:
    return [sum(count * share for count, share in column.items()) for column in counts]


def _mean(values: Sequence[float]) -> str:
    return f"{sum(values) / len(values):,.1f}"


def _state_layers(states: Sequence[Mapping[State | None, float]]) -> str:
    """Stacked areas for the states. Each reaches the floor behind those below it, so only its top edge is needed."""
    markup = ""
    tops = [0.0] * len(states)
    for state, label in _STATE_LABELS.items():
        shares = [column.get(state, 0.0) for column in states]
        if any(shares):
            tops = [top + share for top, share in zip(tops, shares, strict=True)]
            title = f"<title>{label}: {percentage(sum(shares) / len(shares))} of the time</title>"
            markup = f'<path class="{state.lower()}" d="{area(tops, _STATES)}">{title}</path>{markup}'
    return markup


def area(shares: Iterable[float], height: int) -> str:
    """The path around columns that each fill a share of the height, to the nearest pixel."""
    path = [f"M0 {height}"]
    level = 0
    for top, run in itertools.groupby(round(share * height) for share in shares):
        path.append(f"v{level - top}h{len(list(run))}")
        level = top
    return "".join(path) + f"V{height}z"


def _marks(times: Iterable[float], duration: float, columns: int, label: str) -> Drawing:
    """A tick in each column that holds one of `times`, so that an outage too short to colour a pixel still shows."""
    marked = [int(time / duration * columns) for time in times if 0 <= time < duration]
    if not marked:
        return _gap(_MARKS)
    moves = (after - before for before, after in itertools.pairwise([0, *sorted(set(marked))]))
    path = "M.5 4" + "".join(f"m{move}-4v4" for move in moves)
    return _stretched(f'<path class="mark" d="{path}"><title>{label}: {len(marked):,}</title></path>', columns, _MARKS)


def plot(markup: str, columns: int, height: int) -> Drawing:
    return _stretched(f'<rect class="blank" width="{columns}" height="{height}"/>{markup}', columns, height)


def _stretched(markup: str, columns: int, height: int) -> Drawing:
    frame = f'width="100%" height="{height}" viewBox="0 0 {columns} {height}" preserveAspectRatio="none"'
    return Drawing(f"<svg {frame}>{markup}</svg>", height)


def _time_axis(duration: float) -> Drawing:
    step = next((step for step in _TICK_STEPS if duration / step < _MOST_TICKS), duration / 4)
    times = (index * step for index in range(int(duration / step) + 1))
    return axis({time / duration: format_duration(time) if time else "0" for time in times})


def axis(labels: Mapping[float, str]) -> Drawing:
    markup = ""
    for place, label in labels.items():
        anchor = "start" if place == 0 else "end" if place > 0.95 else "middle"
        markup += (
            f'<line class="axis" x1="{place:.3%}" x2="{place:.3%}" y1="1" y2="6"/>'
            f'<text class="note" x="{place:.3%}" y="18" text-anchor="{anchor}">{label}</text>'
        )
    return Drawing(markup, _AXIS)


def caption(name: str, figure: str) -> Drawing:
    """A name on the left and a figure on the right. A long name is clipped before it reaches the figure."""
    return Drawing(
        f'<svg width="64%" height="{_CAPTION}"><text class="name" y="14">'
        f"<title>{escape(name, 200)}</title>{escape(name, 56)}</text></svg>"
        f'<text class="note" x="100%" y="14" text-anchor="end">{figure}</text>',
        _CAPTION,
    )


def _legend(legend: Legend) -> Drawing:
    markup = ""
    left = 0
    for kind, label in legend.items():
        markup += (
            f'<g transform="translate({left} 4)">{swatch(kind)}<text class="note" x="16" y="10">{label}</text></g>'
        )
        left += 26 + round(6.4 * len(label))  # the reader's font is unknown, so this leaves room for a wide one
    return Drawing(markup, 26)


def _line(text: str, kind: str) -> Drawing:
    return Drawing(f'<text class="{kind}" y="16">{text}</text>', 26)


def _gap(height: int = _GAP) -> Drawing:
    return Drawing("", height)


def stack(rows: Iterable[Drawing]) -> Drawing:
    groups = []
    top = 0
    for markup, height in rows:
        if markup:
            groups.append(f'<g transform="translate(0 {top})">{markup}</g>')
        top += height
    return Drawing("\n".join(groups), top)
