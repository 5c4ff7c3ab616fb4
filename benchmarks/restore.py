"""A 1 GiB state in one process: a recovery from memory, beside Orbax's restore from the page cache."""

import statistics
import tempfile
import time
from pathlib import Path

import common
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import NamedSharding, PartitionSpec

from elastic_fsm import run_with_policy

GIB, LEAVES, ROUNDS = 2**30, 16, 9


def init_fn(ctx):
    sharding = NamedSharding(ctx.mesh, PartitionSpec(("slice", "device")))
    values = np.random.default_rng(0).random((4096, GIB // LEAVES // 4 // 4096), np.float32)
    return [jnp.copy(jax.device_put(values, sharding)) for _ in range(LEAVES)]


def restores(folder):
    """Ours is the whole recovery: from the error to the next step's call."""
    seconds, failed = {"memory": [], "orbax": []}, 0.0
    checkpointer = ocp.StandardCheckpointer()

    def step_fn(state, ctx):
        nonlocal failed
        if ctx.attempt == 1:
            checkpointer.save(folder, state)
            checkpointer.wait_until_finished()
        else:
            seconds["memory"].append(time.perf_counter() - failed)
            seconds["orbax"].append(common.timed(lambda: jax.block_until_ready(checkpointer.restore(folder, state))))
        if ctx.attempt <= ROUNDS:
            failed = time.perf_counter()
            raise jax.errors.JaxRuntimeError("DATA_LOSS: injected")
        return state

    policy = common.policy(retries={"max": ROUNDS, "backoff": {"initial": "1ms", "max": "1ms"}})
    run_with_policy(step_fn, policy, init_fn=init_fn, num_steps=1)
    times = common.ratio(seconds, "orbax", "memory")
    ours, orbax = (statistics.median(seconds[name]) * 1e3 for name in ("memory", "orbax"))
    common.report(f"restore: {ours:.0f} ms, {times:.1f} x faster than Orbax's {orbax:.0f} ms (target 5)", times >= 5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        restores(Path(scratch) / "checkpoint")
    common.finish()
