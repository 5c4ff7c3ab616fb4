"""Runs the commands of docs/operating.md, in their order on the page, against the job that it starts."""

import re
import subprocess
from pathlib import Path

import pytest
from commands import command_json
from supervision import shell, shell_environment
from support import wait_until

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/operating.md").read_text()
(POLICY,) = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
LAUNCH, *COMMANDS = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.long
def test_each_command_does_what_the_page_says(tmp_path):
    (tmp_path / "policy.yaml").write_text(POLICY)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    with subprocess.Popen(LAUNCH.split(), cwd=tmp_path, env=shell_environment()) as job:
        try:
            wait_until((tmp_path / "runs/a/checkpoints/200").exists)
            shown = "".join(shell(tmp_path, commands) for commands in COMMANDS)
            assert job.wait(60) == 130
        finally:
            job.kill()
    for words in ("RUNNING at step", "slice 1 is drained", "paused; step", "timeouts.wait: 1h -> 6h", "new workers"):
        assert words in shown
    assert [row["step"] for row in command_json("checkpoints", "list", tmp_path / "runs/a")] == [100]
    assert command_json("status", tmp_path / "runs/a")["retries_left"]["in_a_row"] == 10
