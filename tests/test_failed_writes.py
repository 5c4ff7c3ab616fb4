"""Checkpoint writes that fail, in one process."""

import pytest
from support import init_fn, quick, rows_taken, step_fn

from elastic_fsm import ElasticRuntimeError, run_with_policy
from elastic_fsm.checkpoint.storage import Storage

POLICY = quick(checkpoint={"every": "5 steps"}, retries={"max": 3})


@pytest.fixture
def outage(monkeypatch):
    """Its `failures` is how many of the next writes fail."""

    def new_draft(self, step, sound=Storage.new_draft):
        if new_draft.failures:
            new_draft.failures -= 1
            raise ConnectionResetError("the file server has gone")
        return sound(self, step)

    monkeypatch.setattr(Storage, "new_draft", new_draft)
    return new_draft


@pytest.mark.parametrize("num_steps", [3, 12], ids=["the last write", "a scheduled write"])
def test_a_failed_write_is_tried_again_without_a_new_attempt(outage, num_steps, tmp_path):
    outage.failures = 3
    run_with_policy(step_fn, POLICY, init_fn=init_fn, num_steps=num_steps, run_dir=tmp_path)
    rows = rows_taken(tmp_path)
    assert (rows.count("write-again"), rows.count("start"), rows[-1]) == (3, 1, "complete")
    assert (tmp_path / f"checkpoints/{num_steps}").exists()


def test_writes_that_always_fail_end_the_run_although_it_makes_progress(outage, tmp_path, caplog):
    outage.failures = float("inf")
    with pytest.raises(ElasticRuntimeError, match=r"failed 4 times in a row .*file server.*retries.max is 3"):
        run_with_policy(step_fn, POLICY, init_fn=init_fn, run_dir=tmp_path)
    assert rows_taken(tmp_path).count("start") == 1
    assert "its last checkpoint could not be written" in caplog.text
