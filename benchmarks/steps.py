"""What a healthy step pays for running under a policy, watchdog on, beside a bare loop."""

import functools
import gc
import statistics
import time
import types
from unittest import mock

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from elastic_fsm import run_with_policy
from elastic_fsm.training import inflight

POLICY = common.policy()
WARM_UP = 200


def one_device(grid):
    return Mesh(grid[:1, :1], ("slice", "device"))


def every_device(grid):
    return Mesh(grid, ("slice", "device"))


def seconds_a_step(loop, update, init, mesh, steps):
    """Both loops run the same function, which reads the clock after the warm-up and after the last step."""
    marks, edges = [], {WARM_UP, WARM_UP + steps}

    def step_fn(state, ctx):
        if ctx.step in edges:
            jax.block_until_ready(state)
            marks.append(time.perf_counter())
        return update(state)

    loop(step_fn, init, mesh, WARM_UP + steps + 1)
    return (marks[1] - marks[0]) / steps


class BareContext:
    def __init__(self, mesh):
        self.mesh, self.step = mesh, 0


def bare(step_fn, init, mesh, steps):
    ctx = BareContext(mesh(np.array([jax.devices()])))
    with jax.set_mesh(ctx.mesh):
        bare_steps(step_fn, init(ctx), ctx, steps)


def bare_steps(step_fn, state, ctx, steps):
    # Past 32 computations in flight, CPU collectives deadlock: even a bare loop has to wait now and then.
    window = 24 if ctx.mesh.size > 1 else steps
    for first in range(0, steps, window):
        for ctx.step in range(first, min(first + window, steps)):
            state = step_fn(state, ctx)
        jax.block_until_ready(state)
    return state


def under_policy(step_fn, init, mesh, steps):
    run_with_policy(step_fn, POLICY, init_fn=init, num_steps=steps, mesh=mesh)


def compare(update, init, mesh, steps, rounds):
    loops = {"bare": bare, "control": bare, "ours": under_policy}
    timers = {name: functools.partial(seconds_a_step, loop, update, init, mesh, steps) for name, loop in loops.items()}
    return common.interleave(timers, rounds)


def show_added(name, seconds):
    bare_time, ours = (statistics.median(seconds[key]) * 1e6 for key in ("bare", "ours"))
    common.report(f"{name}: {ours - bare_time:.2f} µs added to {bare_time:.2f} µs (target 2 µs)", ours - bare_time <= 2)


def take_turns(update, init, mesh, steps, rounds):
    """The seconds of each loop's turns of `steps` steps, within one run and on one state.

    The machine's speed drifts by more than 1% within a second, so the turns must be shorter than that. The bare loops
    take theirs inside a step of the run, whose clock is stopped meanwhile. All update one list in place: an old state
    that the run held on to during their turns would change what Python's allocator costs each loop, by 1 to 2%.
    """
    seconds, started = {"ours": [], "bare": [], "control": []}, 0.0
    bare_seconds = 0.0

    def update_in_place(state, ctx):
        state[0] = update(state[0])
        return state

    def step_fn(state, ctx):
        nonlocal started, bare_seconds
        turn, position = divmod(ctx.step - WARM_UP, steps)
        if turn >= 0 and position == 0:
            jax.block_until_ready(state)
            if turn:
                seconds["ours"].append(time.perf_counter() - started)
                for name in ("bare", "control") if turn % 2 else ("control", "bare"):
                    started = time.perf_counter()
                    bare_steps(update_in_place, state, BareContext(ctx.mesh), steps)
                    seconds[name].append(time.perf_counter() - started)
                    bare_seconds += seconds[name][-1]
            started = time.perf_counter()
        return update_in_place(state, ctx)

    clock = types.SimpleNamespace(monotonic=lambda: time.monotonic() - bare_seconds)
    gc.disable()  # as `timeit` does: a collection would fall on one loop's turn
    with mock.patch.object(inflight, "time", clock):  # the run paces its waits by the length of its steps
        under_policy(step_fn, lambda ctx: [init(ctx)], mesh, WARM_UP + steps * rounds + 1)
    gc.enable()
    return seconds


def show_ratio(name, update, init, mesh, steps, rounds):
    seconds = take_turns(update, init, mesh, steps, rounds)
    (ours, error), (control, its_error) = (common.ratio_and_error(seconds, key, "bare") for key in ("ours", "control"))
    length = statistics.median(seconds["bare"]) / steps * 1e3
    figures = f"{ours:.3f} ± {error:.3f} x bare; control {control:.3f} ± {its_error:.3f}"
    common.report(f"{name} ({length:.2f} ms): {figures} (target 1.01)", ours <= 1.01 and error < 0.01)


def chain_step(mesh, seconds):
    """A chain of matrix products, as long as takes about these seconds here."""

    def init(ctx):
        return jax.device_put(np.ones((128, 128), np.float32), NamedSharding(ctx.mesh, PartitionSpec("device")))

    def chain(length):
        product = lambda _, x: jnp.tanh(x @ np.eye(128, dtype=np.float32))  # noqa: E731
        return jax.jit(lambda x: jax.lax.fori_loop(0, length, product, x - x.mean()), donate_argnums=0)

    length = 8
    for _ in range(3):
        length = max(1, round(length * seconds / seconds_a_step(bare, chain(length), init, mesh, 200)))
    return chain(length), init


def nnx_step():
    def build():
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(*(nnx.Linear(32, 32, rngs=rngs) for _ in range(50)))
        return nnx.split((model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)))

    graph, fresh = build()

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state):
        model, optimizer = nnx.merge(graph, state)
        optimizer.update(model, nnx.grad(lambda model: model(jnp.ones((16, 32))).var())(model))
        return nnx.state((model, optimizer))

    return update, lambda ctx: jax.tree.map(jnp.copy, fresh), len(jax.tree.leaves(fresh))


if __name__ == "__main__":
    show_added("a step that does nothing", compare(lambda state: state, lambda ctx: 0, one_device, 200_000, 9))
    trivial = jax.jit(lambda x: x + 1, donate_argnums=0)
    show_added("a trivial jitted step", compare(trivial, lambda ctx: jnp.zeros(()), one_device, 20_000, 15))
    show_ratio("one device", *chain_step(one_device, 1e-3), one_device, 64, 200)
    show_ratio(f"{jax.device_count()} devices", *chain_step(every_device, 1e-3), every_device, 24, 400)
    show_ratio(f"{jax.device_count()} devices", *chain_step(every_device, 1e-2), every_device, 8, 300)
    update, init, leaves = nnx_step()
    show_ratio(f"NNX, {leaves} leaves", update, init, one_device, 64, 200)
    common.finish()
