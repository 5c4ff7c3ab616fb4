"""A restore keeps what flattening a pytree loses: shared nodes, key order and dict classes."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import quick

from elastic_fsm import ElasticRuntimeError, run_with_policy
from elastic_fsm.testing import Loss, Sigterm, assert_recovers, run_with_faults

POLICY = quick(snapshot={"every": "2 steps"})
FROM_MEMORY_OR_DISK = pytest.mark.parametrize("fault", [Loss(3), Sigterm(3)])


class Tied(nnx.Module):
    def __init__(self):
        self.encoder, self.decoder = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Linear(2, 2, rngs=nnx.Rngs(1))
        self.decoder.kernel = self.encoder.kernel


@nnx.jit
def train(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: (model.decoder(model.encoder(jnp.ones(2))) ** 2).sum())(model))


def build(ctx=None):
    model = Tied()
    return model, nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)


def step_in_place(state, ctx):
    train(*state)
    return state


@FROM_MEMORY_OR_DISK
def test_tied_weights_stay_tied(fault):
    model, _ = assert_recovers(step_in_place, POLICY, [fault], init_fn=build, num_steps=6).state
    assert model.decoder.kernel is model.encoder.kernel


@FROM_MEMORY_OR_DISK
def test_a_dict_keeps_its_key_order(fault):
    def init(ctx):
        return {"z": 0, "inner": [{2: 0, 1: 0}], "a": 0}

    state = run_with_faults(lambda state, ctx: state, POLICY, [fault], init_fn=init, num_steps=6).state
    assert (list(state), list(state["inner"][0])) == (["z", "inner", "a"], [2, 1])


@FROM_MEMORY_OR_DISK
def test_an_array_under_two_keys_stays_one_object(fault):
    def init(ctx):
        shared = np.zeros(2)
        return {"z": shared, "a": shared}

    def step(state, ctx):
        state["z"] += 1
        return state

    state = run_with_faults(step, POLICY, [fault], init_fn=init, num_steps=6).state
    assert state["a"].tolist() == [6, 6]


def test_a_model_built_outside_init_fn_is_rolled_back_too():
    built = build()
    result = run_with_faults(step_in_place, "pause_resume", [Loss(4)], init_fn=lambda ctx: built, num_steps=10)
    assert result.state[1].step[...] == 10


def test_without_snapshots_a_donated_first_state_is_refused():
    first, update = jnp.zeros(3), jax.jit(lambda values: values + 1, donate_argnums=0)
    options = {"init_fn": lambda ctx: first, "num_steps": 9, "mesh": lambda grid: jax.sharding.Mesh(grid[0, :1], "x")}
    with pytest.raises(ElasticRuntimeError, match="init_fn must build a new state"):
        run_with_faults(lambda state, ctx: update(state), quick(snapshot={"every": "never"}), [Loss(4)], **options)


@pytest.mark.parametrize("empty", [collections.OrderedDict, lambda: collections.defaultdict(int)])
def test_a_dict_of_another_class_may_gain_keys(empty):
    def step(state, ctx):
        state[ctx.step] = ctx.step
        return state

    state = run_with_faults(step, POLICY, [Sigterm(3)], init_fn=lambda ctx: empty(), num_steps=6).state
    assert (type(state), state) == (type(empty()), {step: step for step in range(6)})


def test_an_unsaveable_leaf_that_the_first_step_adds_is_refused_at_once():
    with pytest.raises(TypeError, match="cannot be saved"):
        run_with_policy(lambda state, ctx: {"file": object()} if ctx.step == 0 else 1 / 0, quick())
