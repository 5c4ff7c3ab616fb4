"""Tests that need a process of their own: exit codes, being killed, a full disk, a terminal."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import journal, quick, rows_taken, wait_until

from elastic_fsm import ElasticRuntimeError, run_with_policy

PREAMBLE = """
import os, signal, sys, threading
import numpy as np
from elastic_fsm import run_with_policy
from support import quick

def run(on_step, policy=quick(), size=1):
    def step(state, ctx):
        on_step(ctx)
        return state + 1
    return run_with_policy(step, policy, init_fn=lambda ctx: np.zeros(size), num_steps=20, run_dir=sys.argv[1])
"""
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}


def command(script, run_dir):
    return [sys.executable, "-c", PREAMBLE + textwrap.dedent(script), str(run_dir)]


def run(script, run_dir, prefix=()):
    return subprocess.run(
        [*prefix, *command(script, run_dir)], env=ENVIRONMENT, capture_output=True, text=True, timeout=120
    )


def first_step_of_next_call(run_dir):
    steps = []
    run_with_policy(lambda state, ctx: steps.append(ctx.step) or state + 1, quick(), num_steps=20, run_dir=run_dir)
    return steps[0]


def test_a_running_job_locks_its_run_directory_and_exits_143_on_sigterm(tmp_path):
    script = """
        def wait_for_the_signal(ctx):
            if ctx.step == 3:
                print("waiting", flush=True)
                sys.stdin.readline()
        run(wait_for_the_signal)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command(script, tmp_path), env=ENVIRONMENT, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "waiting\n"
            with pytest.raises(ElasticRuntimeError, match=f"process {process.pid} on"):
                first_step_of_next_call(tmp_path)
        finally:
            process.terminate()
        wait_until(lambda: "save-and-leave" in rows_taken(tmp_path))
        _, errors = process.communicate()
    assert (process.returncode, "Traceback" in errors) == (143, False)
    assert first_step_of_next_call(tmp_path) == 4


def test_a_hang_that_cannot_be_interrupted_exits_42_after_writing_the_snapshot(tmp_path):
    script = """
        import ctypes
        def deadlock_in_native_code(ctx):
            if ctx.step == 7:
                mutex = ctypes.create_string_buffer(64)
                for _ in range(2):
                    ctypes.CDLL(None).pthread_mutex_lock(mutex)
        run(deadlock_in_native_code, quick(timeouts={"step": "1s", "drain": "1s"}, snapshot={"every": "5 steps"}))
    """
    result = run(script, tmp_path)
    assert result.returncode == 42
    assert "in deadlock_in_native_code" in result.stderr
    assert journal(tmp_path)[-1]["outcome"] == "restart"
    assert first_step_of_next_call(tmp_path) == 5


@pytest.mark.parametrize("stalled_file", [pytest.param("elastic_fsm.json", marks=pytest.mark.long), "_METADATA"])
def test_a_save_slower_than_the_drain_timeout_is_cancelled_and_the_old_checkpoint_is_kept(stalled_file, tmp_path):
    """ai2cm/ace PR 1398"""
    script = f"""
        from elastic_fsm.checkpoint import array_store

        def stall(folder, files, write_files=array_store.write_files):
            if any(name.endswith("{stalled_file}") for name in files):
                threading.Event().wait()
            write_files(folder, files)

        def on_step(ctx):
            if ctx.step == 7:
                while not os.path.exists(sys.argv[1] + "/checkpoints/5"):
                    pass
                array_store.write_files = stall
                os.kill(os.getpid(), signal.SIGTERM)
        run(on_step, quick(timeouts={{"drain": "2s"}}, checkpoint={{"every": "5 steps"}}))
    """
    result = run(script, tmp_path)
    assert result.returncode == 143
    assert "gave up the checkpoint of step 8" in result.stderr
    assert first_step_of_next_call(tmp_path) == 5


def test_a_full_disk_stops_the_run_names_the_cause_and_leaves_older_checkpoints_intact(tmp_path):
    """AI-Hypercomputer/maxtext PR 4927"""
    disk, kept = tmp_path / "disk", tmp_path / "kept"
    disk.mkdir()
    mount = 'disk=$1 kept=$2; shift 2; mount -t tmpfs -o size=3m none "$disk" || exit 77; "$@"; code=$?'
    prefix = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        f'{mount}; cp -r "$disk" "$kept"; exit $code',
        "sh",
        disk,
        kept,
    ]
    try:
        subprocess.run([*prefix[:-1], tmp_path / "trial", "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs a mount namespace, for a small disk")
    result = run('run(lambda ctx: None, quick(checkpoint={"every": "5 steps"}), size=2**17 + 2**14)', disk, prefix)
    assert result.returncode == 1
    assert "No space left on device" in result.stderr.splitlines()[-1]
    assert "retry" not in rows_taken(kept)
    assert first_step_of_next_call(kept) == 10


@pytest.mark.long
def test_a_process_that_keeps_dying_uses_up_the_retries(tmp_path):
    """pytorch/pytorch issue 147064: budgets and the job's deadline carry over."""
    script = 'run(lambda ctx: os.kill(os.getpid(), signal.SIGKILL), quick(retries={"max": 1}))'
    results = [run(script, tmp_path) for _ in range(3)]
    assert [result.returncode for result in results] == [-signal.SIGKILL, -signal.SIGKILL, 1]
    assert "retries.max is 1" in results[-1].stderr
    assert len({line["budget"]["first_start"] for line in journal(tmp_path)}) == 1


def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    script = "run(lambda ctx: ctx.step == 7 and sys.stdin.readline())"
    environment = ENVIRONMENT | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command(script, tmp_path), env=environment, stdin=subprocess.PIPE, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        while b" 7/20" not in shown:
            shown += os.read(ours, 4096)
        process.stdin.close()
        with contextlib.suppress(OSError):
            while os.read(ours, 4096):
                pass
    os.close(ours)
    assert b"RUNNING, 1/1 slices" in shown
    assert process.returncode == 0


def test_importing_the_package_and_loading_a_policy_do_not_import_jax():
    script = "import sys, elastic_fsm, elastic_fsm.cli; elastic_fsm.load_policy('spot'); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
