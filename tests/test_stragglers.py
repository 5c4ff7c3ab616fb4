"""Slow hosts, and the learned hang limit."""

import collections
import csv
import dataclasses
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from machine_script import Script
from support import Recorder, init_fn, journal, quick, rows_taken, step_fn

from elastic_fsm import load_policy, run_with_policy
from elastic_fsm.machine import events
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.machine.stragglers import RoundCounter, Straggler, Suspicion, WorkerTiming, find_stragglers
from elastic_fsm.testing import Slow, run_with_faults
from elastic_fsm.training.host_time import HostTimer

TRACES = Path(__file__).parents[2] / "shared" / "data" / "stragglers"
RULES = load_policy("unattended").stragglers


@pytest.mark.skipif(not TRACES.is_dir(), reason=f"the public traces are not in {TRACES}")
@pytest.mark.parametrize(("name", "expected"), [("AR", {0}), ("SE", set()), ("ST", set())])
def test_of_three_real_jobs_the_rule_names_only_the_rank_that_was_slowed(name, expected):
    steps = collections.defaultdict(list)
    with (TRACES / f"straggler_bytedance_{name}.csv").open() as file:
        for row in csv.DictReader(file):
            own = float(row["compute_s"])
            timing = WorkerTiming(
                int(row["rank"]), int(row["dp_rank"]), row["stage"], float(row["span_s"]), own, own, 0
            )
            steps[int(row["step"])].append(timing)
    counter = RoundCounter()
    named = [counter.named(find_stragglers(RULES, timings)) for _, timings in sorted(steps.items())]
    assert {each.rank for each in named if each} == expected


def slow_ranks(healthy_step=0.0, **odd_one):
    usual = WorkerTiming(0, 0, 0, step_seconds=1.0, host_seconds=0.1, least_host_seconds=0.1, probe_seconds=1.0)
    timings = [usual, replace(usual, rank=1, slice=1), replace(usual, rank=2, slice=2, **odd_one)]
    return [each.rank for each in find_stragglers(RULES, timings, healthy_step)]


@pytest.mark.parametrize(
    ("odd_one", "expected"),
    [
        ({"host_seconds": 0.7, "least_host_seconds": 0.6}, [2]),
        ({"probe_seconds": 2.0}, [2]),
        ({"probe_seconds": 2.0, "healthy_step": 0.9}, []),
        ({"host_seconds": 0.3, "least_host_seconds": 0.3}, []),
        ({"host_seconds": 0.29, "least_host_seconds": 0.1, "step_seconds": 0.3}, []),
        ({"host_seconds": 0.7, "least_host_seconds": 0.1}, [2]),
        ({"host_seconds": 0.7, "least_host_seconds": 0.6, "role": 1}, []),
    ],
    ids=[
        "slow host",
        "slow devices",
        "a disturbed probe",
        "hidden by the devices' work",
        "noisy",
        "very slow in most steps",
        "other work",
    ],
)
def test_what_makes_a_worker_slow(odd_one, expected):
    assert slow_ranks(**odd_one) == expected


def test_a_lasting_slowdown_raises_the_suspicion_once_and_a_lone_slow_step_never():
    suspicion = Suspicion()
    seconds = [1.0] * 10 + [50.0] + [1.0] * 10 + [3.0] * 30
    assert [step for step, each in enumerate(seconds) if suspicion.is_raised_by(each, step)] == [23]


def test_a_slowdown_just_after_a_false_alarm_raises_the_suspicion_again():
    suspicion = Suspicion()
    seconds = [1.0] * 10 + [1.5] * 3 + [3.0] * 30
    assert [step for step, each in enumerate(seconds) if suspicion.is_raised_by(each, step)] == [12, 17]


def test_waiting_for_jax_is_not_host_time_and_any_other_wait_is():
    compute = jax.jit(lambda x: jax.lax.fori_loop(0, 30, lambda _, x: jnp.tanh(x @ x), x).sum())
    x, timer = jnp.ones((768, 768)), HostTimer()
    compute(x).block_until_ready()
    for wait in (float, print, np.asarray, jax.block_until_ready, lambda result: result.block_until_ready()):
        started = time.monotonic()
        with timer.measuring():
            threading.Event().wait(0.05)
            began = time.monotonic()
            wait(compute(x))
            in_jax = time.monotonic() - began
        whole = time.monotonic() - started
        assert 0.045 <= timer.seconds < whole - in_jax / 2


# What the machine does about it.


def timed(job, step_seconds=3.0, slow=2, expected=1.0, others=(), **fields):
    straggler = None if slow is None else Straggler(slow, slow, step_seconds, expected, "", others)
    return job.send(events.Timed(job.attempt, step_seconds, straggler, **fields))


def test_a_slow_slice_is_dropped_with_a_snapshot_and_at_no_charge():
    job = Script("unattended").run()
    assert (timed(job), job.run().state.active, job.retries) == ("evict-slice", (0, 1, 3), 0)
    assert (timed(job, 1.3, slow=None), job.poll(), job.poll(at=1800)) == (None, None, "grow")


def test_a_spare_replaces_a_slice_that_is_too_little_slow_to_drop():
    assert timed(Script("unattended").run(), expected=2.2) is None
    job = Script("unattended", slices={"max": 3}).run()
    assert (timed(job, expected=2.2), job.run().state.active) == ("evict-slice", (0, 1, 3))


@pytest.mark.parametrize(
    ("name", "changes", "fields"),
    [
        ("replica_resize", {}, {}),
        ("unattended", {"slices": {"min": "all"}}, {}),
        ("unattended", {"slices": {"sizes": [1, 4]}}, {}),
        ("unattended", {}, {"seconds_left": 100.0, "restart_seconds": 60.0}),
    ],
    ids=["not asked for", "needed", "too few would be left", "nearly finished"],
)
def test_a_slow_slice_stays_where_evicting_it_does_not_pay(name, changes, fields):
    job = Script(name, **changes).run()
    assert (timed(job, **fields), job.state.phase) == (None, "RUNNING")


def test_a_drop_that_has_not_helped_is_undone_and_not_repeated():
    job = Script("unattended").run()
    timed(job, slow=0)
    assert (timed(job.run(), slow=1), job.poll()) == ("undo-eviction", "grow")
    assert (job.run().state.active, timed(job, slow=0)) == ((0, 1, 2, 3), None)
    assert timed(job, step_seconds=9.0, slow=3) == "evict-slice"


def test_two_slow_slices_are_evicted_in_turn_though_the_first_eviction_gains_nothing():
    job = Script("unattended").run()
    assert (timed(job, slow=1, others=(2,)), timed(job.run(), slow=2)) == ("evict-slice", "evict-slice")
    assert job.run().state.active == (0, 3)


def test_a_slice_that_comes_back_slow_stays_out_twice_as_long():
    job = Script("unattended").run()
    for back_at in (1800, 1800 + 3600):
        assert (timed(job), timed(job.run(), 1.3, slow=None)) == ("evict-slice", None)
        assert (job.poll(at=back_at - 1), job.poll(at=back_at)) == (None, "grow")
        job.run()


def test_an_evicted_slice_is_used_if_the_job_cannot_run_without_it():
    job = Script("unattended", slices={"min": 3}).run()
    timed(job)
    job.run().fault("slice_down", healthy={1, 2, 3})
    assert job.run(healthy={1, 2, 3}).state.active == (1, 2, 3)


def test_in_one_process_a_slow_slice_is_found_by_the_probe(tmp_path):
    def step(state, ctx):
        if len(ctx.slices) < 4:
            ctx.finish()
        return step_fn(state, ctx)

    run_with_faults(step, "unattended", [Slow(5, slice=2, factor=20)], init_fn=init_fn, slices=4, run_dir=tmp_path)
    assert ("evict-slice" in rows_taken(tmp_path), journal(tmp_path)[-1]["speed"]["evicted"][0]["slice"]) == (True, 2)


# `timeouts.step: auto`


def learning(floor):
    policy = quick(timeouts={"step": "auto"}, snapshot={"every": "10 steps"})
    return dataclasses.replace(policy, timeouts=dataclasses.replace(policy.timeouts, step=floor))


def test_a_hang_costs_the_learned_limit():
    def step(state, ctx):
        while (ctx.attempt, ctx.step) in ((1, 20), (2, 40)):
            time.sleep(0.01)
        return state + 1

    recorder = Recorder()
    assert run_with_policy(step, learning(0.3), init_fn=lambda ctx: 0, num_steps=50, listeners=[recorder]).state == 50
    hangs = [each for each in recorder.transitions if each.event == "hang"]
    assert [(each.step, "`timeouts.step: auto` gave it" in each.message) for each in hangs] == [(20, True), (40, True)]


@pytest.mark.parametrize("evaluates_at", [5, 10, 11], ids=["between saves", "first after a save", "second"])
def test_a_periodic_evaluation_trips_the_learned_limit_once_even_across_launches(evaluates_at, tmp_path):
    def step(state, ctx):
        for _ in range(80 * (ctx.step % 20 == evaluates_at)):
            time.sleep(0.01)
        return state + 1

    for num_steps in (40, 60):
        run_with_policy(step, learning(0.3), init_fn=lambda ctx: 0, num_steps=num_steps, run_dir=tmp_path)
    assert [line["step"] for line in journal(tmp_path) if line["event"] == "hang"] == [evaluates_at]
