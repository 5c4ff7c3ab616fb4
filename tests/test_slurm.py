"""Exported jobs on a real Slurm. Run these with `make test-clusters`."""

import json

import pytest
import slurm_cluster
from commands import command, command_json
from supervision import TRAIN, Supervised, records, result_of, write_policy
from support import journal, rows_taken

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(not slurm_cluster.IS_INSTALLED, reason="it needs slurmctld, slurmd, slurm-client and munge"),
]

NO_SAVES = {"snapshot": {"every": "never"}, "checkpoint": {"every": "1h"}}
ENDLESS = {"steps": None, "pause": 0.2}


class Job:
    def __init__(self, slurm, folder, slices, policy, *flags, **options):
        self.slurm, self.folder, self.run_dir = slurm, folder, folder / "run 100%j $(true)"
        words = ["--policy", write_policy(folder, **policy), "--slices", slices, "--run-dir", self.run_dir]
        words += ["--checkpoint-dir", folder / "saved"]
        exported = command("export", "slurm", *words, TRAIN, folder, json.dumps(options), ":", "\r\n")
        (folder / "job.sh").write_text(exported.stdout)
        self.number = slurm("sbatch", "--parsable", *flags, "job.sh", cwd=folder)

    @property
    def output(self):
        return (self.folder / f"slurm-{self.number}.out").read_text()

    def until(self, condition):
        def holds():
            ended = self.slurm.job(self.number)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
            result = condition()
            assert result or not ended, self.output
            return result

        self.slurm.until(holds)

    def ends(self, state, restarts):
        self.until(lambda: self.slurm.job(self.number)["JobState"] == state)
        assert int(self.slurm.job(self.number)["Restarts"]) == restarts, self.output

    def exit_codes(self, start):
        return [int(file.name.split("-")[2]) for file in sorted(self.run_dir.glob(f"starts/*/{start}/exit-*"))]


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster.one_node() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def near_its_limit(slurm, tmp_path_factory):
    """Slurm looks at time limits only every 30 s, so other tests run meanwhile."""
    policy = NO_SAVES | {"preemption": {"grace": "10m"}, "timeouts": {"job": "1h"}}
    job = Job(slurm, tmp_path_factory.mktemp("warned"), 2, policy, "--nodes=1", last_attempt=2, **ENDLESS)
    job.until(lambda: len(records(job.folder, "steps")) > 4)
    slurm("scontrol", "hold", job.number)  # once requeued, it must not start with so little time again
    slurm("scontrol", "update", f"JobId={job.number}", "TimeLimit=9")
    return job


def test_scancel_saves_and_does_not_requeue(slurm, near_its_limit, tmp_path):
    job = Job(slurm, tmp_path, 1, NO_SAVES, **ENDLESS)
    job.until(lambda: len(records(tmp_path, "steps")) > 2)
    slurm("scancel", job.number)
    job.ends("CANCELLED", restarts=0)
    last = journal(job.run_dir)[-1]
    assert (last["outcome"], last["budget"]["stored_step"]) == ("preempted", len(records(tmp_path, "steps")))
    assert (tmp_path / "saved" / str(last["budget"]["stored_step"])).is_dir()
    assert [item["event"] for item in command_json("report", job.run_dir)["incidents"]] == ["terminate"]


def test_a_bug_does_not_requeue_though_its_peers_exit_42(slurm, tmp_path):
    job = Job(slurm, tmp_path, 2, NO_SAVES, "--nodes=1", faults=[[0, 2, 1, "raise_a_bug"]])
    job.ends("FAILED", restarts=0)
    assert (slurm.job(job.number)["ExitCode"], job.exit_codes(0)) == ("1:0", [42, 1])
    assert "my own bug" in job.output


def test_a_killed_task_is_requeued_until_the_budget_is_spent(slurm, tmp_path):
    job = Job(slurm, tmp_path, 2, NO_SAVES | {"retries": {"max": 1}}, "--nodes=1", faults=[[0, 2, 1, "SIGKILL"]])
    job.ends("FAILED", restarts=1)
    assert job.exit_codes(0) == [42, 137]
    assert [row for row in rows_taken(job.run_dir) if "retr" in row] == ["retry", "out-of-retries"]


def test_a_warned_job_saves_is_requeued_free_and_ends_as_an_unbroken_one(slurm, near_its_limit, tmp_path):
    job = near_its_limit
    job.ends("PENDING", restarts=1)
    slurm("scontrol", "update", f"JobId={job.number}", "TimeLimit=60")
    slurm("scontrol", "release", job.number)
    job.ends("COMPLETED", restarts=1)
    assert job.exit_codes(0) == [143, 143]
    assert journal(job.run_dir)[-1]["budget"]["total_retries"] == 0
    result = result_of(job.folder)
    assert [line["step"] for line in records(job.folder, "steps") if line["rank"] == 0] == list(range(result["step"]))
    Supervised(tmp_path, "pause_resume", ("--slices", "2"), steps=result["step"]).ends_with(0)
    assert result == result_of(tmp_path)
