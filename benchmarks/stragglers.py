"""How soon a slow worker is named, whether the speed comes back, and whether noise alone evicts anyone.

It runs the tests' small network in 4 real workers under `unattended`. `stragglers.py MINUTES` shortens the noisy run.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import common
import psutil

JOB = Path(__file__).parents[1] / "tests/jobs/watched.py"
STEP_SECONDS, SLOW_FROM, STEPS = 0.05, 100, 500


def lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def run(meanwhile=lambda process, folder: None, **options):
    """Rank 0's steps, and the journal."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        words = [
            "run",
            "--policy",
            "unattended",
            "--slices",
            "4",
            "--devices-per-slice",
            "1",
            "--run-dir",
            folder / "run",
        ]
        command = [sys.executable, "-m", "elastic_fsm", *words, JOB, folder, json.dumps(options)]
        process = subprocess.Popen(
            command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        threading.Thread(target=meanwhile, args=(process, folder), daemon=True).start()
        assert process.wait() in (0, 143)
        return lines(folder / "steps.jsonl"), lines(folder / "run/journal.jsonl")


def throttle(process, folder):
    """Stops the worker of slice 2 for two thirds of the time, as a hot or overloaded host would be."""
    while len(lines(folder / "steps.jsonl")) < SLOW_FROM:
        time.sleep(0.05)
    worker = psutil.Process(int((folder / "pid-2").read_text()))
    try:
        while True:
            worker.send_signal(signal.SIGSTOP)
            time.sleep(0.012)
            worker.send_signal(signal.SIGCONT)
            time.sleep(0.006)
    except psutil.NoSuchProcess:
        pass


def step_seconds(steps, start, stop):
    times = {line["step"]: line["time"] for line in steps}
    return statistics.median(times[step + 1] - times[step] for step in range(start, stop))


def show_slow(name, steps, journal):
    found = [(line["step"], line["input"]["straggler"]["slice"]) for line in journal if line["input"].get("straggler")]
    if not found:
        common.report(f"{name}: nobody was named", False)
        return
    named_at, index = found[0]
    before = step_seconds(steps, 50, SLOW_FROM - 1)
    slow, after = (
        step_seconds(steps, SLOW_FROM + 3, named_at - 1) / before,
        step_seconds(steps, STEPS - 51, STEPS - 1) / before,
    )
    common.report(
        f"{name}: steps take {slow:.1f} x; slice {index} is named after {named_at - SLOW_FROM} steps (target 50); "
        f"the last steps take {after:.2f} x, on slices {steps[-1]['slices']}",
        index == 2 and named_at - SLOW_FROM <= 50 and after < 1.25,
    )


if __name__ == "__main__":
    slow = [2, SLOW_FROM, 2 * STEP_SECONDS]
    show_slow("a slow input pipeline", *run(steps=STEPS, pause=STEP_SECONDS, slow=slow, waits=True))
    show_slow("a throttled host", *run(throttle, steps=STEPS, computes=STEP_SECONDS / 5))
    minutes = float(sys.argv[1]) if sys.argv[1:] else 10

    def end_in_time(process, folder):
        time.sleep(60 * minutes)
        process.terminate()

    steps, journal = run(end_in_time, steps=None, pause=0.005, noise=0.03, hiccups=0.02)
    named = [slow["evidence"] for line in journal if (slow := line["input"].get("straggler"))]
    evicted = sum(line.get("row") == "evict-slice" for line in journal)
    common.report(
        f"a noisy job, {len(steps)} steps in {minutes:g} minutes: {named or 'none'} named, {evicted} evicted",
        not evicted,
    )
    common.finish()
