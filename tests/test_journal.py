"""The journal and the lock in a run directory."""

import json
import time

import pytest
from support import init_fn, journal, lost_slice, quick, rows_taken, step_fn

from elastic_fsm import ElasticRuntimeError, run_with_policy
from elastic_fsm.machine.engine import Machine
from elastic_fsm.machine.state import MachineState
from elastic_fsm.policy.loader import policy_from_data
from elastic_fsm.runtime.journal import recorded_event
from elastic_fsm.testing import Hang, Loss, Notice, Sigterm, run_with_faults


def count(state, ctx):
    return (state or 0) + 1


def test_replaying_the_journal_gives_the_same_decisions(tmp_path):
    began = time.time()
    faults = [Loss(3, slice=1, down_for="4 steps"), Hang(9), Notice(12), Sigterm(15)]
    policy = quick("replica_resize", snapshot={"every": "2 steps"})
    run_with_faults(step_fn, policy, faults, init_fn=init_fn, num_steps=20, slices=4, run_dir=tmp_path)
    lines = journal(tmp_path)
    assert {"slice_down", "hang", "notice", "terminate"} <= {line["event"] for line in lines if "to" in line}
    for line in lines:
        assert line["version"] == 1
        assert began - 1 < line["time"] < time.time() + 1
        if "policy" in line:
            machine, state = Machine(policy_from_data(line["policy"], "journal")), MachineState()
        before = state.phase
        state, actions = machine.step(state, recorded_event(line))
        assert (actions[0].row.name if actions else None, state.phase) == (line.get("row"), line["state"])
        assert (before, state.phase) == (line.get("from", before), line.get("to", before))
        assert vars(state.budget) == line["budget"]


@pytest.mark.parametrize("tail", ['{"version": 1, "time": 17', '{"ver', "\n\n", "\0\0\0\0", "a note\n"])
def test_a_torn_or_foreign_last_line_does_not_stop_the_next_run(tail, tmp_path):
    run_with_policy(count, quick(), num_steps=3, run_dir=tmp_path)
    file = tmp_path / "journal.jsonl"
    before = file.read_text()
    file.write_text(before + tail)
    assert run_with_policy(count, quick(), num_steps=5, run_dir=tmp_path).state == 5
    assert file.read_text().startswith(before)
    added = [line for line in file.read_text()[len(before) :].splitlines() if line.startswith("{")]
    assert json.loads(added[0])["budget"]["best_step"] == 3


def test_a_journal_of_a_later_release_is_refused_and_left_alone(tmp_path):
    (tmp_path / "journal.jsonl").write_text('{"version": 2}\n')
    with pytest.raises(ElasticRuntimeError, match="upgrade elastic-fsm"):
        run_with_policy(count, quick(), num_steps=1, run_dir=tmp_path)
    assert (tmp_path / "journal.jsonl").read_text() == '{"version": 2}\n'


def test_a_failed_run_starts_again_with_fresh_retries(tmp_path):
    def lose(state, ctx):
        raise lost_slice()

    for _ in range(2):
        with pytest.raises(ElasticRuntimeError):
            run_with_policy(lose, quick(retries={"max": 2}), num_steps=1, run_dir=tmp_path)
    assert rows_taken(tmp_path).count("retry") == 4


def test_a_run_cannot_share_its_directory_with_another_in_the_same_process(tmp_path):
    def step(state, ctx):
        with pytest.raises(ElasticRuntimeError, match="in use by another run"):
            run_with_policy(count, quick(), num_steps=1, run_dir=tmp_path)
        return "checked"

    assert run_with_policy(step, quick(), num_steps=1, run_dir=tmp_path).state == "checked"


def test_a_run_directory_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "run").touch()
    with pytest.raises(ElasticRuntimeError, match=r"cannot use .*run as the run directory"):
        run_with_policy(count, quick(), num_steps=1, run_dir=tmp_path / "run")
