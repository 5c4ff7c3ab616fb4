"""A residual MLP with Adam on one device, with a state of about MIB: `large_job.py FOLDER ours|jax-jit|orbax MIB`.

It appends a line to FOLDER/steps for every finished step, as `transformer_job.py` does, and one to FOLDER/checksums for
the states before and after the step. `orbax` is plain JAX with checkpoints, and records in FOLDER/copies how long
`jax.device_get` of the state takes.
"""

import functools
import itertools
import math
import os
import sys
import time
import types
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

FOLDER, MODE, MIB = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
LAYERS, BYTES_A_WEIGHT, SAVE_EVERY = 16, 12, 40
WIDTH = 128 * round(math.sqrt(MIB * 2**20 / LAYERS / BYTES_A_WEIGHT) / 128)
BATCH = WIDTH // 8
OPTIMIZER = optax.adam(1e-5)
steps, checksums, copies = ((FOLDER / name).open("a", buffering=1) for name in ("steps", "checksums", "copies"))

if MODE == "orbax":
    import orbax.checkpoint as ocp
else:
    import elastic_fsm

jit = elastic_fsm.jit if MODE == "ours" else jax.jit


def init_fn(ctx=None):
    params = [jax.random.normal(jax.random.key(layer), (WIDTH, WIDTH)) / WIDTH for layer in range(LAYERS)]
    return {"params": params, "optimizer": OPTIMIZER.init(params)}


def loss_fn(params, inputs):
    x = inputs
    for weights in params:
        x += jnp.tanh(x @ weights)
    return jnp.mean((x - jnp.sin(inputs)) ** 2)


def sum_bits(state):
    """A sum of integers is the same in any order, so this needs no deterministic kernels."""
    return jnp.stack([jax.lax.bitcast_convert_type(leaf, jnp.uint32).sum() for leaf in jax.tree.leaves(state)])


@functools.partial(jit, donate_argnums=0)
def train(state, step):
    gradients = jax.grad(loss_fn)(state["params"], jax.random.normal(jax.random.key(step), (BATCH, WIDTH)))
    updates, optimizer = OPTIMIZER.update(gradients, state["optimizer"])
    updated = {"params": optax.apply_updates(state["params"], updates), "optimizer": optimizer}
    # Without the barrier, XLA may compute the update a second time for the sum, and round it differently.
    updated = jax.lax.optimization_barrier(updated)
    return updated, (sum_bits(state), sum_bits(updated))


def step_fn(state, ctx):
    state, sums = jax.block_until_ready(train(state, ctx.step))
    before, after = (zlib.crc32(np.asarray(each).tobytes()) for each in sums)
    checksums.write(f"{os.getpid()} {ctx.step} {before} {after}\n")
    steps.write(f"{time.time()} {os.getpid()} 0 {ctx.step}\n")
    return state


def time_a_copy(state):
    started = time.perf_counter()
    on_host = jax.device_get(state)
    if jax.default_backend() == "cpu":  # there it has only made views
        jax.tree.map(np.copy, on_host)
    copies.write(f"{time.perf_counter() - started}\n")


def plain_jax():
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    manager = ocp.CheckpointManager(FOLDER / "checkpoints", options=options)
    if first := manager.latest_step() or 0:
        device = jax.sharding.SingleDeviceSharding(jax.devices()[0])
        shapes = jax.tree.map(lambda leaf: leaf.update(sharding=device), jax.eval_shape(init_fn))
        state = manager.restore(first, args=ocp.args.StandardRestore(shapes))
    else:
        state = jax.device_put(init_fn(), jax.devices()[0])  # as a restored one is, so that both use one program
    ctx = types.SimpleNamespace()
    for ctx.step in itertools.count(first):
        state = step_fn(state, ctx)
        if (ctx.step + 1) % SAVE_EVERY == SAVE_EVERY // 2:  # not at a save, which would reuse the copy
            time_a_copy(state)
        if (ctx.step + 1) % SAVE_EVERY == 0:
            manager.save(ctx.step + 1, args=ocp.args.StandardSave(state))


if MODE == "orbax":
    plain_jax()
else:
    elastic_fsm.run_with_policy(step_fn, "pause_resume", init_fn=init_fn)
