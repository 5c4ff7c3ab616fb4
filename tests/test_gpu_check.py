import os
import subprocess
import sys
from pathlib import Path

import pytest

GPU_CHECK = [sys.executable, Path(__file__).parents[1] / "benchmarks/gpu_check.py", "--quick"]


@pytest.mark.long
def test_the_gpu_check_passes_on_cpu():
    result = subprocess.run(GPU_CHECK, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Device: CPU" in result.stdout
    assert result.stdout.count("bit-identical") == 2
    for words in ("replayed, skipped", "A snapshot's stall", "SIGKILL to a commit, with elastic_fsm.jit"):
        assert words in result.stdout


def test_a_gpu_that_jax_does_not_see_gets_advice_and_no_run_on_cpu(tmp_path):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A stand-in'\n")
    tool.chmod(0o755)
    # No machine has this GPU, so the test holds where there is a real one too.
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "JAX_PLATFORMS": "", "CUDA_VISIBLE_DEVICES": "999"}
    result = subprocess.run(GPU_CHECK, env=os.environ | variables, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert "pip install 'jax[cuda13]'" in result.stderr
