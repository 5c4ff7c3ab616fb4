"""What hooks are told, and that they hold up nothing."""

import json
import os
import subprocess
import sys
import threading
import types
from pathlib import Path

import psutil
import pytest
from support import init_fn, lost_slice, quick, step_fn, wait_until

from elastic_fsm import run_with_policy
from elastic_fsm.machine import events
from elastic_fsm.machine.numerics import NumericFault, SuspectSteps
from elastic_fsm.machine.stragglers import Straggler
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.runtime import hooks
from elastic_fsm.runtime.driver import Driver
from elastic_fsm.runtime.hook_calls import HookFailed, ShellCommand
from elastic_fsm.runtime.hook_limit import MAX_AN_HOUR
from elastic_fsm.runtime.hooks import Hooks, calling_hooks

SLICES = frozenset({0, 1})


class Run:
    """A driver with hooks, to which the test gives the events. By default its one hook fills `heard`."""

    def __init__(self, *on_event, run_dir=None, now=1000.0, **changes):
        self.heard, self.now = [], now
        self.driver = Driver(quick(**changes), now=lambda: self.now)
        self.executor = types.SimpleNamespace(step=7, carry_out=lambda action, time_left: None)
        self.block = calling_hooks(Hooks.of([*on_event, self.heard.append], ()), self.driver, run_dir)

    def __enter__(self):
        self.exits_with = self.block.__enter__()
        return self

    def __exit__(self, *error):
        return self.block.__exit__(*error)

    @property
    def attempt(self):
        return self.driver.state.budget.attempt

    @property
    def told(self):
        return [(each["event"], each.get("outcome")) for each in self.heard]

    def send(self, *given):
        for event in given:
            self.driver.handle(self.executor, event)

    def start(self):
        self.send(events.Started(len(SLICES)))
        self.resume()

    def resume(self):
        self.now += 1
        self.send(events.Polled(self.attempt, self.driver.state.phase, SLICES))
        self.send(events.Resumed(self.attempt, 0))

    def crash(self, kind=Trigger.TRANSIENT, message="lost"):
        self.send(events.Faulted(self.attempt, kind, message), events.Drained(self.attempt, saved=False))
        self.resume()

    def save_and_close(self):
        self.send(events.Stored(7), events.Drained(self.attempt, saved=True), events.Closed())

    def complete(self):
        self.send(events.Finished(self.attempt))
        self.save_and_close()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pid_in(file):
    return int(wait_until(lambda: file.exists() and file.read_text()))


def test_a_function_hears_of_a_loss_and_of_the_completion(tmp_path):
    def step(state, ctx):
        if (ctx.attempt, ctx.step) == (1, 2):
            raise lost_slice()
        return step_fn(state, ctx)

    heard = []
    run_with_policy(step, quick(), init_fn=init_fn, num_steps=4, run_dir=tmp_path, on_event=heard.append)
    loss, ending = heard
    assert (loss["event"], loss["step"], "outcome" in loss) == ("slice_down", 2, False)
    assert "a slice is gone" in loss["message"]
    assert (ending["event"], ending["step"], ending["outcome"]) == ("finished", 4, "completed")
    assert ending["message"] == "the run is complete; the checkpoint of step 4 is on disk"
    assert ending["run_dir"] == str(tmp_path)


@pytest.mark.parametrize(
    ("event", "name", "words"),
    [
        (events.Faulted(1, Trigger.HANG, "no work finished"), "hang", "no work finished"),
        (events.Noticed(frozenset({1})), "notice", "slice 1"),
        (events.WriteFailed(Trigger.TRANSIENT, "disk full"), "write_failed", "disk full"),
        (events.Stored(5, new_nan="weights", step_without_nan=2), "new_nan", "checkpoints rewind"),
        (events.NumbersBad(1, NumericFault(SuspectSteps(2, 3, 3), "loss is NaN")), "bad_numbers", "going back"),
    ],
)
def test_an_incident_is_told_without_an_outcome(event, name, words):
    with Run(numerics={"watch": ["loss"]}) as run:
        run.start()
        run.send(event)
    assert run.told[:-1] == [(name, None)]
    assert words in run.heard[0]["message"]


def test_a_notice_that_no_row_answers_is_told():
    with Run() as run:
        run.send(events.Started(2), events.Noticed(frozenset({1})))
    assert run.told[0] == ("notice", None)


def test_a_slow_worker_is_told_when_it_is_first_named():
    with Run() as run:
        run.start()
        for index, seconds in [(1, 2.0), (1, 2.1), (0, 2.2), (0, 2.3)]:
            run.send(events.Timed(1, seconds, Straggler(index, index, seconds, 1.0, "its probe is slow")))
    assert [each["message"][:26] for each in run.heard[:-1]] == [f"rank {n} on slice {n} is slow " for n in (1, 0)]
    assert run.told[:-1] == [("slow_slice", None)] * 2


def test_an_operators_request_is_told():
    with Run() as run:
        run.start()
        run.driver.observers[-1]({"event": "ctl_pause", "step": 7, "message": "asked to pause", "input": {}})
    assert run.told[0] == ("ctl_pause", None)


def test_a_bug_is_told_once_with_what_was_saved_after_it():
    with pytest.raises(ZeroDivisionError), Run() as run:
        run.start()
        run.send(events.Faulted(1, Trigger.FATAL, "my bug"), events.Stored(5), events.Closed())
        raise ZeroDivisionError
    assert run.told == [("fatal", "failed")]
    assert "my bug" in run.heard[0]["message"]
    assert run.heard[0]["message"].endswith("the checkpoint of step 5 is on disk")


def test_a_preemption_names_its_signal():
    with Run() as run:
        run.start()
        run.send(events.Signalled("SIGTERM"))
        run.save_and_close()
    assert run.told == [("terminate", "preempted")]
    assert run.heard[0]["message"] == "received SIGTERM; the checkpoint of step 7 is on disk"


def test_a_preemption_whose_save_failed_claims_no_checkpoint():
    with Run() as run:
        run.start()
        run.send(events.Signalled("SIGTERM"), events.Faulted(1, Trigger.SLICE_DOWN, "killed"), events.Closed())
    [ending] = run.heard
    assert "killed" in ending["message"]
    assert ending["message"].endswith("no checkpoint of this run is on disk")


def test_a_script_that_fails_after_the_last_step_is_no_completion():
    with Run() as run:
        run.start()
        run.complete()
        run.exits_with(SystemExit(3))
    assert run.told == [("error", "failed")]
    assert "the last step is done, but then the script exited with code 3" in run.heard[0]["message"]


def test_an_error_at_start_up_is_told_with_the_earlier_launches_progress(tmp_path):
    run_with_policy(step_fn, quick(), init_fn=init_fn, num_steps=2, run_dir=tmp_path)
    with pytest.raises(OSError, match="in use"), Run(run_dir=tmp_path) as run:
        raise OSError("the port is in use")
    [ending] = run.heard
    assert (ending["event"], ending["step"], ending["outcome"]) == ("error", 2, "failed")
    assert ending["message"] == "the run failed (OSError: the port is in use); the checkpoint of step 2 is on disk"


def test_a_crash_loop_is_limited_and_the_ending_counts_what_was_left_out():
    with Run(retries={"max": "never"}) as run:
        run.start()
        for _ in range(MAX_AN_HOUR + 15):
            run.crash()
        run.complete()
    assert run.told == [("transient", None)] * MAX_AN_HOUR + [("finished", "completed")]
    assert run.heard[-1]["left_out"] == 15
    assert "left out by the rate limit: 15" in run.heard[-1]["message"]


def test_a_crash_loop_hides_no_other_kind_of_incident_and_is_told_again_after_an_hour():
    with Run(retries={"max": "never"}) as run:
        run.start()
        for _ in range(MAX_AN_HOUR + 1):
            run.crash()
        run.crash(Trigger.HANG)
        run.crash()
        run.now += 3600
        run.crash()
    assert [(each["event"], each["left_out"]) for each in run.heard[MAX_AN_HOUR:-1]] == [("hang", 1), ("transient", 1)]


def test_a_loop_of_launches_is_limited_but_another_ending_is_told(tmp_path):
    def launch(bug):
        with Run(run_dir=tmp_path) as run:
            run.start()
            run.crash()
            run.send(events.Faulted(run.attempt, Trigger.FATAL, bug), events.Closed())
        return run.told

    assert [len(launch("a bug")) for _ in range(MAX_AN_HOUR + 2)] == [2] * MAX_AN_HOUR + [0, 0]
    assert launch("another bug") == [("fatal", "failed")]


@pytest.mark.parametrize("text", ["", "[]", '{"told": [1], "left_out": 0}'])
def test_damaged_counts_silence_nothing(text, tmp_path):
    (tmp_path / "hooks.json").write_text(text)
    with Run(run_dir=tmp_path) as run:
        run.start()
        run.complete()
    assert run.told == [("finished", "completed")]


def test_a_stuck_hook_holds_up_nothing_and_still_gets_the_ending():
    released = threading.Event()

    def stuck(event):
        if "outcome" in event:
            released.set()
        released.wait()

    with Run(stuck) as run:
        run.start()
        run.crash()
        run.crash()
        wait_until(lambda: len(run.heard) == 2)
        assert not released.is_set()
        run.complete()
    assert released.is_set()


def test_a_failing_hook_is_logged_by_its_number(caplog):
    command = "exit 3 # a-secret"
    with Run(command, lambda event: 1 / 0) as run:
        run.start()
        run.complete()
    assert run.told == [("finished", "completed")]
    assert "on-event hook 1 failed on `finished`: it exited with code 3" in caplog.text
    assert "on-event hook 2 failed on `finished`: division by zero" in caplog.text
    assert "a-secret" not in caplog.text


def test_a_command_gets_error_text_as_data_and_no_url(tmp_path, monkeypatch, caplog):
    caplog.set_level("CRITICAL", "elastic_fsm")  # pytest-xdist cannot send a captured log that is not UTF-8
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ELASTIC_FSM_NOTIFY", "json://127.0.0.1:1/a-secret")
    text = "'\"; touch made $(touch made) `touch made`\n\udc80"
    with Run("cat >> heard; env > environment") as run:
        run.start()
        run.send(events.Faulted(1, Trigger.FATAL, text), events.Closed())
    assert text in json.loads((tmp_path / "heard").read_text())["message"]
    assert not (tmp_path / "made").exists()
    assert b"a-secret" not in (tmp_path / "environment").read_bytes()


def test_a_command_that_runs_out_of_time_is_killed_with_its_children(tmp_path):
    with pytest.raises(HookFailed, match="killed after 1s"):
        ShellCommand(f"sleep 600 & echo $! > {tmp_path}/pid; wait", limit=1)({"message": "never read" * 100_000})
    wait_until(lambda: is_gone(pid_in(tmp_path / "pid")))


def test_a_command_that_outlasts_the_ending_is_killed(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(hooks, "ENDING_SECONDS", 0.05)
    with Run(f"echo $$ > {tmp_path}/pid; sleep 600") as run:
        run.start()
        run.send(events.Faulted(1, Trigger.FATAL), events.Closed())
        pid = pid_in(tmp_path / "pid")
    wait_until(lambda: is_gone(pid), seconds=20)  # before its own limit
    assert "on-event hook 1 has not finished" in caplog.text


@pytest.mark.long
def test_a_process_whose_step_cannot_be_interrupted_tells_its_ending_before_it_exits(tmp_path):
    script = """
import ctypes
from support import quick
from elastic_fsm import run_with_policy

def deadlock(state, ctx):
    mutex = ctypes.create_string_buffer(64)
    while ctx.step:
        ctypes.CDLL(None).pthread_mutex_lock(mutex)

run_with_policy(deadlock, quick(timeouts={"step": "0.5s", "drain": "0.5s"}), on_event="sleep 3; cat >> heard")
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[:2]))}
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True)
    assert result.returncode == 42, result.stderr
    heard = map(json.loads, (tmp_path / "heard").read_text().splitlines())
    assert {(each["event"], each.get("outcome")) for each in heard} == {("hang", None), ("timeout", "restart")}


def test_a_hook_that_cannot_be_called_is_refused():
    async def never_awaited(event):
        pass

    for hook in ([["ls", "-l"]], never_awaited):
        with pytest.raises(TypeError, match="shell commands as text"):
            Hooks.of(hook, ())
