"""Fits a line under a policy. Stop it with Ctrl-C or SIGTERM, and run it again: it continues where it stopped."""

import functools
import logging

import jax
import jax.numpy as jnp
import optax

from elastic_fsm import run_with_policy

optimizer = optax.sgd(1e-3)


def init_fn(ctx):
    weights = jnp.zeros(3)
    return {"weights": weights, "optimizer": optimizer.init(weights), "key": jax.random.key(0)}


@functools.partial(jax.jit, donate_argnums=0)
def train(state):
    key, batch_key = jax.random.split(state["key"])
    x = jax.random.normal(batch_key, (256, 3))
    gradients = jax.grad(lambda weights: jnp.mean((x @ weights - x @ jnp.array([1, 2, 3])) ** 2))(state["weights"])
    updates, optimizer_state = optimizer.update(gradients, state["optimizer"])
    return {"weights": optax.apply_updates(state["weights"], updates), "optimizer": optimizer_state, "key": key}


def step_fn(state, ctx):
    return train(state)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("elastic_fsm").setLevel(logging.INFO)
    result = run_with_policy(
        step_fn, "policies/pause_resume.yaml", init_fn=init_fn, num_steps=100_000, run_dir="runs/quickstart"
    )
    print(f"step {result.step}: weights {result.state['weights'].round(2)}")
