"""How a job in one process recovers from errors, lost slices and timeouts, and when it stops instead."""

import contextlib
import errno
import logging
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.errors import JaxRuntimeError
from jax.sharding import NamedSharding
from support import EVERYWHERE, Recorder, bits, init_fn, journal, lost_slice, quick, rows_taken, step_fn, wait_until

from elastic_fsm import ElasticRuntimeError, PolicyError, load_policy, run_with_policy

JOB = {"init_fn": init_fn, "num_steps": 20, "slices": 4}
EVERY_5 = {"every": "5 steps"}


@pytest.fixture(scope="module")
def unbroken():
    return bits(run_with_policy(step_fn, "pause_resume", **JOB).state)


def failing(errors):
    """Returns a step function that raises the errors in `errors[step]`, one each time that step runs."""
    pending = {step: list(raised) for step, raised in errors.items()}

    def step(state, ctx):
        state = step_fn(state, ctx)
        if pending.get(ctx.step):
            raise pending[ctx.step].pop(0)
        return state

    return step


def test_the_call_with_two_arguments_runs_until_finish(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def step(state, ctx):
        if ctx.step == 6:
            ctx.finish()
        return (state or 0) + 1

    result = run_with_policy(step, "policies/pause_resume.yaml")
    assert (result.state, result.step) == (7, 7)
    assert not list(tmp_path.iterdir())


def test_a_loss_repeats_only_the_steps_since_the_last_snapshot(unbroken):
    seen, inner = [], failing({13: [lost_slice()]})

    def step(state, ctx):
        seen.append((ctx.attempt, ctx.step))
        return inner(state, ctx)

    result = run_with_policy(step, quick(snapshot=EVERY_5), **JOB)
    assert bits(result.state) == unbroken
    assert seen == [(1, step) for step in range(14)] + [(2, step) for step in range(10, 20)]


def test_the_run_pauses_until_every_slice_is_back(unbroken):
    polls_while_down = []

    def probe():
        if has_failed and len(polls_while_down) < 5:
            polls_while_down.append(True)
            return [0, 1, 3]
        return range(4)

    has_failed = False

    def step(state, ctx):
        nonlocal has_failed
        assert ctx.slices == (0, 1, 2, 3)
        assert ctx.attempt == 1 or len(polls_while_down) == 5
        if ctx.step == 7 and not has_failed:
            has_failed = True
            raise lost_slice()
        return step_fn(state, ctx)

    assert bits(run_with_policy(step, quick(snapshot=EVERY_5), probe=probe, **JOB).state) == unbroken


def with_async_error(array, mesh):
    """Returns an array whose computation fails on the devices, some time after this call has returned."""

    def fail(shard):
        raise lost_slice()

    def on_each(shard):
        return jax.pure_callback(fail, jax.ShapeDtypeStruct(shard.shape, shard.dtype), shard)

    return jax.jit(jax.shard_map(on_each, mesh=mesh, in_specs=EVERYWHERE, out_specs=EVERYWHERE, check_vma=False))(array)


@pytest.mark.parametrize("at", [0, 9, 11, 19])
def test_an_error_that_surfaces_late_is_never_committed(at, unbroken):
    def step(state, ctx):
        state = step_fn(state, ctx)
        if (ctx.attempt, ctx.step) == (1, at):
            state["weights"] = with_async_error(state["weights"], ctx.mesh)
        return state

    recorder = Recorder()
    result = run_with_policy(step, quick(snapshot=EVERY_5), listeners=[recorder], **JOB)
    assert bits(result.state) == unbroken
    assert recorder.rollbacks == [at // 5 * 5]
    assert recorder.events.count("slice_down") == 1
    jax.effects_barrier()  # raises if the lost attempt's error is still on record


def test_a_loss_that_a_logging_call_swallows_is_still_recovered(unbroken):
    def step(state, ctx):
        state = step_fn(state, ctx)
        with contextlib.suppress(Exception):
            if (ctx.attempt, ctx.step) == (1, 12):
                state["weights"] = with_async_error(state["weights"], ctx.mesh)
            float(state["weights"].sum())
        return state

    recorder = Recorder()
    assert bits(run_with_policy(step, quick(snapshot=EVERY_5), listeners=[recorder], **JOB).state) == unbroken
    assert recorder.rollbacks == [10]


def test_a_loss_that_only_the_probe_sees_is_recovered(unbroken):
    recorder, down = Recorder(), threading.Event()

    def probe():
        return range(1, 4) if down.is_set() and "slice_down" not in recorder.events else range(4)

    def step(state, ctx):
        if (ctx.attempt, ctx.step) == (1, 7):
            down.set()
            wait_until(lambda: "slice_down" in recorder.events)
        return step_fn(state, ctx)

    result = run_with_policy(step, quick(snapshot=EVERY_5), probe=probe, listeners=[recorder], **JOB)
    assert bits(result.state) == unbroken
    assert recorder.rollbacks == [5]


def run_through_200_preemptions(recorder, bug_at=None):
    def step(count, ctx):
        if ctx.step == bug_at:
            raise ZeroDivisionError("mine")
        if ctx.step == 2 * ctx.attempt and ctx.attempt <= 200:
            raise JaxRuntimeError("UNAVAILABLE: The TPU worker was preempted")
        return (count or 0) + 1

    policy = quick(snapshot={"every": "1 step"}, retries={"max": 1})
    return run_with_policy(step, policy, num_steps=402, listeners=[recorder])


def test_many_preemptions_with_progress_between_them_do_not_use_up_the_retries():
    """ray-project/ray issue 50640"""
    recorder = Recorder()
    assert run_through_200_preemptions(recorder).state == 402
    assert recorder.events.count("preempted") == 200


def test_a_bug_after_many_preemptions_still_stops_the_run():
    with pytest.raises(ZeroDivisionError, match="mine"):
        run_through_200_preemptions(Recorder(), bug_at=401)


def test_the_same_internal_error_on_healthy_slices_stops_within_the_limit():
    """ray-project/ray PR 41285"""
    errors = [JaxRuntimeError("INTERNAL: something is off") for _ in range(20)]
    with pytest.raises(ElasticRuntimeError, match=r"likely-bug.*retries.unexplained is 3 at \w+:\d+:\d+") as raised:
        run_with_policy(failing({7: errors}), quick(snapshot=EVERY_5), **JOB)
    assert raised.value.__cause__ is errors[3]


def test_used_up_retries_name_the_policy_line_and_chain_the_last_cause():
    errors = [lost_slice() for _ in range(5)]
    with pytest.raises(ElasticRuntimeError, match=r"out-of-retries.*retries.max is 2 at test.yaml") as raised:
        run_with_policy(failing({3: errors}), quick(retries={"max": 2}), **JOB)
    assert raised.value.__cause__ is errors[2]


def test_out_of_memory_is_raised_unchanged_with_no_retry():
    """AI-Hypercomputer/maxtext PR 4124"""
    attempts = []

    def step(state, ctx):
        attempts.append(ctx.attempt)
        return jnp.ones(2**50, jnp.uint8).block_until_ready()

    with pytest.raises(JaxRuntimeError, match=r"(?i)out of memory"):
        run_with_policy(step, quick(), num_steps=1)
    assert attempts == [1]


def test_a_bug_is_raised_unchanged_after_the_newest_snapshot_is_written(tmp_path, unbroken):
    bug = KeyError("mine")
    with pytest.raises(KeyError) as raised:
        run_with_policy(failing({13: [bug]}), quick(snapshot=EVERY_5), run_dir=tmp_path, **JOB)
    assert raised.value is bug
    assert raised.traceback[-1].name == "step"
    assert [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == ["10"]
    assert bits(run_with_policy(step_fn, quick(), run_dir=tmp_path, **JOB).state) == unbroken


def test_a_loss_during_a_save_restores_the_checkpoint_before_and_later_saves_are_written(tmp_path, unbroken):
    """AI-Hypercomputer/maxtext PR 5260"""

    class LostOnce:
        """A save asks for the data's position once it has begun."""

        lost = False

        def __init__(self, ctx):
            self.ctx = ctx

        def get_state(self):
            if self.ctx.step == 10 and not LostOnce.lost:
                LostOnce.lost = True
                raise lost_slice()
            return 0

        def set_state(self, position):
            pass

    recorder, policy = Recorder(), quick(snapshot={"every": "never"}, checkpoint={**EVERY_5, "keep": "all"})
    result = run_with_policy(step_fn, policy, data=LostOnce, run_dir=tmp_path, listeners=[recorder], **JOB)
    assert bits(result.state) == unbroken
    assert recorder.rollbacks == [5]
    assert sorted(int(folder.name) for folder in (tmp_path / "checkpoints").iterdir()) == [5, 10, 15, 20]


def test_a_transient_storage_error_is_retried(unbroken):
    """facebook/Ax PR 4362"""
    recorder, blip = Recorder(), OSError(errno.ESTALE, "Stale file handle")
    result = run_with_policy(failing({8: [blip]}), quick(snapshot=EVERY_5), listeners=[recorder], **JOB)
    assert bits(result.state) == unbroken
    assert recorder.events.count("transient") == 1


def test_the_job_limit_ends_a_run_that_never_stalls_and_holds_until_it_is_raised(tmp_path):
    """facebook/Ax PR 4362: the stall timeout and the job limit are separate."""

    def step(count, ctx):
        return (count or 0) + 1

    def finish(count, ctx):
        ctx.finish()
        return step(count, ctx)

    for function in (step, finish):
        with pytest.raises(ElasticRuntimeError, match=r"out-of-time.*timeouts.job is 500ms"):
            run_with_policy(function, quick(timeouts={"job": "500ms"}), run_dir=tmp_path)
    assert "retry" not in rows_taken(tmp_path)
    result = run_with_policy(finish, quick(), run_dir=tmp_path)
    assert result.state == result.step


def test_the_job_limit_ends_a_stuck_step():
    def stuck(state, ctx):
        threading.Event().wait()

    with pytest.raises(ElasticRuntimeError, match=r"timeouts.job"):
        run_with_policy(stuck, quick(timeouts={"job": "300ms", "first_step": "never"}))


def test_the_wait_for_slices_times_out():
    with pytest.raises(ElasticRuntimeError, match=r"3 of 4 slices are healthy.*timeouts.wait is 1s"):
        run_with_policy(step_fn, quick(timeouts={"wait": "1s"}), probe=lambda: [0, 1, 2], **JOB)


def test_a_probe_that_never_answers_cannot_hold_up_the_wait():
    release = threading.Event()
    policy = quick(timeouts={"wait": "200ms"}, slices={"probe_timeout": "10ms"})
    with pytest.raises(ElasticRuntimeError, match=r"timeouts.wait"):
        run_with_policy(step_fn, policy, probe=release.wait, **JOB)
    release.set()


@pytest.mark.parametrize("answer", [[True] * 4, {0: True, 1: False}, None, [4]])
def test_a_probe_with_a_bug_stops_the_run(answer):
    with pytest.raises(ValueError, match=r"it must return .*ids"):
        run_with_policy(step_fn, quick(), probe=lambda: answer, **JOB)


def test_a_wait_on_a_probe_that_only_fails_is_blamed_on_the_probe():
    def probe():
        raise ConnectionError("no route to the health service")

    with pytest.raises(ElasticRuntimeError, match="never answered") as raised:
        run_with_policy(step_fn, quick(timeouts={"wait": "1s"}), probe=probe, **JOB)
    assert isinstance(raised.value.__cause__, ConnectionError)


def test_a_restore_that_hangs_times_out_and_is_retried(unbroken):
    def hook(ctx):
        if ctx.attempt == 1:
            threading.Event().wait()

    recorder = Recorder()
    result = run_with_policy(step_fn, quick(timeouts={"resume": "2s"}), on_attempt=hook, listeners=[recorder], **JOB)
    assert bits(result.state) == unbroken
    assert (recorder.transitions[1].source, recorder.transitions[1].event) == ("RESUMING", "timeout")


def run_with_a_flapping_slice(stable_for):
    """One slice comes and goes for 40 polls. Returns each attempt's number of slices, and the recorder."""
    polls, recorder, sizes = [], Recorder(), []

    def probe():
        polls.append(None)
        return range(4) if len(polls) % 4 in (2, 3) or len(polls) > 40 else range(3)

    def step(count, ctx):
        if len(polls) > 40 and (stable_for != "0s" or len(ctx.slices) == 4):
            ctx.finish()
        return (count or 0) + 1

    policy = quick("replica_resize", slices={"stable_for": stable_for}, retries={"max": "never"})
    options = {"slices": 4, "probe": probe, "listeners": [recorder]}
    result = run_with_policy(step, policy, on_attempt=lambda ctx: sizes.append(len(ctx.slices)), **options)
    assert result.state == result.step
    return sizes, recorder


def test_a_flapping_slice_causes_a_save_before_each_growth():
    """pytorch/elastic issue 97"""
    sizes, recorder = run_with_a_flapping_slice(stable_for="0s")
    growths = [index for index, t in enumerate(recorder.transitions) if (t.source, t.event) == ("RUNNING", "polled")]
    assert growths
    assert all(recorder.transitions[index + 1].step in recorder.commits for index in growths)
    assert len(sizes) <= 22  # no more resizes than the slice had changes


def test_stable_for_keeps_a_flapping_slice_out():
    sizes, _ = run_with_a_flapping_slice(stable_for="1h")
    assert sizes == [3]


def test_an_edited_table_changes_the_next_run(tmp_path, unbroken):
    file = tmp_path / "policy.yaml"
    file.write_text("version: 1\nextends: pause_resume\n")
    assert bits(run_with_policy(failing({3: [lost_slice()]}), file, **JOB).state) == unbroken
    with file.open("a") as text:
        text.write("transitions:\n  - {from: RUNNING, on: slice_down, to: FAILED}\n")
    with pytest.raises(ElasticRuntimeError, match=r"policy.yaml:4:5"):
        run_with_policy(failing({3: [lost_slice()]}), file, **JOB)


def test_the_users_error_rules_come_first(unbroken):
    policy = quick(errors=[{"type": "KeyError", "contains": "shard", "kind": "transient"}])
    assert bits(run_with_policy(failing({3: [KeyError("shard 7")]}), policy, **JOB).state) == unbroken


def test_fail_fast_never_retries():
    with pytest.raises(ElasticRuntimeError, match=r"retries.max is 0"):
        run_with_policy(failing({3: [lost_slice()]}), "fail_fast", **JOB)


def test_a_policy_that_the_job_cannot_meet_is_refused_before_any_step(tmp_path):
    with pytest.raises(PolicyError, match=r"slices.min is above the 4"):
        run_with_policy(step_fn, quick(slices={"min": 5}), run_dir=tmp_path / "run", **JOB)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_steps": -1}, "at least 0"),
        ({"num_steps": 1.5}, "whole number"),
        ({"slices": 3}, "evenly into 3"),
        ({"init_fn": {}}, "init_fn must be a function"),
        ({"listeners": [print]}, "not a listener"),
        ({"run_dir": "gs://bucket/run"}, "mounted file system"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_with_policy(step_fn, load_policy("pause_resume"), **JOB | options)


def test_a_step_that_returns_none_raises_a_clear_error():
    with pytest.raises(TypeError, match="must return the new state"):
        run_with_policy(lambda state, ctx: None, quick(), **JOB)


def test_deep_dispatch_of_collectives_does_not_deadlock():
    @jax.jit
    def mix(values):
        return values - values.mean() + 1

    def init(ctx):
        return jax.device_put(np.zeros(8, np.float32), NamedSharding(ctx.mesh, EVERYWHERE))

    result = run_with_policy(lambda values, ctx: mix(mix(mix(values))), quick(), init_fn=init, num_steps=500, slices=4)
    assert result.state.tolist() == [1] * 8


def test_each_transition_is_one_log_line_that_says_why_and_what_comes_next(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "elastic_fsm"):
        run_with_policy(failing({7: [lost_slice()]}), quick(snapshot=EVERY_5), run_dir=tmp_path, **JOB)
    lines = [record.getMessage() for record in caplog.records if record.name == "elastic_fsm"]
    lines.remove("restoring step 5 from memory")
    assert len(lines) == sum("to" in line for line in journal(tmp_path))
    assert lines[2].startswith("RUNNING -> DRAINING at step 7: slice_down (")
    assert lines[2].endswith("a slice is gone); cleaning up (retry 1 of 10)")


def test_it_works_off_the_main_thread_and_says_that_signals_are_not_handled(unbroken, caplog):
    results = []
    thread = threading.Thread(
        target=lambda: results.append(run_with_policy(failing({7: [lost_slice()]}), quick(), **JOB))
    )
    thread.start()
    thread.join()
    assert bits(results[0].state) == unbroken
    assert "signals are not handled" in caplog.text
