"""What listeners receive, and that they cannot slow down or break a run."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Recorder, init_fn, lost_slice, quick, step_fn

from elastic_fsm import Listener, run_with_policy

JOB = {"init_fn": init_fn, "num_steps": 20, "slices": 4}


def logging_step(state, ctx):
    state = step_fn(state, ctx)
    ctx.log(total=state["weights"].sum(), weights=state["weights"], note="text")
    if (ctx.attempt, ctx.step) == (1, 13):
        raise lost_slice()
    return state


def test_a_logger_that_rewinds_ends_with_each_step_once_in_order():
    recorder = Recorder()
    result = run_with_policy(logging_step, quick(snapshot={"every": "5 steps"}), listeners=[recorder], **JOB)
    assert [step for step, _ in recorder.kept] == list(range(20))
    assert (recorder.commits, recorder.rollbacks) == ([5, 10, 15, 20], [10])
    step, attempt, values = recorder.logs[-1]
    assert (step, attempt, type(values["total"]), values["note"]) == (19, 2, float, "text")
    assert np.array_equal(values["weights"], result.state["weights"])


def test_a_value_that_the_next_step_donates_is_still_delivered():
    recorder = Recorder()
    run_with_policy(logging_step, quick(), listeners=[recorder], **JOB)
    assert all(np.isclose(values["weights"].sum(), values["total"], atol=1e-3) for _, values in recorder.kept)


def test_a_slow_listener_does_not_hold_up_the_steps():
    stepped = threading.Event()

    class Slow(Recorder):
        def on_log(self, *entry):
            stepped.wait()
            super().on_log(*entry)

    def step(state, ctx):
        ctx.log(step=ctx.step)
        if ctx.step == 99:
            stepped.set()

    recorder = Slow()
    run_with_policy(step, quick(), num_steps=100, listeners=[recorder])
    assert len(recorder.logs) == 100


def test_a_listener_that_raises_is_reported_once_and_the_run_goes_on(caplog):
    class Broken(Listener):
        def on_log(self, step, attempt, values):
            raise OSError("no network")

    recorder = Recorder()
    assert run_with_policy(logging_step, quick(), listeners=[Broken(), recorder], **JOB).step == 20
    assert len(recorder.kept) == 20
    assert caplog.text.count("Broken.on_log failed") == 1


def test_logging_inside_jit_says_what_to_do():
    def step(state, ctx):
        jax.jit(lambda value: ctx.log(value=value))(jnp.ones(()))

    with pytest.raises(TypeError, match="log it in step_fn"):
        run_with_policy(step, quick(), num_steps=1, listeners=[Recorder()])
