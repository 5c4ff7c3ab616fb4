"""Checks the simulator's accuracy: measures the costs from one supervised run, and predicts others from them."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import finish, report

COMMAND = [sys.executable, "-m", "elastic_fsm"]
RUN_SECONDS = 100
HEAL_SECONDS = 4
JOB = """
import os, pathlib, sys, time
import jax, jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from elastic_fsm import run_with_policy

pathlib.Path(sys.argv[1], os.environ["ELASTIC_FSM_SLICE"]).write_text(str(os.getpid()))
update = jax.jit(lambda weights: jnp.tanh(weights - weights.mean()), donate_argnums=0)

def init_fn(ctx):
    return jnp.ones((6000, 1000), device=NamedSharding(ctx.mesh, PartitionSpec(("slice", "device"))))

def step_fn(weights, ctx):
    time.sleep(0.1)  # stands for an accelerator's work, which leaves the host's cores free
    return update(weights)

run_with_policy(step_fn, "pause_resume", init_fn=init_fn)
"""
# Each fault is a time, a slice and a signal.
MEASURED = "pause_resume", [(25, 0, "KILL"), (45, 1, "TERM"), (62, 2, "KILL"), (85, 1, "KILL")]
PREDICTED = [
    (
        "pause_resume",
        [(16, 2, "KILL"), (29, 2, "KILL"), (41, 0, "TERM"), (55, 1, "KILL"), (70, 0, "KILL"), (88, 1, "TERM")],
    ),
    ("replica_resize", [(22, 1, "KILL"), (50, 0, "KILL"), (77, 2, "KILL")]),
]


def command_json(*words):
    return json.loads(subprocess.check_output([*COMMAND, *map(str, words), "--json"], stderr=subprocess.DEVNULL))


def run(folder, parent, faults):
    """Runs a real job for `RUN_SECONDS`, sends it these faults, and returns its report."""
    folder.mkdir()
    settings = {
        "snapshot": {"every": "5s"},
        "checkpoint": {"every": "20s"},
        "healing": {"resume_delay": f"{HEAL_SECONDS}s"},
    }
    settings["healing"]["relapse_window"] = "1ms"
    (folder / "policy.yaml").write_text(json.dumps({"version": 1, "extends": parent} | settings))
    (folder / "job.py").write_text(JOB)
    words = ["run", "--policy", "policy.yaml", "--slices", "3", "--devices-per-slice", "1", "--run-dir", "run"]
    quiet = {
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
        "cwd": folder,
        "env": os.environ | {"JAX_PLATFORMS": "cpu"},
    }
    with subprocess.Popen([*COMMAND, *words, "job.py", folder], **quiet) as supervisor:
        journal = folder / "run/journal.jsonl"
        while not (journal.exists() and "\n" in journal.read_text()):
            time.sleep(0.01)
        start = json.loads(journal.read_text().split("\n")[0])["time"]
        try:
            for at, index, name in faults:
                time.sleep(start + at - time.time())
                os.kill(int((folder / str(index)).read_text()), signal.Signals[f"SIG{name}"])
            time.sleep(start + RUN_SECONDS - time.time())
            return command_json("report", folder / "run")
        finally:
            supervisor.terminate()


def planned_trace(faults):
    """A trace of the planned faults. It uses nothing from the real run that it will be compared with."""
    rows = []
    for at, index, name in faults:
        gone = at + (name == "TERM")  # a slice under notice is replaced once its job has saved
        rows += [f"{at},{index},notice"] * (name == "TERM") + [
            f"{gone},{index},down",
            f"{gone + HEAL_SECONDS},{index},up",
        ]
    return "\n".join(["time,slice,event", *rows])


with tempfile.TemporaryDirectory() as scratch:
    first = Path(scratch, "first")
    print(f"     the measured run has goodput {run(first, *MEASURED)['goodput']:.1%}")
    for parent, faults in PREDICTED:
        folder = Path(scratch, parent)
        real = run(folder, parent, faults)
        (folder / "plan.csv").write_text(planned_trace(faults))
        words = ["--trace", folder / "plan.csv", "--slices", 3, "--duration", f"{real['duration']:.3f}s"]
        (predicted,) = command_json("simulate", folder / "policy.yaml", *words, "--costs-from", first / "run")
        for part, share in real["breakdown"].items():
            print(f"     {part:12} real {share:6.1%}, predicted {predicted['breakdown'][part]:6.1%}")
        error = 100 * abs(predicted["goodput"] - real["goodput"])
        report(f"{parent}, {len(faults)} faults: {error:.1f} points off (target 3)", error < 3)
finish()
