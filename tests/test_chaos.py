import os
from pathlib import Path

import pytest
from chaos import JOB, check_snapshot_files, leaked_shared_memory, run_chaos
from supervision import ENVIRONMENT, Supervised, write_policy

pytestmark = pytest.mark.long


def test_a_few_real_faults_at_random_moments_leave_the_result_bit_identical(tmp_path):
    struck, steps = run_chaos(tmp_path, count=8, seed=1)
    assert (struck.total(), steps > 0) == (8, True)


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
