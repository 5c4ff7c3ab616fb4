"""Bad numbers in one process, on a real model."""

import itertools
import logging
import signal

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jobs.watched import Counter, Job, digest, init_fn
from support import Recorder, journal, lost_slice, quick, rows_taken

from elastic_fsm import ElasticRuntimeError, Preempted, load_checkpoint, run_with_policy
from elastic_fsm.checkpoint import catalog
from elastic_fsm.checkpoint.nan_scan import holds_nan
from elastic_fsm.demo import model
from elastic_fsm.machine.schedule import SMALL_STATE_BYTES
from elastic_fsm.report.verify import verify
from elastic_fsm.testing import (
    BadBatch,
    BitFlip,
    Corrupt,
    Loss,
    Notice,
    PassingNaN,
    Sigterm,
    assert_recovers,
    run_with_faults,
)

VERDICT_ROWS = {"replay", "bisect-slices", "quarantine-slice", "skip-data", "out-of-rollbacks", "out-of-skips"}


def watching(name="pause_resume", numerics=None, **changes):
    changes = {"snapshot": {"every": "5 steps"}, "stragglers": {"slower_by": "never"}} | changes
    return quick(name, numerics={"watch": ["loss"]} | (numerics or {}), **changes)


def verdicts(run_dir):
    verify(run_dir / "journal.jsonl")
    return [row for row in rows_taken(run_dir) if row in VERDICT_ROWS]


def known(run_dir):
    return journal(run_dir)[-1]["numerics"]


def skipped(run_dir):
    return [[each["start"], each["stop"]] for each in known(run_dir)["skips"]]


def quarantined(run_dir):
    return [each["slice"] for each in known(run_dir)["quarantined"]]


def checkpoints(run_dir):
    found = catalog.list_checkpoints(catalog.find_storage(str(run_dir)))
    return {each.step: each.summary.new_nan for each in found}


def unbroken(**options):
    return digest(Job(**options).run("pause_resume", slices=4).state)


def counting(loss_of, state_of=lambda state, ctx: state + 1):
    """A step that needs no device."""

    def step_fn(state, ctx):
        if (loss := loss_of(ctx)) is not None:
            ctx.log(loss=loss)
        return state_of(state, ctx)

    return {"step_fn": step_fn, "init_fn": lambda ctx: 0.0}


# The ladder.


@pytest.mark.parametrize("step", [0, 12, 14, 15, 39])
def test_a_passing_nan_ends_bit_identical_with_nothing_skipped(step, tmp_path):
    result = Job(nan_at=[[1, step]]).run(watching("unattended"), slices=4, run_dir=tmp_path)
    assert (digest(result.state), verdicts(tmp_path), skipped(tmp_path)) == (unbroken(), ["replay"], [])
    assert journal(tmp_path)[-1]["budget"]["total_retries"] == 0


def test_passing_nans_at_different_steps_are_not_taken_for_bad_data(tmp_path):
    policy = watching("unattended", snapshot={"every": "never"})
    result = Job(nan_at=[[1, 10], [2, 20], [3, 30]]).run(policy, slices=4, run_dir=tmp_path)
    assert (digest(result.state), skipped(tmp_path), quarantined(tmp_path)) == (unbroken(), [], [])


@pytest.mark.parametrize("draws", [0, 1, 3])
def test_a_poisoned_batch_ends_as_a_run_that_never_had_the_skipped_range(draws, tmp_path):
    result = Job(draws=draws, poisoned=[13 * max(1, draws)]).run(watching(), slices=4, run_dir=tmp_path)
    assert (verdicts(tmp_path), skipped(tmp_path), result.step) == (["replay", "skip-data"], [[12, 32]], 40)
    assert digest(result.state) == unbroken(draws=draws, without=[12, 32])


def test_the_slices_are_cleared_before_the_data_is_blamed(tmp_path):
    result = Job(poisoned=[13]).run(watching("unattended"), slices=4, run_dir=tmp_path)
    assert verdicts(tmp_path) == ["replay", *["bisect-slices"] * 3, "skip-data"]
    assert (digest(result.state), quarantined(tmp_path)) == (unbroken(without=[12, 32]), [])


@pytest.mark.parametrize("interruption", [Loss(14), Sigterm(14), Sigterm(30)])
def test_a_loss_or_a_new_launch_after_a_skip_skips_the_same(interruption, tmp_path):
    job = Job(draws=2, poisoned=[24], waits=True)
    options = {"init_fn": init_fn, "data": job.data, "num_steps": 40, "slices": 4, "run_dir": tmp_path}
    result = run_with_faults(job.step_fn, watching(), [interruption], **options)
    assert digest(result.state) == unbroken(draws=2, without=[11, 31])


def test_a_fault_that_outlasts_a_skip_is_skipped_further(tmp_path):
    Job(poisoned=list(range(13, 45))).run(watching(), slices=4, run_dir=tmp_path)
    assert (verdicts(tmp_path), skipped(tmp_path)) == (["replay", "skip-data", "skip-data"], [[12, 32], [10, 70]])


def test_a_nan_at_every_step_fails_within_the_budget_and_leaves_the_good_checkpoint(tmp_path):
    policy = watching(checkpoint={"every": "2 steps", "keep": 1})
    evidence = r"loss is nan at step 12.* good save of step 8 kept .*numerics.max_rollbacks is 5"
    with pytest.raises(ElasticRuntimeError, match=evidence):
        Job(nan_at=[[0, step] for step in range(12, 40)]).run(policy, slices=4, run_dir=tmp_path)
    assert verdicts(tmp_path) == ["replay", *["skip-data"] * 4, "out-of-rollbacks"]
    assert max(checkpoints(tmp_path)) == journal(tmp_path)[-1]["budget"]["stored_step"] == 8
    assert not any(map(holds_nan, jax.tree.leaves(load_checkpoint(tmp_path))))
    # The skips did not help, so a launch with the bug mended does not make them.
    assert digest(Job().run(policy, slices=4, run_dir=tmp_path).state) == unbroken()


def test_a_nan_from_the_first_step_fails_with_no_checkpoint_and_can_start_again(tmp_path):
    policy = watching(checkpoint={"every": "1 step"})
    with pytest.raises(ElasticRuntimeError, match="loss is nan at step 1"):
        run_with_policy(policy=policy, num_steps=9, run_dir=tmp_path, **counting(lambda ctx: np.nan if ctx.step else 1))
    assert checkpoints(tmp_path) == {}
    assert run_with_policy(policy=policy, num_steps=9, run_dir=tmp_path, **counting(lambda ctx: 1.0)).state == 9


def poisoning(bad_data_steps, logs_every=1):
    """The state is the sum of the data steps used, and turns to NaN at a bad one."""

    def step_fn(state, ctx):
        if ctx.step % logs_every == 0:
            ctx.log(loss=1 + 0 * state)
        return state + (np.nan if ctx.data_step in bad_data_steps else ctx.data_step)

    return {"step_fn": step_fn, "init_fn": lambda ctx: 0.0, "policy": watching(snapshot={"every": "1h"})}


def test_a_poisoned_batch_between_two_rare_readings_is_skipped_at_the_second_try(tmp_path):
    assert np.isfinite(run_with_policy(num_steps=600, run_dir=tmp_path, **poisoning({210}, logs_every=200)).state)
    assert verdicts(tmp_path) == ["replay", "skip-data", "skip-data"]


def test_getting_past_each_of_many_bad_batches_is_progress_however_rare_the_snapshots(tmp_path):
    run_with_policy(num_steps=600, run_dir=tmp_path, **poisoning({100, 200, 300, 400, 500}))
    assert skipped(tmp_path) == [[start, start + 20] for start in (100, 200, 300, 400, 500)]


def test_a_long_stretch_of_bad_data_takes_one_replay(tmp_path):
    run_with_policy(num_steps=60, run_dir=tmp_path, **poisoning(range(20, 156)))
    assert verdicts(tmp_path) == ["replay", *["skip-data"] * 4]


@pytest.mark.parametrize("step", [3, 38], ids=["before the window has filled", "too late for three readings"])
def test_a_gross_blow_up_is_never_kept(step):
    def step_fn(state, ctx):
        ctx.log(loss=state)
        return 1e20 if (ctx.attempt, ctx.step) == (1, step) else state

    assert run_with_policy(step_fn, watching(), init_fn=lambda ctx: 1.0, num_steps=40).state == 1


def test_a_run_that_ends_on_a_mildly_suspect_reading_is_warned(caplog):
    run_with_policy(policy=watching(), num_steps=30, **counting(lambda ctx: 2.0 if ctx.step == 29 else 1.0))
    assert "the run ends on a suspect reading of loss" in caplog.text


def test_a_faulty_slice_that_bad_data_has_hidden_is_found_after_the_skip(tmp_path):
    options = {"init_fn": init_fn, "num_steps": 20, "slices": 4, "run_dir": tmp_path}
    run_with_faults(Job().step_fn, watching("unattended"), [BadBatch(7), Corrupt(7, slice=1)], **options)
    assert (skipped(tmp_path), quarantined(tmp_path)) == ([[7, 27]], [1])


def test_the_budget_for_skipped_data_ends_the_run():
    with pytest.raises(ElasticRuntimeError, match=r"'out-of-skips'.*numerics.skip.total is 30"):
        job = counting(lambda ctx: np.inf if ctx.data_step in (7, 60) else 1.0)
        run_with_policy(policy=watching(numerics={"skip": {"total": 30}}), num_steps=99, **job)


def test_skipping_to_the_end_of_the_data_in_vain_is_no_completion():
    job = counting(lambda ctx: np.nan * (next(ctx.data) + 1))
    with pytest.raises(ElasticRuntimeError, match="the data ran out"):
        run_with_policy(policy=watching(), data=lambda ctx: Counter(end=100), **job)


def test_a_step_can_reject_its_own_result():
    def step_fn(state, ctx):
        if ctx.data_step == 7:
            ctx.reject("an empty batch")
        return [*state, ctx.data_step]

    recorder = Recorder()
    policy = quick(snapshot={"every": "5 steps"}, numerics={"skip": {"initial": 2}})
    result = run_with_policy(step_fn, policy, init_fn=lambda ctx: [], num_steps=10, listeners=[recorder])
    assert result.state == [0, 1, 2, 3, 4, 5, 6, 9, 10, 11]
    assert any("step 7 has rejected its result (an empty batch)" in each.message for each in recorder.transitions)


def test_an_error_that_a_nan_causes_is_not_taken_for_a_bug():
    def loss_of(ctx):
        ctx.log(loss=(loss := np.nan if (ctx.attempt, ctx.step) == (1, 7) else 1.0))
        int(loss)

    assert run_with_policy(policy=watching(), num_steps=10, **counting(loss_of)).state == 10


def test_a_table_of_the_first_release_takes_bad_numbers_for_a_fatal_error(tmp_path):
    with pytest.raises(ElasticRuntimeError, match="loss is nan at step 12"):
        Job(poisoned=[12]).run(watching("tests/data/released/own_table.yaml"), slices=4, run_dir=tmp_path)
    assert list(checkpoints(tmp_path)) == [5]


# Which saves are good.


def test_a_save_is_no_progress_until_the_readings_after_it_have_passed(tmp_path):
    recorder = Recorder()
    job = counting(lambda ctx: np.nan if (ctx.attempt, ctx.step) == (1, 12) else 1.0)
    run_with_policy(policy=watching(), num_steps=20, run_dir=tmp_path, listeners=[recorder], **job)
    [verdict] = [line for line in journal(tmp_path) if line["event"] == "bad_numbers"]
    assert (verdict["budget"]["best_step"], recorder.rollbacks, recorder.commits) == (5, [5], [5, 10, 13, 15, 20])


def test_the_last_save_is_checked_directly():
    job = counting(lambda ctx: 1.0, lambda state, ctx: np.nan if (ctx.attempt, ctx.step) == (1, 11) else state + 1)
    assert run_with_policy(policy=watching(), num_steps=12, **job).state == 12


@pytest.mark.parametrize("logs_every", [1, 10])
@pytest.mark.parametrize("size", [8, SMALL_STATE_BYTES // 4 + 1], ids=["small", "large"])
def test_saves_that_come_faster_than_readings_are_still_checked(size, logs_every, tmp_path):
    def step_fn(state, ctx):
        if ctx.step % logs_every == 0:
            ctx.log(loss=np.nan if ctx.attempt == 1 and ctx.step > 80 and len(recorder.commits) > 1 else 1.0)
        if ctx.attempt == 2:
            ctx.finish()
        return state + 1

    recorder, policy = Recorder(), watching(snapshot={"every": "1 step"})
    result = run_with_policy(step_fn, policy, init_fn=lambda ctx: jnp.zeros(size), listeners=[recorder])
    assert recorder.rollbacks == [recorder.commits[-2]] and recorder.rollbacks[0] > 1
    assert float(result.state[-1]) == result.step


def test_a_save_made_on_sigterm_is_given_up_if_the_next_launch_finds_it_bad(tmp_path):
    def state_of(state, ctx):
        if (ctx.attempt, ctx.step) != (1, 31):
            return state + 1
        signal.raise_signal(signal.SIGTERM)
        return 1e6

    def step_fn(state, ctx):
        ctx.log(loss=1.0 if state < 1e6 else 50.0)
        return state_of(state, ctx)

    options = {"init_fn": lambda ctx: 0.0, "num_steps": 50, "run_dir": tmp_path}
    policy = watching(checkpoint={"every": "10 steps", "keep": 1})
    with pytest.raises(Preempted):
        run_with_policy(step_fn, policy, **options)
    assert list(checkpoints(tmp_path)) == [20, 32]
    assert run_with_policy(step_fn, policy, **options).state == 50


def test_a_job_that_logs_nothing_is_warned_and_still_makes_progress(caplog):
    def state_of(state, ctx):
        if ctx.step == 6 * ctx.attempt:
            raise lost_slice()
        return state + 1

    job = counting(lambda ctx: None, state_of)
    assert run_with_policy(policy=watching(retries={"max": 1}), num_steps=20, **job).state == 20
    assert "no step has given loss to ctx.log yet" in caplog.text


def test_a_watched_value_that_is_part_of_the_donated_state_is_still_checked():
    update = jax.jit(
        lambda state, step: {"steps": state["steps"] + 1, "loss": jnp.sqrt(step) + 0 * jnp.nan_to_num(state["loss"])},
        donate_argnums=0,
    )

    def step_fn(state, ctx):
        state = update(state, -1.0 if (ctx.attempt, ctx.step) == (1, 21) else 1.0)
        ctx.log(loss=state["loss"])
        seen.append(ctx.attempt)
        return state

    seen, init = [], lambda ctx: {"steps": jnp.zeros(()), "loss": jnp.zeros(())}
    assert (run_with_policy(step_fn, watching(), init_fn=init, num_steps=29).state["steps"], seen[-1]) == (29, 2)


def test_a_watched_value_must_be_one_number():
    with pytest.raises(TypeError, match="names loss, which must be one number"):
        run_with_policy(policy=watching(), num_steps=3, **counting(lambda ctx: np.ones(2)))


# Faulty slices.


@pytest.mark.parametrize("index", range(4))
def test_the_slice_that_corrupts_its_results_is_the_only_one_quarantined(index, tmp_path):
    result = Job(corrupt=[index, 12]).run(watching("unattended"), slices=4, run_dir=tmp_path)
    assert (quarantined(tmp_path), skipped(tmp_path), result.step) == ([index], [], 40)
    trials = {line["budget"]["attempt"] for line in journal(tmp_path) if line["event"] == "trial_ended"}
    assert not trials & {line["input"]["attempt"] for line in journal(tmp_path) if line["event"] == "committed"}


@pytest.mark.parametrize("index", range(4))
def test_the_slice_that_flips_one_bit_of_its_replica_is_the_only_one_quarantined(index, tmp_path):
    Job(flip=[index, 12]).run(watching("unattended"), slices=4, run_dir=tmp_path)
    assert (quarantined(tmp_path), verdicts(tmp_path)) == ([index], ["quarantine-slice"])


def test_a_spare_takes_the_place_of_a_faulty_slice_and_the_result_is_bit_identical(tmp_path):
    policy = watching(slices={"min": 3, "max": 3})
    result = Job(corrupt=[1, 12]).run(policy, slices=4, run_dir=tmp_path)
    assert (quarantined(tmp_path), digest(result.state)) == ([1], digest(Job().run(policy, slices=4).state))


def test_a_tie_between_replicas_blames_nobody_and_keeps_the_save_from_counting(tmp_path):
    policy = watching(numerics={"compare_replicas": True})
    assert_recovers(Job().step_fn, policy, [BitFlip(12)], init_fn=init_fn, num_steps=30, slices=2, run_dir=tmp_path)
    assert (quarantined(tmp_path), verdicts(tmp_path)) == ([], ["replay"])


def test_a_trial_that_runs_out_of_memory_is_made_larger(tmp_path):
    def step_fn(state, ctx):
        if len(ctx.slices) < 3:
            raise MemoryError
        return Job(corrupt=[2, 12]).step_fn(state, ctx)

    run_with_policy(step_fn, watching("unattended"), init_fn=init_fn, num_steps=20, slices=4, run_dir=tmp_path)
    assert quarantined(tmp_path) == [2]


def test_the_testing_module_injects_each_fault(tmp_path):
    faults = [PassingNaN(3), BadBatch(12), Loss(16), Corrupt(21, slice=1), BitFlip(31, slice=3)]
    options = {"init_fn": init_fn, "num_steps": 40, "slices": 4, "run_dir": tmp_path, "tolerance": 1e-3}
    assert_recovers(Job().step_fn, watching("unattended"), faults, **options)
    assert (skipped(tmp_path), quarantined(tmp_path)) == ([[12, 32]], [1, 3])


def test_the_testing_module_refuses_a_fault_that_the_policy_cannot_see():
    with pytest.raises(ValueError, match=r"would never notice PassingNaN\(step=3\): numerics.watch is \[\]"):
        run_with_faults(Job().step_fn, "pause_resume", [PassingNaN(3)], init_fn=init_fn, num_steps=9)


@pytest.mark.long
def test_a_real_divergence_of_the_demos_model_is_recovered_and_an_unwatched_one_is_not():
    def step_fn(state, ctx):
        return model.step_fn(state, ctx, rate=1e4 if ctx.data_step == 25 else 1.0)

    def losses(policy):
        recorder = Recorder()
        options = {"init_fn": model.init_fn, "data": model.Batches, "num_steps": 80, "slices": 1}
        run_with_policy(step_fn, policy, listeners=[recorder], **options)
        return [values["loss"] for _, values in recorder.kept]

    watched, unwatched = losses(watching("unattended")), losses("replica_resize")
    assert np.isfinite(unwatched).all() and min(unwatched[26:]) > unwatched[0]
    assert max(watched[25:]) < 0.7 * watched[0]


# Under every policy.


def poison_at_12(state, ctx):
    return state | {"w": state["w"] + (np.nan if ctx.step == 12 else 1)}


def test_checkpoints_with_new_nan_are_marked_and_the_newest_without_is_kept(tmp_path, caplog):
    def init(ctx):
        return {"best": np.nan, "history": jnp.full(400, jnp.nan), "w": jnp.zeros(400, jnp.bfloat16)}

    policy = quick(checkpoint={"every": "5 steps", "keep": 2})
    for num_steps in (20, 40):  # the second launch must still know which NaN was there at the start
        with caplog.at_level(logging.WARNING):
            result = run_with_policy(poison_at_12, policy, init_fn=init, num_steps=num_steps, run_dir=tmp_path)
    assert (result.step, checkpoints(tmp_path)) == (40, {10: "", 35: "state['w']", 40: "state['w']"})
    assert f"elastic-fsm checkpoints rewind {tmp_path} 10" in caplog.text
    assert verdicts(tmp_path) == []


def test_a_watched_launch_passes_over_the_marked_checkpoints(tmp_path):
    options = {"init_fn": lambda ctx: {"w": jnp.zeros(4)}, "run_dir": tmp_path}
    run_with_policy(poison_at_12, quick(checkpoint={"every": "5 steps"}), num_steps=20, **options)
    result = run_with_policy(lambda state, ctx: {"w": state["w"] + 1}, watching(), num_steps=30, **options)
    assert result.state["w"].tolist() == [30] * 4


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "dtype", [np.float16, np.float32, np.float64, np.complex64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
)
def test_the_scan_tells_nan_from_infinity_in_every_type(dtype, sign):
    values = np.array([0, -1, np.inf, -np.inf, 2], np.float32)
    assert not holds_nan(values.astype(dtype))
    values[-1] = np.copysign(np.nan, sign)
    assert holds_nan(values.astype(dtype))


@pytest.mark.long
@settings(max_examples=settings().max_examples // 4)
@given(
    faults=st.lists(
        st.one_of(st.builds(kind, st.integers(0, 23)) for kind in (PassingNaN, Loss, Notice, Sigterm)),
        min_size=1,
        max_size=4,
    ),
    snapshot=st.sampled_from(["1 step", "3 steps", "7 steps", "1ms", "never"]),
    checkpoint=st.sampled_from(["2 steps", "11 steps", "never"]),
)
def test_passing_nans_among_random_faults_give_the_unbroken_result(faults, snapshot, checkpoint, tmp_path_factory):
    nans = sorted(fault.step for fault in faults if isinstance(fault, PassingNaN))
    assume(all(later - earlier > 2 for earlier, later in itertools.pairwise(nans)))  # closer ones look like bad data
    recorder, run_dir = Recorder(), tmp_path_factory.mktemp("run")
    policy = watching(snapshot={"every": snapshot}, checkpoint={"every": checkpoint, "keep": 1})
    options = {"init_fn": init_fn, "num_steps": 24, "slices": 4, "run_dir": run_dir, "listeners": [recorder]}
    assert_recovers(Job().step_fn, policy, faults, **options)
    assert [step for step, _ in recorder.kept] == list(range(24))
    assert (max(checkpoints(run_dir)), set(checkpoints(run_dir).values())) == (24, {""})
    verify(run_dir / "journal.jsonl")
