"""3 processes of 2 devices, real signals."""

import functools
import itertools
import os
import signal

import psutil
import pytest
from supervision import ENVIRONMENT, Supervised, records, result_of, write_policy
from support import wait_until

pytestmark = pytest.mark.long

WATCHFUL = {"step": "4s"}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    @functools.cache
    def result(sharded=True):
        folder = tmp_path_factory.mktemp("unbroken")
        Supervised(folder, "pause_resume", sharded=sharded).ends_with(0)
        return result_of(folder)

    return result


def messages(job, event):
    return [line["message"] for line in job.journal if line["event"] == event]


@pytest.mark.parametrize("sharded", [True, False])
def test_kills_a_freeze_and_a_notice_leave_the_result_bit_identical(sharded, unbroken, tmp_path):
    faults = [[1, 7, 0, "SIGKILL"], [2, 6, 1, "SIGKILL"], [3, 12, 2, "SIGSTOP"], [4, 16, 1, "SIGTERM"]]
    faults.append([4, 16, 1, "await_the_drain"])
    policy = write_policy(tmp_path, timeouts=WATCHFUL)
    job = Supervised(tmp_path, policy, faults=faults, sharded=sharded).ends_with(0)
    assert result_of(tmp_path) == unbroken(sharded)
    steps = [steps for _, steps in job.attempts()]
    assert [each[0] for each in steps] == [0, 5, 5, 10, steps[3][-1] + 1]
    assert job.charges == 3
    assert "rank 0 on slice 0 was killed by SIGKILL" in messages(job, "slice_down")[0]
    assert "rank 2 on slice 2 does not answer" in messages(job, "hang")[0]

    kept = []
    for line in (line for line in records(tmp_path, "log") if line["rank"] == 0):
        kept = kept[: line["rollback"]] if "rollback" in line else [*kept, line["step"]]
    assert kept == list(range(30))
    heard = {line["event"] for line in records(tmp_path, "transitions")}
    assert heard >= {"slice_down", "hang", "notice", "finished"}


def test_a_worker_that_sleeps_or_holds_the_gil_has_its_stack_dumped_and_is_ended_from_outside(unbroken, tmp_path):
    """jax-ml/jax issues 38503 and 19307. A first step that is longer than the step limit is no hang."""
    faults = [[1, 0, 1, "compile_for_long"], [1, 7, 1, "sleep_in_the_step"], [2, 12, 2, "hold_the_gil"]]
    job = Supervised(tmp_path, write_policy(tmp_path, timeouts=WATCHFUL), faults=faults).ends_with(0)
    assert result_of(tmp_path) == unbroken()
    assert [steps[0] for _, steps in job.attempts()] == [0, 5, 10]
    assert "in sleep_in_the_step" in (job.run_dir / "logs/rank-1.log").read_text()
    assert any(line.startswith("[rank 2] ") and "in hold_the_gil" in line for line in job.output.splitlines())


def test_deaths_that_follow_from_one_are_one_incident_blamed_on_the_first(unbroken, tmp_path):
    """marin-community/marin issue 5747"""
    faults = [[attempt, 5 * attempt + 1, index, "sleep_in_the_step"] for attempt in (1, 2) for index in range(3)]
    with Supervised(tmp_path, write_policy(tmp_path), faults=faults) as job:
        for attempt, order in ((1, [1, 2, 0]), (2, [2, 0, 1])):

            def asleep(attempt=attempt):
                lines = [line for line in records(tmp_path, "steps") if line["step"] == 5 * attempt + 1]
                pids = {line["rank"]: line["pid"] for line in lines if line["attempt"] == attempt}
                return len(pids) == 3 and pids

            workers = [psutil.Process(job.until(asleep)[rank]) for rank in order]
            job.process.send_signal(signal.SIGSTOP)  # so that it finds them all dead at once
            for worker, number in zip(workers, (signal.SIGKILL, signal.SIGABRT, signal.SIGABRT), strict=True):
                if worker.is_running():
                    os.kill(worker.pid, number)
                wait_until(lambda worker=worker: not worker.is_running())
            job.process.send_signal(signal.SIGCONT)
        job.ends_with(0)
    assert result_of(tmp_path) == unbroken()
    assert job.charges == 2
    assert [
        f"rank {rank} on slice {rank} was killed" in text
        for rank, text in zip((1, 2), messages(job, "slice_down"), strict=True)
    ] == [True] * 2
    assert job.repeated_no_committed_step()


def test_a_rank_that_misses_the_compile_cache_can_step_with_those_that_hit_it(tmp_path):
    environment = ENVIRONMENT | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    policy = write_policy(tmp_path, timeouts={"first_step": "60s"}, retries={"max": 0})
    for steps in (1, 2):
        Supervised(tmp_path, policy, ["--slices", "2"], environment=environment, steps=steps).ends_with(0)
        min(tmp_path.glob("cache/jit_train-*"), key=lambda entry: -entry.stat().st_mtime).unlink()


def test_a_hardware_error_costs_a_slice_its_memory_and_a_kill_does_not(tmp_path):
    """With one slice nothing else holds the snapshot of step 10, so the checkpoint of step 8 is restored."""
    policy = write_policy(tmp_path, checkpoint={"every": "8 steps"})
    faults = [[1, 12, 0, "await_a_checkpoint"], [1, 12, 0, "SIGKILL"], [2, 12, 0, "raise_an_ecc_error"]]
    job = Supervised(tmp_path, policy, ["--slices", "1", "--workers-per-slice", "2"], faults=faults, steps=14)
    assert [steps[0] for _, steps in job.ends_with(0).attempts()] == [0, 10, 8]
    assert "in-memory snapshot of step 10 lost with slice 0" in job.output
    assert "restoring step 8 from disk" in job.output
    assert result_of(tmp_path)["seen"] == [1]


def test_a_run_goes_from_3_slices_to_2_and_back_with_each_sample_committed_once(tmp_path):
    policy = write_policy(tmp_path, "replica_resize", healing={"resume_delay": "2s"})
    options = {"faults": [[1, 7, 1, "SIGKILL"]], "scaled": True, "steps": None, "last_attempt": 3, "pause": 0.02}
    job = Supervised(tmp_path, policy, **options).ends_with(0)
    (first, _), (second, shrunk), (third, grown) = job.attempts()
    assert (first, second, third) == ([0, 1, 2], [0, 2], [0, 1, 2])
    assert (shrunk[0], grown[0], job.charges) == (5, shrunk[-1] + 1, 1)
    result = result_of(tmp_path)
    assert (result["seen"], result["samples"]) == ([1], 12 * 5 + 8 * len(shrunk) + 12)
    assert result["shard"] == [4, 8]


def test_a_slice_that_is_healthy_but_fails_at_every_start_is_quarantined(tmp_path):
    """marin-community/marin issue 4783"""
    policy = write_policy(tmp_path, "replica_resize", healing={"backoff": {"initial": "10ms"}})
    with Supervised(tmp_path, policy, faults=[[0, -1, 1, "SIGKILL"]], steps=None, pause=0.02) as job:
        job.until(lambda: "slice 1 is quarantined after 0 failed heals and 3 failed starts" in job.output)
        (tmp_path / "finish").touch()
        job.ends_with(0)
    assert job.charges == 3
    assert job.attempts()[-1][0] == [0, 2]


def test_the_scripts_probe_is_asked_while_the_job_waits(tmp_path):
    policy = write_policy(tmp_path, slices={"poll_interval": "50ms"})
    with Supervised(tmp_path, policy, probe=True, steps=None, last_attempt=2, pause=0.02) as job:
        job.until(lambda: job.attempts())
        (tmp_path / "down-2").touch()
        job.until(lambda: "go-again" in job.rows)
        polls = len(records(tmp_path, "probes"))
        job.until(lambda: len(records(tmp_path, "probes")) > polls + 5)
        assert job.rows[-1] == "go-again"
        (tmp_path / "down-2").unlink()
        job.ends_with(0)
    assert job.charges == 1


def test_each_process_gets_its_own_position_back_and_a_resize_of_those_is_refused(tmp_path):
    policy = write_policy(tmp_path, "replica_resize")
    job = Supervised(tmp_path, policy, faults=[[1, 7, 1, "SIGKILL"]], own_position=True, steps=10).ends_with(0)
    assert [steps[0] for _, steps in job.attempts()] == [0, 5]
    Supervised(tmp_path, policy, own_position=True, steps=12).ends_with(0)
    job = Supervised(tmp_path, policy, ["--slices", "2"], own_position=True, steps=14).ends_with(1)
    assert "differs between the 3 processes that saved it" in job.output


def test_timed_saves_fall_on_one_step_in_every_worker(unbroken, tmp_path):
    policy = write_policy(tmp_path, snapshot={"every": "20ms"}, checkpoint={"every": "100ms", "keep": "all"})
    job = Supervised(tmp_path, policy, pause=0.02, faults=[[1, 20, 2, "SIGKILL"]]).ends_with(0)
    assert result_of(tmp_path) == unbroken()
    commits = [line["input"]["step"] for line in job.journal if line["event"] == "committed"]
    assert len(commits) > 3
    assert all(earlier < later for earlier, later in itertools.pairwise(commits))
    assert len(list((job.run_dir / "checkpoints").iterdir())) > 1
    assert job.repeated_no_committed_step()


def test_positions_follow_the_process_index_where_that_is_not_the_rank(tmp_path):
    faults = [[0, -1, index, "reverse_the_process_indices"] for index in range(3)] + [[1, 7, 0, "SIGKILL"]]
    job = Supervised(tmp_path, write_policy(tmp_path), faults=faults, own_position=True, steps=10).ends_with(0)
    assert {(line["slice"], line["rank"]) for line in records(tmp_path, "steps")} == {(0, 2), (1, 1), (2, 0)}
    assert ([steps[0] for _, steps in job.attempts()], result_of(tmp_path)["seen"]) == ([0, 5], [1])


def test_a_slice_that_raises_ecc_errors_is_replaced_by_a_spare(tmp_path):
    policy = write_policy(tmp_path, slices={"max": 2})
    job = Supervised(tmp_path, policy, faults=[[0, 7, 1, "raise_an_ecc_error"]], steps=10).ends_with(0)
    assert [(slices, steps[0]) for slices, steps in job.attempts()] == [([0, 1], 0), ([0, 2], 5)]
    assert (job.charges, "suspecting the hardware of slice 1" in job.output) == (1, True)


def test_a_new_worker_whose_devices_miscompute_never_joins_a_step(tmp_path):
    policy = write_policy(tmp_path, "replica_resize")
    job = Supervised(tmp_path, policy, faults=[[0, -1, 1, "miscompute_the_device_check"]], steps=2).ends_with(0)
    assert [slices for slices, _ in job.attempts()] == [[0, 2]]
    assert "rank 1 on slice 1: its devices failed a test computation" in job.output


def test_a_busy_tpu_at_a_restart_is_retried(tmp_path):
    faults = [[1, 7, 1, "SIGKILL"], [2, -1, 1, "find_the_tpu_busy"]]
    job = Supervised(tmp_path, write_policy(tmp_path), ["--slices", "2"], faults=faults, steps=10).ends_with(0)
    assert ("resource busy), with slice 1 down" in job.output, job.charges) == (True, 2)


@pytest.mark.parametrize(("steps", "code"), [(None, 0), (30, 1)])
def test_the_finished_steps_are_saved_when_one_workers_data_runs_out(steps, code, tmp_path):
    job = Supervised(tmp_path, write_policy(tmp_path), ["--slices", "2"], steps=steps, batches={1: 8}).ends_with(code)
    assert ([folder.name for folder in (job.run_dir / "checkpoints").iterdir()], job.charges) == (["8"], 0)
    if steps:
        assert "the data ran out after 8 of 30 steps" in job.output.splitlines()[-1]
    else:
        assert [result_of(tmp_path)[key] for key in ("steps", "seen", "samples")] == [8, [1], 96]
