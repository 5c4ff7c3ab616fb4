"""Submits exported jobs to a real Slurm cluster of several nodes. Run these with `make test-clusters`."""

import json

import pytest
import slurm_cluster
from commands import command, command_json
from supervision import ENVIRONMENT, TRAIN, Supervised, records, result_of, write_policy, write_script
from support import journal

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(not slurm_cluster.IS_INSTALLED, reason="it needs slurmctld, slurmd, slurm-client and munge"),
]

NODES = 10  # a node that a test kills does not come back
NO_SAVES = {"snapshot": {"every": "never"}}
ENDLESS = {"steps": None, "pause": 0.2}
COMMITTED_STEP = 10
STALLS = {"faults": [[1, COMMITTED_STEP + 2, 0, "sleep_in_the_step"]]}  # the first attempt waits for the test's fault


class SubmittedJob:
    """Exports a script with these changes to the policy, and submits it with `flags`. It gets `options` as JSON."""

    def __init__(self, slurm, directory, slices, policy, *flags, workers_per_slice=1, script=TRAIN, **options):
        self.slurm = slurm
        self.directory = directory
        self.run_dir = directory / "run 100%j $(true)"  # neither Slurm nor the shell may expand this
        words = ["--policy", write_policy(directory, **policy), "--run-dir", self.run_dir]
        words += ["--slices", slices, "--workers-per-slice", workers_per_slice, "--checkpoint-dir", directory / "saved"]
        exported = command("export", "slurm", *words, script, directory, json.dumps(options), ":", "\r\n")
        (directory / "job.sh").write_text(exported.stdout)
        self.id = slurm.run("sbatch", "--parsable", "--exclusive", *flags, "job.sh", cwd=directory)

    @property
    def output(self):
        return (self.directory / f"slurm-{self.id}.out").read_text()

    @property
    def fields(self):
        return self.slurm.job_fields(self.id)

    @property
    def nodes(self):
        """Their hosts. The supervisor is on the first."""
        names = self.slurm.run("scontrol", "show", "hostnames", self.fields["NodeList"]).split()
        return [self.slurm.nodes[name] for name in names]

    @property
    def journal(self):
        return journal(self.run_dir) if (self.run_dir / "journal.jsonl").exists() else []

    @property
    def charges(self):
        return self.journal[-1]["budget"]["total_retries"]

    @property
    def checkpoints(self):
        return sorted(int(path.name) for path in self.directory.glob("saved/[0-9]*"))

    def attempts(self):
        """Returns each attempt's slices, and the step that it began with."""
        first_steps = {line["attempt"]: line for line in reversed(records(self.directory, "steps"))}
        return [(line["slices"], line["step"]) for _, line in sorted(first_steps.items())]

    def wait_until(self, condition):
        """Fails at once, with the job's output, if the job ends before the condition holds."""

        def holds():
            ended = self.fields["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
            result = condition()
            assert result or not ended, self.output
            return result

        self.slurm.wait_until(holds)

    def wait_for_steps(self):
        self.wait_until(lambda: any(line["step"] > 2 for line in records(self.directory, "steps")))

    def wait_for_the_stall(self):
        self.wait_until(lambda: any(line["budget"]["best_step"] == COMMITTED_STEP for line in self.journal))

    def wait_for_state(self, state, restarts):
        self.wait_until(lambda: self.fields["JobState"] == state)
        assert int(self.fields["Restarts"]) == restarts, self.output

    def lose(self, node):
        node.kill()
        self.slurm.mark_down(node.name)

    def assert_no_step_was_repeated(self):
        steps = [line["step"] for line in records(self.directory, "steps") if line["rank"] == 0]
        assert steps == list(range(result_of(self.directory)["step"]))


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster.cluster(NODES, ENVIRONMENT) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """Gives the result of so many steps on two slices, with no scheduler and no fault."""
    results = {}

    def result_after(steps=30):
        if steps not in results:
            directory = tmp_path_factory.mktemp("undisturbed")
            Supervised(directory, "pause_resume", ("--slices", "2"), steps=steps).ends_with(0)
            results[steps] = result_of(directory)
        return results[steps]

    return result_after


@pytest.fixture(scope="module")
def job_near_time_limit(slurm, tmp_path_factory):
    """A job that is due its time limit's warning. Slurm checks limits only every 30 s, so other tests run meanwhile."""
    policy = NO_SAVES | {"preemption": {"grace": "10m"}, "timeouts": {"job": "1h"}}
    job = SubmittedJob(slurm, tmp_path_factory.mktemp("warned"), 2, policy, last_attempt=2, **ENDLESS)
    job.wait_for_steps()
    slurm.run("scontrol", "hold", job.id)  # once requeued, it must wait until the test has raised its limit
    slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=9")
    return job


@pytest.fixture(scope="module")
def job_without_its_first_node(slurm, tmp_path_factory):
    """A job whose agents are waiting for a supervisor, for `timeouts.wait`. Other tests run meanwhile."""
    job = SubmittedJob(slurm, tmp_path_factory.mktemp("headless"), 2, {"timeouts": {"wait": "30s"}}, **STALLS)
    job.wait_for_the_stall()
    slurm.run("scontrol", "hold", job.id)
    job.lose(job.nodes[0])
    return job


def kill_command(host, subcommand):
    """Kills the `elastic-fsm` command on this host."""
    [process] = [each for each in host.processes() if each.cmdline()[1:5] == ["-P", "-m", "elastic_fsm", subcommand]]
    process.kill()


# Recovery inside the allocation


@pytest.mark.usefixtures("job_near_time_limit", "job_without_its_first_node")
def test_a_spare_takes_the_place_of_a_lost_node(slurm, undisturbed, tmp_path):
    job = SubmittedJob(slurm, tmp_path, 3, {"slices": {"min": 2, "max": 2}}, **STALLS)
    job.wait_for_the_stall()
    [(slices, _)] = job.attempts()
    node = job.nodes[slices[-1]]
    node.cut_off()  # as in a power cut, so that only its silence tells
    job.lose(node)
    job.wait_for_state("COMPLETED", restarts=0)
    assert job.attempts()[1:] == [(sorted({0, 1, 2} - {slices[-1]}), COMMITTED_STEP)]
    assert (result_of(tmp_path), job.checkpoints) == (undisturbed(), [30])


def test_under_replica_resize_the_job_goes_on_without_a_lost_node(slurm, tmp_path):
    job = SubmittedJob(slurm, tmp_path, 3, {"name": "replica_resize"}, **STALLS)
    job.wait_for_the_stall()
    job.lose(job.nodes[1])
    job.wait_for_state("COMPLETED", restarts=0)
    assert job.attempts() == [([0, 1, 2], 0), ([0, 2], COMMITTED_STEP)]
    result = result_of(tmp_path)
    assert (result["steps"], result["seen"], job.checkpoints) == (30, [1], [30])


@pytest.mark.parametrize(("subcommand", "node"), [("agent", 1), ("run", 0)], ids=["agent", "supervisor"])
def test_a_killed_process_is_started_again_and_resumes_from_memory(slurm, undisturbed, tmp_path, subcommand, node):
    job = SubmittedJob(slurm, tmp_path, 2, {}, **STALLS)
    job.wait_for_the_stall()
    kill_command(job.nodes[node], subcommand)
    job.wait_for_state("COMPLETED", restarts=0)
    assert (job.attempts(), job.charges) == ([([0, 1], 0), ([0, 1], COMMITTED_STEP)], 1)
    assert (result_of(tmp_path), job.checkpoints) == (undisturbed(), [30])


# Requeues


def test_a_job_with_too_few_nodes_left_saves_and_is_requeued(slurm, undisturbed, tmp_path):
    job = SubmittedJob(slurm, tmp_path, 2, {}, **STALLS)
    job.wait_for_the_stall()
    job.lose(job.nodes[1])
    job.wait_for_state("COMPLETED", restarts=1)
    assert "the nodes of 1 of its 2 slices" in job.output
    assert (job.attempts()[1:], job.charges) == ([([0, 1], COMMITTED_STEP)], 1)
    assert result_of(tmp_path) == undisturbed()


def test_a_preempted_job_is_requeued_and_loses_no_step_and_spends_no_retry(slurm, undisturbed, tmp_path):
    job = SubmittedJob(slurm, tmp_path, 2, NO_SAVES, last_attempt=2, **ENDLESS)
    job.wait_for_steps()
    slurm.run("sbatch", "--partition=urgent", f"--nodelist={job.nodes[1].name}", "--wrap=true", cwd=tmp_path)
    job.wait_for_state("COMPLETED", restarts=1)
    assert ("Slurm is preempting the job" in job.output, job.charges) == (True, 0)
    job.assert_no_step_was_repeated()
    assert result_of(tmp_path) == undisturbed(result_of(tmp_path)["step"])


def test_a_job_is_requeued_at_its_time_limit_and_loses_no_step_and_spends_no_retry(
    slurm, undisturbed, job_near_time_limit
):
    job = job_near_time_limit
    job.wait_for_state("PENDING", restarts=1)
    slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    slurm.run("scontrol", "release", job.id)
    job.wait_for_state("COMPLETED", restarts=1)
    assert job.charges == 0
    job.assert_no_step_was_repeated()
    assert result_of(job.directory) == undisturbed(result_of(job.directory)["step"])


def test_the_agents_save_and_requeue_a_job_that_has_lost_its_supervisors_node(
    slurm, undisturbed, job_without_its_first_node
):
    job = job_without_its_first_node
    job.wait_for_state("PENDING", restarts=1)
    assert job.checkpoints == [COMMITTED_STEP]
    slurm.run("scontrol", "release", job.id)
    job.wait_for_state("COMPLETED", restarts=1)
    assert job.attempts()[1:] == [([0, 1], COMMITTED_STEP)]
    assert result_of(job.directory) == undisturbed()


# Endings


def test_a_cancelled_job_saves_and_is_not_requeued(slurm, tmp_path):
    job = SubmittedJob(slurm, tmp_path, 2, NO_SAVES, **ENDLESS)
    job.wait_for_steps()
    nodes = job.nodes
    slurm.run("scancel", job.id)
    job.wait_for_state("CANCELLED", restarts=0)
    steps_taken = records(tmp_path, "steps")[-1]["step"] + 1
    assert (job.journal[-1]["outcome"], job.checkpoints) == ("preempted", [steps_taken])
    assert command_json("report", job.run_dir)["retries"] == 0
    slurm.wait_until(lambda: all(len(node.processes()) == 1 for node in nodes))
    assert [each.name() for node in nodes for each in node.processes()] == ["slurmd"] * 2


def test_a_bug_fails_the_job_without_a_retry(slurm, tmp_path):
    job = SubmittedJob(slurm, tmp_path, 2, NO_SAVES, faults=[[0, 2, 1, "raise_a_bug"]])
    job.wait_for_state("FAILED", restarts=0)
    assert (job.fields["ExitCode"], len(job.attempts())) == ("1:0", 1)
    assert "my own bug" in job.output


# What each worker gets

REPORT_RESOURCES = """
    import os, pathlib, sys, elastic_fsm
    names = "ELASTIC_FSM_SLICE", "SLURMD_NODENAME", "SLURM_CPUS_ON_NODE", "CUDA_VISIBLE_DEVICES"
    pathlib.Path(sys.argv[1], "rank-" + os.environ["ELASTIC_FSM_RANK"]).write_text(" ".join(map(os.getenv, names)))
    elastic_fsm.run_with_policy(lambda state, ctx: state, "pause_resume", init_fn=lambda ctx: 0, num_steps=1)
"""


def resources_of_each_rank(slurm, directory, slices, *flags, **options):
    """Runs a job, and returns the slices, the nodes, the numbers of CPUs and the GPUs of its ranks."""
    job = SubmittedJob(
        slurm, directory, slices, {}, *flags, script=write_script(directory, REPORT_RESOURCES), **options
    )
    job.wait_for_state("COMPLETED", restarts=0)
    return zip(*(file.read_text().split() for file in sorted(directory.glob("rank-*"))), strict=True)


def test_each_worker_has_a_node_with_all_its_cpus_and_gpus(slurm, tmp_path):
    flags = "--gpus=4", "--cpus-per-task=2"  # a step that inherited either would fail, or get less
    slices, nodes, cpus, gpus = resources_of_each_rank(slurm, tmp_path, 1, *flags, workers_per_slice=2)
    assert (slices, len(set(nodes))) == (("0", "0"), 2)
    assert (cpus, gpus) == ((str(slurm_cluster.CPUS),) * 2, ("0,1", "0,1"))


def test_several_slices_on_one_node_share_out_its_gpus(slurm, tmp_path):
    slices, nodes, _, gpus = resources_of_each_rank(slurm, tmp_path, 2, "--nodes=1", "--gpus-per-task=1")
    assert (slices, len(set(nodes)), sorted(gpus)) == (("0", "1"), 1, ["0", "1"])


def test_several_slices_run_on_one_node_that_has_fewer_cpus(slurm, tmp_path):
    slices = slurm_cluster.CPUS + 1
    found, nodes, _, _ = resources_of_each_rank(slurm, tmp_path, slices, "--nodes=1", "--overcommit")
    assert (len(set(found)), len(set(nodes))) == (slices, 1)
