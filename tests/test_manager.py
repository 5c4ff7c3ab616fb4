"""`Manager`: its pathwaysutils decorators, and `with_policy`."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from commands import command_json
from support import lost_slice, quick, rows_taken, wait_until

import elastic_fsm
from elastic_fsm import ElasticRuntimeError, Manager, Preempted
from elastic_fsm.compat import elastic, manager
from elastic_fsm.compat.tables import TABLE, retry_table
from elastic_fsm.lint.linter import lint


def test_the_package_and_the_drop_in_export_the_same_classes():
    assert elastic_fsm.Manager is manager.Manager
    assert manager.ElasticRuntimeError is ElasticRuntimeError


def test_importing_the_package_does_not_import_jax():
    subprocess.run([sys.executable, "-c", "import sys, elastic_fsm; assert 'jax' not in sys.modules"], check=True)


@pytest.mark.long
def test_the_example_shrinks_grows_and_learns(tmp_path):
    example = Path(__file__).parents[1] / "examples/own_loop.py"
    *attempts, last = subprocess.check_output([sys.executable, example, tmp_path], text=True).splitlines()
    assert attempts == [
        "from step 0 on slices [0, 1, 2], with a batch of 48",
        "from step 20 on slices [0, 2], with a batch of 32",
        "from step 46 on slices [0, 1, 2], with a batch of 48",
    ]
    assert float(last.split()[5]) < 0.05


def test_the_policy_behind_elastic_retry_passes_the_linter():
    assert lint(TABLE) == lint(retry_table(1, 4, 10, 600, attempts=3)) == []


def test_an_attempt_runs_on_an_active_device_and_leaves_no_thread_or_handler():
    elastic_manager, handler = Manager(slices=4, probe=lambda: [2, 3]), signal.getsignal(signal.SIGTERM)
    train = elastic_manager.elastic_retry(minimum_slice_count=2)
    assert train(lambda: (jnp.ones(1).device, signal.getsignal(signal.SIGTERM)))() == (jax.devices()[4], handler)
    wait_until(lambda: not any(thread.name.startswith("elastic-fsm monitor") for thread in threading.enumerate()))


def test_with_no_limit_an_unexplained_error_still_ends_the_run():
    calls = []

    @Manager().elastic_retry(poll_interval=0)
    def train():
        calls.append(1)
        raise jax.errors.JaxRuntimeError("INTERNAL: something broke")

    with pytest.raises(ElasticRuntimeError, match="Elastic attempt 10 failed"):
        train()
    assert len(calls) == 10


@pytest.mark.parametrize("deep_clean", [pytest.param(False, marks=pytest.mark.long), True])
def test_live_arrays_are_deleted_only_with_deep_clean(deep_clean):
    script = f"""
import jax, elastic_fsm
kept, errors = jax.numpy.ones(3), [jax.errors.JaxRuntimeError("DATA_LOSS: gone")]
@elastic_fsm.Manager(deep_clean={deep_clean}).elastic_retry()
def train():
    if errors:
        raise errors.pop()
train()
print(kept.is_deleted())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{deep_clean}\n"


def test_ctrl_c_ends_a_wait_even_if_the_signal_does_not_wake_the_main_thread():
    def probe():
        polls.append(1)
        if len(polls) == 3:
            signal.raise_signal(signal.SIGINT)  # to this thread, as the system may choose
        return []

    polls = []
    with pytest.raises(KeyboardInterrupt):
        Manager(probe=probe).elastic_retry(poll_interval=0.01)(pytest.fail)()


def test_wait_for_slices_takes_a_checker():
    class Checker(elastic.SliceHealthChecker):
        def dispatch(self):
            self.answer = answers.pop(0)

        def validate(self):
            return self.answer

    answers, slices = [set(), {7}, {7, 9}], {7: [], 8: [], 9: []}
    assert elastic.wait_for_slices(2, 0, slice_to_devices=slices, checker=Checker(slices)) == {7, 9}


def test_wait_for_slices_checks_all_of_jaxs_devices_by_default():
    assert elastic.wait_for_slices(timeout=600) == {0}


class OwnLoopJob:
    """Saves every 10 steps, and when it is asked to stop. `faults` maps a step to a function that runs there, once."""

    def __init__(self, policy, run_dir, faults, calls_should_stop=True):
        self.healthy = {0, 1}
        self.saved = 0
        self.attempts = []  # the first step and the slices of each
        self.polls = 0
        self.faults = faults
        self.calls_should_stop = calls_should_stop
        self.manager = Manager(slices=2, probe=self.probe)
        self.run = self.manager.with_policy(policy, run_dir)(self.train)

    def probe(self):
        self.polls += 1
        return self.healthy.copy()

    def train(self):
        self.attempts.append((self.saved, sorted(self.manager.active_slice_indices)))
        for step in range(self.saved, 50):
            self.faults.pop(step, lambda loop: None)(self)
            stop = self.calls_should_stop and self.manager.should_stop()
            if (step + 1) % 10 == 0 or stop:
                self.saved = step + 1
                self.manager.report_progress(self.saved)
            if stop:
                return "stopped"
        return "done"


def raise_loss(loop):
    raise lost_slice()


def lose_slice_1(loop):
    loop.healthy.discard(1)
    raise lost_slice()


def then_wait_for_stop(event):
    return lambda loop: (event(loop), wait_until(loop.manager.should_stop))


def terminate(loop):
    os.kill(os.getpid(), signal.SIGTERM)


def test_progress_refills_the_budget_and_the_journal_is_reported(tmp_path):
    loop = OwnLoopJob(quick(retries={"max": 1}), tmp_path, dict.fromkeys([5, 15, 25], raise_loss))
    assert loop.run() == "done" and [start for start, _ in loop.attempts] == [0, 0, 10, 20]
    report = command_json("report", tmp_path, "--verify")
    assert (report["outcome"], report["retries"], report["stored_step"]) == ("completed", 3, 50)
    assert report["goodput"] > 0 and all(item["recovery"] is not None for item in report["incidents"])


def test_two_losses_with_no_progress_between_exhaust_a_budget_of_one():
    with pytest.raises(ElasticRuntimeError, match=r"retries\.max is 1 at test\.yaml"):
        OwnLoopJob(quick(retries={"max": 1}), None, dict.fromkeys([14, 15], raise_loss)).run()


def test_a_job_shrinks_and_is_later_asked_to_stop_in_order_to_grow(tmp_path):
    loop = OwnLoopJob(
        quick("replica_resize"), tmp_path, {15: lose_slice_1, 33: then_wait_for_stop(lambda loop: loop.healthy.add(1))}
    )
    assert loop.run() == "done" and loop.attempts == [(0, [0, 1]), (10, [0]), (34, [0, 1])]
    assert rows_taken(tmp_path).count("retry") == 1


def test_a_function_that_never_calls_should_stop_is_not_made_to_grow(tmp_path):
    def restore_slice_1(loop):
        loop.healthy.add(1)
        polls = loop.polls
        wait_until(lambda: loop.polls > polls + 3)

    loop = OwnLoopJob(
        quick("replica_resize"), tmp_path, {15: lose_slice_1, 33: restore_slice_1}, calls_should_stop=False
    )
    assert loop.run() == "done" and "grow" not in rows_taken(tmp_path)


def test_sigterm_asks_the_function_to_save_and_the_next_call_continues(tmp_path):
    loop = OwnLoopJob(quick(), tmp_path, {23: then_wait_for_stop(terminate)})
    with pytest.raises(Preempted):
        loop.run()
    assert loop.run() == "done" and loop.attempts == [(0, [0, 1]), (24, [0, 1])]


@pytest.mark.parametrize(
    ("timeouts", "event", "error"),
    [({"drain": "100ms"}, terminate, Preempted), ({"job": "1s", "drain": "1s"}, id, ElasticRuntimeError)],
)
def test_a_function_that_does_not_stop_is_interrupted(timeouts, event, error):
    with pytest.raises(error):
        OwnLoopJob(quick(timeouts=timeouts), None, {3: lambda loop: (event(loop), time.sleep(600))}).run()


def test_a_probe_that_finds_a_slice_down_interrupts_a_stuck_function():
    loop = OwnLoopJob(quick("replica_resize"), None, {15: lambda loop: (loop.healthy.discard(0), time.sleep(600))})
    assert loop.run() == "done" and loop.attempts == [(0, [0, 1]), (10, [1])]


def test_a_bug_is_raised_as_it_is():
    with pytest.raises(ZeroDivisionError):
        OwnLoopJob(quick(), None, {3: lambda loop: 1 / 0}).run()


@pytest.mark.parametrize("error", [ConnectionRefusedError(), TimeoutError("mine"), RuntimeError("NOT_FOUND: key")])
def test_an_error_that_is_not_jaxs_is_not_an_elastic_event(error):
    def train():
        raise error

    with pytest.raises(type(error)) as raised:
        Manager().elastic_retry(max_retries=3)(train)()
    assert raised.value is error and not elastic.is_error_due_to_slice_down(error)


def test_the_callers_arrays_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        arrays = [given := jnp.ones(3), Manager().elastic_retry()(lambda array: array + 1)(given)]
        references = [*map(weakref.ref, arrays)]
        del given, arrays
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("calls_should_stop", [True, False])
def test_sigterm_reaches_a_function_under_both_decorators(calls_should_stop):
    elastic_manager, stops = Manager(), []

    @elastic_manager.with_policy(quick(timeouts={"drain": "1m" if calls_should_stop else "100ms"}))
    @elastic_manager.elastic_retry()
    def train():
        terminate(None)
        stops.append(wait_until(lambda: calls_should_stop and elastic_manager.should_stop()))

    with pytest.raises(Preempted):
        train()
    assert stops == [True] * calls_should_stop and not elastic_manager.should_stop()


def test_with_policy_refuses_a_generator():
    with pytest.raises(TypeError, match="lazy"):
        Manager().with_policy("spot")(lambda: (yield))
