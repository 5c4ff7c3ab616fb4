import subprocess
import sys

import pytest


def demo(*arguments):
    return subprocess.run([sys.executable, "-m", "elastic_fsm", "demo", *arguments], capture_output=True, text=True)


@pytest.mark.long
def test_the_demo_meets_each_fault_and_ends_bit_identical():
    result = demo()
    assert (result.returncode, result.stderr) == (0, "")
    for words in ("injected", "was killed by SIGKILL", "hang (rank 2 on slice 2", "a preemption notice for slice 1"):
        assert words in result.stdout
    assert "are bit-identical" in result.stdout


@pytest.mark.long
def test_the_resizing_demo_shrinks_grows_and_learns():
    result = demo("--policy", "replica_resize")
    assert result.returncode == 0, result.stderr
    assert "Slices: 4 -> 3 -> 4" in result.stdout
    assert "The loss fell" in result.stdout


def test_an_unknown_policy_gets_advice_and_no_traceback():
    result = demo("--policy", "replica_resise")
    assert result.returncode == 1
    assert result.stderr.endswith("did you mean 'replica_resize'?\n")


@pytest.mark.long
def test_the_unattended_demo_meets_each_silent_fault():
    result = demo("--policy", "unattended")
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    for words in ("to replay", "skipping data steps 25 to 44", "quarantining slice 2", "evicting slice 1"):
        assert words in result.stdout
    assert "(unwatched: nan)" in result.stdout
