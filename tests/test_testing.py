"""`elastic_fsm.testing`, the fault injection that users apply to their own jobs."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Recorder, bits, init_fn, quick, step_fn

from elastic_fsm import run_with_policy
from elastic_fsm.testing import Hang, Loss, Notice, Sigterm, assert_recovers, run_with_faults

JOB = {"init_fn": init_fn, "num_steps": 24, "slices": 4}


def test_a_sound_job_passes_under_a_bundled_policy():
    faults = [Loss(3, slice=2), Hang(6), Notice(9), Sigterm(12)]
    assert assert_recovers(step_fn, "pause_resume", faults, **JOB).step == 24


def test_a_job_that_keeps_state_outside_fails_and_names_the_leaf():
    hidden = itertools.count()

    def step(state, ctx):
        return {"good": ctx.step, "bad": next(hidden) % 10}

    with pytest.raises(AssertionError, match=r"1 of 2 leaves end differently: state\['bad'\]"):
        assert_recovers(step, "pause_resume", [Loss(3)], num_steps=10)


def test_a_fault_that_the_run_never_reaches_fails_the_test():
    with pytest.raises(AssertionError, match="without reaching"):
        run_with_faults(step_fn, "pause_resume", [Loss(99)], **JOB)


def test_a_fault_on_a_slice_that_does_not_exist_is_refused():
    with pytest.raises(ValueError, match="a slice that the job lacks"):
        run_with_faults(step_fn, "pause_resume", [Loss(1, slice=4)], **JOB)


@pytest.fixture(scope="module")
def unbroken():
    return bits(run_with_policy(step_fn, "pause_resume", **JOB).state)


steps, slices, outages = st.integers(0, 23), st.integers(0, 3), st.sampled_from(["1ms", "30ms"])
losses = st.builds(Loss, steps, slices, outages)
notices = st.builds(Notice, steps, slices, outages)
intervals = st.sampled_from(["1 step", "3 steps", "7 steps", "1ms", "never"])


@pytest.mark.long
@settings(max_examples=settings().max_examples // 4)
@given(
    name=st.sampled_from(["pause_resume", "replica_resize", "spot"]),
    faults=st.lists(losses | notices | st.builds(Sigterm, steps) | st.builds(Hang, steps), min_size=1, max_size=5),
    snapshot=intervals,
    checkpoint=st.sampled_from(["11 steps", "never"]),
    on_disk=st.booleans(),
)
def test_random_faults_give_the_unbroken_result(
    name, faults, snapshot, checkpoint, on_disk, unbroken, tmp_path_factory
):
    def step(state, ctx):
        ctx.log(step=ctx.step)
        return step_fn(state, ctx)

    recorder, run_dir = Recorder(), tmp_path_factory.mktemp("run") if on_disk else None
    policy = quick(name, snapshot={"every": snapshot}, checkpoint={"every": checkpoint})
    result = run_with_faults(step, policy, faults, run_dir=run_dir, listeners=[recorder], **JOB)
    assert bits(result.state) == unbroken
    assert [step for step, _ in recorder.kept] == list(range(24))
    assert recorder.commits == sorted(recorder.commits)
