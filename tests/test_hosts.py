"""A large state across hosts that are real processes with memory of their own."""

import signal

import numpy as np
import psutil
import pytest
from local_hosts import add_host, kill_host, processes_on
from supervision import ENVIRONMENT, TRAIN, Supervised, SupervisedOnHosts, records, write_policy
from support import delete_at_once

from elastic_fsm import load_checkpoint

JOB = {"script": TRAIN.with_name("large_state.py"), "mib": 48, "pause": 0.05}

pytestmark = pytest.mark.long


def start(folder, hosts, policy, flags=(), **options):
    for name in hosts:
        add_host(folder, name)
    slices = len({name.partition(".")[0] for name in hosts})
    return SupervisedOnHosts(folder, policy, ("--slices", slices, *flags), **JOB | options)


def events(job, name):
    return [line["input"]["step"] for line in job.journal if line["input"]["type"] == name]


def stop(job):
    job.process.send_signal(signal.SIGTERM)
    job.ends_with(143)


def assert_whole(job, step):
    for leaf in load_checkpoint(job.run_dir, step):
        assert np.array_equal(leaf.ravel(), np.arange(leaf.size) + step)


def test_a_job_shrinks_and_grows_from_memory_and_restarts_from_disk_on_another_size(tmp_path):
    policy = write_policy(tmp_path, "replica_resize", slices={"stable_for": "0s", "poll_interval": "200ms"})
    with start(tmp_path, "abc", policy) as job:
        job.until(lambda: job.has_committed(1))
        kill_host(tmp_path, "b")
        job.until(lambda: job.has_committed(2))
        add_host(tmp_path, "d")
        job.until(lambda: job.has_committed(3))
        assert job.repeated_no_committed_step() and "from disk" not in job.output
        stop(job)
    kill_host(tmp_path, "a")
    SupervisedOnHosts(tmp_path, policy, **JOB, steps=events(job, "stored")[-1] + 2).ends_with(0)
    assert [line["workers"] for line in records(tmp_path, "starts") if line["rank"] == 0] == [3, 2, 3, 2]
    assert events(job, "resumed")[-1] > 0


def test_a_job_starts_at_full_size_if_a_free_host_can_stand_in_for_one_that_is_dead(tmp_path):
    add_host(tmp_path, "a", prefix=[str(tmp_path / "no such program")])
    add_host(tmp_path, "b")
    with start(tmp_path, "cd", write_policy(tmp_path, "replica_resize")) as job:
        assert job.until(lambda: records(tmp_path, "starts"))[0]["workers"] == 2
        assert "cannot use node a" in job.output


def test_a_job_with_one_slice_loses_a_host_and_restores_from_the_other(tmp_path):
    """C3"""
    with start(tmp_path, ["a.0", "a.1"], write_policy(tmp_path), ("--workers-per-slice", 2)) as job:
        job.until(lambda: job.has_committed(1))
        kill_host(tmp_path, "a.0")
        add_host(tmp_path, "a.2")
        job.until(lambda: job.has_committed(2))
        assert events(job, "resumed")[-1] > 0 and job.repeated_no_committed_step()


def test_a_slice_that_the_first_scan_saw_half_of_widens_at_no_cost(tmp_path):
    """D10"""
    with start(tmp_path, ["a.0", "b.0"], write_policy(tmp_path)) as job:
        job.until(lambda: job.has_committed(1))
        for name in "a.1", "b.1":
            add_host(tmp_path, name)
        job.until(lambda: job.has_committed(2))
        assert job.charges == 0 and job.repeated_no_committed_step() and "from disk" not in job.output
    assert [line["workers"] for line in records(tmp_path, "starts") if line["rank"] == 0] == [2, 4]


def test_a_job_with_one_worker_keeps_its_snapshot_when_that_worker_crashes(tmp_path):
    """C3"""
    with Supervised(tmp_path, write_policy(tmp_path), ("--slices", "1"), **JOB) as job:
        job.until(lambda: job.has_committed(1))
        psutil.Process(records(tmp_path, "starts")[0]["pid"]).kill()
        job.until(lambda: job.has_committed(2))
        assert events(job, "resumed")[-1] > 0 and job.repeated_no_committed_step()


def test_new_workers_do_not_make_a_deleted_run_directory_again(tmp_path):
    """C2"""
    environment = {name: value for name, value in ENVIRONMENT.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    with Supervised(tmp_path, write_policy(tmp_path), ("--slices", "1"), environment=environment, **JOB) as job:
        job.until(lambda: job.has_committed(1))
        delete_at_once(job.run_dir)
        psutil.Process(records(tmp_path, "starts")[0]["pid"]).kill()
        job.until(lambda: any(line["attempt"] == 2 for line in records(tmp_path, "stalls")))
        assert not job.run_dir.exists()


def test_the_replicas_holder_finishes_the_write_of_a_host_that_dies_in_it(tmp_path):
    policy = write_policy(tmp_path, "replica_resize", snapshot={"every": "never"}, checkpoint={"every": "20 steps"})
    with start(tmp_path, "abc", policy, waits_at=39) as job:
        job.until(lambda: events(job, "stored"))
        [server] = [
            each
            for each in processes_on(tmp_path, "b")
            if "checkpoint_writer" in str(each.cmdline()) and "fork_server" not in str(each.parent().cmdline())
        ]
        server.suspend()  # so that its part of the next write is still to do when it dies
        (tmp_path / "go").touch()
        job.until(lambda: list(job.run_dir.glob("unfinished/*/default/*/checksums.json")))
        kill_host(tmp_path, "b")
        job.until(lambda: len(events(job, "stored")) > 1)
        assert "the holders of its replicas take over" in job.output and "write-again" not in job.rows
        assert_whole(job, events(job, "stored")[1])


def test_a_host_killed_at_random_moments_of_a_write_never_spoils_a_checkpoint(tmp_path):
    policy = write_policy(tmp_path, snapshot={"every": "never"}, checkpoint={"every": "3 steps", "keep": "all"})
    with start(tmp_path, "ab", policy) as job:
        stages = [
            "unfinished/*",
            "unfinished/*/default/*/d/*",
            "unfinished/*/default/*/checksums.json",
            "unfinished/*/default/_METADATA",
        ]
        for attempt, (victim, stage) in enumerate(zip("abcd", stages, strict=True), start=1):
            job.until(lambda attempt=attempt: job.has_committed(attempt))
            processes = processes_on(tmp_path, victim)
            job.until(lambda stage=stage: exists(job.run_dir, stage))
            kill_host(tmp_path, victim, processes)
            add_host(tmp_path, chr(ord(victim) + 2))
        job.until(lambda: job.has_committed(5))
        stop(job)
    for folder in (job.run_dir / "checkpoints").iterdir():
        assert_whole(job, int(folder.name))
    assert not (job.run_dir / "damaged").exists()


def exists(folder, pattern):
    try:
        return any(folder.glob(pattern))
    except FileNotFoundError:  # the draft was published meanwhile
        return False


def test_each_rank_hears_of_a_checkpoint_that_a_step_asked_for(tmp_path):
    start(tmp_path, "ab", write_policy(tmp_path), steps=9, checkpoints=[3]).ends_with(0)
    heard = [(line["rank"], line["checkpoint"]) for line in records(tmp_path, "saves") if "checkpoint" in line]
    assert sorted(heard) == [(0, 3), (0, 9), (1, 3), (1, 9)]


@pytest.mark.cluster
def test_a_host_that_does_not_see_the_location_writes_and_reads_through_one_that_does(tmp_path):
    (run_dir := tmp_path / "run").mkdir()
    add_host(tmp_path, "a")
    add_host(
        tmp_path, "b", prefix=["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(run_dir)]
    )
    for steps in (3, 6):
        job = SupervisedOnHosts(tmp_path, write_policy(tmp_path), ("--slices", 2), **JOB, steps=steps).ends_with(0)
        assert "node b at 127.0.0.1 does not see the checkpoint location" in job.output
        assert_whole(job, steps)
    assert events(job, "resumed") == [0, 3]
