"""A Flax, optax and Grain job with evaluation and logging. docs/tutorial.md breaks it, reads its report and tunes it.

The same file runs in one process, under `elastic-fsm run`, on Ray, and as an exported Slurm job or JobSet.
"""

import argparse
import functools
import os

import grain
import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from elastic_fsm import Listener, run_with_policy

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=3000)
parser.add_argument("--eval-every", type=int, default=200)
options = parser.parse_args()

FEATURES = 32
CLASSES = 8
BATCH = 96
BY_ROW = PartitionSpec(("slice", "device"))

random = np.random.default_rng(0)
inputs = random.normal(size=(20_000, FEATURES)).astype(np.float32)
labels = (np.tanh(inputs @ random.normal(size=(FEATURES, 16)) / 4) @ random.normal(size=(16, CLASSES))).argmax(1)
held_out = {"x": inputs[:960], "y": labels[:960]}
samples = (
    grain.MapDataset.range(960, len(inputs)).shuffle(seed=0).repeat().map(lambda i: {"x": inputs[i], "y": labels[i]})
)


def build_model():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(FEATURES, 256, rngs=rngs), nnx.gelu, nnx.Linear(256, CLASSES, rngs=rngs))


graph = nnx.graphdef(nnx.eval_shape(build_model))
optimizer = optax.adamw(1e-3)


def init_fn(ctx):
    """Returns everything that must survive a failure. Every process builds the same values, replicated on the mesh."""

    @functools.partial(jax.jit, out_shardings=NamedSharding(ctx.mesh, PartitionSpec()))
    def fresh():
        params = nnx.state(build_model())
        return {"params": params, "optimizer": optimizer.init(params)}

    return fresh()


def data(ctx):
    """Returns an iterator whose position counts samples, not batches, so a resize repeats or skips none."""
    this_process = grain.sharding.ShardOptions(jax.process_index(), jax.process_count())
    no_prefetch = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return grain.experimental.ElasticIterator(samples, ctx.scale(BATCH), this_process, read_options=no_prefetch)


def loss_fn(params, batch):
    logits = nnx.merge(graph, params)(batch["x"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


@functools.partial(jax.jit, donate_argnums=0)
def train(state, batch):
    loss, gradients = jax.value_and_grad(loss_fn)(state["params"], batch)
    updates, moments = optimizer.update(gradients, state["optimizer"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "optimizer": moments}, loss


@jax.jit
def evaluate(params, batch):
    return (nnx.merge(graph, params)(batch["x"]).argmax(1) == batch["y"]).mean()


def step_fn(state, ctx):
    rows = NamedSharding(ctx.mesh, BY_ROW)
    state, loss = train(state, jax.make_array_from_process_local_data(rows, next(ctx.data)))
    if (ctx.step + 1) % options.eval_every == 0:
        ctx.allow("30m")  # an evaluation may outlast timeouts.step
        ctx.log(loss=loss, accuracy=evaluate(state["params"], held_out))
    return state


class Printer(Listener):
    """Prints progress. Every process has its own listener, so only process 0 prints."""

    def on_log(self, step, attempt, values):
        if jax.process_index() == 0:
            print(f"step {step + 1}: loss {values['loss']:.4f}, accuracy {values['accuracy']:.1%}")

    def on_rollback(self, step):
        if jax.process_index() == 0:
            print(f"back to step {step}")


result = run_with_policy(
    step_fn,
    "replica_resize",
    init_fn=init_fn,
    data=data,
    num_steps=options.steps,
    run_dir="runs/classifier",
    on_attempt=lambda ctx: print(f"process {os.getpid()} starts at step {ctx.step}, with slices {ctx.slices}"),
    listeners=[Printer()],
)
