"""A linear model with sharded weights, whose step takes almost no time to trace: `linear_job.py FOLDER`.

Each rank appends a line to FOLDER/steps for every finished step, as in `transformer_job.py`.
"""

import functools
import os
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import elastic_fsm

SHAPE = 1536, 512  # 3 MiB, the size of the transformer's state
jit = getattr(elastic_fsm, "jit", jax.jit)  # `slurm_recovery.py` also runs this under the first release
steps = (Path(sys.argv[1]) / "steps").open("a", buffering=1)


def init_fn(ctx):
    by_row = NamedSharding(ctx.mesh, PartitionSpec(("slice", "device")))
    return jax.make_array_from_callback(SHAPE, by_row, np.ones(SHAPE, np.float32).__getitem__)


@functools.partial(jit, donate_argnums=0)
def train(weights, step):
    inputs = jnp.sin(step + jnp.arange(SHAPE[0]))
    return weights - 1e-4 * jax.grad(lambda weights: jnp.mean((inputs @ weights) ** 2))(weights)


def step_fn(weights, ctx):
    weights = train(weights, ctx.step).block_until_ready()
    steps.write(f"{time.time()} {os.getpid()} {jax.process_index()} {ctx.step}\n")
    time.sleep(0.05)  # so that saves come as often as the transformer's
    return weights


elastic_fsm.run_with_policy(step_fn, "pause_resume", init_fn=init_fn)
