"""In one process too, a decision waits for no log, no journal and no lock that a signal handler interrupted."""

import logging
import signal
import socket
import subprocess
import sys
import threading

import pytest
from support import init_fn, quick, step_fn, wait_until

from elastic_fsm import Preempted, run_with_policy
from elastic_fsm.rpc.channel import Channel
from elastic_fsm.rpc.process_messages import AttemptSpec, EventPosted, WorkerSpec
from elastic_fsm.runtime import background, journal, signals
from elastic_fsm.runtime.supervisor_client import SupervisorClient
from elastic_fsm.supervisor.logs import JobLogs


@pytest.fixture
def release(monkeypatch):
    """What a blocked write waits for."""
    monkeypatch.setattr(background, "STALL_SECONDS", 0.05)
    yield (event := threading.Event())
    event.set()


def saves_on_sigterm(run_dir):
    def step(state, ctx):
        if ctx.step == 3:
            signal.raise_signal(signal.SIGTERM)
        return step_fn(state, ctx)

    with pytest.raises(Preempted):
        run_with_policy(step, quick(), init_fn=init_fn, run_dir=run_dir)
    return [folder.name for folder in (run_dir / "checkpoints").iterdir()] == ["4"]


def test_a_log_handler_that_blocks_does_not_hold_up_the_last_save(release, tmp_path, request):
    handler, logger = logging.Handler(), logging.getLogger("elastic_fsm")
    handler.handle = lambda record: release.wait()
    logger.addHandler(handler)
    request.addfinalizer(lambda: logger.removeHandler(handler))
    assert saves_on_sigterm(tmp_path)


def test_a_journal_that_blocks_does_not_hold_up_the_last_save(release, tmp_path, monkeypatch):
    monkeypatch.setattr(journal.Journal, "_write", lambda self, data: release.wait())
    assert saves_on_sigterm(tmp_path)


def test_a_writer_that_is_stuck_drops_writes_past_its_limit_and_says_so(release, monkeypatch, caplog):
    monkeypatch.setattr(background, "MAX_BACKLOG_BYTES", 10_000)
    writer, written = background.BackgroundWriter("the pipe"), []
    writer.submit(release.wait, 0)
    for number in range(5):
        writer.submit(lambda number=number: written.append(number), 4_000)
    assert not writer.flush()
    release.set()
    wait_until(lambda: caplog.messages)
    assert (written, caplog.messages) == ([0, 1, 2], ["the pipe did not keep up, so 2 writes to it were dropped"])
    assert writer.close()


def test_output_is_kept_by_a_supervisor_that_was_started_with_no_stdout(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    logs = JobLogs(tmp_path, terminal := background.BackgroundWriter("the terminal"))
    logs.write("rank 0", b"a line\n", "stdout")
    logs.close()
    assert (terminal.close(), (tmp_path / "logs/rank-0.log").read_text()) == (True, "a line\n")


@pytest.mark.timeout(60)
def test_a_workers_sigterm_in_the_middle_of_a_send_becomes_a_notice():
    ours, theirs = socket.socketpair()
    spec = WorkerSpec(AttemptSpec(1, (), ((4, 5),), 1, 5, "", 0, None, ""), 0, (), "", None, "")
    client = SupervisorClient(Channel(theirs), quick(timeouts={"step": "never"}), spec, dict)
    with signals.report_signals(("SIGTERM",), client.on_signal), client.channel._sending:
        threading.Thread(target=client.send_heartbeats, daemon=True).start()
        signal.raise_signal(signal.SIGTERM)
    assert next(each for each in Channel(ours) if isinstance(each, EventPosted)).event.slices == {4}
    ours.close()


@pytest.mark.long
def test_a_process_whose_output_nobody_reads_saves_and_exits_on_sigterm(tmp_path):
    script = """
import os, sys
from elastic_fsm import run_with_policy

def step(state, ctx):
    if ctx.step == 7:
        open(sys.argv[1] + "/blocked", "w").close()
        print("x" * 10_000_000, file=sys.stderr)
    return state + 1

run_with_policy(step, sys.argv[1] + "/p.yaml", init_fn=lambda ctx: 0, run_dir=sys.argv[1])
"""
    (tmp_path / "p.yaml").write_text("version: 1\nsnapshot: {every: 5 steps}\ntimeouts: {drain: 6s}")
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stderr=subprocess.PIPE) as process:
        try:
            wait_until((tmp_path / "blocked").exists)
            process.terminate()
            assert process.wait(120) == 143
        finally:
            process.kill()
    assert [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == ["5"]
