"""What `numerics.watch` costs a healthy 10 ms step, beside the same step under a policy that watches nothing."""

import functools
import statistics
import time

import common
import jax
import jax.numpy as jnp
import numpy as np

from elastic_fsm import run_with_policy

STEP_SECONDS, WARM_UP, STEPS, ROUNDS = 0.01, 20, 40, 90
UNWATCHED = common.policy("replica_resize")
WATCHED = common.policy("replica_resize", numerics={"watch": ["loss"]})


def chain(length):
    """Matrix products, and a loss."""

    def update(x):
        x = jax.lax.fori_loop(0, length, lambda _, x: jnp.tanh(x @ np.eye(128, dtype=np.float32)), x - x.mean())
        return x, 1 + x.var()

    return jax.jit(update, donate_argnums=0)


def seconds_a_step(policy, update):
    marks = []

    def step_fn(state, ctx):
        if ctx.step in (WARM_UP, WARM_UP + STEPS):
            jax.block_until_ready(state)
            marks.append(time.perf_counter())
        state, loss = update(state)
        ctx.log(loss=loss)
        return state

    def one_device(grid):
        return jax.sharding.Mesh(grid[:1, :1], ("slice", "device"))

    init_fn = lambda ctx: jnp.ones((128, 128))  # noqa: E731
    run_with_policy(step_fn, policy, init_fn=init_fn, num_steps=WARM_UP + STEPS + 1, mesh=one_device)
    return (marks[1] - marks[0]) / STEPS


if __name__ == "__main__":
    length = 64
    for _ in range(3):
        length = max(1, round(length * STEP_SECONDS / seconds_a_step(UNWATCHED, chain(length))))
    update, policies = chain(length), {"unwatched": UNWATCHED, "control": UNWATCHED, "watched": WATCHED}
    timers = {name: functools.partial(seconds_a_step, policy, update) for name, policy in policies.items()}
    seconds = common.interleave(timers, ROUNDS)
    watched, control = (common.ratio(seconds, name, "unwatched") for name in ("watched", "control"))
    step = statistics.median(seconds["unwatched"]) * 1e3
    common.report(
        f"a {step:.1f} ms step: {watched:.3f} x unwatched; control {control:.3f} (target 1.01)", watched <= 1.01
    )
    common.finish()
