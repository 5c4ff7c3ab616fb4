"""The package, and the README's first example, work when it is installed from a wheel or from git."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from supervision import ENVIRONMENT

ROOT = Path(__file__).parents[1]
FIRST_CALL = """
import elastic_fsm, sys
assert elastic_fsm.__file__.startswith(sys.argv[1]), elastic_fsm.__file__
print(elastic_fsm.run_with_policy(lambda state, ctx: ctx.finish(), "policies/pause_resume.yaml").step)
"""


def output(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(source, tmp_path):
    if source == "wheel":
        output(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        [requirement] = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    output(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    # The dependencies come from this environment, but not its editable copy of the package.
    environment = ENVIRONMENT | {"PYTHONPATH": os.pathsep.join([str(site), sysconfig.get_path("purelib")])}
    assert output(sys.executable, "-S", "-c", FIRST_CALL, site, cwd=tmp_path, env=environment) == "1\n"
    example = re.search(r"```python\n(.*?)```\s*```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "train.py").write_text(example[1])
    programs = {"python": [], "elastic-fsm": [site / "bin/elastic-fsm"]}
    for line in example[2].splitlines():
        program, *words = shlex.split(line, comments=True)
        assert "1000 [0.99" in output(sys.executable, "-S", *programs[program], *words, cwd=tmp_path, env=environment)
    assert {path.name for path in (tmp_path / "runs").iterdir()} == {"a", "b"}
