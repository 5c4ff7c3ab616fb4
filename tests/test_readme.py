import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from supervision import ENVIRONMENT

README = (Path(__file__).parents[1] / "README.md").read_text()


@pytest.mark.long
def test_the_first_example_runs_by_both_of_its_commands(tmp_path):
    script, commands = re.search(r"```python\n(.*?)```\s*```sh\n(.*?)```", README, re.DOTALL).groups()
    (tmp_path / "train.py").write_text(script)
    for line in commands.splitlines():
        program, *words = shlex.split(line, comments=True)
        command = [Path(sys.executable).with_name(program), *words]
        done = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "1000 [0.99" in done.stdout
        assert "falls back" not in done.stderr
    assert {path.name for path in (tmp_path / "runs").iterdir()} == {"a", "b"}
