"""Three processes from a plain launcher, with no supervisor."""

import json
import signal
import subprocess
import sys

import pytest
from supervision import ENVIRONMENT, TRAIN, records, reserved_port, result_of, write_policy
from support import journal, rows_taken

# On CPU only process 0 would hit JAX's cache, and in JAX 0.12 it then deadlocks with those that compile.
NO_CACHE = ENVIRONMENT | {"JAX_ENABLE_COMPILATION_CACHE": "0"}
pytestmark = pytest.mark.long


def launch(folder, environment=None, script=TRAIN, **options):
    """The exit codes."""
    options = {"policy": str(folder / "policy.yaml"), "run_dir": str(folder / "run")} | options
    with reserved_port() as port:
        processes = [
            subprocess.Popen(
                [sys.executable, script, folder, json.dumps(options)],
                env=NO_CACHE | {"COORDINATOR": f"127.0.0.1:{port} 3 {rank}"} | (environment or {}),
            )
            for rank in range(3)
        ]
        try:
            return [process.wait(120) for process in processes]
        finally:
            for process in processes:
                process.kill()


def steps_by_rank(folder, attempt):
    lines = [line for line in records(folder, "steps") if line["attempt"] == attempt]
    return [[line["step"] for line in lines if line["rank"] == rank] for rank in range(3)]


def checkpoints(folder):
    return sorted(int(path.name) for path in folder.glob("run/checkpoints/*"))


@pytest.mark.parametrize("jax_service", ["1", "0"])
def test_sigterm_to_one_saves_all_at_one_step_and_the_next_launch_goes_on(jax_service, tmp_path):
    write_policy(tmp_path, snapshot={"every": "100ms"}, checkpoint={"every": "never"})
    options = {"faults": [[1, 7, 1, "SIGTERM"]], "own_position": True}
    environment = {"JAX_ENABLE_PREEMPTION_SERVICE": jax_service}
    assert launch(tmp_path, environment, steps=None, pause=0.02, **options) == [143] * 3
    [saved] = checkpoints(tmp_path)
    assert steps_by_rank(tmp_path, 1) == [list(range(saved))] * 3
    if jax_service == "1":
        assert launch(tmp_path, steps=saved + 2, **options) == [0] * 3
        assert steps_by_rank(tmp_path, 2) == [[saved, saved + 1]] * 3
        assert (result_of(tmp_path)["seen"], result_of(tmp_path)["samples"]) == ([1], 12 * (saved + 2))
        assert rows_taken(tmp_path / "run").count("start") == 2  # one process writes the journal


def test_after_a_death_the_others_exit_42_with_the_snapshot_on_disk_and_after_a_bug_its_process_exits_1(tmp_path):
    write_policy(tmp_path)
    faults = [[1, 7, 2, "SIGKILL"], [2, 12, 1, "raise_a_bug"]]
    assert launch(tmp_path, faults=faults) == [42, 42, -signal.SIGKILL]
    assert checkpoints(tmp_path) == [5]
    assert launch(tmp_path, faults=faults) == [42, 1, 42]
    assert steps_by_rank(tmp_path, 2)[1] == list(range(5, 13))
    assert journal(tmp_path / "run")[-1]["budget"]["total_retries"] == 2


def test_when_one_process_runs_out_of_data_the_next_launch_completes_the_steps_before(tmp_path):
    write_policy(tmp_path)
    assert launch(tmp_path, steps=None, batches={1: 8}) == [42] * 3
    assert launch(tmp_path, steps=None, batches={1: 8}) == [0] * 3
    assert [result_of(tmp_path)[key] for key in ("steps", "seen", "samples")] == [8, [1], 96]


def test_each_process_writes_and_reads_its_own_shards_of_a_large_state(tmp_path):
    write_policy(tmp_path)
    for steps in (7, 9):
        assert launch(tmp_path, script=TRAIN.with_name("large_state.py"), mib=48, steps=steps) == [0] * 3
    assert [line["step"] for line in records(tmp_path, "starts")] == [0] * 3 + [7] * 3
    stores = tmp_path.glob("run/checkpoints/9/default/ocdbt.process_*")
    assert [round(sum(file.stat().st_size for file in store.glob("d/*")) / 2**20) for store in stores] == [16] * 3


def test_bad_numbers_are_replayed_and_then_skipped_over_three_launches(tmp_path):
    write_policy(tmp_path, numerics={"watch": ["loss"]})
    codes = [launch(tmp_path, script=TRAIN.with_name("watched.py"), poisoned=[13]) for _ in range(3)]
    assert codes == [[42] * 3, [42] * 3, [0] * 3]
    last = journal(tmp_path / "run")[-1]
    assert (last["numerics"]["skips"][0]["start"], last["budget"]["total_retries"]) == (12, 0)
