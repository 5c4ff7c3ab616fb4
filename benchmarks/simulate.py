"""Times `elastic-fsm simulate` as a whole command, on a real trace and on generated ones of two sizes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import finish, report

INFINITEHBD = Path(__file__).parents[2] / "shared/data/traces/infinitehbd/fault_trace.json"
COMMAND = [sys.executable, "-m", "elastic_fsm"]


def simulate(folder, parent, settings, *words):
    """Runs the command once. Returns its seconds, its peak megabytes and the simulated attempts."""
    policy = folder / "policy.yaml"
    never_gives_up = {"timeouts": {"wait": "never"}, "retries": {"max": 1000}}
    policy.write_text(json.dumps({"version": 1, "extends": parent} | never_gives_up | settings))
    started = time.perf_counter()
    line = [*COMMAND, "simulate", policy, "--json", *map(str, words)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        (result,) = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    assert result["outcome"] == "completed", result
    return time.perf_counter() - started, usage.ru_maxrss / 1024, result["attempts"]


def time_infinitehbd(folder):
    words = ["--trace", INFINITEHBD, "--slices", 50, "--nodes-per-slice", 8, "--step-time", "1ms"]
    first = None
    for poll, snapshot, checkpoint in ("10s", "30s", "10m"), ("1ms", "3ms", "7ms"), ("1ms", "7 steps", "11 steps"):
        settings = {"slices": {"poll_interval": poll}, "snapshot": {"every": snapshot}}
        settings["checkpoint"] = {"every": checkpoint}
        seconds = statistics.median(simulate(folder, "replica_resize", settings, *words)[0] for _ in range(5))
        first = first or seconds
        line = f"349 days, polls {poll}, saves {snapshot} and {checkpoint}: {seconds:.2f} s, {seconds / first:.2f} x"
        report(f"{line} the first (target 1 s)", seconds < 1)


def time_a_million_events(folder):
    traces = {}
    for events in 100_000, 1_000_000:
        traces[events] = folder / f"{events}.csv"
        duration = f"{events * (12 + 0.5) * 3600 // 2 // 64:.0f}s"
        with traces[events].open("w") as file:
            options = ["--slices", "64", "--mtbf", "12h", "--repair", "30m", "--duration", duration]
            subprocess.run([*COMMAND, "generate-trace", *options], stdout=file, check=True)
    for name, parent, settings in [
        ("pause_resume", "pause_resume", {}),
        ("8 spares", "pause_resume", {"slices": {"max": 56}}),
        ("replica_resize", "replica_resize", {}),
    ]:
        small, large = (simulate(folder, parent, settings, "--trace", file, "--slices", 64) for file in traces.values())
        seconds, megabytes, attempts = large
        line = f"a million events, {name}, {attempts:,} attempts: {seconds:.0f} s, {megabytes:.0f} MB"
        growth = f"{seconds / small[0]:.1f} x the time of a tenth"
        report(f"{line}, {growth} (target 60 s, 500 MB)", seconds < 60 and megabytes < 500 and seconds < 12 * small[0])


with tempfile.TemporaryDirectory() as scratch:
    if INFINITEHBD.exists():
        time_infinitehbd(Path(scratch))
    else:
        print(f"skipped the InfiniteHBD trace: {INFINITEHBD} is absent")
    time_a_million_events(Path(scratch))
finish()
