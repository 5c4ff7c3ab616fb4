"""A 1 GiB state: repeated snapshots beside a memcpy, and a restore from memory beside Orbax's from disk."""

import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import common
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import NamedSharding, PartitionSpec

from elastic_fsm import run_with_policy

GIB, LEAVES, ROUNDS, WARM_UP = 2**30, 16, 9, 3
EVERY_STEP = common.policy(snapshot={"every": "1 step"})


def init_fn(ctx):
    sharding = NamedSharding(ctx.mesh, PartitionSpec(("slice", "device")))
    values = np.random.default_rng(0).random((4096, GIB // LEAVES // 4 // 4096), np.float32)
    return [jnp.copy(jax.device_put(values, sharding)) for _ in range(LEAVES)]


update = jax.jit(lambda state: [leaf + 1 for leaf in state], donate_argnums=0)


def snapshots():
    """A snapshot is all that happens between one step's return and the next one's call."""
    source, target = np.ones(GIB, np.uint8), np.ones(GIB, np.uint8)
    seconds, returned = {"snapshot": [], "memcpy": []}, 0.0

    def step_fn(state, ctx):
        nonlocal returned
        if ctx.step == WARM_UP:
            seconds["peak"] = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        elif ctx.step > WARM_UP:
            seconds["snapshot"].append(time.perf_counter() - returned)
            seconds["memcpy"].append(common.timed(lambda: np.copyto(target, source)))
        state = jax.block_until_ready(update(state))
        returned = time.perf_counter()
        return state

    def init_and_trace(ctx):
        state = jax.block_until_ready(init_fn(ctx))
        tracemalloc.start()  # sees NumPy's buffers, and not the devices'
        return state

    run_with_policy(step_fn, EVERY_STEP, init_fn=init_and_trace, num_steps=WARM_UP + ROUNDS + 1)
    times, copies = common.ratio(seconds, "snapshot", "memcpy"), seconds["peak"] / GIB
    ours, memcpy = (statistics.median(seconds[name]) * 1e3 for name in ("snapshot", "memcpy"))
    common.report(f"snapshot: {ours:.0f} ms, {times:.2f} x a memcpy of {memcpy:.0f} ms (target 1.5)", times <= 1.5)
    common.report(f"host copies at the peak: {copies:.2f} (target 2)", copies < 2.01)


def restores(folder):
    """Ours is the whole recovery: from the error to the next step's call."""
    seconds, failed = {"memory": [], "orbax": []}, 0.0
    checkpointer = ocp.StandardCheckpointer()

    def step_fn(state, ctx):
        nonlocal failed
        if ctx.step == 0:
            checkpointer.save(folder, state)
            checkpointer.wait_until_finished()
        elif ctx.step == ctx.attempt:
            if ctx.attempt <= ROUNDS:
                failed = time.perf_counter()
                raise jax.errors.JaxRuntimeError("DATA_LOSS: injected")
        else:
            seconds["memory"].append(time.perf_counter() - failed)
            seconds["orbax"].append(common.timed(lambda: jax.block_until_ready(checkpointer.restore(folder, state))))
        return state

    run_with_policy(step_fn, EVERY_STEP, init_fn=init_fn, num_steps=ROUNDS + 2)
    times = common.ratio(seconds, "orbax", "memory")
    ours, orbax = (statistics.median(seconds[name]) * 1e3 for name in ("memory", "orbax"))
    common.report(f"restore: {ours:.0f} ms, {times:.1f} x faster than Orbax's {orbax:.0f} ms (target 5)", times >= 5)


if __name__ == "__main__":
    snapshots()
    with tempfile.TemporaryDirectory() as scratch:
        restores(Path(scratch) / "checkpoint")
    common.finish()
