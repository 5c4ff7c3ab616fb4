"""The tutorial's example job, run as a user would run it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples/classifier.py"


@pytest.mark.long
def test_the_tutorials_job_learns_and_continues_from_its_checkpoint(tmp_path):
    def train(folder, steps):
        folder.mkdir(exist_ok=True)
        command = [sys.executable, EXAMPLE, "--steps", str(steps), "--eval-every", "50"]
        return re.findall(
            r"step (\d+): loss (\S+), accuracy (\S+)%", subprocess.check_output(command, cwd=folder, text=True)
        )

    first, second = train(tmp_path, 50), train(tmp_path, 100)
    assert [line[0] for line in first + second] == ["50", "100"]
    assert 50 < float(first[0][2]) < float(second[0][2])
