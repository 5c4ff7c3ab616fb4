"""A 6-layer transformer in several processes: `transformer_job.py FOLDER ours|jax-jit|bare|orbax [SAVE_EVERY]`.

Each rank appends a line to FOLDER/steps for every finished step. `ours` and `jax-jit` run under `elastic-fsm run`, and
only `ours` uses `elastic_fsm.jit`. The others are plain JAX with the same model, and take torchrun's variables; `orbax`
restores and saves checkpoints.
"""

import functools
import itertools
import os
import sys
import time
import types
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from elastic_fsm.demo import model

FOLDER, MODE = Path(sys.argv[1]), sys.argv[2]
SAVE_EVERY = int(sys.argv[3]) if sys.argv[3:] else 20
train = model.train if MODE == "ours" else jax.jit(model.update, donate_argnums=0)
init_fn = functools.partial(model.init_fn, layers=6)
steps = (FOLDER / "steps").open("a", buffering=1)


def step_fn(state, ctx):
    state, loss = train(state, next(ctx.data))
    loss.block_until_ready()
    steps.write(f"{time.time()} {os.getpid()} {jax.process_index()} {ctx.step}\n")
    return state


def plain_jax():
    # torchrun's own store has MASTER_PORT, and a restart must not meet the last coordinator.
    port = int(os.environ["MASTER_PORT"]) + 1 + int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    jax.distributed.initialize(
        address := f"127.0.0.1:{port}",
        int(os.environ["WORLD_SIZE"]),
        int(os.environ["RANK"]),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    mesh = Mesh(np.array(jax.devices()).reshape(jax.process_count(), -1), ("slice", "device"))
    ctx, first, manager = types.SimpleNamespace(mesh=mesh), 0, None
    with jax.set_mesh(mesh):
        state, ctx.data = init_fn(ctx), model.Batches(ctx)
    if MODE == "orbax":
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(save_interval_steps=SAVE_EVERY, max_to_keep=2)
        manager = ocp.CheckpointManager(FOLDER / "checkpoints", options=options)
        if first := manager.latest_step() or 0:
            state = manager.restore(first, args=ocp.args.StandardRestore(jax.tree.map(lambda x: shape(x, mesh), state)))
            ctx.data.set_state(first)
    for ctx.step in itertools.count(first):
        with jax.set_mesh(mesh):
            state = step_fn(state, ctx)
        if manager and (ctx.step + 1) % SAVE_EVERY == 0:
            manager.save(ctx.step + 1, args=ocp.args.StandardSave(state))


def shape(array, mesh):
    sharding = array.sharding if array.ndim else NamedSharding(mesh, PartitionSpec())
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


if MODE in ("ours", "jax-jit"):
    from elastic_fsm import run_with_policy

    run_with_policy(step_fn, "pause_resume", init_fn=init_fn, data=model.Batches)
else:
    plain_jax()
