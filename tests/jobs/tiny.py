"""The job of `chaos_hosts.py`, as cheap to start as a job can be: `tiny.py FOLDER [JSON options]`.

A file `nan-SLICE` in FOLDER turns that slice's next batch to NaN, once. Workers that start while there is a file
`finish` end the run after one step.
"""

import contextlib
import hashlib
import json
import os
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import elastic_fsm

FOLDER, OPTIONS = Path(sys.argv[1]), json.loads(sys.argv[2])
IS_TOLD_TO_FINISH = (FOLDER / "finish").exists()
ROWS = 12
EVERYWHERE = PartitionSpec(("slice", "device"))


class Batches:
    def __init__(self, ctx):
        self.served = 0

    def __next__(self):
        self.served += 1
        return np.random.default_rng(self.served).normal(size=(ROWS, ROWS)).astype(np.float32)

    def get_state(self):
        return self.served

    def set_state(self, served):
        self.served = served


def place(values, ctx):
    return jax.make_array_from_callback(values.shape, NamedSharding(ctx.mesh, EVERYWHERE), values.__getitem__)


def init_fn(ctx):
    kinds = {"weights": np.float32, "history": np.uint32}
    return {name: place(np.zeros((ROWS, ROWS), kind), ctx) for name, kind in kinds.items()}


def update(state, x):
    loss, gradients = jax.value_and_grad(lambda weights: jnp.mean((x @ weights - jnp.sin(x)) ** 2))(state["weights"])
    weights = state["weights"] - gradients / 10
    # Training converges, and so forgets an early error. This hash of every step's weights does not.
    history = state["history"] * 31 + jax.lax.bitcast_convert_type(weights, np.uint32)
    return jax.lax.with_sharding_constraint({"weights": weights, "history": history}, EVERYWHERE), loss


train = elastic_fsm.jit(update, donate_argnums=0)


def step_fn(state, ctx):
    x = next(ctx.data)
    with contextlib.suppress(FileNotFoundError):
        (FOLDER / f"nan-{os.environ['ELASTIC_FSM_SLICE']}").unlink()
        x[:] = np.nan
    state, loss = train(state, place(x, ctx))
    ctx.log(loss=loss)
    time.sleep(OPTIONS.get("pause", 0))
    if IS_TOLD_TO_FINISH:
        ctx.finish()
    return state


result = elastic_fsm.run_with_policy(step_fn, "pause_resume", init_fn=init_fn, data=Batches, num_steps=OPTIONS["steps"])
shards = [np.asarray(shard.data) for leaf in jax.tree.leaves(result.state) for shard in leaf.addressable_shards]
assert all(np.isfinite(shard).all() for shard in shards)
digest = hashlib.sha256(b"".join(shard.tobytes() for shard in shards)).hexdigest()
(FOLDER / f"result-{jax.process_index()}.json").write_text(json.dumps({"step": result.step, "digest": digest}))
