"""Submits exported jobs to a real one-node Slurm cluster. Run these with `make test-clusters`."""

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


class SubmittedJob:
    """Exports `jobs/train.py` with these changes to the policy and these options, and submits it with `flags`."""

    def __init__(self, slurm, directory, slices, policy, *flags, **options):
        self.slurm = slurm
        self.directory = directory
        self.run_dir = directory / "run 100%j $(true)"  # neither Slurm nor the shell may expand this
        words = ["--policy", write_policy(directory, **policy), "--slices", slices, "--run-dir", self.run_dir]
        words += ["--checkpoint-dir", directory / "saved"]
        exported = command("export", "slurm", *words, TRAIN, directory, json.dumps(options), ":", "\r\n")
        (directory / "job.sh").write_text(exported.stdout)
        self.id = slurm.run("sbatch", "--parsable", *flags, "job.sh", cwd=directory)

    @property
    def output(self):
        return (self.directory / f"slurm-{self.id}.out").read_text()

    def wait_until(self, condition):
        """Fails at once, with the job's output, if the job ends before the condition holds."""

        def holds():
            ended = self.slurm.job_fields(self.id)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
            result = condition()
            assert result or not ended, self.output
            return result

        self.slurm.wait_until(holds)

    def wait_for_state(self, state, restarts):
        self.wait_until(lambda: self.slurm.job_fields(self.id)["JobState"] == state)
        assert int(self.slurm.job_fields(self.id)["Restarts"]) == restarts, self.output

    def exit_codes(self, start):
        """Returns each rank's exit code at one start of the job. The first start is 0."""
        return [int(file.name.split("-")[2]) for file in sorted(self.run_dir.glob(f"starts/*/{start}/exit-*"))]


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster.one_node() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def job_near_time_limit(slurm, tmp_path_factory):
    """A job that is due its time limit's warning. Slurm checks limits only every 30 s, so other tests run meanwhile."""
    policy = NO_SAVES | {"preemption": {"grace": "10m"}, "timeouts": {"job": "1h"}}
    job = SubmittedJob(slurm, tmp_path_factory.mktemp("warned"), 2, policy, "--nodes=1", last_attempt=2, **ENDLESS)
    job.wait_until(lambda: len(records(job.directory, "steps")) > 4)
    slurm.run("scontrol", "hold", job.id)  # once requeued, it must wait until the test has raised its limit
    slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=9")
    return job


def test_a_cancelled_job_saves_and_is_not_requeued(slurm, job_near_time_limit, tmp_path):
    job = SubmittedJob(slurm, tmp_path, 1, NO_SAVES, **ENDLESS)
    job.wait_until(lambda: len(records(tmp_path, "steps")) > 2)
    slurm.run("scancel", job.id)
    job.wait_for_state("CANCELLED", restarts=0)
    last = journal(job.run_dir)[-1]
    assert (last["outcome"], last["budget"]["stored_step"]) == ("preempted", len(records(tmp_path, "steps")))
    assert (tmp_path / "saved" / str(last["budget"]["stored_step"])).is_dir()
    assert [item["event"] for item in command_json("report", job.run_dir)["incidents"]] == ["terminate"]


def test_a_job_with_a_bug_is_not_requeued_though_its_other_tasks_exit_42(slurm, tmp_path):
    job = SubmittedJob(slurm, tmp_path, 2, NO_SAVES, "--nodes=1", faults=[[0, 2, 1, "raise_a_bug"]])
    job.wait_for_state("FAILED", restarts=0)
    assert (slurm.job_fields(job.id)["ExitCode"], job.exit_codes(0)) == ("1:0", [42, 1])
    assert "my own bug" in job.output


def test_a_killed_task_is_requeued_until_the_retries_are_used_up(slurm, tmp_path):
    job = SubmittedJob(
        slurm, tmp_path, 2, NO_SAVES | {"retries": {"max": 1}}, "--nodes=1", faults=[[0, 2, 1, "SIGKILL"]]
    )
    job.wait_for_state("FAILED", restarts=1)
    assert job.exit_codes(0) == [42, 137]
    assert [row for row in rows_taken(job.run_dir) if "retr" in row] == ["retry", "out-of-retries"]


def test_a_job_requeued_at_its_time_limit_loses_no_step_and_spends_no_retry(slurm, job_near_time_limit, tmp_path):
    job = job_near_time_limit
    job.wait_for_state("PENDING", restarts=1)
    slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    slurm.run("scontrol", "release", job.id)
    job.wait_for_state("COMPLETED", restarts=1)
    assert job.exit_codes(0) == [143, 143]
    assert journal(job.run_dir)[-1]["budget"]["total_retries"] == 0
    result = result_of(job.directory)
    assert [line["step"] for line in records(job.directory, "steps") if line["rank"] == 0] == list(
        range(result["step"])
    )
    Supervised(tmp_path, "pause_resume", ("--slices", "2"), steps=result["step"]).ends_with(0)
    assert result == result_of(tmp_path)
