"""SIGTERM and Ctrl-C in a job of one process: it saves and stops, whatever it was doing."""

import asyncio
import os
import signal
import threading
import time

import pytest
from support import Recorder, bits, init_fn, journal, lost_slice, quick, rows_taken, step_fn, wait_until

from elastic_fsm import Preempted, run_with_policy

JOB = {"init_fn": init_fn, "num_steps": 20, "slices": 4}


@pytest.fixture(scope="module")
def unbroken():
    return bits(run_with_policy(step_fn, "pause_resume", **JOB).state)


def send(number=signal.SIGTERM):
    os.kill(os.getpid(), number)


def checkpoints(run_dir):
    return sorted(int(folder.name) for folder in (run_dir / "checkpoints").glob("*"))


def signalling(number, at):
    def step(state, ctx):
        if ctx.step == at:
            send(number)
        return step_fn(state, ctx)

    return step


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGTERM, Preempted), (signal.SIGINT, KeyboardInterrupt)])
def test_the_step_is_finished_and_saved_and_the_next_call_goes_on_from_it(number, ending, tmp_path, unbroken):
    with pytest.raises(ending):
        run_with_policy(signalling(number, at=7), quick(), run_dir=tmp_path, **JOB)
    assert checkpoints(tmp_path) == [8]
    recorder = Recorder()
    assert bits(run_with_policy(step_fn, quick(), run_dir=tmp_path, listeners=[recorder], **JOB).state) == unbroken
    assert recorder.rollbacks == []
    assert journal(tmp_path)[-1]["budget"]["total_retries"] == 0


@pytest.mark.parametrize("state", ["WAITING_FOR_SLICES", "RESUMING", "RUNNING", "DRAINING"])
def test_sigterm_in_every_state_exits_with_the_newest_snapshot_on_disk(state, tmp_path, unbroken):
    """goodfire-ai/spd issue 741"""
    recorder, lost = Recorder(), threading.Event()

    def send_and_wait():
        send()
        wait_until(lambda: any(line["event"] == "terminate" for line in journal(tmp_path)))

    def probe():
        if state == "WAITING_FOR_SLICES" and "drained" in recorder.events:
            send()
        return [] if state == "WAITING_FOR_SLICES" and lost.is_set() else range(4)

    def hook(ctx):
        if state == "RESUMING" and ctx.attempt == 2:
            send_and_wait()

    class Data:
        def __init__(self, ctx):
            self.ctx = ctx

        def get_state(self):
            if state == "DRAINING" and self.ctx.step == 20:
                send_and_wait()

        def set_state(self, position):
            pass

    def step(value, ctx):
        if (ctx.attempt, ctx.step) == (1, 7):
            lost.set()
            raise lost_slice()
        if state == "RUNNING" and (ctx.attempt, ctx.step) == (2, 8):
            send_and_wait()
        return step_fn(value, ctx)

    policy, options = quick(snapshot={"every": "5 steps"}), JOB | {"run_dir": tmp_path}
    with pytest.raises(Preempted) as raised:
        run_with_policy(step, policy, probe=probe, on_attempt=hook, data=Data, listeners=[recorder], **options)
    assert raised.value.code == 143
    assert checkpoints(tmp_path) == [{"RUNNING": 9, "DRAINING": 20}.get(state, 5)]
    signalled_in = [line.get("from", line["state"]) for line in journal(tmp_path) if line["event"] == "terminate"]
    assert signalled_in[0] == state
    assert bits(run_with_policy(step_fn, policy, **options).state) == unbroken


def test_a_last_save_that_stalls_after_sigterm_leaves_the_snapshot_before_on_disk(tmp_path):
    class Stalling:
        def __init__(self, ctx):
            self.ctx = ctx

        def get_state(self):
            if self.ctx.step == 20:
                send()
                wait_until(lambda: checkpoints(tmp_path))
                raise lost_slice()

        def set_state(self, position):
            pass

    policy = quick(snapshot={"every": "15 steps"}, timeouts={"drain": "6s"})
    with pytest.raises(Preempted):
        run_with_policy(step_fn, policy, data=Stalling, run_dir=tmp_path, **JOB)
    assert checkpoints(tmp_path) == [15]


def test_a_loss_after_sigterm_is_not_retried(tmp_path, caplog):
    def step(state, ctx):
        if ctx.step == 7:
            send()
            raise lost_slice()
        return step_fn(state, ctx)

    with pytest.raises(Preempted):
        run_with_policy(step, quick(snapshot={"every": "5 steps"}), run_dir=tmp_path, **JOB)
    assert checkpoints(tmp_path) == [5]
    assert "ends at step 7, with 5 steps on disk" in caplog.text
    assert "retry" not in rows_taken(tmp_path)


def test_a_second_ctrl_c_does_not_wait_for_the_step(tmp_path):
    recorder = Recorder()

    def step(state, ctx):
        send(signal.SIGINT)
        wait_until(lambda: "interrupt" in recorder.events)
        send(signal.SIGINT)
        threading.Event().wait()

    never = dict.fromkeys(["first_step", "drain", "save"], "never")
    with pytest.raises(KeyboardInterrupt):
        run_with_policy(step, quick(timeouts=never), run_dir=tmp_path, listeners=[recorder], **JOB)
    assert journal(tmp_path)[-1]["outcome"] == "preempted"


def test_slow_listeners_have_the_rest_of_the_drain_timeout():
    class Slow(Recorder):
        def on_log(self, *entry):
            time.sleep(0.5)
            super().on_log(*entry)

    def step(state, ctx):
        ctx.log()
        return signalling(signal.SIGTERM, at=3)(state, ctx)

    recorder = Slow()
    with pytest.raises(Preempted):
        run_with_policy(step, quick(), listeners=[recorder], **JOB)
    assert len(recorder.logs) == 4


def test_the_policy_chooses_the_signals_and_the_exit_code():
    policy = quick(preemption={"signals": ["SIGUSR1"]}, exit_codes={"preempted": 99})
    with pytest.raises(SystemExit) as raised:
        run_with_policy(signalling(signal.SIGUSR1, at=2), policy, **JOB)
    assert raised.value.code == 99


def test_the_users_signal_handlers_are_restored():
    calls = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: calls.append("mine"))
    try:
        with pytest.raises(Preempted):
            run_with_policy(signalling(signal.SIGTERM, at=2), quick(), **JOB)
        assert calls == []
        signal.raise_signal(signal.SIGTERM)
        assert calls == ["mine"]
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGTERM, earlier)


def test_it_works_under_a_running_event_loop_as_in_a_notebook(tmp_path, unbroken):
    async def cell():
        with pytest.raises(Preempted):
            run_with_policy(signalling(signal.SIGTERM, at=7), quick(), run_dir=tmp_path, **JOB)
        return run_with_policy(step_fn, quick(), run_dir=tmp_path, **JOB)

    assert bits(asyncio.run(cell()).state) == unbroken
