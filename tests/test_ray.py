"""On a real Ray head and nodes, which carry the labels of TPU slices."""

import importlib.util
import shutil
import signal

import psutil
import pytest
from ray_nodes import Nodes
from supervision import ENVIRONMENT, TRAIN, Supervised, records, result_of, write_policy
from support import wait_until

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed"),
]

QUICK = {"poll_interval": "1s", "lease": "5s"}


@pytest.fixture(scope="module")
def nodes():
    cluster = Nodes(["a", "b", "c"])
    yield cluster
    cluster.close()


def on_ray(nodes, folder, policy, *flags, place="main.py", **options):
    """The script needs a module from its own folder, and the nodes can have both only from Ray."""
    (project := folder / "project").mkdir()
    shutil.copy(TRAIN, project / "job.py")
    (script := project / place).parent.mkdir(exist_ok=True)
    script.write_text(
        f"import os\nassert not __file__.startswith({str(project)!r})\n"
        "print('hello', os.environ.get('ASKED'), os.environ.get('UNASKED'))\nimport job"
    )
    flags, environment = (
        ("--ray", nodes.address, "--env", "ASKED", *flags),
        ENVIRONMENT | {"ASKED": "1", "UNASKED": "1"},
    )
    return Supervised(folder, policy, flags, script, environment, **options)


def resumed_at(job):
    return [line["input"]["step"] for line in job.journal if line["event"] == "resumed"]


def test_a_killed_worker_and_a_killed_node_end_bit_identical(nodes, tmp_path):
    (unbroken := tmp_path / "unbroken").mkdir()
    policy = write_policy(tmp_path, slices=QUICK, checkpoint={"every": "never"})
    Supervised(unbroken, policy).ends_with(0)
    faults = [[1, 7, 1, "SIGKILL"], [2, 17, 0, "sleep_in_the_step"]]
    with on_ray(nodes, tmp_path, policy, "--slices", "3", faults=faults) as job:
        job.until(lambda: any(line["step"] == 17 for line in records(tmp_path, "steps")))
        nodes.kill("a")  # rank 0's, which has the coordinator
        nodes.add("d")
        job.ends_with(0)
    assert result_of(tmp_path) == result_of(unbroken)
    assert resumed_at(job) == [0, 5, 15] and job.rows.count("retry") == 2
    assert [line["step"] for line in job.journal if line["event"] == "stored"] == [30]  # so all came from memory
    assert "[rank 2] hello 1 None" in job.output
    wait_until(nodes.are_clean)


def test_a_frozen_node_shrinks_the_job_and_a_new_one_grows_it(nodes, tmp_path):
    policy = write_policy(tmp_path, "replica_resize", slices=QUICK)
    with on_ray(nodes, tmp_path, policy, "--slices", "3", steps=None, pause=0.05, scaled=True) as job:
        job.until(lambda: job.has_committed(1))
        nodes.send(frozen := nodes.processes("b"), signal.SIGSTOP)
        job.until(lambda: job.has_committed(2))
        (loss,) = [line["message"] for line in job.journal if line["event"] == "slice_down"]
        assert "was lost with its host" in loss and "slices.lease is 5s" in loss
        nodes.add("e")
        job.until(lambda: job.has_committed(3))
        (tmp_path / "finish").touch()
        job.ends_with(0)
    assert [len(slices) for slices, _ in job.attempts()] == [3, 2, 3] and job.rows.count("retry") == 1
    assert result_of(tmp_path)["seen"] == [1] and job.repeated_no_committed_step()
    nodes.send(frozen, signal.SIGCONT)  # what thaws must clear itself away
    wait_until(nodes.are_clean)


def test_a_slice_of_two_nodes_comes_back_from_disk_and_nothing_outlives_a_killed_supervisor(nodes, tmp_path):
    for name in "z.1", "z.0":
        nodes.add(name)
    policy = write_policy(tmp_path, slices=QUICK, checkpoint={"every": "10 steps"})
    faults = [[1, 17, 0, "await_a_checkpoint"], [1, 17, 0, "raise_an_ecc_error"], [2, 12, 0, "sleep_in_the_step"]]
    flags = "--slices", "1", "--working-dir", tmp_path / "project"
    with on_ray(nodes, tmp_path, policy, *flags, place="scripts/main.py", faults=faults) as job:
        job.until(lambda: len(resumed_at(job)) == 2)
        assert resumed_at(job) == [0, 10] and "slice 0 is z, of 2 hosts" in job.output
        [pid] = job.until(
            lambda: {line["pid"] for line in records(tmp_path, "steps") if (line["attempt"], line["rank"]) == (2, 0)}
        )
        assert psutil.Process(pid) in nodes.processes("z.0")
        job.process.kill()
        wait_until(lambda: nodes.are_clean() and not job.processes())


def test_the_agent_on_the_supervisors_host_is_restarted_and_costs_no_retry(nodes, tmp_path):
    policy = write_policy(tmp_path, slices=QUICK, checkpoint={"every": "10 steps"})
    with on_ray(nodes, tmp_path, policy, "--slices", "1", steps=None, pause=0.05) as job:
        job.until(lambda: job.has_committed(1))
        job.helpers()[0].kill()
        job.until(lambda: "checkpoints wait" in job.output)
        (tmp_path / "finish").touch()
        job.ends_with(0)
    assert (job.charges, job.journal[-1]["budget"]["stored_step"]) == (0, result_of(tmp_path)["step"])
