"""A data-parallel NNX transformer of 24 layers that are not scanned: `nnx_job.py FOLDER ours|jax-jit`.

Each rank appends a line to FOLDER/steps for every finished step, as in `transformer_job.py`.
"""

import functools
import os
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import elastic_fsm
from elastic_fsm.demo.model import CONTEXT, VOCABULARY, Batches

LAYERS, WIDTH, HEADS = 24, 32, 2
jit = elastic_fsm.jit if sys.argv[2] == "ours" else jax.jit
steps = (Path(sys.argv[1]) / "steps").open("a", buffering=1)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x, mask):
        x += self.attention(self.attention_norm(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


@jax.jit  # so that it is traced once, and not for each layer
def block(key):
    return Block(nnx.Rngs(key))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.tokens = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(CONTEXT, WIDTH, rngs=rngs)
        self.blocks = nnx.List([block(rngs()) for _ in range(LAYERS)])
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)

    def __call__(self, tokens):
        x, mask = self.tokens(tokens) + self.positions(jnp.arange(CONTEXT)), nnx.make_causal_mask(tokens)
        for block in self.blocks:
            x = block(x, mask)
        return self.tokens.attend(self.norm(x))


def build():
    model = Transformer(nnx.Rngs(0))
    return nnx.split((model, nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)))


# Every new worker runs this, so it builds the model only once, and with no weights.
graph, shapes = jax.eval_shape(build)


def init_fn(ctx):
    return shapes if ctx.restoring else jax.device_put(build()[1], NamedSharding(ctx.mesh, PartitionSpec()))


def loss_fn(model, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:]).mean()


@functools.partial(jit, donate_argnums=0)
def train(state, tokens):
    model, optimizer = nnx.merge(graph, state)
    loss, gradients = nnx.value_and_grad(loss_fn)(model, tokens)
    optimizer.update(model, gradients)
    return nnx.state((model, optimizer)), loss


def step_fn(state, ctx):
    state, loss = train(state, next(ctx.data))
    loss.block_until_ready()
    steps.write(f"{time.time()} {os.getpid()} {jax.process_index()} {ctx.step}\n")
    return state


elastic_fsm.run_with_policy(step_fn, "pause_resume", init_fn=init_fn, data=Batches)
