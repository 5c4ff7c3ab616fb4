"""Real faults in what surrounds the workers: the helper processes, the terminal, the storage and the environment."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from supervision import ENVIRONMENT, Supervised, records, result_of, write_policy, write_script
from support import wait_until

TWO = ["--slices", "2"]
UNTIL_ATTEMPT_2 = {"steps": None, "last_attempt": 2, "pause": 0.02}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

PRINTING_JOB = """
    import os, time
    from elastic_fsm import run_with_policy

    def step(state, ctx):
        print("x" * 20_000, flush=True)
        time.sleep(0.01)
        return state + 1

    run_with_policy(step, "pause_resume", init_fn=lambda ctx: 0)
"""


def worker_pid(job, rank):
    return next(line["pid"] for line in records(job.folder, "steps")[::-1] if line["rank"] == rank)


@pytest.mark.parametrize("helper", [0, pytest.param(1, marks=pytest.mark.long)], ids=["agent", "fork server"])
def test_a_killed_helper_is_restarted_and_nothing_committed_is_lost(helper, tmp_path):
    with Supervised(tmp_path, write_policy(tmp_path), TWO, **UNTIL_ATTEMPT_2) as job:
        job.until(lambda: job.has_committed(1))
        job.helpers()[helper].kill()
        job.ends_with(0)
    assert (job.charges, job.repeated_no_committed_step(), result_of(tmp_path)["seen"]) == (1, True, [1])
    assert "from disk" not in job.output


@pytest.mark.long
def test_a_frozen_agent_is_replaced_after_the_lease(tmp_path):
    with Supervised(tmp_path, write_policy(tmp_path, slices={"lease": "3s"}), TWO, **UNTIL_ATTEMPT_2) as job:
        job.until(lambda: job.has_committed(1))
        job.helpers()[0].suspend()
        job.ends_with(0)
    assert (job.charges, job.repeated_no_committed_step(), "slices.lease is 3s" in job.output) == (1, True, True)


@pytest.mark.long
def test_a_frozen_fork_server_is_named_and_replaced_at_the_next_recovery(tmp_path):
    with Supervised(tmp_path, write_policy(tmp_path, timeouts={"kill": "4s"}), TWO, **UNTIL_ATTEMPT_2) as job:
        job.until(lambda: job.has_committed(1))
        (fork_server := job.helpers()[1]).suspend()
        os.kill(worker_pid(job, 1), signal.SIGKILL)
        job.ends_with(0)
    assert f"[fork server] pid {fork_server.pid} does not answer; replacing it" in job.output
    assert (job.charges, job.repeated_no_committed_step()) == (1, True)


@pytest.mark.long
def test_a_fork_server_that_is_replaced_leaves_no_zombie(tmp_path):
    settings = {
        "slices": {"lease": "4s"},
        "checkpoint": {"every": "7 steps"},
        "retries": {"backoff": {"initial": "1ms"}},
    }
    with Supervised(tmp_path, write_policy(tmp_path, **settings), TWO, steps=None, pause=0.02) as job:
        job.until(lambda: job.has_committed(1))
        (fork_server := job.helpers()[2]).suspend()
        job.until(lambda: "checkpoints can be written again" in job.output)
        job.until(lambda: not fork_server.is_running())  # psutil counts a zombie as running


@pytest.mark.long
@linux_only
def test_a_worker_that_cannot_be_reaped_is_named_and_the_job_goes_on(tmp_path):
    """pytorch/pytorch PR 185414. A traced process that stops at its exit stands in for one stuck in a driver."""
    ptrace_seize, stop_at_exit = 0x4206, ctypes.c_void_p(0x40)
    policy = write_policy(tmp_path, "replica_resize", timeouts={"step": "3s", "kill": "1s"})
    with Supervised(tmp_path, policy, TWO, **UNTIL_ATTEMPT_2) as job:
        job.until(lambda: job.has_committed(1))
        if ctypes.CDLL(None).ptrace(ptrace_seize, pid := worker_pid(job, 1), None, stop_at_exit):
            pytest.skip("this process may not trace another")
        os.kill(pid, signal.SIGKILL)
        assert job.process.wait(240) == 0, job.output
    assert f"rank 1 on slice 1 (pid {pid} on this host) has not exited 1s after it was killed" in job.output
    assert [slices for slices, _ in job.attempts()] == [[0, 1], [0]]


@pytest.mark.long
@linux_only
def test_no_process_outlives_a_supervisor_that_is_killed_with_all_its_helpers(tmp_path):
    with Supervised(tmp_path, "pause_resume", TWO, faults=[[1, 0, 0, "start_a_helper"]], steps=None, pause=0.02) as job:
        job.until(lambda: job.attempts() and len(job.attempts()[0][1]) > 1)
        assert psutil.Process(worker_pid(job, 0)).children()
        doomed = [psutil.Process(job.process.pid), *job.helpers()]
        for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none of them can react to another's death
            for process in doomed:
                os.kill(process.pid, number)
        wait_until(lambda: not job.processes())
        job.process.wait()


def saves_on_sigterm(job):
    job.until(lambda: job.journal and job.journal[-1]["budget"]["best_step"] >= 30)
    job.process.terminate()
    job.ends_with(143)
    assert job.journal[-1]["budget"]["stored_step"] >= 30


@pytest.mark.long
def test_output_that_nobody_reads_holds_up_neither_the_steps_nor_the_last_save(tmp_path):
    script = write_script(tmp_path, PRINTING_JOB)
    with Supervised(tmp_path, write_policy(tmp_path), TWO, script, pipe=subprocess.PIPE) as job, job.process.stdout:
        saves_on_sigterm(job)
    assert (job.run_dir / "logs/rank-1.log").stat().st_size > 30 * 20_000


@pytest.mark.long
def test_a_log_file_that_blocks_holds_up_neither_the_steps_nor_the_last_save(tmp_path):
    (tmp_path / "run/logs").mkdir(parents=True)
    os.mkfifo(tmp_path / "run/logs/rank-0.log")
    with Supervised(tmp_path, write_policy(tmp_path), TWO, write_script(tmp_path, PRINTING_JOB)) as job:
        saves_on_sigterm(job)


@pytest.mark.long
def test_writes_that_always_fail_end_the_run_without_restarting_its_workers(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "def fail(event, arguments):\n"
        "    if event == 'os.mkdir' and 'unfinished' in str(arguments[0]):\n"
        "        raise ConnectionResetError('the file server has gone')\n"
        "sys.addaudithook(fail)\n"
    )
    environment = ENVIRONMENT | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    policy = write_policy(tmp_path, checkpoint={"every": "5 steps"}, retries={"max": 2, "backoff": {"initial": "10ms"}})
    job = Supervised(tmp_path, policy, TWO, environment=environment, steps=None, pause=0.02).ends_with(1)
    assert job.rows == ["start", "run", "write-again", "write-again", "cannot-write"]
    assert "the last checkpoint could not be written" in job.output
    assert "the file server has gone" in job.output.splitlines()[-1]


@pytest.mark.long
def test_workers_reach_their_coordinator_without_the_proxy_which_the_script_still_sees(tmp_path):
    text = """
        import os
        from elastic_fsm import run_with_policy

        run_with_policy(lambda state, ctx: state, "pause_resume", num_steps=1)
        print(os.environ["http_proxy"], os.environ["HTTPS_PROXY"])
    """
    with socket.create_server(("127.0.0.1", 0)) as proxy:  # it never answers
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        environment = {name: value for name, value in ENVIRONMENT.items() if "proxy" not in name.lower()}
        environment |= {"http_proxy": url, "HTTPS_PROXY": url}
        policy = write_policy(tmp_path, timeouts={"resume": "60s"}, retries={"max": 0})
        job = Supervised(tmp_path, policy, TWO, write_script(tmp_path, text), environment).ends_with(0)
    assert f"[rank 1] {url} {url}" in job.output


@pytest.mark.long
@linux_only
def test_the_shared_memory_of_a_killed_workers_data_loader_is_deleted(tmp_path):
    """google/grain issue 398. Grain's worker processes pass batches in `multiprocessing.shared_memory`."""
    text = """
        import multiprocessing, os, signal, threading
        from multiprocessing.shared_memory import SharedMemory
        from elastic_fsm import run_with_policy

        def load(names):
            names.put(SharedMemory(create=True, size=1000).name)
            threading.Event().wait()

        def step(state, ctx):
            if ctx.attempt == 1:
                spawn = multiprocessing.get_context("spawn")
                spawn.Process(target=load, args=(names := spawn.Queue(),)).start()
                print("made", name := names.get(), os.path.exists(f"/dev/shm/{name}"), flush=True)
                os.kill(os.getpid(), signal.SIGKILL)

        if __name__ == "__main__":
            run_with_policy(step, "pause_resume", num_steps=1)
    """
    job = Supervised(tmp_path, "pause_resume", ["--slices", "1"], write_script(tmp_path, text)).ends_with(0)
    [(name, existed)] = [line.split()[3:] for line in job.output.splitlines() if line.startswith("[rank 0] made")]
    assert (existed, Path("/dev/shm", name).exists()) == ("True", False)
