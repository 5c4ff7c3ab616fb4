"""`python -m elastic_fsm.task`, as the job files of the first release start it. `data/released` has those files."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import yaml
from fake_schedulers import pod_command, run_batch_script
from supervision import ENVIRONMENT, reserved_port
from support import rows_taken

from elastic_fsm.runtime.lock import lock_run_dir

RELEASED = Path(__file__).parent / "data/released"
RETRIES_OF_THE_JOBSET = 10
PRELUDE = """
import os, signal, sys, jax, elastic_fsm
def train(step_fn=lambda state, ctx: state + 1):
    elastic_fsm.run_with_policy(step_fn, "pause_resume", init_fn=lambda ctx: 0, num_steps=3)
"""
UNAVAILABLE = "raise jax.errors.JaxRuntimeError('UNAVAILABLE: failed to connect to all addresses')"


@pytest.fixture(autouse=True)
def _work_in_a_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def released_file(name):
    text = (RELEASED / name).read_text()
    return text.replace("/tmp/job", str(Path.cwd())).replace("/opt/bin/python", sys.executable)


def write_script(code):
    Path("train.py").write_text(PRELUDE + textwrap.dedent(code))


def start_pod(*flags, coordinator="", **place):
    """Starts a pod of the released JobSet. `flags` override those in the file."""
    words, variables = pod_command(yaml.safe_load(released_file("jobset.yaml")), **place)
    end = words.index("--")
    command = [sys.executable, *words[:end], *flags, *words[end:]]
    environment = ENVIRONMENT | variables | {"ELASTIC_FSM_COORDINATOR": coordinator}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def run_pod(**place):
    """Returns the pod's exit code and its output."""
    with start_pod(**place) as pod:
        output, _ = pod.communicate(timeout=120)
    return pod.returncode, output


def record_false_starts(count):
    for start in range(count):
        Path(f"run/starts/7/{start}").mkdir(parents=True)
        Path(f"run/starts/7/{start}/starting").touch()


def test_a_pod_that_is_restarted_after_a_bug_exits_without_running_the_script():
    write_script("print('the script ran'); 1 / 0")
    code, output = run_pod()
    assert (code, "ZeroDivisionError" in output) == (1, True)
    code, output = run_pod(restarts=1)
    assert (code, "the script ran" in output) == (1, False)


@pytest.mark.long
def test_a_bug_in_one_pod_stops_the_restart_that_its_peer_asks_for():
    write_script("train(lambda state, ctx: 1 / 0 if jax.process_index() else signal.pause())")
    with (
        reserved_port() as port,
        start_pod("--slices=2", coordinator=f"127.0.0.1:{port}", slice_=0) as peer,
        start_pod("--slices=2", coordinator=f"127.0.0.1:{port}", slice_=1) as culprit,
    ):
        assert (peer.wait(120), culprit.wait(120)) == (42, 1)
    assert run_pod(restarts=1) == (1, "elastic-fsm: this job has already failed; submit it again to go on\n")


def test_the_batch_script_does_not_requeue_a_script_whose_own_exit_code_looks_like_a_loss():
    write_script("sys.exit(-1)")
    assert run_batch_script(released_file("slurm_job.sh")) == (1, False)


def test_the_batch_script_requeues_a_killed_run_however_often_it_has_restarted():
    write_script("train(lambda state, ctx: os.kill(os.getpid(), signal.SIGKILL))")
    assert run_batch_script(released_file("slurm_job.sh"), SLURM_RESTART_COUNT="300") == (137, True)


def test_a_loss_before_the_run_begins_is_restarted():
    write_script(UNAVAILABLE)
    code, output = run_pod()
    assert (code, "UNAVAILABLE" in output) == (42, True)
    write_script("train()")
    assert run_pod(restarts=1)[0] == 0


def test_starts_that_die_before_the_run_begins_are_limited_by_the_policys_retries():
    write_script(UNAVAILABLE)
    record_false_starts(RETRIES_OF_THE_JOBSET)
    assert run_pod(restarts=RETRIES_OF_THE_JOBSET)[0] == 42
    code, output = run_pod(restarts=RETRIES_OF_THE_JOBSET + 1)
    assert (code, "retries.max" in output) == (1, True)


def test_a_start_whose_run_began_resets_that_limit():
    write_script("train(); sys.exit(42)")
    record_false_starts(RETRIES_OF_THE_JOBSET)
    assert run_pod(restarts=RETRIES_OF_THE_JOBSET)[0] == 42
    assert run_pod(restarts=RETRIES_OF_THE_JOBSET + 1)[0] == 42


def test_sigterm_before_the_run_begins_is_a_preemption_that_costs_no_retry():
    write_script("print('importing', flush=True); sys.stdin.read()")
    with start_pod() as pod:
        assert "importing\n" in iter(pod.stdout.readline, "")
        pod.send_signal(signal.SIGTERM)
        assert pod.wait(60) == 143
    assert os.listdir("run/starts/7/0") == []  # noqa: PTH208


def test_sigterm_during_the_run_saves_first():
    write_script("train(lambda state, ctx: os.kill(os.getpid(), signal.SIGTERM) or state + 1)")
    assert run_pod()[0] == 143
    assert rows_taken(Path("run"))[-1] == "my-leave"
    assert any(Path("run/checkpoints").glob("[0-9]*"))


def test_a_lock_that_an_earlier_start_still_holds_is_waited_for():
    write_script("import logging; logging.basicConfig(level='INFO'); train()")
    with lock_run_dir(Path("run")):
        pod = start_pod()
        assert any("lock" in line for line in pod.stdout)
    with pod:
        output, _ = pod.communicate(timeout=120)
    assert pod.returncode == 0, output
