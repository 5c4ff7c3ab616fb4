"""`elastic_fsm.jit` under a real supervisor, with real kills."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from commands import command
from joined_job import JoinedJob
from supervision import Supervised, records, write_policy

pytestmark = pytest.mark.long

JOB = Path(__file__).parent / "jobs/jitted.py"
RANKS = 2


class Job(Supervised):
    """Twenty steps with a snapshot at step 10. It waits at step 12 to be struck."""

    def __init__(self, folder, policy=None, flags=("--slices", str(RANKS)), settings=None, **options):
        folder.mkdir(exist_ok=True)
        self.folder, self.script = folder, Path(shutil.copy(JOB, folder))
        self.change(**settings or {})
        policy = policy or write_policy(folder, snapshot={"every": "10 steps"})
        super().__init__(folder, policy, flags, self.script, **{"steps": 20, "pauses": [12]} | options)

    def change(self, **settings):
        (self.folder / "settings.json").write_text(json.dumps(settings))

    def events(self, what, **where):
        return [each for each in records(self.folder, "events") if ({"what": what} | where).items() <= each.items()]

    def wait_at(self, step, attempt=1, ranks=RANKS):
        self.until(lambda: len(self.events("pause", step=step, attempt=attempt)) == ranks)

    def kill_a_worker(self, attempt=1):
        os.kill(self.events("pause", attempt=attempt, rank=0)[0]["pid"], signal.SIGKILL)
        self.until(lambda: any(line["budget"]["attempt"] > attempt for line in self.journal))

    def let_pass(self, step):
        (self.folder / f"go-{step}").touch()

    def finish(self):
        self.let_pass(12)
        (self.folder / "hold-trace").unlink(missing_ok=True)
        self.ends_with(0)
        return self.events("result")[0]["weights"]

    def logged(self):
        return [(each["step"], each["loss"]) for each in self.events("log", rank=0) if each["attempt"] > 1]


def killed_and_changed(folder, changes, edit=None, **options):
    with Job(folder, **options) as job:
        job.wait_at(12)
        job.change(**changes)
        if edit:
            job.script.write_text(job.script.read_text().replace(*edit))
        job.kill_a_worker()
        return job, job.finish()


@pytest.mark.parametrize("attach", [False, True])
def test_a_new_worker_steps_before_its_trace_has_ended_and_keeps_nothing_until_then(tmp_path, attach):
    with Job(tmp_path / "kept", attach=attach) as job:
        job.wait_at(12)
        (job.folder / "hold-trace").touch()
        job.kill_a_worker()
        job.let_pass(12)
        job.until(lambda: len(job.events("step", attempt=2, step=19)) == RANKS == len(job.events("trace", attempt=2)))
        assert not job.events("log", attempt=2)
        assert not job.has_committed(2)
        assert "finish" not in job.rows
        result = job.finish()
    plain, expected = killed_and_changed(tmp_path / "plain", {}, plain=True, attach=attach)
    assert (result, job.logged()) == (expected, plain.logged())
    assert "compile-again" not in job.rows


def test_jax_jit_takes_over_without_a_second_trace(tmp_path):
    with Job(tmp_path, steps=30, pauses=[12, 25]) as job:
        job.wait_at(12)
        job.kill_a_worker()
        job.let_pass(12)
        job.wait_at(25, attempt=2)
        assert len(job.events("trace", attempt=2)) == RANKS
        assert "agrees with the trace" in job.output


@pytest.mark.parametrize(
    "settings",
    [{"array": 3}, {"constant": 0.25}, {"thread_local": 2}, {"third_result": True}],
    ids=lambda settings: next(iter(settings)),
)
def test_a_changed_program_gives_what_jax_jit_gives_at_no_charge(tmp_path, settings):
    job, result = killed_and_changed(tmp_path / "kept", settings)
    plain, expected = killed_and_changed(tmp_path / "plain", settings, plain=True)
    assert (result, job.logged()) == (expected, plain.logged())
    assert (job.rows.count("compile-again"), job.charges) == (1, 1)


def test_an_edited_script_is_traced_first(tmp_path):
    edit = ("OFFSET = 1.0", "OFFSET = 7.0")
    job, result = killed_and_changed(tmp_path / "kept", {}, edit)
    plain, expected = killed_and_changed(tmp_path / "plain", {}, edit, plain=True)
    assert (result, job.logged()) == (expected, plain.logged())
    assert "compile-again" not in job.rows


def test_a_change_on_one_rank_keeps_every_rank_from_logging(tmp_path):
    job, _ = killed_and_changed(tmp_path, {"rank 1": {"constant": 0.25}})
    assert job.rows.count("compile-again") == 1
    assert not job.events("log", attempt=2)


def test_a_bug_before_the_check_still_fails_the_run(tmp_path):
    with Job(tmp_path) as job:
        job.wait_at(12)
        (job.folder / "hold-trace").touch()
        job.change(bug_at=11)
        job.kill_a_worker()
        job.until(lambda: "compile-again" in job.rows)
        (job.folder / "hold-trace").unlink()
        job.ends_with(1)
    assert (job.rows.count("compile-again"), job.rows[-1], job.charges) == (1, "bug", 1)


def test_a_program_with_a_callback_falls_back_and_says_so_once(tmp_path):
    with Job(tmp_path, settings={"callback": True}) as job:
        job.finish()
    assert job.output.count("falls back to jax.jit for update") == 1
    assert "callbacks" in job.output


def test_a_program_on_each_ranks_own_device_falls_back_and_costs_no_attempt(tmp_path):
    job, _ = killed_and_changed(tmp_path, {"local": True}, settings={"local": True})
    assert "only some processes" in job.output
    assert job.journal[-1]["budget"]["attempt"] == 2


def test_a_size_that_has_run_before_steps_without_a_trace(tmp_path):
    policy = write_policy(tmp_path, "replica_resize", snapshot={"every": "10 steps"}, slices={"poll_interval": "1s"})
    with Job(tmp_path, policy, steps=10**9, pauses=[]) as job:
        job.until(lambda: job.has_committed(1))
        command("ctl", job.run_dir, "drain", 1)
        job.until(lambda: job.has_committed(2))
        (job.folder / "hold-trace").touch()
        command("ctl", job.run_dir, "undrain", 1)
        job.until(lambda: job.events("step", attempt=3, rank=1))


def test_a_table_without_the_row_always_traces_first(tmp_path):
    policy = Path(__file__).parent / "data/released/own_table.yaml"
    (quick := tmp_path / "policy.yaml").write_text(f"version: 1\nextends: {policy}\nsnapshot: {{every: 10 steps}}\n")
    job, result = killed_and_changed(tmp_path / "kept", {"constant": 0.25}, policy=quick)
    _, expected = killed_and_changed(tmp_path / "plain", {"constant": 0.25}, policy=quick, plain=True)
    assert result == expected
    assert job.journal[-1]["budget"]["attempt"] == 2


@pytest.mark.cluster
def test_a_new_host_and_a_new_supervisor_step_without_a_trace(tmp_path):
    def has_stepped(attempt):
        return {
            each["rank"] for each in records(tmp_path, "events") if (each["what"], each["attempt"]) == ("step", attempt)
        } == {0, 1}

    (tmp_path / "settings.json").write_text("{}")
    policy = write_policy(tmp_path, snapshot={"every": "10 steps"}, slices={"poll_interval": "1s"})
    with JoinedJob(tmp_path, policy, RANKS, script=JOB, steps=10**9).start("a", "b") as job:
        job.await_commit()
        job.await_commit()
        (tmp_path / "hold-trace").touch()
        job.hosts["a"].kill()
        job.start_agent("a.2")
        job.until(lambda: has_stepped(2))
        job.kill_supervisor()
        job.start_supervisor()
        job.until(lambda: has_stepped(3))
