"""`elastic-fsm status` on recorded runs, and on live ones in this process."""

import contextlib
import json
import os
import shutil
import socket
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from commands import command, command_json
from support import init_fn, journal, lost_slice, quick, step_fn, wait_until

from elastic_fsm import run_with_policy
from elastic_fsm.machine.availability import SliceAvailability
from elastic_fsm.machine.control import ControlState
from elastic_fsm.machine.numerics import Exclusion, NumericsState
from elastic_fsm.machine.state import MachineState
from elastic_fsm.machine.stragglers import SpeedState, Straggler
from elastic_fsm.policy.vocabulary import State
from elastic_fsm.report.journal_tail import TAIL_BYTES
from elastic_fsm.report.status_text import MAX_ROWS
from elastic_fsm.runtime.background import in_background
from elastic_fsm.runtime.lock import lock_run_dir
from elastic_fsm.runtime.status_facts import slice_health
from elastic_fsm.runtime.status_file import Health, RunStatus, SliceRow, WorkerRow, write_status_file
from elastic_fsm.runtime.step_timer import StepTimer

RELEASED = Path(__file__).parent / "data/released/supervised_run"
LINES = journal(RELEASED)
MID_RUN = LINES[:14]  # its second attempt has committed step 6


def record(run_dir, lines):
    (run_dir / "journal.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def as_of_now(lines):
    return [line | {"time": time.time()} for line in lines]


def published(run_dir, **changes):
    """What a live supervisor would write after the journal's last line."""
    status = RunStatus(
        state=State.RUNNING,
        step=7,
        outcome="running",
        live=True,
        updated_at=time.time(),
        journal_time=journal(run_dir)[-1]["time"],
        host=socket.gethostname(),
        pid=2**22 + 1,  # above any real one
        num_steps=107,
        step_seconds=2.0,
        active_slices=(0,),
        slices=(SliceRow(0, Health.ACTIVE), SliceRow(1, Health.DRAINED)),
        workers=(WorkerRow(0, 0, "a", 1234, Health.ACTIVE),),
    )
    return replace(status, **changes)


def pick(status, *keys):
    return tuple(status[key] for key in keys)


def healths(status):
    return [row["health"] for row in status["slices"]]


def test_a_run_of_the_first_release_is_read_from_its_journal():
    status = command_json("status", RELEASED)
    assert pick(status, "state", "step", "outcome", "live") == ("DRAINING", 8, "completed", False)
    assert pick(status, "active_slices", "workers", "attempt") == ([], [], 2)
    assert pick(status["checkpoint"], "step", "time") == (8, LINES[-3]["time"])
    assert status["retries_left"] == {"in_a_row": 7, "total": None}
    assert status["step_seconds"] == pytest.approx((0.2076193550001335 - 0.20594134800012398) / 2)
    assert command("status", RELEASED).stdout.startswith(f"{RELEASED}: completed at step 8, ")


def test_a_crashed_run_has_no_live_workers(tmp_path):
    record(tmp_path, MID_RUN)
    write_status_file(tmp_path, published(tmp_path))
    status = command_json("status", tmp_path)
    assert pick(status, "state", "step", "outcome", "live", "pid") == ("RUNNING", 7, "crashed", False, None)
    assert pick(status, "active_slices", "workers", "seconds_left") == ([], [], None)
    assert healths(status) == ["stopped", "drained"]


def test_a_new_launch_does_not_show_the_last_ones_workers(tmp_path):
    record(tmp_path, MID_RUN)
    write_status_file(tmp_path, published(tmp_path))
    os.utime(tmp_path / "status.json", (0, time.time() - 1))
    with lock_run_dir(tmp_path):
        status = command_json("status", tmp_path)
    assert pick(status, "state", "outcome", "live") == ("WAITING_FOR_SLICES", "starting", True)
    assert pick(status, "step", "active_slices", "workers") == (6, [], [])


def test_a_holder_that_has_stopped_writing_is_unresponsive(tmp_path):
    record(tmp_path, MID_RUN)
    with lock_run_dir(tmp_path):
        write_status_file(tmp_path, published(tmp_path, updated_at=time.time() - 100))
        status = command_json("status", tmp_path)
    assert pick(status, "outcome", "live", "pid", "workers") == ("unresponsive", True, 2**22 + 1, [])


@pytest.mark.parametrize(("is_locked", "clock_lag"), [(False, 0), (True, 1000)], ids=["unseen lock", "another clock"])
def test_a_run_on_another_host_is_live_while_it_keeps_writing(tmp_path, is_locked, clock_lag):
    record(tmp_path, MID_RUN)

    def write():
        write_status_file(tmp_path, published(tmp_path, host="elsewhere", updated_at=time.time() - clock_lag))

    with lock_run_dir(tmp_path) if is_locked else contextlib.nullcontext():
        write()
        reading = in_background(lambda: command_json("status", tmp_path))
        wait_until(lambda: write() or reading.done())
    assert pick(reading.result(), "outcome", "seconds_left") == ("running", 200)
    assert [worker["pid"] for worker in reading.result()["workers"]] == [1234]


def test_a_file_that_is_behind_the_journal_shows_no_workers(tmp_path):
    record(tmp_path, MID_RUN)
    with lock_run_dir(tmp_path):
        write_status_file(tmp_path, published(tmp_path, journal_time=LINES[5]["time"]))
        assert pick(command_json("status", tmp_path), "step", "attempt", "workers") == (6, 2, [])


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:100],
        lambda text: "[1]",
        lambda text: "[" * 100_000,
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace('"pid": 1234', '"pid": "1234"'),
        lambda text: text.replace('"step_seconds": 2.0', '"step_seconds": NaN'),
        lambda text: text.replace("RUNNING", "WALKING"),
    ],
)
def test_a_damaged_file_falls_back_to_the_journal(tmp_path, damage):
    with lock_run_dir(tmp_path):
        record(tmp_path, as_of_now(MID_RUN))
        write_status_file(tmp_path, published(tmp_path))
        (file := tmp_path / "status.json").write_text(damage(file.read_text()))
        status = command_json("status", tmp_path)
    assert pick(status, "outcome", "step", "active_slices", "workers") == ("running", 6, [0, 1], [])


def test_the_journal_says_what_is_paused_drained_and_quarantined(tmp_path):
    kept = {"control": {"paused": True, "drained": [1]}, "numerics": {"quarantined": [{"slice": 0, "until": None}]}}
    with lock_run_dir(tmp_path):
        record(tmp_path, as_of_now([*LINES[:8], LINES[8] | kept]))
        status, text = command_json("status", tmp_path), command("status", tmp_path).stdout
    assert pick(status, "paused", "drained") == (True, [1])
    assert healths(status) == ["quarantined", "drained"]
    assert status["retries_left"]["in_a_row"] == 6
    assert text.startswith(f"{tmp_path}: WAITING_FOR_SLICES (paused) at step 6")


def test_only_the_tail_of_a_long_journal_is_read(tmp_path):
    filler = [LINES[13]] * (TAIL_BYTES // 300)
    unreadable = [LINES[13] | {"version": 2}] * 2  # reading these would be an error
    record(tmp_path, [*MID_RUN, *unreadable, *filler, LINES[13] | {"step": 99}])
    status = command_json("status", tmp_path)
    assert pick(status, "step", "checkpoint") == (99, {"step": 4, "time": None, "age": None})
    assert (len(status["slices"]), status["retries_left"]["in_a_row"]) == (2, 7)


def test_a_last_line_longer_than_the_tail_is_read(tmp_path):
    record(tmp_path, [*MID_RUN, LINES[13] | {"step": 99, "padding": "x" * TAIL_BYTES}])
    assert command_json("status", tmp_path)["step"] == 99


@pytest.mark.parametrize("ending", ['{"version": 1, "ti', "\0\0\0\n", '{"version": 3}\n', '{"version": 1}\n', "[]\n"])
def test_damaged_last_lines_are_passed_over(tmp_path, ending):
    record(tmp_path, MID_RUN)
    with (tmp_path / "journal.jsonl").open("a") as file:
        file.write(ending)
    assert pick(command_json("status", tmp_path), "step", "outcome") == (6, "crashed")


def test_a_later_journal_is_refused(tmp_path):
    record(tmp_path, [line | {"version": 2} for line in LINES])
    assert "format version 2, and this release reads version 1" in command("status", tmp_path, code=1).stderr


def test_a_directory_with_no_run_is_refused(tmp_path):
    assert "name the run_dir of a run that has started" in command("status", tmp_path, code=1).stderr
    assert not list(tmp_path.iterdir())


def test_text_from_the_run_sends_no_commands_to_the_terminal(tmp_path):
    record(tmp_path, [*MID_RUN, LINES[13] | {"message": "a\x1b]0;title\x07\nb"}])
    assert "last decision  a ]0;title  b\n" in command("status", tmp_path).stdout


def test_a_large_job_shows_its_unusual_workers_first(tmp_path):
    workers = tuple(WorkerRow(rank, 0, "a", 1, Health.SLOW if rank == 9000 else Health.ACTIVE) for rank in range(9999))
    record(tmp_path, MID_RUN)
    with lock_run_dir(tmp_path):
        write_status_file(tmp_path, published(tmp_path, workers=workers))
        summary, _, first, *rest = command("status", tmp_path).stdout.split("\n\n")[-1].splitlines()
    assert summary.startswith("9,999 workers: 9,998 active, 1 slow.")
    assert (first.split(), len(rest)) == (["9000", "0", "a", "1", "slow"], MAX_ROWS - 1)


def test_each_slice_has_the_health_that_the_machine_knows():
    state = MachineState(
        total_slices=10,
        live=True,
        active=(0, 1, 2),
        straggler=Straggler(1, 1, 2.0, 1.0, ""),
        availability=SliceAvailability(frozenset({0, 1, 3}), stabilizing=((4, 99),), notices=((2, 99),), polled=True),
        numerics=NumericsState(quarantined=(Exclusion(5, None),)),
        speed=SpeedState(evicted=(Exclusion(6, 99), Exclusion(9, 1))),
        control=ControlState(drained=(7,)),
    )
    expected = "active slow noticed spare stabilizing quarantined evicted drained down down"
    assert " ".join(slice_health(state, now=50).values()) == expected


def test_the_step_time_leaves_out_the_compilation_and_follows_a_slowdown():
    timer = StepTimer()
    for step, now in [(0, 0), (0, 50), (1, 100), (1, 101), (2, 102), (3, 104)]:
        timer.observe(step, now)
    assert timer.step_seconds == 2
    for step in range(4, 14):
        timer.observe(step, 104 + 5 * (step - 3))
    assert timer.step_seconds == 5


def train(run_dir, during_step, num_steps=10):
    def step(state, ctx):
        during_step(ctx)
        return step_fn(state, ctx)

    policy = quick(snapshot={"every": "2 steps"}, checkpoint={"every": "4 steps"}, retries={"max": 5, "total": 9})
    return run_with_policy(step, policy, init_fn=init_fn, num_steps=num_steps, run_dir=run_dir, slices=2)


def status_when(run_dir, condition):
    return wait_until(lambda: condition(status := command_json("status", run_dir)) and status)


def test_one_process_shows_itself_while_it_runs(tmp_path):
    seen = []

    def during_step(ctx):
        if (ctx.attempt, ctx.step) == (1, 1):
            raise lost_slice()
        if ctx.step == 7:
            seen.append(status_when(tmp_path, lambda status: status["step"] == 7 and status["checkpoint"]))

    train(tmp_path, during_step)
    [status] = seen
    assert pick(status, "state", "outcome", "attempt", "active_slices") == ("RUNNING", "running", 2, [0, 1])
    assert [pick(worker, "rank", "slice", "host", "pid") for worker in status["workers"]] == [
        (0, 0, socket.gethostname(), os.getpid())
    ]
    assert (status["checkpoint"]["step"], status["retries_left"]) == (4, {"in_a_row": 5, "total": 8})
    ended = command_json("status", tmp_path)
    assert pick(ended, "outcome", "step", "num_steps", "live", "workers") == ("completed", 10, 10, False, [])


def test_a_later_launch_shows_the_age_of_the_earlier_ones_checkpoint(tmp_path):
    train(tmp_path, lambda ctx: None, num_steps=2)
    [stored] = [line for line in journal(tmp_path) if line["event"] == "stored"]
    seen = []
    train(tmp_path, lambda ctx: seen.append(status_when(tmp_path, lambda status: status["workers"])), num_steps=3)
    assert pick(seen[0]["checkpoint"], "step", "time") == (2, stored["time"])


def test_a_failed_run_says_why(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, lambda ctx: 1 / (3 - ctx.step))
    status = command_json("status", tmp_path)
    assert pick(status, "state", "outcome", "step", "workers") == ("FAILED", "failed", 3, [])
    assert "ZeroDivisionError" in status["message"]


def test_watching_a_run_that_is_over_shows_it_once():
    assert command("status", RELEASED, "--watch").stdout.count("completed at step 8") == 1


def test_a_stuck_status_file_does_not_hold_up_the_run(tmp_path):
    os.mkfifo(pipe := tmp_path / "status.json.new")  # opening it blocks until somebody reads
    assert train(tmp_path, lambda ctx: None).step == 10
    assert pick(command_json("status", tmp_path), "outcome", "step") == ("completed", 10)
    pipe.read_bytes()
    wait_until(lambda: "elastic-fsm status" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs /dev/full")
def test_a_file_that_cannot_be_replaced_is_removed(tmp_path):
    record(tmp_path, MID_RUN)
    write_status_file(tmp_path, published(tmp_path))
    (tmp_path / "status.json.new").symlink_to("/dev/full")
    write_status_file(tmp_path, published(tmp_path))
    assert [file.name for file in tmp_path.iterdir()] == ["journal.jsonl"]


def test_a_directory_that_takes_the_run_directorys_place_is_not_written_to(tmp_path):
    run_dir = tmp_path / "run"

    def during_step(ctx):
        if ctx.step == 0:
            status_when(run_dir, lambda status: status["state"] == "RUNNING")
            shutil.move(run_dir, tmp_path / "moved")
            run_dir.mkdir()
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(run_dir, during_step)
    assert not (run_dir / "status.json").exists()


def test_a_write_that_a_move_overtakes_leaves_the_next_runs_file_alone(tmp_path):
    (run_dir := tmp_path / "run").mkdir()
    os.mkfifo(draft := run_dir / "status.json.new")
    status = RunStatus(State.RUNNING, 7, "running", True, 0.0, 0.0, message="more than a pipe holds" * 10_000)
    writing = in_background(lambda: write_status_file(run_dir, status))
    with draft.open() as pipe:
        run_dir.rename(tmp_path / "moved")
        run_dir.mkdir()
        (run_dir / "status.json").write_text("another run's")
        pipe.read()
    writing.result(60)
    assert (run_dir / "status.json").read_text() == "another run's"
