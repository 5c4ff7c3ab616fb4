"""A job like MaxText's, with its own loop and Orbax checkpoints, under pathwaysutils' interface.

It runs on a laptop. One of its three slices fails at step 25, and returns 20 steps later.
"""

import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from elastic_fsm.compat import manager  # was: from pathwaysutils.elastic import manager

jax.config.update("jax_num_cpu_devices", 6)
CHECKPOINT_DIR = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp()).resolve()
STEPS = 80
BATCH = 48
TRUTH = np.arange(12, dtype=np.float32)

healthy = {0, 1, 2}
elastic = manager.Manager(slices=3, probe=healthy.copy)  # on a cluster: manager.Manager()


def simulate_outage(step):
    if step == 25 and not (CHECKPOINT_DIR / "broken").exists():
        (CHECKPOINT_DIR / "broken").touch()
        healthy.discard(1)
        raise jax.errors.JaxRuntimeError("DATA_LOSS: slice 1 is gone")
    if step == 45:
        healthy.add(1)
        while elastic.inactive_slice_indices and not elastic.available_inactive_slices:
            time.sleep(0.01)  # these steps are so fast that the job would end before the slice is noticed


@jax.jit
def update(weights, inputs):
    gradient = jax.grad(lambda w: ((inputs @ (w - TRUTH)) ** 2).mean())(weights)
    return weights - 0.05 * gradient


@elastic.elastic_retry(max_retries=5, minimum_slice_count=1, poll_interval=0.05)
def train():
    mesh = Mesh(np.array(elastic.active_devices), ("data",))
    split = NamedSharding(mesh, PartitionSpec("data"))
    weights = jax.device_put(np.zeros(12, np.float32), split)
    batch = elastic.scale_by_active_slices(BATCH)
    with ocp.CheckpointManager(CHECKPOINT_DIR, options=ocp.CheckpointManagerOptions(max_to_keep=2)) as checkpoints:
        if start := checkpoints.latest_step() or 0:
            weights = checkpoints.restore(start, args=ocp.args.StandardRestore({"w": weights}))["w"]
        print(f"from step {start} on slices {sorted(elastic.active_slice_indices)}, with a batch of {batch}")
        for step in range(start, STEPS):
            simulate_outage(step)
            inputs = np.random.default_rng(step).normal(size=(batch, 12)).astype(np.float32)
            weights = jax.block_until_ready(update(weights, jax.device_put(inputs, split)))
            can_grow = bool(elastic.available_inactive_slices)
            if (step + 1) % 20 == 0 or can_grow:
                checkpoints.save(step + 1, args=ocp.args.StandardSave({"w": weights}))
            if can_grow:
                raise manager.ScaleUpSignalError
    return weights


print(f"done; the weights are within {abs(train() - TRUTH).max():.3f} of the truth")
