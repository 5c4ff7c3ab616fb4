"""The machine's rules for bad numbers, without JAX."""

import csv
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from machine_script import Script

from elastic_fsm import load_policy
from elastic_fsm.machine import events, skips
from elastic_fsm.machine.actions import Abort, Close, Discard
from elastic_fsm.machine.bisection import Bisection, Trial, next_move
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.machine.numerics import NumericFault
from elastic_fsm.machine.readings import SpikeRule, SuspectSteps
from elastic_fsm.machine.replicas import ReplicaChecksum, outvoted_slices
from elastic_fsm.machine.skips import SkippedRange
from elastic_fsm.runtime.history import history_of
from elastic_fsm.runtime.journal import Entry, describe

LOSSES = Path(__file__).parents[2] / "shared" / "data" / "losses"
needs_public_logs = pytest.mark.skipif(not LOSSES.is_dir(), reason=f"the public training logs are not in {LOSSES}")
RULES = load_policy("unattended").numerics


def alarms(readings):
    rule = SpikeRule(RULES.spike, "loss")
    return [fault[0] for step, reading in readings if (fault := rule.judge(step, reading))]


def public_log(name):
    with (LOSSES / name).open() as file:
        return [(int(row["step"]), float(row["loss"])) for row in csv.DictReader(file)]


@needs_public_logs
@pytest.mark.parametrize("name", ["llmc_gpt2_124m.csv", "nanogpt_124m_muon.csv", "llm360_mamba3b.csv"])
def test_a_healthy_log_causes_no_rollback(name):
    assert alarms(public_log(name)) == []


@needs_public_logs
def test_k2s_spike_is_caught_at_its_third_reading():
    before = [reading for reading in public_log("k2_65b_main.csv") if reading[0] < 80_393]
    spike = [reading for reading in public_log("k2_65b_training_spikes.csv") if 80_393 <= reading[0] <= 80_527]
    first = alarms(before + spike)[0]
    assert (first.first, first.last) == (80_393, 80_395)


def steady(*more):
    return list(enumerate([2 + step % 3 / 100 for step in range(30)] + list(more)))


def test_two_high_readings_are_a_blip_and_three_are_a_spike():
    assert alarms(steady(9, 9, 2, 9, 9, 2)) == []
    assert alarms(steady(9, 9, 9)) == [SuspectSteps(since=29, first=30, last=32)]


@pytest.mark.parametrize("reading", [math.nan, math.inf, -math.inf])
def test_nan_and_infinity_count_at_once_and_take_in_the_suspect_readings_before_them(reading):
    assert alarms([(0, reading)]) == [SuspectSteps(0, 0, 0)]
    assert alarms(steady(9, reading)) == [SuspectSteps(29, 30, 31)]


def test_a_rule_that_was_saved_in_the_middle_of_a_spike_goes_on_with_it():
    rule = SpikeRule(RULES.spike, "loss")
    for step, reading in steady(9, 9):
        rule.judge(step, reading)
    assert SpikeRule(RULES.spike, "loss", rule.to_json()).judge(32, 9)[0] == SuspectSteps(29, 30, 32)


@pytest.mark.parametrize(
    ("crcs", "outvoted"), [("aaaa", None), ("aaba", {2}), ("abac", set()), ("ab", set()), ("aabac", {2, 4})]
)
def test_only_a_strict_majority_of_replicas_names_a_slice(crcs, outvoted):
    assert outvoted_slices(ReplicaChecksum("x", index, ord(crc)) for index, crc in enumerate(crcs)) == outvoted


def bisect(active, spares, sizes, has_fault):
    """The slice that is blamed, and the trials that it took."""
    bisection = Bisection(tuple(range(active)))
    while (move := next_move(bisection, range(active + spares), sizes)).trial:
        bisection = replace(bisection, trials=(*bisection.trials, Trial(move.trial, has_fault(move.trial))))
    return move.culprit, bisection.trials


@given(data=st.data(), active=st.integers(2, 70), spares=st.integers(0, 2))
def test_bisection_blames_the_faulty_slice_after_trials_of_one_size(data, active, spares):
    sizes = sorted(data.draw(st.sets(st.integers(1, active - 1), min_size=1)) | {active})
    faulty = data.draw(st.integers(0, active - 1))
    culprit, trials = bisect(active, spares, sizes, lambda slices: faulty in slices)
    assert culprit == faulty
    assert len({len(trial.slices) for trial in trials}) == 1 and len(trials[0].slices) in sizes


def test_a_thousand_slices_are_bisected_within_the_default_budget():
    assert len(bisect(1000, 0, range(1, 1001), lambda slices: 777 in slices)[1]) <= 12 <= RULES.max_trials


@pytest.mark.parametrize("has_fault", [lambda slices: True, lambda slices: False, lambda slices: len(slices) == 4])
@pytest.mark.parametrize("spares", [0, 1, 4])
def test_a_fault_that_goes_by_the_data_or_the_size_blames_no_slice(has_fault, spares):
    assert bisect(4, spares, range(1, 5), has_fault)[0] is None


def test_the_first_skip_covers_the_suspect_reading_however_rarely_values_are_logged():
    assert skips.plan_skip(RULES.skip, SuspectSteps(100, 200, 400), 200, [], 0, most_back=150) == (181, 201)


def test_a_skip_that_grows_backwards_passes_over_what_is_skipped_already():
    earlier = [SkippedRange(50, 70)]
    start, stop = skips.plan_skip(RULES.skip, SuspectSteps(51, 52, 52), 72, earlier, 1, most_back=52)
    assert (start, stop, skips.total_steps([*earlier, SkippedRange(start, stop)])) == (32, 92, 60)


def bad_numbers(job, step=12, **fields):
    return job.send(
        events.NumbersBad(job.attempt, NumericFault(SuspectSteps(step - 1, step, step), "", step, **fields))
    )


def test_only_a_checked_save_earns_rollbacks_and_retries_back():
    job = Script("unattended").run()
    bad_numbers(job)
    job.run().fault("transient")
    job.run().commit(5)
    job.stored(5)
    assert (job.state.numerics.rollbacks, job.retries) == (1, 1)
    job.send(events.Checked(5))
    assert (job.state.numerics.rollbacks, job.retries) == (0, 0)


def test_the_saves_in_doubt_are_given_up_before_the_attempt_is_aborted_or_the_run_ends():
    for rollbacks, then in ((1, Abort), (0, Close)):
        job = Script("unattended", numerics={"max_rollbacks": rollbacks}).run()
        job.send(events.Checked(5))
        bad_numbers(job)
        assert (job.actions[0], type(job.actions[1])) == (Discard(5), then)


def test_a_launch_after_a_crash_gives_up_the_saves_that_the_last_one_had_not_yet():
    job = Script("unattended").run()
    job.send(events.Checked(5))
    bad_numbers(job)
    job.send(events.Started(4, job.state.budget, numerics=job.state.numerics))
    assert (job.actions, job.state.numerics.rollbacks) == ([Discard(5)], 1)


def test_a_new_supervisor_takes_the_good_snapshot_from_the_hosts_and_not_the_one_in_doubt():
    job, entries = Script("unattended").run(), []
    fault = NumericFault(SuspectSteps(11, 12, 12), "")
    for event in (events.Committed(1, 5), events.Checked(5), events.Committed(1, 10), events.NumbersBad(1, fault)):
        job.send(event)
        entries.append(Entry.of(0, describe(event, job.state, None, 0)))
    assert [history_of(entries).may_continue_from(1, step) for step in (5, 10)] == [True, False]


def test_a_trial_does_not_grow():
    job = Script("unattended").run()
    bad_numbers(job)
    assert bad_numbers(job.run()) == "bisect-slices"
    assert (job.run().state.active, job.poll()) == ((0, 1), None)


def quarantined_job():
    job = Script("unattended").run()
    assert bad_numbers(job, outvoted=(2,)) == "quarantine-slice"
    assert job.run().state.active == (0, 1, 3)
    return job


def test_a_quarantine_ends_with_its_time():
    job = quarantined_job()
    assert (job.poll(at=86_399), job.poll(at=86_400)) == (None, "grow")


def test_a_quarantine_ends_with_new_hosts_and_not_with_a_restart_of_the_old_ones():
    job = quarantined_job()
    job.send(events.Replaced(frozenset({2}), same_hosts=frozenset({2})))
    assert job.poll() is None
    job.send(events.Replaced(frozenset({2})))
    assert job.poll() == "grow"
