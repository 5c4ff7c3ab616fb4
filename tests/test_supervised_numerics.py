"""Bad numbers and slow hosts under the supervisor, in real processes."""

from pathlib import Path

import pytest
from supervision import Supervised, records, write_policy

from elastic_fsm.report.verify import verify

pytestmark = pytest.mark.long

WATCHED = Path(__file__).parent / "jobs/watched.py"


def run(folder, name="unattended", slices=3, code=0, changes=None, **options):
    folder.mkdir(exist_ok=True)
    policy = write_policy(folder, name, **changes or {})
    job = Supervised(folder, policy, ("--slices", str(slices)), WATCHED, **options).ends_with(code)
    verify(job.run_dir / "journal.jsonl")
    return job


def digest(job):
    [only] = {line["digest"] for line in records(job.folder, "result")}
    return only


def known(job, key):
    return job.journal[-1]["numerics"][key]


def named(job):
    """The step and the slice of each line that names a slow worker."""
    found = [(line["step"], line["input"].get("straggler")) for line in job.journal]
    return [(step, straggler["slice"]) for step, straggler in found if straggler]


FIXED_SIZE = {"name": "pause_resume", "changes": {"numerics": {"watch": ["loss"], "compare_replicas": True}}}


def test_a_passing_nan_ends_bit_identical(tmp_path):
    job = run(tmp_path / "broken", nan_at=[[1, 12]])
    assert (digest(job), known(job, "skips"), job.charges) == (digest(run(tmp_path / "unbroken")), [], 0)
    assert "restoring step 5 from memory" in job.output


@pytest.mark.parametrize("draws", [0, 2])
def test_a_poisoned_batch_and_a_kill_just_after_the_skip_end_as_a_run_that_never_had_the_range(draws, tmp_path):
    job = run(tmp_path / "broken", **FIXED_SIZE, draws=draws, poisoned=[13 * max(1, draws)], kill_after_skip=True)
    assert ([(each["start"], each["stop"]) for each in known(job, "skips")], job.charges) == ([(12, 32)], 1)
    assert digest(job) == digest(run(tmp_path / "unbroken", "pause_resume", draws=draws, without=[12, 32]))


def test_a_nan_at_every_step_fails_within_the_budget(tmp_path):
    changes = {"numerics": {"watch": ["loss"], "max_rollbacks": 2}}
    job = run(tmp_path, "pause_resume", code=1, changes=changes, nan_at=[[0, step] for step in range(12, 40)])
    assert (job.rows[-1], job.journal[-1]["budget"]["attempt"]) == ("out-of-rollbacks", 3)
    assert [path.name for path in (job.run_dir / "checkpoints").iterdir()] == ["5"]
    assert "loss is nan at step 12" in job.output.splitlines()[-1]


@pytest.mark.parametrize(("fault", "index"), [("corrupt", 2), ("flip", 0)])
def test_the_faulty_slice_is_the_only_one_quarantined(fault, index, tmp_path):
    job = run(tmp_path, slices=4, steps=20, **{fault: [index, 12]})
    assert ([each["slice"] for each in known(job, "quarantined")], known(job, "skips")) == ([index], [])
    assert (job.attempts()[-1][0], job.charges) == ([other for other in range(4) if other != index], 0)


@pytest.mark.parametrize("waits", [False, True], ids=["asynchronous", "waiting in the step"])
def test_a_worker_three_times_slower_is_named_within_50_steps_under_a_released_policy(waits, tmp_path):
    job = run(tmp_path, "pause_resume", steps=85, pause=0.03, slow=[1, 30, 0.06], waits=waits)
    steps, slices = zip(*named(job), strict=True)
    assert (set(slices), len(job.attempts())) == ({1}, 1) and 30 < steps[0] <= 80
    assert "rank 1 on slice 1 is slow" in job.output


def test_a_worker_that_is_slow_from_the_start_is_evicted_and_the_speed_comes_back(tmp_path):
    job = run(tmp_path, steps=300, pause=0.03, slow=[2, 0, 0.15], waits=True)
    assert ([slices for slices, _ in job.attempts()], job.charges) == ([[0, 1, 2], [0, 1]], 0)
    assert sum(len(steps) for _, steps in job.attempts()) == 300
    assert "undo-eviction" not in job.rows
