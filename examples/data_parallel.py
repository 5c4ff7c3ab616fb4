"""A job for several processes. Each worker prints its process id: kill one, and watch the job recover.

elastic-fsm run --policy pause_resume --slices 3 --devices-per-slice 2 --run-dir runs/b examples/data_parallel.py
"""

import functools
import os

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from elastic_fsm import Listener, run_with_policy

BATCH = 1200  # divides over any number of devices up to 6
BY_ROW = PartitionSpec(("slice", "device"))


def init_fn(ctx):
    return jax.jit(lambda: jnp.zeros(3), out_shardings=NamedSharding(ctx.mesh, PartitionSpec()))()


@functools.partial(jax.jit, donate_argnums=0)
def train(weights, step):
    x = jax.lax.with_sharding_constraint(jax.random.normal(jax.random.key(step), (BATCH, 3)), BY_ROW)
    loss, gradients = jax.value_and_grad(lambda w: jnp.mean((x @ w - x @ jnp.array([1, 2, 3])) ** 2))(weights)
    return weights - 1e-3 * gradients, loss


def step_fn(weights, ctx):
    weights, loss = train(weights, ctx.step)
    if ctx.step % 200 == 0:
        ctx.log(loss=loss)
    return weights


class Printer(Listener):
    def on_log(self, step, attempt, values):
        print(f"process {os.getpid()}, step {step}: loss {values['loss']:.4f}")


result = run_with_policy(step_fn, "pause_resume", init_fn=init_fn, num_steps=3000, listeners=[Printer()])
print(f"step {result.step}: weights {result.state.round(1)}")
