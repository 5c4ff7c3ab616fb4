"""Slow and corrupt slices, bad batches and NaNs cost in a simulation what can be worked out by hand.

Unless a test says otherwise, there are 4 slices for 1000s, a step takes 1s, a snapshot comes every 30 steps, and saves
and restarts are free.
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from commands import command, command_json

from elastic_fsm import load_policy
from elastic_fsm.machine.skips import SkippedRange
from elastic_fsm.policy.loader import override
from elastic_fsm.sim.costs import Costs, SnapshotSurvival
from elastic_fsm.sim.readers import ReadOptions, read_trace
from elastic_fsm.sim.replay import TraceReplay
from elastic_fsm.sim.trace import Change, ChangeKind, Trace, TraceError

EXAMPLE = ["--trace", Path(__file__).parents[1] / "examples/silent_faults.csv", "--slices", 8]
NO_COSTS = Costs(snapshot=0, save=0, restore=0, restart=0)
FIXED_SIZE = {"slices": {"min": "all"}}


def change(time, index, kind, factor=3.0):
    return Change(time, index, ChangeKind(kind), factor=factor)


class Replayed:
    def __init__(self, changes, name="unattended", costs=NO_COSTS, size=4, duration=1000, **settings):
        policy = override(load_policy(name), settings, "test.yaml")
        replay = TraceReplay(name, policy, Trace(size, [change(*each) for each in changes], duration), costs, False)
        self.result = replay.run()
        self.state = replay._state
        self.seconds = {part: round(share * duration, 6) for part, share in self.result.shares.items() if share}


def read(tmp_path, text, **options):
    (tmp_path / "trace.csv").write_text(text)
    return read_trace(tmp_path / "trace.csv", ReadOptions(slices=4, **options))


# Bad numbers.


@pytest.mark.parametrize(("time", "lost"), [(100.5, 101 - 90), (92.5, 93 - 60), (93.5, 94 - 90)])
def test_a_passing_nan_goes_back_to_a_save_that_three_readings_have_passed(time, lost):
    run = Replayed([(time, None, "nan")])
    assert run.seconds == {"goodput": 1000 - lost, "lost_work": lost}
    assert (run.result.attempts, run.result.retries, run.state.numerics.skips) == (2, 0, ())


def test_a_nan_in_the_last_step_of_a_drain_is_not_saved():
    run = Replayed([(100.2, None, "nan"), (100.5, 0, "notice")])
    assert run.seconds["lost_work"] == 11


def test_a_rollback_uses_the_older_checkpoint_if_the_newer_is_unchecked_and_memory_is_lost():
    changes = [(201, 0, "down"), (201, 0, "up"), (203.5, None, "nan")]
    costs = replace(NO_COSTS, snapshot_survives=SnapshotSurvival.NEVER)
    run = Replayed(changes, costs=costs, checkpoint={"every": "100 steps"})
    # Step 200 is restored at 201, and step 202 goes bad. The checkpoint of step 100 is the newest good one.
    assert run.seconds == {"goodput": 896, "lost_work": 1 + 103}


def test_a_bad_batch_strikes_twice_and_is_then_skipped():
    run = Replayed([(100.5, None, "bad_batch")], **FIXED_SIZE)
    assert run.seconds == {"goodput": 978, "lost_work": 22}
    assert run.state.numerics.skips == (SkippedRange(99, 119),)


def test_a_bad_batch_strikes_in_every_trial_so_no_slice_is_blamed():
    run = Replayed([(100.5, None, "bad_batch")])
    # Three trials of 11 steps, each on half of the slices.
    assert run.seconds == {"goodput": 945, "lost_work": 22 + 16.5, "idle_slices": 16.5}
    assert (run.result.attempts, run.state.numerics.quarantined) == (6, ())


def test_a_second_bad_batch_counts_in_data_steps():
    run = Replayed([(100.5, None, "bad_batch"), (522.5, None, "bad_batch")], **FIXED_SIZE)
    assert run.state.numerics.skips == (SkippedRange(99, 119), SkippedRange(519, 539))


def test_a_bad_batch_between_attempts_poisons_the_next_step():
    run = Replayed([(5, None, "bad_batch")], costs=replace(NO_COSTS, restart=10), **FIXED_SIZE)
    assert run.state.numerics.skips == (SkippedRange(0, 20),)


@pytest.mark.parametrize("index", range(4))
def test_the_corrupt_slice_is_the_only_one_quarantined(index):
    run = Replayed([(100.5, index, "corrupt")])
    assert [each.slice for each in run.state.numerics.quarantined] == [index]
    assert (run.state.numerics.skips, run.state.active) == ((), tuple(sorted({0, 1, 2, 3} - {index})))


def test_a_repaired_slice_leaves_quarantine():
    run = Replayed([(100.5, 2, "corrupt"), (500, 2, "up")])
    assert (run.state.numerics.quarantined, run.state.active) == ((), (0, 1, 2, 3))


def test_a_corrupt_spare_does_no_harm():
    result = Replayed([(100, 3, "corrupt")], slices={"max": 3}).result
    assert (result.attempts, result.goodput) == (1, 0.75)


def test_a_job_that_cannot_drop_its_corrupt_slice_fails_with_the_good_save():
    run = Replayed([(100.5, 2, "corrupt")], **FIXED_SIZE)
    assert (run.result.outcome, run.seconds["goodput"]) == ("failed", 90)
    assert "max_rollbacks" in run.result.reason


@pytest.mark.parametrize("fault", [(None, "nan"), (None, "bad_batch"), (1, "corrupt")])
def test_unwatched_all_work_after_bad_numbers_is_lost(fault):
    run = Replayed([(100.5, *fault), (300, 1, "up"), (500, 0, "notice")], "replica_resize")
    assert (run.result.outcome, run.seconds["goodput"]) == ("completed", 100)
    assert "bad numbers at step 100 went unseen" in run.result.reason


@pytest.mark.parametrize(("kind", "is_spoiled"), [("nan", False), ("bad_batch", True)])
def test_unwatched_a_loss_before_the_next_save_undoes_only_a_passing_fault(kind, is_spoiled):
    run = Replayed([(100.5, None, kind), (110, 0, "down"), (110, 0, "up")], "pause_resume")
    assert ("unseen" in run.result.reason, run.seconds["goodput"] == 100) == (is_spoiled, is_spoiled)


# Slow slices.


def test_the_wait_for_a_slow_slice_is_lost_work():
    run = Replayed([(100, 2, "slow"), (400, 2, "up")], "replica_resize")
    assert (run.seconds, run.result.attempts) == ({"goodput": 800, "lost_work": 200}, 1)


def test_evicting_a_slow_slice_beats_keeping_it():
    evicting, keeping = (Replayed([(100, 2, "slow")], stragglers={"evict": evict}) for evict in (True, False))
    # It is named after 18 slow steps, at 154.
    assert evicting.seconds == {"goodput": 118 + 846 * 0.75, "lost_work": 36, "idle_slices": 846 * 0.25}
    assert evicting.state.active == (0, 1, 3)
    assert evicting.state.speed.seconds_before_eviction is None  # the next attempt was timed too
    assert keeping.seconds == {"goodput": 400, "lost_work": 600}


def test_a_slow_slice_stays_if_the_job_would_be_slower_without_it():
    run = Replayed([(100, 1, "slow", 1.8)], size=2)
    assert (run.seconds["goodput"], run.result.attempts) == (600, 1)


def test_a_slow_slice_is_evicted_once_a_spare_has_come_back():
    run = Replayed([(0, 3, "down"), (100, 1, "slow"), (500, 3, "up")], slices={"min": 3, "max": 3})
    assert (run.state.active, run.result.attempts) == ((0, 2, 3), 2)


def test_two_slow_slices_are_both_evicted():
    run = Replayed([(100, 1, "slow"), (100, 2, "slow")])
    assert (run.state.active, run.result.attempts) == ((0, 3), 3)


def test_an_eviction_that_did_not_help_is_undone():
    run = Replayed([(100, 1, "slow"), (160, 2, "slow")])  # the second slows down as the first is evicted
    assert (run.state.active, run.state.speed.evicted, run.result.attempts) == ((0, 1, 2, 3), (), 3)


def test_a_slice_that_stays_slow_is_tried_again_less_and_less_often():
    # It is let back in after 30m, 1h, 2h and 4h, and each time it is named again 23 slow steps later.
    assert Replayed([(0, 2, "slow")], duration=30 * 1800).result.attempts == 10


# The learned limit on a step.


@pytest.mark.parametrize(("step", "limit"), [(1, 10), (30, 150)])
def test_a_hang_costs_the_learned_limit(step, limit):
    run = Replayed([(300, None, "hang")], costs=replace(NO_COSTS, step=step))
    assert (run.seconds["lost_work"], run.result.retries) == (limit, 1)


def test_a_hang_before_the_limit_is_learned_costs_the_first_steps_limit():
    assert Replayed([(2, None, "hang")], duration=4000).seconds["lost_work"] == 2 + 1800


def test_a_slowdown_past_the_learned_limit_is_taken_for_a_hang_once():
    run = Replayed([(90, 2, "slow", 20)], **FIXED_SIZE)
    assert (run.result.retries, run.result.attempts) == (1, 2)


# Traces and commands.


def test_the_new_events_are_read(tmp_path):
    rows = "time;slice;event;Factor\n9;1;up;\n1;1;Slow;2,5\n2;2;slow;\n3;;bad_batch;\n4;;NaN;\n5;0;corrupt;n/a\n"
    assert read(tmp_path, rows, skip_bad_rows=True).changes == [
        change(1, 1, "slow", 2.5),
        change(2, 2, "slow"),
        change(3, None, "bad_batch"),
        change(4, None, "nan"),
        change(5, 0, "corrupt"),
        change(9, 1, "up"),
    ]


@pytest.mark.parametrize("factor", ["fast", "0.5", "-2", "inf", "1e9"])
def test_a_factor_that_makes_no_sense_is_refused(tmp_path, factor):
    with pytest.raises(TraceError, match=f"trace.csv:2: .{factor}. is not a factor; write how many times as long"):
        read(tmp_path, f"time,slice,event,factor\n1,1,slow,{factor}\n")


def test_the_rest_of_a_trace_begins_with_the_faults_that_stand():
    changes = [change(1, 0, "slow", 2), change(2, 1, "corrupt"), change(3, 2, "slow"), change(4, 2, "up")]
    rest = Trace(4, [*changes, change(5, None, "nan")], 20).after(10)
    assert rest.changes == [change(0, 0, "slow", 2), change(0, 1, "corrupt")]


def test_a_generated_trace_has_the_faults_at_their_rates(tmp_path):
    rates = ["--slow", 0.5, "--corrupt", 0.25, "--bad-batch-every", "1h", "--nan-every", "2h"]
    text = command("generate-trace", "--slices", 4, "--mtbf", "2h", "--repair", "1s", *rates).stdout
    kinds = Counter(each.kind for each in read(tmp_path, text).changes)
    expected = {"up": 1440, "slow": 720, "corrupt": 360, "down": 360, "bad_batch": 720, "nan": 360}
    assert kinds == pytest.approx(expected, rel=0.15)


def test_simulate_says_which_policy_let_bad_numbers_through():
    output = command("simulate", "replica_resize", "unattended", *EXAMPLE).stdout
    assert "replica_resize: bad numbers at step" in output
    assert "unattended: " not in output


def test_tune_works_with_unattended(tmp_path):
    found = command_json("tune", "unattended", *EXAMPLE, "--spares", 0, "-o", tmp_path / "tuned.yaml")
    before, after = (result["goodput"] for result in found["tuned_on"])
    assert 0.7 < before <= after
    assert load_policy(tmp_path / "tuned.yaml").numerics.watch
