"""Renders results as one HTML page, which runs no script and loads nothing."""

from collections.abc import Container, Iterable, Sequence
from importlib import resources
from typing import NamedTuple

from elastic_fsm.machine.skips import SkippedRange
from elastic_fsm.policy.quantities import format_duration
from elastic_fsm.report import charts, curve_chart
from elastic_fsm.report.charts import escape, percentage
from elastic_fsm.report.curves import MAX_NAMES, CurveLog
from elastic_fsm.report.silent_faults import ReportTable
from elastic_fsm.report.text import short_cause
from elastic_fsm.sim.results import BreakdownPart, GoodputResult, Incident

MAX_INCIDENTS = 200

_COLUMNS = 900  # one for each pixel of the page at its widest
_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"


class Plots(NamedTuple):
    """A real run's watched values, and what to mark on them."""

    curves: CurveLog
    rollbacks: Sequence[int]  # the steps that it went back to
    skips: Sequence[SkippedRange]


def render_page(
    title: str,
    facts: Sequence[str],
    results: Sequence[GoodputResult],
    healthy: Sequence[tuple[float, int]],
    incidents: Sequence[Incident] = (),
    upper_bound: float | None = None,
    plots: Plots | None = None,
    tables: Sequence[ReportTable] = (),
) -> str:
    """The whole page. All `results` have the same duration and slices, and `healthy` is from `Trace.healthy`."""
    style = charts.STYLE + resources.files("elastic_fsm.report").joinpath("page.css").read_text(encoding="utf-8")
    if plots and plots.curves.watched:
        style += curve_chart.STYLE
    lines = [
        "<!DOCTYPE html>",
        '<html lang="en"><head><meta charset="utf-8"/>',
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}"/>',
        '<meta name="viewport" content="width=device-width, initial-scale=1"/>',
        f"<title>{escape(title, 200)}</title><style>{style}</style></head><body>",
        f"<h1>{escape(title, 200)}</h1>",
        _list("facts", map(escape, facts)),
        *_breakdown(results, upper_bound),
        *_timeline(results, healthy),
        *_watched_values(plots),
        *map(_titled_table, tables),
        *_incidents(incidents),
        "</body></html>\n",
    ]
    return "\n".join(lines)


def _breakdown(results: Sequence[GoodputResult], upper_bound: float | None) -> Iterable[str]:
    yield "<h2>Where the time went</h2>"
    bound = "" if upper_bound is None else " The upper bound is the share of time that the slices were up."
    yield f"<p>Shares of all slices over the whole time. Idle slices are down or spare while others work.{bound}</p>"
    yield _legend(charts.breakdown_legend(upper_bound))
    yield _chart(charts.breakdown(results, upper_bound), "Each policy's breakdown; the table below has the figures")
    headings = ["policy", *charts.PART_LABELS.values(), "attempts", "retries", "outcome"]
    rows = [_figures(result) for result in results]
    if upper_bound is not None:
        rows.append(["<i>upper bound</i>", percentage(upper_bound), *[""] * (len(headings) - 2)])
    yield _table("figures", headings, rows, words=("policy", "outcome"))
    yield f"<dl>{''.join(map(_ending, results))}</dl>"


def _figures(result: GoodputResult) -> list[str]:
    shares = [percentage(result.shares.get(part, 0.0)) for part in BreakdownPart]
    return [
        escape(result.policy, 60),
        *shares,
        f"{result.attempts:,}",
        f"{result.retries:,}",
        escape(result.outcome, 100),
    ]


def _ending(result: GoodputResult) -> str:
    if result.ended_at is None and not result.reason:
        return ""
    when = "" if result.ended_at is None else f" stopped after {format_duration(result.ended_at)}"
    return f"<dt>{escape(result.policy, 100)}{when}</dt><dd>{escape(result.reason)}</dd>"


def _timeline(results: Sequence[GoodputResult], healthy: charts.Healthy) -> Iterable[str]:
    yield "<h2>Timeline</h2>"
    if results and (duration := results[0].duration) > 0:
        yield (
            f"<p>{format_duration(duration)} in columns of {format_duration(duration / _COLUMNS)}. "
            "For each policy, the upper strip splits a column's time among the states, and the lower one shows the "
            "mean number of slices. A tick marks each loss of a slice or stop in running, however short.</p>"
        )
        yield _legend(charts.TIMELINE_LEGEND)
    yield _chart(charts.timeline(results, healthy, _COLUMNS), "Healthy slices and each policy's states over time")


def _watched_values(plots: Plots | None) -> Iterable[str]:
    if not (plots and plots.curves.watched):
        return
    yield "<h2>Watched values</h2>"
    left_out = f" Only the first {MAX_NAMES} values are shown." * plots.curves.has_left_out_names
    yield (
        "<p>The journal holds the highest reading of each short stretch of steps. "
        f"An abandoned reading that is far out of range is drawn at the edge.{left_out}</p>"
    )
    yield _legend(curve_chart.LEGEND)
    for watched in plots.curves.watched.values():
        drawing = curve_chart.draw(watched, plots.rollbacks, plots.skips)
        yield _chart(drawing, f"{escape(watched.name, 100)} against steps")


def _titled_table(table: ReportTable) -> str:
    rows = ([escape(cell, 400) for cell in row] for row in table.rows)
    return f"<h2>{escape(table.title)}</h2>\n{_table('findings', table.headings, rows, table.words)}"


def _incidents(incidents: Sequence[Incident]) -> Iterable[str]:
    if not incidents:
        return
    yield "<h2>Incidents</h2>"
    if (left_out := len(incidents) - MAX_INCIDENTS) > 0:
        yield f"<p>The last {MAX_INCIDENTS} of {len(incidents):,}, leaving out {left_out:,}.</p>"
    headings = ["time", "step", "event", "cause", "time to recover", "steps lost", "retries spent"]
    yield _table("incidents", headings, map(_incident, incidents[-MAX_INCIDENTS:]), words=("event", "cause"))


def _incident(incident: Incident) -> list[str]:
    return [
        format_duration(incident.time),
        f"{incident.step:,}",
        escape(incident.event, 100),
        escape(short_cause(incident), 400),
        "not recovered" if incident.recovery is None else format_duration(incident.recovery),
        f"{incident.lost_steps:,}",
        f"{incident.retries:,}",
    ]


def _chart(drawing: charts.Drawing, description: str) -> str:
    frame = f'class="chart" width="100%" height="{drawing.height}" role="img" aria-label="{description}"'
    return f"<svg {frame}>{drawing.markup}</svg>"


def _legend(legend: charts.Legend) -> str:
    entries = (f'<svg width="12" height="12">{charts.swatch(kind)}</svg>{label}' for kind, label in legend.items())
    return _list("legend", entries)


def _list(kind: str, entries: Iterable[str]) -> str:
    return f'<ul class="{kind}">{"".join(f"<li>{entry}</li>" for entry in entries)}</ul>'


def _table(kind: str, headings: Sequence[str], rows: Iterable[Sequence[str]], words: Container[str]) -> str:
    """The columns named in `words` wrap and align left; the others hold numbers."""
    classes = [' class="words"' if heading in words else "" for heading in headings]

    def row(tag: str, cells: Sequence[str]) -> str:
        markup = "".join(f"<{tag}{style}>{cell}</{tag}>" for style, cell in zip(classes, cells, strict=True))
        return f"<tr>{markup}</tr>"

    head = row("th", [heading.capitalize() for heading in headings])
    body = "\n".join(row("td", cells) for cells in rows)
    return f'<div class="scrolls"><table class="{kind}"><thead>{head}</thead><tbody>{body}</tbody></table></div>'
