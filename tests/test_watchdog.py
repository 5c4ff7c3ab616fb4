"""Detecting and interrupting a hung step in a job of one process."""

import cProfile
import threading
import time

import jax
import numpy as np
import pytest
from support import Recorder, quick

from elastic_fsm import ElasticRuntimeError, run_with_policy


def test_a_hung_step_has_its_stack_dumped_and_is_run_again(caplog):
    def wait_for_a_dead_peer():
        try:
            threading.Event().wait()
        except Exception:
            pytest.fail("the interruption must pass a step's own handlers")

    def step(count, ctx):
        if (ctx.attempt, ctx.step) == (1, 3):
            wait_for_a_dead_peer()
        return (count or 0) + 1

    assert run_with_policy(step, quick(timeouts={"step": "300ms"}), num_steps=6).state == 6
    assert "in wait_for_a_dead_peer" in caplog.text
    assert "timeouts.step is 300ms" in caplog.text


def test_the_watchdog_goes_by_finished_device_work_not_by_dispatch():
    release, recorder = threading.Event(), Recorder()
    recorder.on_transition = lambda transition: transition.event == "hang" and release.set()

    @jax.jit
    def update(values, blocks):
        # Large enough that the CPU client does not run it on the calling thread.
        return jax.pure_callback(lambda v, b: (b and release.wait(), v + 1)[1], values, values, blocks)

    def step(values, ctx):
        return update(values, (ctx.attempt, ctx.step) == (1, 3))

    def init(ctx):
        return jax.numpy.zeros(2**16)

    result = run_with_policy(
        step,
        quick(timeouts={"step": "500ms"}),
        init_fn=init,
        num_steps=50,
        listeners=[recorder],
        mesh=lambda grid: jax.sharding.Mesh(grid[:1, :1], ("slice", "device")),
    )
    assert release.is_set()
    assert np.all(result.state == 50)


@pytest.mark.parametrize("slow_step", [0, 3], ids=["first step", "ctx.allow"])
def test_a_step_with_a_longer_limit_of_its_own_is_not_a_hang(slow_step):
    def step(state, ctx):
        if ctx.step == slow_step:
            if slow_step:
                ctx.allow("1h")
            time.sleep(1.5)

    recorder = Recorder()
    run_with_policy(step, quick(timeouts={"step": "1s"}), num_steps=slow_step + 1, listeners=[recorder])
    assert "hang" not in recorder.events


def test_ctx_allow_applies_to_one_step_only():
    def step(state, ctx):
        if ctx.step == 2:
            ctx.allow("never")
        if ctx.step == 3:
            threading.Event().wait()

    with pytest.raises(ElasticRuntimeError, match=r"timeouts.step is 200ms"):
        run_with_policy(step, quick(timeouts={"step": "200ms"}, retries={"max": 0}), num_steps=5)


def test_the_first_step_has_a_limit_too():
    with pytest.raises(ElasticRuntimeError, match=r"timeouts.first_step is 100ms") as raised:
        run_with_policy(
            lambda *_: threading.Event().wait(), quick(timeouts={"first_step": "100ms"}, retries={"max": 1})
        )
    assert isinstance(raised.value.__cause__, TimeoutError)


def test_a_busy_step_is_interrupted_off_the_main_thread_too():
    def step(count, ctx):
        while (ctx.attempt, ctx.step) == (1, 2):
            pass
        return (count or 0) + 1

    results = []
    policy = quick(timeouts={"step": "200ms"})
    thread = threading.Thread(target=lambda: results.append(run_with_policy(step, policy, num_steps=4)))
    thread.start()
    thread.join()
    assert results[0].state == 4
    assert cProfile.Profile().runcall(lambda: "a profiler still works") == "a profiler still works"
