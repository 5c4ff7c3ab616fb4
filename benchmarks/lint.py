"""The whole `elastic-fsm lint` command on each bundled policy, and beside one with huge limits."""

import functools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import common

from elastic_fsm.policy.bundled import bundled_policies

LIMITS = {
    "small": "retries: {max: 10}\nslices: {min: 2, max: 4}",
    "huge": "retries: {max: 1000000}\nslices: {min: 5000, max: 10000}",
}


def lint(policy):
    command = [sys.executable, "-m", "elastic_fsm", "lint", policy]
    return common.timed(lambda: subprocess.run(command, check=True, capture_output=True))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        policies = {name: name for name in bundled_policies()}
        for name, limits in LIMITS.items():
            policies[name] = Path(folder, f"{name}.yaml")
            policies[name].write_text(f"version: 1\nextends: replica_resize\n{limits}\n")
        seconds = common.interleave({name: functools.partial(lint, file) for name, file in policies.items()}, 7)
    for name in bundled_policies():
        median = statistics.median(seconds[name])
        common.report(f"{name}: {median:.2f} s (target 1 s)", median < 1)
    times = common.ratio(seconds, "huge", "small")
    common.report(
        f"huge limits: {times:.2f} x the {statistics.median(seconds['small']):.2f} s of small ones", times < 1.1
    )
    common.finish()
