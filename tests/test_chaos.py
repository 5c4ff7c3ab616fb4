import os
from pathlib import Path
from types import SimpleNamespace

import chaos_checks
import chaos_hosts
import pytest
from chaos import JOB, check_snapshot_files, leaked_shared_memory, run_chaos
from supervision import ENVIRONMENT, Supervised, write_policy

pytestmark = pytest.mark.long


def test_a_few_real_faults_at_random_moments_leave_the_result_bit_identical(tmp_path):
    struck, steps = run_chaos(tmp_path, count=8, seed=1)
    assert (struck.total(), steps > 0) == (8, True)


@pytest.mark.cluster
def test_a_few_real_faults_across_hosts_leave_the_result_bit_identical(tmp_path):
    struck, steps = chaos_hosts.run_chaos(tmp_path, count=8, seed=1)
    assert (struck.total(), steps > 0) == (8, True)


def test_the_check_of_restores_fails_on_a_commit_that_one_loss_has_undone():
    events = ("committed", 5), ("committed", 10), ("resumed", 5)
    lines = [{"event": name, "time": time, "input": {"step": step}} for time, (name, step) in enumerate(events)]
    chaos_checks.assert_one_loss_repeats_no_commit(SimpleNamespace(journal=lines, losses=[1.2, 1.4]))
    with pytest.raises(AssertionError, match="lost after 1 losses"):
        chaos_checks.assert_one_loss_repeats_no_commit(SimpleNamespace(journal=lines, losses=[1.2]))


def test_both_leak_checks_fail_on_a_planted_leak(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'run' in sys.orig_argv:\n"
        "    from elastic_fsm.coordinator.agent_client import AgentClient\n"
        "    AgentClient.release = lambda self, names: None\n"
    )
    environment = ENVIRONMENT | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    with Supervised(tmp_path, write_policy(tmp_path), ["--slices", "1"], environment=environment, **JOB) as job:
        job.until(lambda: sum(line["event"] == "committed" for line in job.journal) > 8)
        with pytest.raises(AssertionError, match="snapshot files are open"):
            check_snapshot_files(job, workers=1)
        for process in job.processes():  # leaving the block then kills them all, the resource tracker too
            if "resource_tracker" in str(process.info["cmdline"]):
                process.suspend()
    [leaked] = leaked_shared_memory(tmp_path)
    Path("/dev/shm", leaked).unlink()
