"""Memory, threads and file handles over 1,000 recoveries, with shrinking, growing and checkpoints."""

import ctypes
import gc
import statistics
import tempfile

import common
import jax
import numpy as np
import psutil
from jax.sharding import NamedSharding, PartitionSpec

from elastic_fsm import run_with_policy

RECOVERIES, STATE_MIB = 1000, 3
M_ARENA_MAX = -8  # from malloc.h

update = jax.jit(lambda values: values + 1, donate_argnums=0)
process, samples, attempt = psutil.Process(), [], 0


def init_fn(ctx):
    values = np.zeros(STATE_MIB * 2**18, np.float32)
    return jax.device_put(values, NamedSharding(ctx.mesh, PartitionSpec(("slice", "device"))))


def step_fn(state, ctx):
    global attempt
    attempt, state = ctx.attempt, update(state)
    if ctx.step == ctx.attempt <= RECOVERIES:
        if ctx.attempt % 10 == 5:
            gc.collect()
            samples.append((process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()))
        raise jax.errors.JaxRuntimeError("DATA_LOSS: injected")
    return state


if __name__ == "__main__":
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)  # freed memory in each thread's own arena would look like a leak
    policy = common.policy("replica_resize", snapshot={"every": "1 step"}, checkpoint={"every": "50 steps"})
    with tempfile.TemporaryDirectory() as run_dir:
        options = {"init_fn": init_fn, "num_steps": RECOVERIES + 2, "slices": 4, "run_dir": run_dir}
        result = run_with_policy(step_fn, policy, probe=lambda: range(4 - attempt % 2), **options)
    assert attempt > RECOVERIES
    assert np.all(result.state == result.step)
    # The first fifth is the warm-up; TensorStore may add a pool thread later. A leak in one recovery of 100 would show.
    for name, slack, values in zip(
        ("MiB", "threads", "handles"), (6 * STATE_MIB, 4, 1), zip(*samples, strict=True), strict=True
    ):
        early, late = statistics.median(values[20:40]), statistics.median(values[80:])
        common.report(f"{name}: {early:.0f} at recoveries 200-400, {late:.0f} at 800-1,000", late - early <= slack)
    common.finish()
