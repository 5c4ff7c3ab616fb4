"""`elastic-fsm report` gives the right figures for a journal, and a live run serves them as metrics."""

import json
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest
from commands import command, command_json
from prometheus_client.parser import text_string_to_metric_families
from support import init_fn, lost_slice, quick, step_fn

from elastic_fsm import ElasticRuntimeError, load_policy, run_with_policy
from elastic_fsm.machine import events
from elastic_fsm.machine.blame import WorkerStatus, diagnose_hang
from elastic_fsm.machine.state import MachineState
from elastic_fsm.policy.vocabulary import State, Trigger
from elastic_fsm.report.run import RecordedRun
from elastic_fsm.runtime.driver import Driver
from elastic_fsm.runtime.history import open_run_dir

BOTH, FIRST, EPOCH = frozenset({0, 1}), frozenset({0}), 1_800_000_000
WAITING = State.WAITING_FOR_SLICES
# Each line of a script is a time, the steps completed, and an event. A step takes 1 s, and a save 2 s.
UNTIL_THE_LOSS = [
    (0, 0, events.Started(2, supervised=True)),
    (1, 0, events.Polled(0, WAITING, BOTH)),
    (11, 0, events.Resumed(1, 0)),
    (20, 1, events.Stepped(1, 1, 9)),
    (51, 30, events.Committed(1, 30, 38)),
    (56, 35, events.Stored(30)),
    (83, 60, events.Committed(1, 60, 68)),
    (93, 70, events.Faulted(1, Trigger.SLICE_DOWN, "rank 1 <died>", "", FIRST)),
    (94, 70, events.Drained(1, saved=False)),
    (94, 70, events.Polled(1, WAITING, FIRST)),
]
AFTER_THE_LOSS = [
    (114, 70, events.Polled(1, WAITING, BOTH)),
    (118, 60, events.Resumed(2, 60)),
    (122, 61, events.Stepped(2, 61, 72)),
    (161, 100, events.Finished(2)),
    (163, 100, events.Committed(2, 100, 111)),
    (168, 100, events.Stored(100)),
    (168, 100, events.Drained(2, saved=True)),
    (168, 100, events.Closed()),
]
SECOND_CALL = [
    (200, 30, events.Started(2)),
    (200, 30, events.Polled(1, WAITING, BOTH)),
    (205, 30, events.Resumed(2, 30)),
    (206, 31, events.Stepped(2, 31, 39)),
]


class ScriptedRun(Driver):
    """Writes a journal by feeding the real driver a script of events. It also acts as the executor, doing nothing."""

    def __init__(self, run_dir, script, policy="pause_resume"):
        with open_run_dir(run_dir) as (history, journal_writer):
            super().__init__(load_policy(policy), record=journal_writer.append, now=self.now)
            for self.time, self.step, event in script:
                if isinstance(event, events.Started) and history.budget:
                    event = events.Started(2, history.budget, history.outcome, history.mid_attempt)
                    self.state = MachineState()
                self.handle(self, event)

    def now(self):
        return EPOCH + self.time

    def carry_out(self, action, time_left):
        pass


def seconds(report):
    return {part: round(share * report["duration"], 3) for part, share in report["breakdown"].items() if share}


@pytest.fixture
def recovered(tmp_path):
    ScriptedRun(tmp_path, UNTIL_THE_LOSS + AFTER_THE_LOSS)
    return tmp_path


def test_the_breakdown_of_a_run(recovered):
    report = command_json("report", recovered, "--verify")
    parts = {
        "goodput": 100,
        "waiting": 21,
        "start_up": 10 + 8,
        "restarting": 1 + 3,
        "restoring": 4,
        "saving": 11,
        "lost_work": 10,
    }
    assert (seconds(report), report["outcome"], report["verified"]) == (parts, "completed", 8)


def test_an_incident_has_its_cause_and_its_cost(recovered):
    (incident,) = command_json("report", recovered)["incidents"]
    assert "rank 1 <died>" in incident.pop("cause")
    assert incident == {"time": 93, "step": 70, "event": "slice_down", "recovery": 29, "lost_steps": 10, "retries": 1}


def test_the_text_and_the_page_show_the_figures(recovered):
    shown = command("report", recovered, "--html", recovered / "page.html").stdout
    assert "59.52%" in shown and "29s" in shown and "rank 1 &lt;died&gt;" in (recovered / "page.html").read_text()


def test_simulating_a_run_with_its_own_costs_gives_its_goodput(recovered):
    (result,) = command_json("simulate", "pause_resume", "--trace", recovered, "--costs-from", recovered)
    times = {
        "step": 1,
        "snapshot": 2,
        "save": 2,
        "write": 5,
        "restore": 4,
        "restart": 1,
        "compile": 3,
        "cold_start": 14,
    }
    assert result["costs"] == times | {"detect": 0, "notice": 0, "snapshot_survives": "peers", "returns": "announced"}
    assert (result["upper_bound"], result["retries"]) == (pytest.approx(1 - 21 / 2 / 168), 1)
    assert seconds(result)["goodput"] == 60 + 44  # it has no last checkpoint to wait for


def test_a_journal_replays_under_another_policy(recovered):
    other = command_json(
        "simulate", "replica_resize", "--trace", recovered / "journal.jsonl", "--costs-from", recovered
    )
    assert other[0]["attempts"] == 3


def test_row_filters_are_refused_for_a_journal(recovered):
    assert (
        "not to a run's journal" in command("simulate", "spot", "--trace", recovered, "--where", "a=b", code=2).output
    )


def test_a_snapshot_that_was_lost_is_measured_as_lost(tmp_path):
    ScriptedRun(tmp_path, [*UNTIL_THE_LOSS, AFTER_THE_LOSS[0], (118, 30, events.Resumed(2, 30))])
    assert command_json("report", tmp_path)["costs"]["snapshot_survives"] == "never"


def test_a_snapshot_that_was_lost_with_two_slices_at_once_is_not_counted(tmp_path):
    three = frozenset(range(3))
    start = [(0, 0, events.Started(3, supervised=True)), (1, 0, events.Polled(0, WAITING, three))]
    ScriptedRun(
        tmp_path,
        [*start, *UNTIL_THE_LOSS[2:], (114, 70, events.Polled(1, WAITING, three)), (118, 30, events.Resumed(2, 30))],
    )
    assert command_json("report", tmp_path)["costs"]["snapshot_survives"] == "peers"


def signalled_twice_then_lost(tmp_path):
    signals = [(88, 65, events.Signalled("SIGTERM")), (89, 66, events.Signalled("SIGTERM"))]
    ScriptedRun(tmp_path, [*UNTIL_THE_LOSS[:7], *signals, UNTIL_THE_LOSS[7], (94, 70, events.Closed())])
    again = [(0, events.Started(2)), (0, events.Polled(1, WAITING, BOTH)), (5, events.Resumed(2, 30))]
    ScriptedRun(tmp_path, [(200 + time, 30, event) for time, event in [*again, (6, events.Signalled("SIGTERM"))]])
    return lost_steps(tmp_path)


def test_a_repeated_signal_is_one_incident_in_each_call(tmp_path):
    assert [event for event, _ in signalled_twice_then_lost(tmp_path)] == ["terminate", "slice_down", "terminate"]


def test_lost_steps_go_to_the_loss_and_not_to_the_signal_before_it(tmp_path):
    assert [steps for _, steps in signalled_twice_then_lost(tmp_path)] == [0, 40, 0]


def test_a_crash_keeps_only_what_is_on_disk(tmp_path):
    ScriptedRun(tmp_path, UNTIL_THE_LOSS[:7])
    report = command_json("report", tmp_path)
    assert (report["outcome"], seconds(report)["goodput"], seconds(report)["lost_work"]) == ("crashed", 30, 30)


def test_the_call_after_a_crash_accounts_for_it(tmp_path):
    ScriptedRun(tmp_path, UNTIL_THE_LOSS[:7])
    again = [(200, 60, events.Started(2)), (200, 60, events.Polled(1, WAITING, BOTH)), (205, 30, events.Resumed(2, 30))]
    ScriptedRun(tmp_path, [*again, (206, 31, events.Stepped(2, 31, 39))])
    report = command_json("report", tmp_path, "--verify")
    assert (seconds(report)["stopped"], seconds(report)["lost_work"]) == (117, 30)
    assert [(item["event"], item["lost_steps"], item["retries"]) for item in report["incidents"]] == [
        ("crashed", 30, 1)
    ]
    assert report["incidents"][0]["recovery"] == 206 - 83 and report["costs"]["restore"] == 10
    assert report["costs"]["snapshot_survives"] == "never"
    (result,) = command_json("simulate", "pause_resume", "--trace", tmp_path, "--costs-from", tmp_path)
    assert (result["duration"], result["retries"]) == (89, 1)


def test_a_run_that_was_requeued_overnight_replays_without_the_night(tmp_path):
    saved = [(88, 65, events.Signalled("SIGTERM")), (90, 65, events.Committed(1, 65, 73)), (91, 65, events.Stored(65))]
    ScriptedRun(tmp_path, [*UNTIL_THE_LOSS[:7], *saved, (91, 65, events.Drained(1, True)), (91, 65, events.Closed())])
    again = [(0, events.Started(2)), (0, events.Polled(1, WAITING, BOTH)), (30, events.Resumed(2, 65))]
    ScriptedRun(tmp_path, [(40000 + time, 65, event) for time, event in again])
    (result,) = command_json("simulate", "fail_fast", "--trace", tmp_path, "--costs-from", tmp_path)
    assert (result["outcome"], result["duration"], result["attempts"]) == ("completed", 121, 2)
    assert "lost_work" not in seconds(result)


def test_a_slice_that_was_healed_before_the_next_poll_does_not_shrink_the_replay(tmp_path):
    healed = [(93.5, 70, events.Replaced(frozenset({1}))), UNTIL_THE_LOSS[8], (94, 70, events.Polled(1, WAITING, BOTH))]
    ScriptedRun(tmp_path, [*UNTIL_THE_LOSS[:8], *healed, *AFTER_THE_LOSS[1:]])
    assert command_json("simulate", "replica_resize", "--trace", tmp_path, "--costs-from", tmp_path)[0]["attempts"] == 2


def test_a_run_with_no_restart_spends_no_time_restarting(tmp_path):
    end = [(93, 70, events.Finished(1)), (95, 70, events.Committed(1, 70, 78)), (100, 70, events.Stored(70))]
    ScriptedRun(tmp_path, [*UNTIL_THE_LOSS[:7], *end, (100, 70, events.Drained(1, True)), (100, 70, events.Closed())])
    assert seconds(command_json("report", tmp_path)) == {"goodput": 70, "start_up": 18, "waiting": 1, "saving": 11}


def test_the_text_names_start_up_assumed_costs_and_verified_decisions(tmp_path):
    ScriptedRun(tmp_path, UNTIL_THE_LOSS[:7])
    shown = command("report", tmp_path, "--verify").stdout
    assert "\nstart-up " in shown
    assert "never restarted, so restore and compile are taken from its start-up" in shown
    assert "verified: replaying the journal gives the same 2 decisions" in shown


def test_a_restart_that_finished_no_step_is_not_denied(tmp_path):
    ScriptedRun(tmp_path, UNTIL_THE_LOSS + AFTER_THE_LOSS[:2])
    shown = command("report", tmp_path).stdout
    assert "no restart of this run could be timed" in shown and "never restarted" not in shown


def test_a_restart_by_a_second_call_is_not_denied(tmp_path):
    ScriptedRun(tmp_path, UNTIL_THE_LOSS[:7])
    ScriptedRun(tmp_path, SECOND_CALL)
    assert "no restart of this run could be timed" in command("report", tmp_path).stdout


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (UNTIL_THE_LOSS[:5], "with no steps saved to disk"),
        (UNTIL_THE_LOSS[:6], "with step 30 on disk"),
    ],
)
def test_the_summary_names_a_step_on_disk_only_if_one_was_saved(tmp_path, script, words):
    ScriptedRun(tmp_path, script)
    assert words in command("report", tmp_path).stdout


def stopped_by(*names):
    signals = [(88, 65, events.Signalled(name)) for name in names]
    saved = [(90, 65, events.Committed(1, 65, 73)), (91, 65, events.Stored(65)), (91, 65, events.Drained(1, True))]
    return [*UNTIL_THE_LOSS[:7], *signals, *saved, (91, 65, events.Closed())]


def test_a_run_stopped_by_ctrl_c_is_shown_as_interrupted(tmp_path):
    ScriptedRun(tmp_path, stopped_by("SIGINT"))
    shown = command("report", tmp_path, "--html", tmp_path / "page.html").stdout
    for document in (shown, (tmp_path / "page.html").read_text()):
        assert "interrupted at step 65" in document and "preempted" not in document


def test_a_run_stopped_by_ctrl_c_is_preempted_in_json(tmp_path):
    ScriptedRun(tmp_path, stopped_by("SIGINT"))
    assert command_json("report", tmp_path)["outcome"] == "preempted"


def test_ctrl_c_after_sigterm_leaves_the_run_preempted(tmp_path):
    ScriptedRun(tmp_path, stopped_by("SIGTERM", "SIGINT"))
    assert "preempted at step 65" in command("report", tmp_path).stdout


def test_ctrl_c_in_an_earlier_call_does_not_name_the_ending(tmp_path):
    ScriptedRun(tmp_path, stopped_by("SIGINT"))
    end = [events.Signalled("SIGTERM"), events.Drained(2, True), events.Closed()]
    ScriptedRun(tmp_path, [*SECOND_CALL, *((207, 31, event) for event in end)])
    assert "preempted at step 31" in command("report", tmp_path).stdout


def test_the_cause_column_does_not_repeat_the_event(recovered):
    row = command("report", recovered).stdout.splitlines()[-1]
    assert row.count("slice_down") == 1 and row.endswith("  rank 1 <died>, with slice 1 down")


def test_snapshot_survival_and_slice_returns_are_told_in_sentences(recovered):
    shown = command("report", recovered).stdout
    assert "\n  the in-memory snapshot survives the loss of a slice, as long as another slice is left\n" in shown
    assert "\n  a slice that comes back is noticed at once" in shown
    assert "peers" not in shown and "announced" not in shown


POLICY = load_policy("pause_resume")
FROZEN = diagnose_hang(
    [WorkerStatus(rank, rank, step=70, location="", is_silent=rank == 1, has_finished=False) for rank in BOTH],
    POLICY.cite("timeouts.step"),
)
SILENT_HOST = f"rank 1 was lost with its host (it has been silent too long; {POLICY.cite('slices.lease')})"


@pytest.mark.parametrize(
    ("kind", "message", "time"),
    [
        pytest.param(Trigger.HANG, FROZEN.message, "10m", id="frozen-worker"),
        pytest.param(Trigger.HANG, "no work finished in time: ctx.allow gave it 2m30s", "2m30s", id="own-limit"),
        pytest.param(Trigger.SLICE_DOWN, SILENT_HOST, "10s", id="silent-host"),
    ],
)
def test_a_failure_that_a_timeout_found_took_that_long_to_detect(tmp_path, kind, message, time):
    ScriptedRun(tmp_path, [*UNTIL_THE_LOSS[:7], (693, 70, events.Faulted(1, kind, message))])
    shown = command("report", tmp_path).stdout
    assert f"time to detect a hang or a silent host: {time}," in shown and "detect 0s" not in shown


def test_a_hang_does_not_slow_the_simulated_detection_of_losses(tmp_path):
    ScriptedRun(tmp_path, [*UNTIL_THE_LOSS[:7], (693, 70, events.Faulted(1, Trigger.HANG, FROZEN.message))])
    assert command_json("report", tmp_path)["costs"]["detect"] == 0


def test_no_time_to_detect_is_shown_if_the_journal_has_none(recovered):
    assert "detect" not in command("report", recovered).stdout.replace(str(recovered), "")


# The wait for slice 1 runs out after an hour, and the snapshot of step 60 is then written in 3 s.
WAIT_RUNS_OUT = [(3694, 70, events.Tick()), (3697, 70, events.Stored(60)), (3697, 70, events.Closed())]
NO_CHECKPOINT = [line for line in UNTIL_THE_LOSS if not isinstance(line[2], events.Stored)]


@pytest.mark.parametrize(
    ("script", "write"),
    [
        pytest.param(NO_CHECKPOINT + WAIT_RUNS_OUT, 3, id="only-after-the-wait"),
        pytest.param(UNTIL_THE_LOSS + WAIT_RUNS_OUT, 5, id="scheduled-and-after-the-wait"),
        pytest.param([*UNTIL_THE_LOSS, *AFTER_THE_LOSS[:2], (120, 60, events.Stored(60))], 5, id="after-a-restart"),
        pytest.param(
            [*NO_CHECKPOINT[:6], (91, 68, events.Stored(30)), (131, 108, events.Stored(60))], 40, id="behind-another"
        ),
    ],
)
def test_a_write_is_measured_without_the_wait_before_it(tmp_path, script, write):
    ScriptedRun(tmp_path, script)
    assert command_json("report", tmp_path)["costs"]["write"] == write


def lost_steps(run_dir):
    return [(item["event"], item["lost_steps"]) for item in command_json("report", run_dir)["incidents"]]


def test_a_run_that_never_resumes_has_lost_the_steps_that_are_not_on_disk(tmp_path):
    ScriptedRun(tmp_path, UNTIL_THE_LOSS + WAIT_RUNS_OUT)
    assert lost_steps(tmp_path) == [("slice_down", 10), ("timeout", 0)]


def test_the_next_call_does_not_count_the_same_lost_steps_again(tmp_path):
    ScriptedRun(tmp_path, UNTIL_THE_LOSS + WAIT_RUNS_OUT)
    again = [(0, events.Started(2)), (0, events.Polled(1, WAITING, BOTH)), (5, events.Resumed(2, 60))]
    ScriptedRun(tmp_path, [(4000 + time, 60, event) for time, event in again])
    assert lost_steps(tmp_path) == [("slice_down", 10), ("timeout", 0)]


@pytest.mark.parametrize(
    ("is_live", "script", "lost"),
    [
        pytest.param(False, UNTIL_THE_LOSS, ("slice_down", 40), id="killed-while-waiting"),
        pytest.param(True, UNTIL_THE_LOSS, ("slice_down", 10), id="still-waiting"),
        pytest.param(True, [*UNTIL_THE_LOSS[:7], (88, 65, events.Signalled("SIGTERM"))], ("terminate", 0), id="saving"),
    ],
)
def test_lost_steps_before_any_ending(tmp_path, monkeypatch, is_live, script, lost):
    monkeypatch.setattr("elastic_fsm.report.run.is_locked", lambda run_dir: is_live)
    ScriptedRun(tmp_path, script)
    assert lost_steps(tmp_path) == [lost]


def test_a_step_that_hangs_after_a_save_and_ends_the_run_is_lost_work(tmp_path):
    end = [(683, 60, events.Faulted(1, Trigger.HANG)), (684, 60, events.Stored(60)), (684, 60, events.Closed())]
    ScriptedRun(tmp_path, [*UNTIL_THE_LOSS[:7], *end], "fail_fast")
    parts = seconds(command_json("report", tmp_path))
    assert (parts["saving"], parts["lost_work"]) == (4, 601)


FAILED_WRITE = [
    *UNTIL_THE_LOSS[:5],
    (60, 39, events.WriteFailed(Trigger.TRANSIENT, "503")),
    (61, 40, events.Tick()),  # the machine orders the write again
    (65, 44, events.Stored(30)),
    (83, 60, events.Committed(1, 60, 68)),
]


def test_a_failed_write_is_counted_but_is_not_an_incident(tmp_path):
    ScriptedRun(tmp_path, FAILED_WRITE)
    report = command_json("report", tmp_path, "--verify")
    assert (report["failed_writes"], report["incidents"], seconds(report)["saving"]) == (1, [], 4)
    assert "failed checkpoint writes: 1; the last: 503" in command("report", tmp_path).stdout


def test_a_repeated_write_is_measured_without_the_failed_one(tmp_path):
    ScriptedRun(tmp_path, FAILED_WRITE)
    assert command_json("report", tmp_path)["costs"]["write"] == 4


DATA_ENDS = [*UNTIL_THE_LOSS[:7], (93, 70, events.DataEnded(1, 70)), UNTIL_THE_LOSS[8], *AFTER_THE_LOSS[:3]]


def test_the_end_of_the_data_is_an_incident_that_costs_steps_but_no_retry(tmp_path):
    ScriptedRun(tmp_path, DATA_ENDS)
    (incident,) = command_json("report", tmp_path, "--verify")["incidents"]
    assert (incident["event"], incident["lost_steps"], incident["retries"]) == ("data_ended", 10, 0)


@pytest.mark.parametrize("script", [FAILED_WRITE, DATA_ENDS])
def test_failed_writes_and_the_end_of_the_data_are_not_replayed_as_faults(tmp_path, script):
    ScriptedRun(tmp_path, script)
    (result,) = command_json("simulate", "fail_fast", "--trace", tmp_path, "--costs-from", tmp_path)
    assert (result["outcome"], result["attempts"]) == ("completed", 1)


# A `with_policy` function times no steps, and reports a step only once it has saved it.
OWN_LOOP = [*UNTIL_THE_LOSS[:3], (41, 30, events.Committed(1, 30)), (41, 30, events.Stored(30))]
SIGTERM = (60, 30, events.Signalled("SIGTERM"))


@pytest.mark.parametrize(("script", "lost"), [(OWN_LOOP, 20), (OWN_LOOP[:3], 50)])
def test_a_function_that_stops_without_saving_is_not_reported_as_saved(tmp_path, script, lost):
    step = script[-1][1]
    end = [(60, step, SIGTERM[2]), (61, step, events.Drained(1, True)), (61, step, events.Closed())]
    ScriptedRun(tmp_path, script + end)
    report = command_json("report", tmp_path)
    assert "stopped with no new save; leaving" in report["reason"]
    assert (seconds(report).get("saving"), seconds(report)["lost_work"]) == (None, lost)


def test_a_function_that_saves_when_told_to_stop_loses_nothing(tmp_path):
    saved = [(62, 50, events.Committed(1, 50)), (62, 50, events.Stored(50)), (63, 50, events.Drained(1, True))]
    ScriptedRun(tmp_path, [*OWN_LOOP, SIGTERM, *saved, (63, 50, events.Closed())])
    report = command_json("report", tmp_path)
    assert "no new save" not in report["reason"]
    assert seconds(report) == {"goodput": 51, "start_up": 10, "waiting": 1, "saving": 1}


def test_a_functions_work_before_a_loss_is_lost_work(tmp_path):
    ScriptedRun(tmp_path, [*OWN_LOOP, (61, 30, events.Faulted(1, Trigger.SLICE_DOWN))])
    assert seconds(command_json("report", tmp_path)) == {"goodput": 30, "start_up": 10, "waiting": 1, "lost_work": 20}


def test_a_failed_run_cites_the_policy_line(tmp_path):
    ScriptedRun(tmp_path, [*UNTIL_THE_LOSS[:8], (95, 70, events.Stored(60)), (95, 70, events.Closed())], "fail_fast")
    report = command_json("report", tmp_path)
    assert (report["outcome"], report["ended_at"], seconds(report)["goodput"]) == ("failed", 93, 60)
    assert "retries.max is 0 at" in report["reason"] and report["incidents"][0]["recovery"] is None


def test_an_error_and_the_poll_that_explains_it_are_one_outage(tmp_path):
    script = [
        *UNTIL_THE_LOSS[:7],
        (93, 70, events.Faulted(1, Trigger.UNKNOWN, "?")),
        *UNTIL_THE_LOSS[8:],
        *AFTER_THE_LOSS,
    ]
    ScriptedRun(tmp_path, script)
    (run := RecordedRun(tmp_path)).catch_up()
    assert [change[:3] for change in run.trace_builder.trace(168).changes] == [(93, 1, "down"), (114, 1, "up")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"row": "retry"', '"row": "bug"', ":8: the journal has row 'bug', but replaying it gives 'retry'"),
        ('"max": 10,', '"max": 0,', ":8: the journal has row 'retry', but replaying it gives 'out-of-retries'"),
        ('"policy":', '"gone":', ":1: this line cannot be replayed"),
    ],
)
def test_verifying_finds_an_edit(recovered, old, new, message):
    file = recovered / "journal.jsonl"
    file.write_text(file.read_text().replace(old, new))
    assert message in command("report", recovered, "--verify", code=1).output


@pytest.mark.parametrize("junk", [None, "x", -1, 1e300, [[]], {}])
def test_no_damaged_value_gives_a_traceback(recovered, junk):
    file = recovered / "journal.jsonl"
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    for line in lines[:13]:
        for holder, key in [(part, key) for part in (line, line["input"]) for key in part if key != "version"]:
            kept, holder[key] = holder[key], junk
            file.write_text("".join(json.dumps(each) + "\n" for each in lines))
            result = (run := RecordedRun(recovered)).catch_up()
            assert sum(result.shares.values()) == pytest.approx(1) and min(result.shares.values()) >= 0
            assert 0 <= run.trace_builder.trace(result.duration).availability() <= 1
            holder[key] = kept


def test_the_first_released_journal_is_reported():
    report = command_json("report", Path(__file__).parent / "data/run_v1", "--verify")
    assert (report["outcome"], report["verified"], report["costs"]) == ("completed", 4, None)
    assert report["goodput"] * report["duration"] == pytest.approx(0.074, abs=0.001)


def test_a_run_dir_without_a_journal_gets_a_message(tmp_path):
    assert "journal.jsonl does not exist" in command("report", tmp_path, code=1).output
    assert command("report", __file__, code=1).output.count("\n") == 1


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_a_real_run_whose_wait_runs_out_reports_its_unsaved_steps(tmp_path):
    healthy = {0, 1}

    def step(state, ctx):
        if ctx.step == 7:
            healthy.discard(1)
            raise lost_slice()
        return step_fn(state, ctx)

    policy = quick(snapshot={"every": "5 steps"}, timeouts={"wait": "50ms"})
    with pytest.raises(ElasticRuntimeError):
        run_with_policy(step, policy, init_fn=init_fn, run_dir=tmp_path, slices=2, probe=healthy.copy)
    assert lost_steps(tmp_path) == [("slice_down", 2), ("timeout", 0)]


def test_a_live_run_is_reported_and_serves_metrics(tmp_path):
    port, seen = free_port(), {}

    def step(state, ctx):
        if (ctx.attempt, ctx.step) == (1, 7):
            raise lost_slice()
        if ctx.step == 12:
            page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics")
            for family in text_string_to_metric_families(page.read().decode()):
                seen.update({(sample.name, *sample.labels.values()): sample.value for sample in family.samples})
            listening = [link.laddr for link in psutil.Process().net_connections() if link.status == "LISTEN"]
            assert ("127.0.0.1", port) in listening
            words = [sys.executable, "-m", "elastic_fsm", "report", tmp_path, "--json", "--verify"]
            seen["report"] = json.loads(subprocess.check_output(words))
        return step_fn(state, ctx)

    policy = quick(snapshot={"every": "5 steps"})
    run_with_policy(step, policy, init_fn=init_fn, num_steps=15, run_dir=tmp_path, slices=2, metrics=port)
    assert seen["elastic_fsm_state", "RUNNING"] == seen["elastic_fsm_retries_total",] == 1
    assert seen["elastic_fsm_committed_step",] == 10 and 0 < seen["elastic_fsm_goodput_ratio",] < 1
    assert (seen["report"]["outcome"], seen["report"]["incidents"][0]["lost_steps"]) == ("running", 2)
    report = command_json("report", tmp_path, "--verify")
    assert report["outcome"] == "completed" and report["costs"]["step"] > 0 and report["incidents"][0]["recovery"] > 0
    socket.create_server(("127.0.0.1", port)).close()  # the run has released the port


def test_metrics_need_a_free_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ElasticRuntimeError, match="in use"):
        run_with_policy(step_fn, "fail_fast", run_dir=tmp_path, metrics=taken.getsockname()[1])


def test_metrics_need_a_run_dir():
    with pytest.raises(ElasticRuntimeError, match="run_dir"):
        run_with_policy(step_fn, "fail_fast", metrics=9)


def test_metrics_need_a_valid_address(tmp_path):
    with pytest.raises(ElasticRuntimeError, match="HOST"):
        run_with_policy(step_fn, "fail_fast", run_dir=tmp_path, metrics="x")
