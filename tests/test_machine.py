"""The machine under the bundled tables, one scenario a test: which row an event takes, and which actions follow."""

import math
from pathlib import Path

import pytest
from machine_script import ALL, Script

from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Abort, Close, Resume, Run, Save, StepPlan, Write
from elastic_fsm.policy.vocabulary import LOSSES, State, Trigger

PREEMPTED = ("DRAINING", "preempted")
RELEASED_TABLE = Path(__file__).parent / "data/released/own_table.yaml"  # no row on write_failed or data_ended


def test_a_run_without_faults():
    job = Script()
    assert (job.poll([0, 1, 2]), job.state.phase) == (None, "WAITING_FOR_SLICES")
    assert (job.poll(), job.actions) == ("start", [Resume(1, ALL)])
    assert (job.send(events.Resumed(1, 0)), job.actions) == ("run", [Run(1)])
    assert (job.poll(), job.actions) == (None, [])
    assert (job.finish(), job.actions) == ("finish", [Save(1, to_disk=True)])
    assert (job.drained(), job.actions) == ("complete", [Close(1, salvage=False, timeout=25)])
    job.send(events.Closed())
    assert (job.ending, job.state.closed, job.state.next_deadline) == (("DRAINING", "completed"), True, math.inf)


def test_deciding_adds_nothing_to_the_users_log(caplog):
    caplog.set_level("INFO")
    assert (Script().run().fault("hang"), caplog.messages) == ("retry", [])


# Retries


@pytest.mark.parametrize("kind", LOSSES)
def test_losses_spend_retries_until_none_is_left(kind):
    job = Script(retries={"max": 2})
    for attempt in (1, 2):
        assert (job.run().fault(kind), job.actions, job.retries) == ("retry", [Abort(attempt)], attempt)
    assert (job.run().fault(kind), job.ending) == ("out-of-retries", ("FAILED", "failed", "retries.max"))


@pytest.mark.parametrize("kind", ["fatal", "out_of_memory"])
def test_a_bug_is_not_retried_and_failed_is_final(kind):
    job = Script().run()
    assert (job.fault(kind), job.actions) == ("bug", [Close(1, salvage=False, timeout=25)])
    assert [job.poll(), job.signal(), job.fault("hang"), job.drained(), job.tick()] == [None] * 5
    assert job.ending == ("FAILED", "failed")


def test_only_a_commit_beyond_the_best_step_refills():
    job = Script().run()
    job.commit(10)
    job.fault("slice_down")
    job.run().commit(10)
    assert job.retries == 1
    job.commit(11)
    assert (job.retries, job.state.budget.total_retries) == (0, 1)


def test_progress_does_not_refill_the_lifetime_limit():
    job = Script(retries={"total": 1}).run()
    job.fault("transient")
    job.run().commit(10)
    assert (job.fault("transient"), job.ending) == ("out-of-retries", ("FAILED", "failed", "retries.total"))


def test_one_incident_is_charged_once():
    job = Script().run()
    assert [job.poll([0]), job.fault("slice_down"), job.fault("hang"), job.fault("fatal")] == ["retry", *[None] * 3]
    job.run()
    assert (job.send(events.Faulted(1, Trigger.SLICE_DOWN)), job.retries) == (None, 1)


def test_unknown_errors_on_healthy_slices_have_a_smaller_limit():
    job = Script(retries={"unexplained": 1})
    assert job.run().fault("unknown", healthy=[0]) == "retry"
    assert job.run().fault("unknown", healthy=ALL) == "retry"
    assert job.run().fault("unknown", healthy=[0]) == "retry"
    assert job.run().fault("unknown", healthy=ALL) == "likely-bug"
    assert job.ending == ("FAILED", "failed", "retries.unexplained")


def test_a_preempted_error_is_free_only_after_new_progress():
    job = Script().run()
    job.commit(5)
    assert (job.fault("preempted"), job.actions, job.retries) == ("preempted-after-progress", [Abort(1)], 0)
    job.run().commit(5)
    assert (job.fault("preempted"), job.retries) == ("retry", 1)


@pytest.mark.parametrize("kind", LOSSES)
def test_fail_fast_stops_at_the_first_loss_even_after_progress(kind):
    job = Script("fail_fast").run()
    job.commit(5)
    assert job.fault(kind) == "out-of-retries"


def waits(count, now=0.0, **backoff):
    job = Script(now=now, retries={"max": "never", "backoff": backoff})
    return [job.run().fault("transient") and job.state.backoff_until - job.now for _ in range(count)]


def test_backoff_grows_to_its_maximum():
    assert waits(6, initial="2s", factor=3, max="1m", jitter=0) == [0, 2, 6, 18, 54, 60]
    assert waits(3, factor=1, jitter=0) == [0, 1, 1]
    assert waits(200, factor=1000, max="1m")[-1] == pytest.approx(60)


def test_jitter_is_bounded_and_follows_the_seed_and_the_first_start():
    jittered = waits(6, jitter=0.5)
    assert all(plain < wait <= 1.5 * plain for plain, wait in zip([1, 2, 4, 8, 16], jittered[1:], strict=True))
    assert jittered == waits(6, jitter=0.5)
    assert jittered != pytest.approx(waits(6, jitter=0.5, seed=1))
    assert jittered != pytest.approx(waits(6, jitter=0.5, now=7.0))


def test_no_attempt_starts_during_a_backoff_and_progress_resets_it():
    job = Script(retries={"backoff": {"initial": "2h", "max": "never", "jitter": 0}})
    job.run().fault("transient")
    job.run().fault("transient")
    job.drained()
    assert (job.poll(at=7199), job.state.next_deadline) == (None, 7200 + 3600)
    job.run().commit(1)
    assert [job.fault("transient"), job.drained(), job.poll()] == ["retry", "go-again", "start"]


# Failed checkpoint writes


def test_a_failed_write_is_retried_after_a_growing_wait_and_costs_no_retry():
    job = Script(retries={"backoff": {"initial": "2s", "factor": 3, "max": "10s"}}).run()
    for retried_at in (2, 8, 18):
        assert (job.write_fails(), job.actions) == ("write-again", [])
        job.tick()
        assert (job.now, job.actions) == (retried_at, [Write()])
    assert (job.state.phase, job.state.budget.total_retries, job.state.next_deadline) == ("RUNNING", 0, math.inf)


def test_more_failed_writes_in_a_row_than_retries_max_fail_the_run():
    job = Script(retries={"max": 2}).run()
    assert [job.write_fails() for _ in range(3)] == ["write-again", "write-again", "cannot-write"]
    assert job.ending == ("FAILED", "failed", "retries.max")


def test_a_fatal_write_error_fails_the_run_at_once():
    job = Script().run()
    assert (job.write_fails("fatal"), job.ending) == ("bug", ("FAILED", "failed"))


def test_a_stored_checkpoint_resets_the_count_of_failed_writes():
    job = Script(retries={"max": 1}).run()
    job.write_fails()
    job.stored(5)
    assert job.write_fails() == "write-again"


def test_a_stored_checkpoint_cancels_the_retry_of_a_write():
    job = Script().run()
    job.write_fails()
    job.stored(5)
    assert job.state.next_deadline == math.inf


def test_while_leaving_writes_are_retried_until_the_drain_timeout():
    job = Script(retries={"max": 0}).run()
    job.signal()
    for retried_at in (1, 3, 7, 15):
        assert (job.write_fails(), job.tick(), job.now, job.actions) == ("write-again", None, retried_at, [Write()])
    assert (job.write_fails(), job.tick(), job.now) == ("write-again", "leave", 25)
    assert job.ending == (*PREEMPTED, "timeouts.drain")


def test_without_its_row_a_failed_write_arrives_as_the_errors_own_kind():
    job = Script(RELEASED_TABLE).run()
    assert (job.write_fails("transient"), job.actions, job.retries) == ("my-retry", [Abort(1)], 1)


def test_without_its_row_a_write_that_fails_between_attempts_is_only_retried():
    job = Script(RELEASED_TABLE)
    assert (job.write_fails(), job.tick(), job.actions, job.retries) == (None, None, [Write()], 0)


def test_without_its_row_failed_writes_end_the_run_though_snapshots_are_committed_between_them():
    job = Script(RELEASED_TABLE, retries={"max": 2})
    rows = []
    for step in (10, 20, 30):
        job.run().commit(step)
        rows.append(job.write_fails())
    assert rows == ["my-retry", "my-retry", "my-out-of-retries"]


# The end of the data


def test_the_end_of_the_data_aborts_the_attempt_and_costs_no_retry():
    job = Script(retries={"max": 0}).run()
    assert (job.data_ends(7), job.actions, job.retries) == ("replay-to-data-end", [Abort(1)], 0)


def test_the_next_attempt_is_told_where_the_data_ends():
    job = Script().run()
    job.data_ends(7)
    job.drained()
    assert (job.poll(), job.actions) == ("start", [Resume(2, ALL, plan=StepPlan(data_end=7))])


@pytest.mark.parametrize(("step", "row"), [(6, "replay-to-data-end"), (7, "bug"), (8, "bug")])
def test_the_data_may_end_again_only_at_a_lower_step(step, row):
    job = Script().run()
    job.data_ends(7)
    assert job.run().data_ends(step) == row


def test_without_its_row_the_end_of_the_data_is_fatal():
    job = Script(RELEASED_TABLE).run()
    assert (job.data_ends(7), job.ending) == ("my-bug", ("FAILED", "failed"))


# Kept programs


def test_a_stale_program_aborts_the_attempt_and_costs_no_retry():
    job = Script(retries={"max": 0}).run()
    assert (job.send(events.ProgramStale(1)), job.actions, job.retries) == ("compile-again", [Abort(1)], 0)
    job.drained()
    assert job.poll() == "start"


# Slices


def test_shrinking_costs_a_retry_and_growing_is_free():
    job = Script("replica_resize").run()
    job.fault("slice_down")
    assert job.run([0, 2]).state.active == (0, 2)
    assert (job.poll(), job.actions) == ("grow", [Save(2, to_disk=False)])
    assert (job.run().state.active, job.retries) == (ALL, 1)


def test_spares_stand_in_and_cause_no_restart():
    job = Script(slices={"max": 2}).run()
    assert (job.state.active, job.poll([0, 1]), job.notice(3)) == ((0, 1), None, None)
    assert job.poll([1, 2, 3]) == "retry"
    assert (job.run([1, 2, 3]).state.active, job.poll()) == ((1, 2), None)
    job.fault("transient")
    assert job.run().state.active == (1, 2)


def test_only_listed_sizes_are_used():
    job = Script("replica_resize", slices={"sizes": [2, 4]})
    assert job.poll([0]) is None
    assert (job.run([0, 1, 3]).state.active, job.poll([0, 1, 3]), job.poll()) == ((0, 1), None, "grow")


def test_a_size_that_does_not_divide_the_state_is_ruled_out_for_free():
    job = Script("replica_resize")
    job.poll([0, 1, 2])
    assert job.send(events.Measured(1, ruled_out=frozenset({3}))) == "choose-again"
    assert (job.run([0, 1, 2]).state.active, job.poll([0, 1, 2]), job.retries) == ((0, 1), None, 0)


def test_a_returning_slice_must_stay_healthy_without_a_break():
    job = Script("replica_resize", slices={"stable_for": "1m"}).run([0, 1, 2])
    assert [job.poll(at=10), job.poll([0, 1, 2], at=60), job.poll(at=70), job.poll(at=129)] == [None] * 4
    assert job.poll(at=130) == "grow"


def test_a_probe_without_an_answer_changes_nothing():
    job = Script().run()
    before = job.state
    assert (job.send(events.Polled(1, State.RUNNING, None)), job.state) == (None, before)


# Notices


def test_a_notice_saves_for_free_and_bars_the_slice_until_its_grace_ends():
    job = Script(retries={"max": 0}).run()
    assert (job.notice(3), job.actions, job.state.next_deadline) == ("heed-notice", [Save(1, to_disk=True)], 25)
    assert [job.drained(), job.poll(at=29), job.poll(at=30)] == ["go-again", None, "start"]


def test_a_slice_under_notice_is_usable_once_it_is_replaced():
    job = Script()
    job.notice(3)
    assert [job.poll(at=1), job.poll([0, 1, 2], at=2), job.poll(at=3)] == [None, None, "start"]


def test_a_repeated_notice_keeps_its_end_and_a_later_one_starts_anew():
    job = Script()
    job.notice(3)
    job.now = 20
    job.notice(3)
    assert job.poll(at=30) == "start"

    job = Script()
    job.notice(3)
    job.now = 40
    job.notice(3)
    assert [job.poll(at=69), job.poll(at=70)] == [None, "start"]


@pytest.mark.parametrize("miss", [Script.tick, lambda job: job.fault("slice_down"), lambda job: job.fault("preempted")])
def test_a_notice_is_free_even_if_its_save_fails(miss):
    job = Script().run()
    job.notice(0)
    assert (miss(job), job.actions, job.retries) == ("missed-notice", [Abort(1)], 0)


def test_a_notice_during_a_restore_chooses_other_slices():
    job = Script("replica_resize")
    job.poll()
    assert (job.notice(0), job.run().state.active, job.retries) == ("choose-again", (1, 2, 3), 0)


@pytest.mark.parametrize("warn", [lambda job: job.notice(0), Script.signal])
def test_a_notice_or_sigterm_shortens_a_save_under_way_and_nothing_extends_it(warn):
    job = Script("replica_resize").run([0])
    job.poll()
    warn(job)
    assert (job.actions, job.state.next_deadline) == ([], 25)
    job.now = 20
    assert (job.finish(), job.state.next_deadline) == ("finish", 25)


# Timeouts


def test_waiting_times_out():
    job = Script()
    job.poll([0], at=3599)
    assert job.send(events.Tick()) is None
    assert (job.tick(), job.now, job.ending) == ("no-slices", 3600, ("FAILED", "failed", "timeouts.wait"))


def test_a_slow_restore_costs_a_retry():
    job = Script()
    job.poll()
    assert (job.tick(), job.now, job.retries) == ("retry", 600, 1)


def test_a_slow_last_save_costs_a_retry_and_is_not_completion():
    job = Script().run()
    job.finish()
    assert (job.tick(), job.now) == ("retry", 1800)
    assert [job.send(events.Drained(1, saved=True)), job.drained()] == [None, "go-again"]


def test_a_clean_up_that_never_ends_asks_for_a_new_process():
    job = Script().run()
    job.fault("hang")
    assert (job.tick(), job.now, job.actions) == ("stuck", 25, [Close(1, salvage=False, timeout=0)])
    assert job.ending == ("DRAINING", "restart", "timeouts.drain")
    assert (job.call_again(), job.retries) == (None, 1)


def test_an_ending_that_never_closes_times_out():
    job = Script().run()
    job.fault("fatal")
    job.tick()
    assert (job.now, job.state.closed) == (1800, True)


def test_the_job_limit_counts_from_the_first_start_and_keeps_the_last_steps():
    job = Script("batch_job", now=100.0).run()
    job.now = 5000
    job.call_again()
    assert (job.run().tick(), job.now) == ("out-of-time", 100 + 12 * 3600)
    assert (job.actions, job.ending) == ([Close(2, salvage=True, timeout=25)], ("FAILED", "failed", "timeouts.job"))


def test_the_job_limit_spares_the_last_save_unless_it_fails():
    saved, lost = (Script(timeouts={"job": "1m"}).run() for _ in range(2))
    assert [saved.finish(), saved.tick(), saved.drained()] == ["finish", "last-save", "complete"]
    assert [lost.finish(), lost.tick(), lost.fault("hang"), lost.tick()][2:] == ["retry", "out-of-time"]


# Signals


@pytest.mark.parametrize("kind", [*LOSSES, "fatal", "out_of_memory"])
def test_sigterm_outranks_a_later_error(kind):
    job = Script(retries={"max": 0}).run()
    assert (job.signal(), job.actions) == ("save-and-leave", [Save(1, to_disk=True)])
    assert (job.fault(kind), job.ending) == ("leave", PREEMPTED)


def test_sigterm_leaves_in_time_even_if_the_save_never_ends():
    job = Script().run()
    job.signal()
    job.now = 10
    assert [job.signal(), job.tick(), job.tick()] == ["keep-saving", "leave", None]
    assert (job.now, job.state.closed, job.ending) == (25, True, (*PREEMPTED, "timeouts.drain"))


@pytest.mark.parametrize("reach", [lambda job: None, Script.poll, lambda job: job.run().fault("hang")])
def test_sigterm_with_nothing_to_save_leaves_at_once(reach):
    job = Script()
    reach(job)
    assert (job.signal(), job.ending) == ("leave-now", PREEMPTED)


def test_ctrl_c_waits_for_the_save_and_a_second_does_not():
    job = Script().run()
    assert (job.signal("SIGINT"), job.state.next_deadline) == ("save-and-leave", 1800)
    job.signal("SIGINT")
    assert (job.tick(), job.tick(), job.now, job.state.closed) == ("leave", None, 0, True)


# Later calls


def test_a_later_call_keeps_the_budgets_and_the_best_step():
    job = Script().run()
    job.commit(10)
    job.fault("transient")
    job.run().signal()
    job.drained()
    budget = job.state.budget
    assert (job.call_again(), job.state.budget) == (None, budget)
    job.run().commit(10)
    assert (job.attempt, job.retries) == (3, 1)


def test_crashes_spend_retries_and_a_call_after_failed_has_fresh_ones():
    job = Script(retries={"max": 1, "total": 1})
    assert [job.run().call_again(), job.run().call_again()] == ["retry-after-crash", "out-of-retries"]
    assert (job.call_again(), job.retries, job.run().fault("hang")) == (None, 0, "retry")


def test_an_expired_job_limit_holds_until_it_is_raised():
    job = Script(timeouts={"job": "1h"}).run()
    job.tick()
    job.call_again()
    assert (job.tick(), job.now) == ("out-of-time", 3600)
    raised = Script(now=job.now, timeouts={"job": "2h"})
    raised.state = job.state
    raised.call_again()
    assert raised.run().state.next_deadline == 7200


def test_a_completed_run_that_turns_out_to_have_more_steps_is_under_the_job_limit_again():
    job = Script("fail_fast", timeouts={"job": "1h"}).run()
    assert (job.call_again(work_left=False), job.run().state.next_deadline) == (None, 3600)


def test_a_run_with_no_work_left_completes_whatever_its_budgets():
    job = Script("fail_fast", timeouts={"job": "1h"}).run()
    job.now = 9000
    assert (job.call_again(work_left=False), job.run(work_left=False).state.next_deadline) == (None, math.inf)
    assert [job.finish(), job.drained()] == ["finish", "complete"]


# Edited tables


def test_an_added_row_decides_where_its_guard_holds():
    row = {"name": "once", "from": "RUNNING", "on": "out_of_memory", "guard": "retries < 1"}
    job = Script(transitions=[row | {"to": "DRAINING", "do": ["charge", "abort"]}])
    assert [job.run().fault("out_of_memory"), job.run().fault("out_of_memory")] == ["once", "bug"]


def test_without_its_row_a_poll_or_a_notice_passes():
    rows = [{"name": name, "remove": True} for name in ("grow", "heed-notice")]
    job = Script("replica_resize", transitions=rows).run([0])
    assert (job.poll(), job.notice(0), job.state.phase) == (None, None, "RUNNING")


def test_without_its_row_a_loss_fails_the_run():
    job = Script(transitions=[{"name": "retry", "remove": True}]).run()
    job.fault("slice_down")
    assert (job.ending, job.state.ending.row) == (("FAILED", "failed"), None)


def test_a_row_that_skips_draining_still_stops_the_attempt():
    job = Script(transitions=[{"name": "again", "from": "RUNNING", "on": "transient", "to": "RESUMING"}]).run()
    assert (job.fault("transient"), job.actions) == ("again", [Abort(1), Resume(2, ALL)])


def test_a_row_cannot_resume_on_no_slices():
    job = Script(transitions=[{"name": "start", "from": "WAITING_FOR_SLICES", "on": "polled", "to": "RESUMING"}])
    assert (job.poll([]), job.ending) == ("start", ("FAILED", "failed"))
