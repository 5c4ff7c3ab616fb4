"""When polls and saves fall due."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from machine_script import ALL, Script

from elastic_fsm.machine.actions import Poll
from elastic_fsm.machine.schedule import Progress, next_poll, next_save, poll
from elastic_fsm.policy.quantities import Interval


def due(job, last_poll=None):
    return next_poll(job.policy, job.state, last_poll)


def test_waiting_polls_at_once_and_then_on_a_grid():
    job = Script(now=3.0)
    assert [due(job), due(job, 3), due(job, 14.5), due(job, 1000)] == [3, 13, 23, 1003]
    assert poll(job.state) == Poll(0, "WAITING_FOR_SLICES", busy=())


def test_running_polls_after_one_interval():
    job = Script(now=3.0).run()
    assert (due(job), poll(job.state)) == (13, Poll(1, "RUNNING", busy=ALL))


@pytest.mark.parametrize("reach", [Script.poll, lambda job: job.run().finish(), Script.tick])
def test_resuming_draining_and_failed_do_not_poll(reach):
    job = Script()
    reach(job)
    assert due(job) == math.inf


def test_a_poll_falls_on_the_end_of_a_backoff():
    job = Script(retries={"backoff": {"jitter": 0}})
    job.run().fault("hang")
    job.run().fault("hang")
    job.drained()
    assert [due(job), due(job, 0), due(job, 1)] == [0, 1, 10]


def test_a_poll_falls_on_the_end_of_a_grace_time_and_of_stable_for():
    job = Script(preemption={"grace": "4s"}, slices={"stable_for": "3s"})
    job.notice(0)
    job.poll()
    assert (due(job, 0), job.poll(at=4), due(job, 4), job.poll(at=7)) == (4, None, 7, "start")


@given(st.floats(0, 2e9), st.integers(0, 10**6), st.sampled_from(["1ms", "100ms", "7s"]))
def test_rounding_never_repeats_a_poll_or_skips_one(start, polls, interval):
    job = Script(now=start, slices={"poll_interval": interval})
    seconds = job.policy.slices.poll_interval
    last = start + polls * seconds
    assert last < due(job, last) < last + 1.01 * seconds


@pytest.mark.parametrize(
    ("every", "last", "expected"),
    [
        (Interval(steps=50), Progress(0, 0), (50, math.inf)),
        (Interval(steps=50), Progress(50, 9), (100, math.inf)),
        (Interval(steps=50), Progress(73, 9), (100, math.inf)),
        (Interval(seconds=30), Progress(73, 9), (math.inf, 39)),
        (Interval(), Progress(73, 9), (math.inf, math.inf)),
    ],
)
def test_counted_saves_fall_on_multiples_and_timed_ones_follow_the_last(every, last, expected):
    assert next_save(every, last) == expected
