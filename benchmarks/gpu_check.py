"""Checks recovery on one GPU, or on CPU if there is none, and prints a table of figures. It is `make gpu-check`.

NCCL cannot have two ranks on one GPU, so each job is one slice with one worker, and the faults that need several slices
run on CPU devices. A failure of correctness exits 1; the figures have no targets. On a GPU it needs about 12 GiB in
$TMPDIR. This process never imports JAX, which would take the GPU's memory from the workers.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import jobs
import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from elastic_fsm.cluster.gpus import count_gpus
from elastic_fsm.demo import constants

DEMO, LARGE_JOB = Path(__file__).with_name("one_slice_demo.py"), Path(__file__).with_name("large_job.py")
DEMO_SETTINGS = {"snapshot": {"every": "5 steps"}}
GPU_MIB, CPU_MIB, MIB = 4096, 48, 2**20
DESCRIBE_DEVICE = """
import json, jax
device = jax.devices()[0]
memory = (device.memory_stats() or {}).get("bytes_limit")
print(json.dumps({"platform": device.platform, "kind": device.device_kind, "memory": memory, "jax": jax.__version__}))
"""
HOW_TO_INSTALL = """\
nvidia-smi shows a GPU, but JAX does not see it. Install JAX's CUDA build, and run this again:

    {python} -m pip install 'jax[cuda13]'    # or 'jax[cuda12]', for a driver older than 580

To check on CPU instead, set JAX_PLATFORMS=cpu."""


def find_device():
    """Returns a description of the device, and the variables under which JAX must use it or fail."""
    has_gpu = count_gpus(os.environ) > 0
    variables = {"JAX_PLATFORMS": "cuda,cpu" if has_gpu else "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    if has_gpu:
        variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    words = [sys.executable, "-c", DESCRIBE_DEVICE]
    result = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True)
    device = None if result.returncode else json.loads(result.stdout.splitlines()[-1])
    if has_gpu and not (device and device["platform"] == "gpu"):
        sys.exit(f"{result.stderr[-1500:]}\n{HOW_TO_INSTALL.format(python=sys.executable)}")
    if not device:
        sys.exit(result.stderr)
    return device, variables


def state_mib(device):
    """The device also holds the gradients, and the host two snapshots and Orbax's copies."""
    if device["platform"] == "cpu":
        return CPU_MIB
    return min(GPU_MIB, (device["memory"] or sys.maxsize) // 3 // MIB, psutil.virtual_memory().available // 5 // MIB)


def rows_taken(job):
    return [line["row"] for line in job.journal() if "row" in line]


def step_seconds(job):
    """The time from the step before to each step, by its number. A worker's first step is left out."""
    pairs = itertools.pairwise(job.steps())
    return {step.number: step.time - before.time for before, step in pairs if step.pid == before.pid}


def check_restored_bits(job):
    """Every step must begin with the state that the step before it returned, in this worker or in a killed one."""
    returned, workers = {}, set()
    for line in (job.folder / "checksums").read_text().splitlines():
        pid, step, before, after = map(int, line.split())
        assert step == 0 or before == returned[step - 1], f"step {step} did not begin with the state that was saved"
        returned[step] = after
        workers.add(pid)
    assert len(workers) > 1, "no state was restored"


class Checks:
    """Each check yields rows for the table, of a name, a result and a baseline. It raises if anything is incorrect."""

    def __init__(self, scratch, variables, mib, is_quick):
        self._scratch, self._mib, self._is_quick = scratch, mib, is_quick
        self._variables = variables | jobs.compile_cache(scratch)

    def signals(self):
        # Without this flag, XLA on a GPU does not repeat its bits.
        flags = {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=true".strip()}
        settings = DEMO_SETTINGS | {"timeouts": {"step": "5s"}}
        unbroken, broken = (self._demo(faults, constants.STEPS, settings, flags) for faults in ("none", "signals"))
        rows = rows_taken(broken)
        assert rows.count("retry") >= 2, f"the kill and the hang should each cost a retry: {rows}"
        assert "heed-notice" in rows, f"SIGTERM was not taken as a notice: {rows}"
        digests = {(job.folder / "digest").read_bytes() for job in (unbroken, broken)}
        assert len(digests) == 1, "the run with faults is not bit-identical to the unbroken one"
        yield "SIGKILL, SIGSTOP and SIGTERM", "bit-identical", "an unbroken run"

    def numerics(self):
        """Without deterministic kernels, since a verdict must not need them."""
        job = self._demo("bad-numbers", constants.STEPS, DEMO_SETTINGS | {"extends": "unattended"}, {})
        rows = rows_taken(job)
        assert {"replay", "skip-data"} <= set(rows), f"the run should have replayed, and then skipped data: {rows}"
        files = (job.folder / f"step-{step}.json" for step in range(constants.STEPS))
        losses = [json.loads(file.read_text())["loss"] for file in files]
        assert losses[-1] < losses[0] and all(loss <= losses[0] for loss in losses), f"a bad step was kept: {losses}"
        yield "A passing NaN and a bad batch", "replayed, skipped", ""

    def several_slices(self):
        name = "A corrupt and a slow slice, on CPU devices"
        if self._is_quick:
            yield name, "not run with --quick", ""
            return
        with jobs.Job(self._scratch / "slices") as job:
            job.start([*jobs.ELASTIC_FSM, "demo", "--policy", "unattended", "--run-dir", job.folder / "run"])
            job.wait_for_success()
        rows = rows_taken(job)
        assert {"quarantine-slice", "evict-slice"} <= set(rows), f"both slices should have been left out: {rows}"
        yield name, "quarantined, evicted", ""

    def large_state(self):
        kills, snapshots = (1, 2) if self._is_quick else (3, 8)
        with jobs.Job(self._scratch / "orbax", ranks=1) as plain:
            restart_if_killed = ["sh", "-c", 'while "$@"; [ $? = 137 ]; do :; done', "sh"]
            plain.start(
                [*restart_if_killed, sys.executable, LARGE_JOB, plain.folder, "orbax", self._mib], self._variables
            )
            restarts = [plain.recover(rank=0) for _ in range(kills)]
        for mode, label in jobs.MODES.items():
            options = {"settings": jobs.EVERY_SECOND, "ranks": 1, "environment": self._variables}
            with jobs.Supervised(self._scratch / mode, LARGE_JOB, mode, self._mib, **options) as job:
                if mode == "ours":
                    job.wait(lambda job=job: len(job.commits()) > snapshots)
                    yield from self._healthy_figures(job, plain)
                recoveries = job.recoveries(kills)
            check_restored_bits(job)
            yield f"SIGKILL to a step, {label}", jobs.describe(recoveries), f"{jobs.describe(restarts)}, from Orbax"
            yield f"SIGKILL to a commit, {label}", jobs.describe(recoveries, "committed"), ""
        yield "The restored state", "bit-identical", "the saved state"

    def _healthy_figures(self, job, plain):
        seconds = step_seconds(job)
        ours, theirs = statistics.median(seconds.values()), statistics.median(step_seconds(plain).values())
        yield "A step", f"{ours * 1e3:.2f} ms", f"{theirs * 1e3:.2f} ms, plain JAX"
        saved = [line["input"]["step"] for line in job.commits()]
        stall = statistics.median(seconds[step] for step in saved if step in seconds) - ours
        copy = statistics.median(map(float, (plain.folder / "copies").read_text().split()))
        yield "A snapshot's stall", f"{stall * 1e3:.0f} ms", f"{copy * 1e3:.0f} ms, device_get"

    def _demo(self, faults, steps, settings, variables):
        options = {"settings": settings, "ranks": 1, "environment": self._variables | variables}
        with jobs.Supervised(self._scratch / faults, DEMO, steps, faults, **options) as job:
            job.wait_for_success()
        return job


def run_checks(checks, table):
    """Runs them all, even after a failure, since time on a GPU is scarce. Returns whether all have passed."""
    has_passed = True
    for check in (checks.signals, checks.numerics, checks.several_slices, checks.large_state):
        name, started = check.__name__.replace("_", " "), time.monotonic()
        print(f"Checking {name}...", end=" ", flush=True)
        try:
            for row in check():
                table.add_row(*row)
        except Exception:
            traceback.print_exc()
            table.add_row(name.capitalize(), "FAILED", "")
            has_passed = False
        print(f"{time.monotonic() - started:.0f} s", flush=True)
    return has_passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one kill for each figure, and no job of several slices")
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="a new directory in which to keep the logs and journals"
    )
    options = parser.parse_args()
    device, variables = find_device()
    mib = state_mib(device)
    where = f"GPU ({device['kind']})" if device["platform"] == "gpu" else "CPU (no GPU is visible)"
    print(heading := f"Device: {where}. JAX {device['jax']}. The large state has about {mib} MiB.", flush=True)
    table = Table("", "Result", "Baseline", box=box.MARKDOWN)
    with tempfile.TemporaryDirectory() as name:
        if options.keep:
            options.keep.mkdir(parents=True)
        has_passed = run_checks(Checks((options.keep or Path(name)).absolute(), variables, mib, options.quick), table)
    print(f"\n{heading}")
    Console(width=160, markup=False, highlight=False).print(table)
    print("Every check has passed." if has_passed else "A check has FAILED. To keep its logs, pass --keep DIR.")
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
