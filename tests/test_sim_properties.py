"""Skipping polls and saves changes no result: the simulator agrees with a reference that skips nothing."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sim_reference import StepByStepLoop, StepByStepReplay

from elastic_fsm import load_policy
from elastic_fsm.policy.bundled import bundled_policies
from elastic_fsm.policy.loader import override
from elastic_fsm.sim.costs import Costs, ReturnDetection, SnapshotSurvival
from elastic_fsm.sim.loop import LoopTiming, StepLoop
from elastic_fsm.sim.replay import simulate
from elastic_fsm.sim.trace import SILENT_FAULTS, Change, ChangeKind, Trace

BUNDLED = [load_policy(name) for name in bundled_policies()]
MESSAGES = ["", "DATA_LOSS: gone", "UNAVAILABLE: Socket closed", "RESOURCE_EXHAUSTED: Out of memory", "preempted"]
GROW = {"name": "grow", "from": "RUNNING", "on": "polled", "to": "DRAINING", "do": "snapshot"}
TABLES = [
    [],
    [],
    [GROW | {"guard": "usable_slices > active_slices and progressed"}],
    [GROW | {"guard": "usable_slices > active_slices and retries == 0"}],
    [{"name": "grow", "from": "RUNNING", "on": "polled", "guard": "usable_slices > active_slices", "to": "RESUMING"}],
    [{"name": "heed-notice", "remove": True}],
    [{"name": "at-once", "from": "RUNNING", "on": "slice_down", "to": "RESUMING", "do": "charge"}],
    [{"name": "idle", "from": "RUNNING", "on": "polled", "guard": "healthy_slices < 2"}],
]


def durations(*seconds):
    return st.sampled_from([value if value == "never" else f"{value}s" for value in seconds])


intervals = durations(0.3, 1, 4, 7.5, 20, "never") | st.integers(1, 12).map("{} steps".format)
amounts = st.sampled_from([0, 0, 0.1, 0.5, 1, 3, 7])
costs = st.builds(
    Costs,
    **dict.fromkeys(["snapshot", "save", "write", "restore", "restart", "compile", "cold_start", "detect"], amounts),
    step=st.sampled_from([0.7, 1, 2.5]),
    notice=st.sampled_from([0, 0, 2, 10]),
    snapshot_survives=st.sampled_from(SnapshotSurvival),
    returns=st.sampled_from(ReturnDetection),
)


@st.composite
def policies(draw):
    changes = {
        "slices": {"poll_interval": draw(durations(0.7, 1, 5, 10)), "stable_for": draw(durations(0, 0, 3, 11))},
        "retries": {"max": draw(st.sampled_from([1, 3, 50]))},
        "timeouts": {
            "job": draw(durations("never", "never", 90)),
            "wait": draw(durations("never", "never", 20)),
            "step": draw(durations(600, 9, 9, 2) | st.just("auto")),
            "first_step": draw(durations(600, 9, 5)),
            "save": draw(durations(600, 600, 5)),
            "resume": draw(durations(600, 600, 8)),
            "drain": draw(durations(2, 25)),
        },
        "preemption": {"grace": draw(durations(4, 30))},
        "snapshot": {"every": draw(intervals)},
        "checkpoint": {"every": draw(intervals)},
        "numerics": draw(st.sampled_from([{}, {"watch": ["loss"], "quarantine_for": "40s"}])),
        "stragglers": draw(st.sampled_from([{}, {"evict": True, "avoid_for": "30s"}])),
        "transitions": draw(st.sampled_from(TABLES)),
    }
    changes["slices"] |= draw(st.sampled_from([{}, {"min": 1}, {"min": 1, "max": 2}]))
    return override(draw(st.sampled_from(BUNDLED)), changes, "generated.yaml")


@st.composite
def traces(draw):
    slices, changes, down, time = draw(st.integers(1, 4)), [], set(), 0.0
    gaps = st.sampled_from([0, 0, 0.5, 1, 2, 5, 10, 13.37, 30])
    kinds = st.sampled_from(
        [ChangeKind.DOWN] * 5
        + [ChangeKind.NOTICE] * 2
        + [ChangeKind.HANG, ChangeKind.ERROR, ChangeKind.UP]
        + draw(st.sampled_from([[], sorted(SILENT_FAULTS) * 3]))
    )
    for gap, index, kind in draw(st.lists(st.tuples(gaps, st.integers(0, slices - 1), kinds), max_size=20)):
        time, kind = time + gap, ChangeKind.UP if index in down else kind
        down = down | {index} if kind is ChangeKind.DOWN else down - {index}
        changes.append(Change(time, index, kind, draw(st.sampled_from(MESSAGES)) if kind is ChangeKind.ERROR else ""))
    return Trace(slices, changes, time + draw(st.sampled_from([1, 10, 60])))


def check_against_the_reference(policy, trace, costs):
    result = simulate("p", policy, trace, costs, timeline=True)
    assert result == StepByStepReplay(policy, trace, costs).run()
    assert math.isclose(sum(result.shares.values()), 1) and min(result.shares.values()) >= 0
    assert result.goodput <= trace.availability() + 1e-9


@given(policies(), traces(), costs)
def test_the_replay_matches_one_that_takes_every_poll_and_save(policy, trace, costs):
    check_against_the_reference(policy, trace, costs)


@pytest.mark.long
@settings(max_examples=4 * settings.default.max_examples)
@given(policies(), traces(), costs)
def test_the_replay_matches_the_reference_on_many_more_cases(policy, trace, costs):
    check_against_the_reference(policy, trace, costs)


@given(intervals, intervals, costs, st.integers(0, 40), st.integers(0, 40), st.lists(st.integers(0, 10**9), min_size=1))
def test_the_loop_is_where_the_schedule_puts_it(snapshot, checkpoint, costs, stored, ahead, times):
    policy = override(BUNDLED[0], {"snapshot": {"every": snapshot}, "checkpoint": {"every": checkpoint}}, "p")
    timing, start = LoopTiming(policy, costs), stored + ahead
    loop, reference = StepLoop(timing, start, stored), StepByStepLoop(policy, timing, start, stored)
    assert [loop.after(step) for step in range(start, start + 300)] == [
        *map(reference.after, range(start, start + 300))
    ]
    for elapsed in times + [time - time % 100_000 for time in times]:
        assert loop.at(elapsed) == reference.at(elapsed)
