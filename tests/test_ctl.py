"""`elastic-fsm ctl`: the machine's answers, one process, and the supervisor."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import psutil
import pytest
import yaml
from click.testing import CliRunner
from machine_script import ALL, Script
from supervision import TRAIN, Supervised, records, result_of, write_policy
from support import journal, rows_taken, wait_until

from elastic_fsm import Manager, PolicyError, attach, load_policy, run_with_policy
from elastic_fsm.cli import main
from elastic_fsm.control import client, files
from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Save, SaveNow
from elastic_fsm.machine.state import MachineState
from elastic_fsm.policy.loader import override
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import REQUESTS, Trigger
from elastic_fsm.report.verify import verify

RELEASED_TABLE = Path(__file__).parent / "data/released/own_table.yaml"


def ask(job, command, index=None):
    return job.send(events.Requested(Trigger(f"ctl_{command}"), index))


def test_a_checkpoint_does_not_leave_the_attempt():
    job = Script().run()
    assert (ask(job, "checkpoint"), job.actions, job.state.phase) == ("accept", [SaveNow(True)], "RUNNING")


def test_a_pause_saves_and_suspends_the_wait_but_not_the_job_limit():
    job = Script(timeouts={"job": "9h"}).run()
    assert (ask(job, "pause"), job.actions) == ("save-and-wait", [Save(1, to_disk=True)])
    assert (job.drained(), job.poll(), job.state.timeout.time) == ("go-again", None, NEVER)
    assert (job.tick(), job.now) == ("out-of-time", 9 * 3600)


def test_a_resume_starts_the_wait_afresh():
    job = Script()
    ask(job, "pause")
    job.now = 7200
    assert (ask(job, "resume"), job.state.timeout.time, job.poll()) == ("accept", 7200 + 3600, "start")


def test_draining_a_spare_interrupts_nothing():
    job = Script(slices={"min": 3, "max": 3}).run()
    assert (ask(job, "drain", 3), job.state.phase) == ("accept", "RUNNING")


@pytest.mark.parametrize(("ending", "is_paused"), [("stop", False), ("SIGTERM", True), ("crash", True)])
def test_a_drain_outlasts_every_launch_and_a_pause_all_but_a_stop(ending, is_paused):
    job = Script("replica_resize")
    ask(job, "drain", 1)
    ask(job, "pause")
    if ending != "crash":
        ask(job, "stop") if ending == "stop" else job.signal(ending)
    last, job.state = job.state, MachineState()
    job.send(events.Started(len(ALL), last.budget, control=last.control))
    assert (job.poll(), job.state.active) == ((None, ()) if is_paused else ("start", (0, 2, 3)))


@pytest.mark.parametrize("kind", REQUESTS)
def test_a_table_of_the_first_release_refuses_every_request(kind):
    job = Script(RELEASED_TABLE).run()
    before = job.state
    assert (job.send(events.Requested(kind, 0)), job.state) == (None, before)


def test_a_row_cannot_charge_for_a_request():
    row = {"from": "RUNNING", "on": "ctl_restart", "to": "DRAINING", "do": ["charge", "snapshot"]}
    with pytest.raises(PolicyError, match="spends no retry"):
        override(load_policy("pause_resume"), {"transitions": [row]}, "mine.yaml")


def ctl(run_dir, *words):
    """The exit code, and what it has printed."""
    result = subprocess.run(
        [sys.executable, "-m", "elastic_fsm", "ctl", run_dir, *words], capture_output=True, text=True
    )
    assert "Traceback" not in result.stderr
    return result.returncode, result.stdout + result.stderr


def edit(policy, **changes):
    policy.write_text(yaml.safe_dump(yaml.safe_load(policy.read_text()) | changes))


def operate(folder, operator, train=None):
    """Runs a job in this process, while `operator` sends it requests from another thread. It must end with a stop."""
    run_dir, policy = folder / "run", write_policy(folder, "replica_resize")

    def request(command, argument=""):
        answer = client.ask(run_dir, files.ControlRequest(command, argument))
        return answer.is_done, answer.message

    def step_fn(state, ctx):
        time.sleep(0.002)
        return state + 1

    def in_the_background():
        wait_until(lambda: (run_dir / "journal.jsonl").exists() and "run" in rows_taken(run_dir))
        try:
            operator(request, policy, run_dir)
        finally:
            stopped = request("stop")
        return stopped

    with ThreadPoolExecutor() as pool:
        operating = pool.submit(in_the_background)
        with pytest.raises(SystemExit) as ending:
            if train:
                train(policy, run_dir)
            run_with_policy(step_fn, policy, init_fn=lambda ctx: jnp.zeros(()), run_dir=run_dir, slices=4)
    last = journal(run_dir)[-1]
    assert (ending.value.code, operating.result()) == (130, (True, f"stopped; step {last['step']} is on disk"))
    assert last["budget"]["total_retries"] == 0 and not list(run_dir.glob("ctl-*"))
    verify(run_dir / "journal.jsonl")


def test_one_process_is_checkpointed_paused_resumed_drained_and_undrained(tmp_path):
    def operator(request, policy, run_dir):
        is_done, message = request("checkpoint")
        assert is_done and (run_dir / "checkpoints" / message.split()[1]).is_dir()
        assert request("pause")[1] == f"paused; step {journal(run_dir)[-1]['step']} is on disk"
        assert request("drain", "2") == (True, "slice 2 is drained; the run is paused")
        assert request("resume") == (True, "the run is on slices 0, 1, 3")
        assert request("undrain", "2") == (True, "slice 2 may be used again")
        wait_until(lambda: journal(run_dir)[-1]["slices"] == [0, 1, 2, 3] and rows_taken(run_dir)[-1] == "run")

    operate(tmp_path, operator)


def test_a_checkpoint_that_is_asked_for_in_the_first_step_waits_for_it(tmp_path):
    def step_fn(state, ctx):
        wait_until(lambda: "accept" in rows_taken(tmp_path / "run"))
        return state + 1

    def operator(request, policy, run_dir):
        assert request("checkpoint") == (True, "step 1 is on disk")

    operate(
        tmp_path,
        operator,
        lambda policy, run_dir: run_with_policy(step_fn, policy, init_fn=lambda ctx: 0, run_dir=run_dir),
    )


def test_a_loop_of_ones_own_is_paused_and_resumed(tmp_path):
    def train(policy, run_dir):
        with attach(policy, run_dir=run_dir) as job:
            state = job.restore(jnp.zeros(()))
            while state == job.step:
                job.advance(state := state + 1)

    def operator(request, policy, run_dir):
        assert [request(command)[0] for command in ("pause", "resume", "checkpoint")] == [True] * 3

    operate(tmp_path, operator, train)


def test_a_function_with_its_own_checkpoints_is_paused_resumed_and_stopped(tmp_path):
    manager, run_dir, saves = Manager(slices=4), tmp_path / "run", [0]

    @manager.with_policy("replica_resize", run_dir)
    def train():
        while not manager.should_stop():
            has_begun.set()
            time.sleep(0.002)
        saves.append(saves[-1] + 1)
        manager.report_progress(saves[-1])

    def operator():
        has_begun.wait()
        return [client.ask(run_dir, files.ControlRequest(each)) for each in ("checkpoint", "pause", "resume", "stop")]

    has_begun = threading.Event()
    with ThreadPoolExecutor() as pool:
        answers = pool.submit(operator)
        with pytest.raises(SystemExit, match="130"):
            train()
    assert [answer.message for answer in answers.result()] == [
        "this function writes its own checkpoints, so it cannot be asked for one",
        "paused; step 1 is on disk",
        "the run is on slices 0, 1, 2, 3",
        "stopped; step 2 is on disk",
    ]


def test_a_reload_shows_what_changes_and_restarts_the_attempt_only_if_it_must(tmp_path):
    def operator(request, policy, run_dir):
        edit(policy, retries={"max": 4})
        assert request("reload")[1].splitlines()[0] == "retries.max: 10 -> 4"
        assert journal(run_dir)[-1]["budget"]["attempt"] == 1
        edit(policy, slices={"max": 2}, checkpoint={"every": "7 steps", "keep": 1})
        assert "slices.max: all -> 2" in request("reload")[1]
        wait_until(lambda: sum(line["event"] == "stored" for line in journal(run_dir)) > 2)
        assert journal(run_dir)[-1]["slices"] == [0, 1]

    operate(tmp_path, operator)
    assert len(list((tmp_path / "run/checkpoints").iterdir())) == 1


def test_what_cannot_be_done_is_refused_with_the_reason_and_the_run_goes_on(tmp_path):
    def operator(request, policy, run_dir):
        refusals = {
            "did you mean 'max'": {"retries": {"mx": 1}},
            "only a new launch can change slices.lease: 10s -> 1m": {"slices": {"lease": "1m"}},
            "is above the 4 that this job can use": {"slices": {"min": 9}},
            "attempts can go round for ever": {
                "transitions": [{"from": "RUNNING", "on": "hang", "to": "DRAINING", "do": "abort"}]
            },
        }
        for reason, changes in refusals.items():
            is_done, message = request("reload", str(write_policy(run_dir.parent, "replica_resize", **changes)))
            assert not is_done and reason in message
        assert request("drain", "7") == (False, "there is no slice '7'; write a number from 0 to 3")
        assert request("restart")[1].startswith("only a supervisor")
        (run_dir / "ctl-0.new").write_text("[" * 10**5)
        (run_dir / "ctl-0.new").rename(run_dir / "ctl-0.request")
        wait_until((run_dir / "ctl-0.answer").exists)
        assert not files.read(run_dir / "ctl-0.answer", files.ControlAnswer).is_done
        (run_dir / "ctl-0.answer").unlink()
        assert rows_taken(run_dir) == ["start", "run"]

    operate(tmp_path, operator)


def test_a_run_that_has_ended_cannot_be_asked_and_an_old_request_does_not_reach_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "TAKE_SECONDS_UNLOCKED", 0.1)
    run_with_policy(lambda state, ctx: 0, "pause_resume", num_steps=1, run_dir=tmp_path)
    result = CliRunner().invoke(main, ["ctl", str(tmp_path), "pause"])
    assert (result.exit_code, result.output) == (1, f"no run is live in {tmp_path}\n")
    files.write(tmp_path / "ctl-0.request", files.ControlRequest("stop"))

    def step_fn(state, ctx):
        return wait_until((tmp_path / "ctl-0.answer").exists)

    assert run_with_policy(step_fn, "pause_resume", num_steps=2, run_dir=tmp_path).step == 2


def test_someone_who_may_not_write_to_the_run_directory_is_refused(tmp_path):
    (tmp_path / "journal.jsonl").touch()
    tmp_path.chmod(0o555)
    # Root may write anywhere, unless it gives that right up.
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if prefix and not shutil.which("setpriv"):
        pytest.skip("as root, it needs setpriv")
    result = subprocess.run(
        [*prefix, sys.executable, "-m", "elastic_fsm", "ctl", tmp_path, "stop"], capture_output=True, text=True
    )
    tmp_path.chmod(0o755)
    assert (result.returncode, result.stderr.partition(tmp_path.name)[0].startswith("only those who may write")) == (
        1,
        True,
    )


def workers(job):
    return [process for process in job.helpers()[1].children() if process.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.long
@pytest.mark.parametrize("drains", [False, True])
def test_a_supervised_job_goes_through_every_command_with_no_retry_and_no_step_lost(drains, tmp_path):
    policy, script, run_dir = write_policy(tmp_path, "replica_resize"), tmp_path / "job.py", tmp_path / "run"
    script.write_text(TRAIN.read_text())
    with Supervised(tmp_path, policy, script=script, steps=10**4, pause=0.02) as job:
        job.until(lambda: job.has_committed(1))
        assert ctl(run_dir, "checkpoint")[0] == 0 < len(list(run_dir.glob("checkpoints/*"))) == len(job.attempts())
        assert (ctl(run_dir, "pause")[0], workers(job)) == (0, [])
        wait_until(lambda: json.loads(CliRunner().invoke(main, ["status", str(run_dir), "--json"]).output)["paused"])
        assert ctl(run_dir, "resume") == (0, "the run is on slices 0, 1, 2\n")
        if drains:
            assert ctl(run_dir, "drain", "1") == (0, "slice 1 is drained; the run is on slices 0, 2\n")
            assert ctl(run_dir, "undrain", "1")[0] == 0
            job.until(lambda: job.has_committed(4))
        edit(policy, checkpoint={"keep": 1})
        assert ctl(run_dir, "reload") == (0, f"checkpoint.keep: 3 -> 1\nthe run now follows {policy}\n")
        script.write_text("def (")
        assert ctl(run_dir, "restart")[0] == 1
        script.write_text(
            TRAIN.read_text().replace("def step_fn(state, ctx):", "def step_fn(state, ctx):\n    record('edited')")
        )
        assert ctl(run_dir, "restart")[1].endswith("is stepping, in new workers\n") and records(tmp_path, "edited")
        assert ctl(run_dir, "stop")[0] == 0
        job.ends_with(130)
    steps = [step for _, steps in job.attempts() for step in steps]
    assert (steps, job.charges, "from disk" in job.output) == (list(range(len(steps))), 0, False)
    assert [path.name for path in run_dir.glob("checkpoints/*")] == [str(len(steps))]
    verify(run_dir / "journal.jsonl")
    if not drains:
        (unbroken := tmp_path / "unbroken").mkdir()
        Supervised(unbroken, policy, steps=len(steps) + 5).ends_with(0)
        Supervised(tmp_path, policy, steps=len(steps) + 5).ends_with(0)
        assert result_of(tmp_path) == result_of(unbroken)
