"""The HTML page and the SVG picture, read back with an XML parser."""

import random
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from elastic_fsm.policy.vocabulary import State
from elastic_fsm.report.charts import picture
from elastic_fsm.report.page import MAX_INCIDENTS, render_page
from elastic_fsm.sim.results import BreakdownPart, GoodputResult, Incident, TimelineSpan

DAY = 86400.0
YEAR = 349 * DAY
SHARES = dict(zip(BreakdownPart, [0.5, 0.01, 0.19, 0.1, 0.08, 0.07, 0.03, 0.02, 0.0], strict=True))
RESULT = GoodputResult("mine", "finished", 4, 900.0, SHARES, 3, 2, timeline=[TimelineSpan(0, State.RUNNING, 4)])
INCIDENT = Incident(90, 1200, "slice_down", "slice 3 is gone", 2.5, 7, 1)


def page(result=RESULT, healthy=((0, 4),), **more):
    return ElementTree.fromstring(render_page("A run", ["a fact"], [result], healthy, **more).encode())


def of_class(root, kind):
    """The charts' elements of one CSS class, without the legends' samples."""
    return root.findall(f".//svg[@class='chart']//*[@class='{kind}']")


def text(element):
    return "".join(element.itertext())


def table(root, kind):
    return [[text(cell) for cell in row] for row in root.findall(f".//table[@class='{kind}']//tr")]


def fill(root, kind):
    """The share of each column's height that an area covers."""
    [path] = of_class(root, kind)
    height, level, columns = int(re.match(r"M0 (\d+)", path.get("d"))[1]), 0, []
    for drop, width in re.findall(r"v(-?\d+)h(\d+)", path.get("d")):
        level -= int(drop)
        columns += [level / height] * int(width)
    return columns


def marked_columns(path):
    moves = [int(move) for move in re.findall(r"m(\d+)", path.get("d"))]
    return [sum(moves[: index + 1]) for index in range(len(moves))]


def test_the_bar_lays_the_shares_end_to_end():
    root, left = page(upper_bound=0.9), 0.0
    for part in list(BreakdownPart)[:-1]:
        [bar] = of_class(root, part)
        assert (bar.get("x"), bar.get("width")) == (f"{left:.3%}", f"{SHARES[part]:.3%}")
        left += SHARES[part]
    assert not of_class(root, BreakdownPart.STOPPED)
    assert [line.get("x1") for line in of_class(root, "bound")] == ["90.000%"]


def test_the_table_has_the_figures_with_goodput_first():
    headings, row, bound = table(page(upper_bound=0.9), "figures")
    assert headings[:3] == ["Policy", "Goodput", "Start-up"]
    assert " ".join(row) == "mine 50.00% 1.00% 19.00% 10.00% 8.00% 7.00% 3.00% 2.00% 0.00% 3 2 finished"
    assert bound[:2] == ["upper bound", "90.00%"]
    assert "upper bound" not in text(page().find("body"))


def test_a_tiny_share_is_not_rounded_away():
    shares = dict.fromkeys(BreakdownPart, 0.0) | {BreakdownPart.GOODPUT: 1 - 1e-7, BreakdownPart.START_UP: 1e-7}
    assert table(page(replace(RESULT, shares=shares)), "figures")[1][1:4] == [">99.99%", "<0.01%", "0.00%"]


def test_a_run_that_stopped_says_when_and_why():
    root = page(replace(RESULT, outcome="failed", ended_at=150, reason="out of retries (p.yaml:7)"))
    assert [text(line) for line in root.find(".//dl")] == ["mine stopped after 2m30s", "out of retries (p.yaml:7)"]
    assert not text(page().find(".//dl"))


def test_a_column_stacks_the_shares_of_its_time():
    spans = [
        TimelineSpan(0, State.RUNNING, 4),
        TimelineSpan(100.5, State.DRAINING, 4),  # of no length
        TimelineSpan(100.5, State.WAITING_FOR_SLICES, 0),
        TimelineSpan(100.75, State.RESUMING, 2),
        TimelineSpan(102, State.RUNNING, 2),
        TimelineSpan(600, None, 0),
    ]
    root = page(replace(RESULT, timeline=spans), healthy=[(0, 4), (100.5, 2)])
    assert fill(root, "running") == [1] * 100 + [0.5, 0] + [1] * 498 + [0] * 300
    assert fill(root, "resuming")[99:103] == [1, 0.75, 1, 1]
    assert fill(root, "waiting_for_slices") == [1] * 600 + [0] * 300
    assert not of_class(root, "draining")
    assert fill(root, "in_use") == [1] * 100 + [0.625] + [0.5] * 499 + [0] * 300
    assert fill(root, "healthy") == [1] * 100 + [0.75] + [0.5] * 799
    assert "mean 2.2 of 4, fewest 2" in text(root)


def test_a_short_outage_is_marked_but_not_inflated():
    down = YEAR * 300.5 / 900
    spans = [
        TimelineSpan(0, State.RUNNING, 4),
        TimelineSpan(down, State.WAITING_FOR_SLICES, 0),
        TimelineSpan(down + 1, State.RUNNING, 4),
    ]
    root = page(replace(RESULT, duration=YEAR, timeline=spans), healthy=[(0, 4), (down, 0), (down + 1, 4)])
    assert [marked_columns(path) for path in of_class(root, "mark")] == [[300], [300]]
    assert fill(root, "running") == fill(root, "healthy") == [1] * 900
    assert "fewest 0" in text(root)


def test_what_comes_after_the_end_is_left_out():
    root = page(healthy=[(0, 4), (900, 1), (2000, 0)])
    assert fill(root, "healthy") == [1] * 900
    assert not of_class(root, "mark")


@pytest.mark.parametrize(
    ("duration", "labels"),
    [
        (0.25, "0 50ms 100ms 150ms 200ms 250ms"),
        (5, "0 1s 2s 3s 4s 5s"),
        (200, "0 30s 1m 1m30s 2m 2m30s 3m"),
        (DAY, "0 6h 12h 18h 1d"),
        (YEAR, "0 50d 100d 150d 200d 250d 300d"),
    ],
)
def test_the_time_axis_has_round_labels(duration, labels):
    axis = page(replace(RESULT, duration=duration)).findall(".//svg[@class='chart']")[1][-1]
    assert " ".join(label.text for label in axis.iter("text")) == labels


def test_incidents_are_listed():
    rows = table(page(incidents=[INCIDENT, replace(INCIDENT, recovery=None)]), "incidents")
    assert rows[1] == ["1m30s", "1,200", "slice_down", "slice 3 is gone", "2.5s", "7", "1"]
    assert rows[2][4] == "not recovered"
    assert not table(page(), "incidents")


@pytest.mark.parametrize(
    ("cause", "shown"),
    [
        ("slice_down (rank 1 (slice 1) died)", "rank 1 (slice 1) died"),
        ("slice_down (rank 1 died), with slices 1, 2 down", "rank 1 died, with slices 1, 2 down"),
        ("slice_down (), with slice 1 down", "with slice 1 down"),
        ("unknown (reset), with slice 1 down", "unknown (reset), with slice 1 down"),
    ],
)
def test_a_cause_does_not_repeat_its_event(cause, shown):
    assert table(page(incidents=[replace(INCIDENT, cause=cause)]), "incidents")[1][3] == shown


def test_only_the_latest_incidents_are_listed():
    root = page(incidents=[replace(INCIDENT, step=step) for step in range(MAX_INCIDENTS + 50)])
    assert [row[1] for row in table(root, "incidents")[1:]] == [str(step) for step in range(50, MAX_INCIDENTS + 50)]
    assert "leaving out 50" in text(root)


def documents_with(words):
    """The page and the picture, with these words in every place that takes a user's."""
    results = [replace(RESULT, policy=words, outcome=words, ended_at=1, reason=words)]
    incidents = [replace(INCIDENT, event=words, cause=words)]
    return render_page(words, [words], results, [(0, 4)], incidents, 0.9), picture(results, [(0, 4)], 0.9)


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("</title><script>1</script>", "</title><script>1</script>"),
        ("\"'&amp;]]><!--", "\"'&amp;]]><!--"),
        ("a\0\x1b\ud800\uffff\u202eb", "a" + "\ufffd" * 5 + "b"),
        ("größe\n日本", "größe 日本"),
    ],
)
def test_a_users_text_is_escaped(words, shown):
    for document, plain in zip(documents_with(words), documents_with("PLAIN"), strict=True):
        found, expected = (ElementTree.fromstring(markup.encode()) for markup in (document, plain))
        assert [(tag.tag, tag.attrib) for tag in found.iter()] == [(tag.tag, tag.attrib) for tag in expected.iter()]
        assert text(found) == text(expected).replace("PLAIN", shown)


def test_long_text_keeps_both_ends():
    for document in documents_with("start" + "x" * 100_000 + "end"):
        assert len(document) < 20_000
        assert re.search(">startx+…x+end<", document)


def test_nothing_is_loaded_from_outside():
    html, svg = documents_with("name")
    assert "default-src 'none'" in ElementTree.fromstring(html).find(".//meta[@http-equiv]").get("content")
    for document in html, svg.replace('xmlns="http://www.w3.org/2000/svg"', ""):
        assert not re.search(r'//|url\(|@import|<script|<link|src=|href="[^#]', document)


@pytest.mark.parametrize("duration", [0, 1e-9, 5])
@pytest.mark.parametrize("spans", [[], RESULT.timeline])
@pytest.mark.parametrize("healthy", [[], [(0, 0)]])
def test_an_empty_or_very_short_result_can_be_drawn(duration, spans, healthy):
    result = replace(RESULT, duration=duration, timeline=spans)
    assert "mine" in text(page(result, healthy))
    assert "mine" in text(ElementTree.fromstring(picture([result], healthy, None)))


def noise(count):
    """A year in which no column is like the next, which gives the largest markup."""
    rng = random.Random(0)
    spans = [
        TimelineSpan(YEAR * index / count, rng.choice(list(State)[:4]), rng.randint(0, 4)) for index in range(count)
    ]
    return replace(RESULT, duration=YEAR, timeline=spans), [(span.start, span.slices) for span in spans]


@pytest.mark.parametrize("count", [3_000, 30_000])
def test_the_size_does_not_grow_with_the_spans(count):
    result, healthy = noise(count)
    assert len(render_page("A year", [], [result], healthy)) < 50_000


def test_the_picture_of_six_policies_is_small():
    result, healthy = noise(3_000)
    assert len(picture([result] * 6, healthy, 0.9)) < 65_000
