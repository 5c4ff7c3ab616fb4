"""Durations, intervals, slice counts and guards."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic_fsm import PolicyError, load_policy
from elastic_fsm.policy.guards import GuardError, compile_guard
from elastic_fsm.policy.loader import override
from elastic_fsm.policy.quantities import Interval, format_duration, parse_duration
from elastic_fsm.policy.vocabulary import Facts

FACTS = Facts(*[0] * len(Facts._fields))._replace(retries=2, max_retries=3, max_total_retries=math.inf, saving=True)


def changed(**changes):
    return override(load_policy("pause_resume"), changes, "p.yaml")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("250ms", 0.25),
        ("30s", 30),
        ("10m", 600),
        ("1.5h", 5400),
        ("1h30m", 5400),
        ("1H 30 M", 5400),
        ("1m500ms", 60.5),
        ("2d1h1m1s", 176461),
        ("Never", math.inf),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == changed(timeouts={"job": text}).timeouts.job == seconds


@pytest.mark.parametrize(
    "text", ["", " ", "30", "s", "-1s", "1.2.3s", "1mm", "1h30", "30m1h", "1s1s", "1,5h", "1e3s", "1w", "nan", "12:00"]
)
def test_a_doubtful_duration_is_refused(text):
    with pytest.raises(ValueError, match="is not a duration"):
        parse_duration(text)
    with pytest.raises(PolicyError, match="write a duration with its units"):
        changed(timeouts={"job": text})


@pytest.mark.parametrize("text", ["0s", "250ms", "1.5s", "1m", "1h30m", "2d5s", "never"])
def test_durations_print_as_they_are_written(text):
    assert format_duration(parse_duration(text)) == text


@given(st.integers(0, 10**9))
def test_whole_seconds_survive_printing(seconds):
    assert parse_duration(format_duration(seconds)) == seconds


@pytest.mark.parametrize(
    ("text", "interval"),
    [("50 steps", Interval(steps=50)), ("1 Step", Interval(steps=1)), ("2m", Interval(120)), ("never", Interval())],
)
def test_intervals(text, interval):
    assert changed(snapshot={"every": text}).snapshot.every == interval
    assert interval.never == (text == "never")


@pytest.mark.parametrize(
    ("slices", "total", "sizes"),
    [
        ({}, 4, [4]),
        ({"min": 2}, 4, [2, 3, 4]),
        ({"min": "75%"}, 6, [5, 6]),
        ({"min": "28%", "max": 7}, 25, [7]),  # 0.28 * 25 is above 7 in floating point
        ({"min": 1, "max": "50%"}, 5, [1, 2]),
        ({"min": 1, "max": "1%"}, 4, [1]),
        ({"max": 3}, 4, [3]),
        ({"max": 9}, 4, [4]),
        ({"min": 2, "sizes": [8, 4, 2, 1]}, 6, [2, 4]),
    ],
)
def test_the_sizes_that_may_step(slices, total, sizes):
    assert changed(slices=slices).sizes(total) == sizes


@pytest.mark.parametrize(
    ("slices", "message"),
    [({"min": 5}, "slices.min is above the 4 that this job can use"), ({"sizes": [8]}, "has no size from 4 to 4")],
)
def test_a_policy_that_no_size_of_the_job_can_meet(slices, message):
    with pytest.raises(PolicyError, match=f"^p.yaml:1:1: .*{message}"):
        changed(slices=slices).sizes(4)


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("retries < max_retries", True),
        ("retries < 2", False),
        ("retries <= 2", True),
        ("retries > 2", False),
        ("retries >= 2", True),
        ("retries == 2", True),
        ("retries != 2", False),
        ("1 < retries < 3", True),
        ("1 < retries < 2", False),
        ("total_retries >= max_total_retries", False),
        ("saving and not leaving", True),
        ("saving or leaving and finished", True),
        ("(saving or leaving) and finished", False),
        ("saving == True", True),
        ("false", False),
        ("  Retries < MAX_RETRIES\n  AND saving", True),
    ],
)
def test_guards(text, holds):
    assert compile_guard(text).holds(FACTS) == holds


def test_a_guard_tells_its_variables():
    assert compile_guard("not saving or retries < 3").variables == {"saving", "retries"}


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("retrys < 3", "did you mean 'retries'?"),
        ("retries", "compare it, as in `retries > 0`"),
        ("saving > 0", "treats a flag as a number"),
        ("saving < leaving", "treats a flag as a number"),
        ("retries is 3", "compare with <, <=, >, >=, == or !="),
        ("retries + 1 < 3", "only compares variables and whole numbers"),
        ("retries < 2.5", "only compares variables and whole numbers"),
        ("retries == 'x'", "only compares variables and whole numbers"),
        ("retries.real < 3", "only compares variables and whole numbers"),
        ("print(retries)", "only compares variables and whole numbers"),
        ("saving && leaving", "cannot read the guard"),
        ("retries = 3", "cannot read the guard"),
        ("not " * 30 + "saving", "at most 20 deep"),
        ("saving and " * 50 + "saving", "at most 500 characters"),
    ],
)
def test_a_bad_guard_says_what_to_write(text, advice):
    with pytest.raises(GuardError) as caught:
        compile_guard(text)
    (problem,) = caught.value.problems
    assert advice in problem
