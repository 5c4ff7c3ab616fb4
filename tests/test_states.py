"""Every kind of state is restored fingerprint, from memory and from disk."""

import collections
import dataclasses
import functools
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding, PartitionSpec
from support import EVERYWHERE, bits, init_fn, quick, step_fn

from elastic_fsm import ElasticRuntimeError, run_with_policy
from elastic_fsm.testing import Loss, Sigterm, assert_recovers, run_with_faults

POLICY = quick(snapshot={"every": "2 steps"})
FAULTS = {"memory": Loss(step=3), "disk": Sigterm(step=2)}
from_each_source = pytest.mark.parametrize("source", FAULTS)


class Point(NamedTuple):
    y: Any
    x: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    content: Any
    label: str = dataclasses.field(default="static", metadata={"static": True})


def put(ctx, value, spec=EVERYWHERE, **options):
    return jax.device_put(value, NamedSharding(ctx.mesh, spec, **options))


def keep(state, ctx):
    return state


def fingerprint(state):
    """Returns the state's structure, and each leaf's type, placement and bytes."""

    def traits(leaf):
        if isinstance(leaf, jax.Array):
            where = leaf.sharding.shard_shape(leaf.shape), leaf.sharding.memory_kind
            return "jax", leaf.dtype, leaf.shape, jax.typeof(leaf).weak_type, where, bits(leaf)
        if isinstance(leaf, np.ndarray | np.generic):
            return type(leaf), leaf.dtype, leaf.shape, leaf.tobytes()
        return type(leaf), repr(leaf)

    keyed, treedef = jax.tree.flatten_with_path(state)
    return treedef, {jax.tree_util.keystr(path): traits(leaf) for path, leaf in keyed}


def assert_restored_exactly(source, init, step=keep, **options):
    """Breaks a run so that it restores from `source`, and checks that it ends as an unbroken run does."""
    options |= {"init_fn": init, "num_steps": 5, "slices": 4}
    starts = []
    unbroken = fingerprint(run_with_policy(step, POLICY, **options).state)
    broken = run_with_faults(step, POLICY, [FAULTS[source]], on_attempt=lambda ctx: starts.append(ctx.step), **options)
    assert starts == [0, {"memory": 2, "disk": 3}[source]]
    assert fingerprint(broken.state) == unbroken


def keys(ctx):
    found = {"raw": jax.random.PRNGKey(1)}
    for impl in ("threefry2x32", "rbg", "unsafe_rbg"):
        key = jax.random.key(2, impl=impl)
        found[impl] = {"one": key, "sharded": put(ctx, jax.random.split(key, 8))}
    return found


def dtypes(ctx):
    names = "bool bfloat16 float16 complex64 uint8 int4 uint4 int2 float4_e2m1fn"
    names += " float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e3m4 float8_e4m3 float8_e8m0fnu"
    return {name: put(ctx, (np.arange(16) % 3).astype(name)) for name in names.split()}


def unusual_arrays(ctx):
    return {
        "empty": put(ctx, np.zeros((8, 0), np.float32)),
        "scalar": jnp.int32(3),
        "weak": jnp.asarray(0.5),
        "weak and sharded": put(ctx, jnp.full(8, 2.0)),
        "pinned": put(ctx, np.arange(8.0, dtype=np.float32), memory_kind="pinned_host"),
        "weak and pinned": put(ctx, jnp.full(8, 2.0), memory_kind="pinned_host"),
        "columns": put(ctx, np.arange(24.0).reshape(3, 8), PartitionSpec(None, "slice")),
        "not finite": jnp.array([np.nan, -np.inf, -0.0]),
    }


def python_values(ctx):
    return [7, 2**100, -0.0, 0.1, float("nan"), float("inf"), True, 1j, "", "é\n\udc80", b"\xff", None, {1}]


def numpy_values(ctx):
    scalars = [
        np.float32(0.1),
        np.float64(0.1),
        np.uint64(2**63),
        np.True_,
        np.complex64(1j),
        jnp.bfloat16.dtype.type(2),
    ]
    oddities = [np.str_(""), np.str_("a"), np.timedelta64(3, "s"), np.datetime64("2020-01-01"), np.longdouble(1)]
    arrays = [np.arange(6.0).reshape(2, 3).T, np.array(5), np.zeros((0, 2)), np.array(["a", "bc"]), np.ones(2, ">i4")]
    return scalars, oddities, arrays, np.ones(2, np.longlong), np.ones(2, "V3")


def containers(ctx):
    ordered = collections.OrderedDict(z=jnp.ones(2), a=1)
    return Point(Box([jnp.arange(3), (), {}, [], None]), {"ordered": ordered, "activation": jax.nn.relu})


def odd_keys(ctx):
    one, two = jnp.ones(2), jnp.arange(2)
    return {"a.b": one, "a": {"b": two}, "": one, "../x/": two, "ints": {10: one, 9: two}, "pairs": {(1, "a"): one}}


def slashed_keys(ctx):
    return {"net/~/linear": {"w": jnp.ones(2)}, "net": jnp.zeros(2), "net/": jnp.ones(2)}


STATES = [keys, dtypes, unusual_arrays, python_values, numpy_values, containers, odd_keys, slashed_keys]


@from_each_source
@pytest.mark.parametrize("init", [*STATES, pytest.param(lambda ctx: jnp.ones(3), id="lone_array")])
def test_a_state_comes_back_exactly(init, source):
    assert_restored_exactly(source, init)


@from_each_source
def test_a_donated_state_comes_back(source):
    deleted = []

    def step(state, ctx):
        new = step_fn(state, ctx)
        deleted.append(state["weights"].is_deleted())
        return new

    assert_restored_exactly(source, init_fn, step)
    assert all(deleted), "a snapshot or a restore disabled donation"


@from_each_source
def test_steps_may_change_the_structure_and_the_types(source):
    def step(state, ctx):
        return {"total": state["total"] + jnp.float32(ctx.step), "seen": [*state["seen"], ctx.step]}

    assert_restored_exactly(source, lambda ctx: {"total": 0, "seen": []}, step)


INPUTS = np.linspace(-1, 1, 32, dtype=np.float32).reshape(8, 4)
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.inject_hyperparams(optax.adamw)(0.1))


def optax_job():
    def init(ctx):
        weights = put(ctx, INPUTS.astype(jnp.bfloat16))
        return weights, ADAM.init(weights)

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state):
        updates, moments = ADAM.update(jnp.sin(state[0]), state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    return init, lambda state, ctx: update(state)


def linen_job():
    model = nn.Dense(2)

    def init(ctx):
        return TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), INPUTS), tx=ADAM)

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state):
        return state.apply_gradients(grads=jax.grad(lambda p: state.apply_fn(p, INPUTS).var())(state.params))

    return init, lambda state, ctx: update(state)


def nnx_modules(ctx=None):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)


@nnx.jit
def nnx_train(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: model(INPUTS).var())(model))


def nnx_modules_job():
    def step(state, ctx):
        nnx_train(*state)
        return state

    return nnx_modules, step


def nnx_graph_state_job():
    graph, _ = nnx.split(nnx_modules())

    def step(state, ctx):
        modules = nnx.merge(graph, state)
        nnx_train(*modules)
        return nnx.state(modules)

    return lambda ctx: nnx.state(nnx_modules()), step


@pytest.mark.parametrize("job", [optax_job, linen_job, nnx_modules_job, nnx_graph_state_job])
def test_a_library_s_training_state_comes_back(job):
    init, step = job()
    for source in FAULTS:
        assert_restored_exactly(source, init, step)


def test_without_init_fn_classes_come_back_from_disk_as_plain_containers(tmp_path):
    def step(state, ctx):
        assert state is None
        return {"point": Point(put(ctx, np.arange(8)), 2), "box": Box((1, [None, "a"])), "ints": {3: 0.5}}

    run_with_policy(step, POLICY, num_steps=1, run_dir=tmp_path)
    state = run_with_policy(keep, POLICY, num_steps=2, run_dir=tmp_path).state
    array = state["point"].pop("y")
    assert state == {"point": {"x": 2}, "box": {"content": (1, [None, "a"])}, "ints": {3: 0.5}}
    assert (array.tolist(), array.sharding.spec) == (list(range(8)), EVERYWHERE)


def test_a_restart_only_traces_init_fn():
    traced = []

    def init(ctx):
        state = Box(jnp.ones(3))
        traced.append(isinstance(state.content, jax.core.Tracer))
        return state

    assert_restored_exactly("disk", init)
    assert traced == [False, False, True]


def test_an_init_fn_that_cannot_be_traced_is_called_and_its_values_are_dropped():
    assert_restored_exactly(
        "disk", lambda ctx: Box(float(jnp.ones(3).sum())), lambda state, ctx: Box(state.content + 1)
    )


class UnregisteredModel:
    def __init__(self):
        self.weights = np.ones(2)

    def __call__(self, inputs):
        return self.weights @ inputs


@pytest.mark.parametrize(
    "leaf",
    [object(), np.random.default_rng(0), np.array([{}]), np.ma.masked_equal([1, 2], 2), UnregisteredModel()],
    ids=lambda leaf: type(leaf).__name__,
)
def test_a_leaf_that_cannot_be_saved_is_named_before_the_first_step(leaf):
    steps = []
    with pytest.raises(TypeError, match=rf"state\['bad'\]\[0\]: a value of type {type(leaf).__name__} cannot be saved"):
        run_with_policy(lambda state, ctx: steps.append(1), POLICY, init_fn=lambda ctx: {"bad": [leaf]}, num_steps=1)
    assert not steps


def test_a_64_bit_array_is_not_silently_narrowed(tmp_path):
    with jax.enable_x64():
        run_with_policy(lambda state, ctx: jnp.ones(2, jnp.float64), POLICY, num_steps=1, run_dir=tmp_path)
    with pytest.raises(ElasticRuntimeError, match=r"saved as float64.*jax_enable_x64"):
        run_with_policy(keep, POLICY, num_steps=2, run_dir=tmp_path)


@pytest.mark.parametrize("spec", [EVERYWHERE, PartitionSpec()], ids=["sharded", "replicated"])
def test_later_snapshots_leave_a_restored_array_alone(spec):
    restored = []

    def init(ctx):
        return [put(ctx, np.zeros(1024 + size, np.float32), spec) for size in range(0, 64, 8)]

    def step(state, ctx):
        if (ctx.attempt, ctx.step) == (2, 2):
            restored.extend(state)
        return [array + 1 for array in state]

    run_with_faults(step, POLICY, [Loss(step=3)], init_fn=init, num_steps=12)
    assert [set(array.tolist()) for array in restored] == [{2.0}] * 8


def test_a_step_that_writes_in_place_leaves_the_snapshot_alone():
    def step(state, ctx):
        state["host"] += 1
        return state | {"donated": step_fn(state["donated"], ctx)}

    def init(ctx):
        return {"host": np.zeros(3), "donated": init_fn(ctx)}

    result = assert_recovers(step, POLICY, [Loss(step=2), Loss(step=3)], init_fn=init, num_steps=5)
    assert result.state["host"].tolist() == [5, 5, 5]


@pytest.mark.parametrize("enabled", [False, True])
def test_clear_caches_traces_again_and_keeps_the_snapshot(enabled):
    traces = []
    traced = jax.jit(lambda: traces.append(1))

    def step(state, ctx):
        traced()
        return step_fn(state, ctx)

    policy = quick(snapshot={"every": "2 steps"}, cleanup={"clear_caches": enabled})
    assert_recovers(step, policy, [Loss(step=3)], init_fn=init_fn, num_steps=5)
    assert len(traces) == 1 + enabled


def test_delete_live_arrays_keeps_the_snapshot():
    # In a process of its own, where there are no other tests' arrays to delete.
    script = """
        import jax, support
        from elastic_fsm.testing import Loss, assert_recovers

        starts = []
        for enabled in (False, True):
            bystander = jax.numpy.ones(3)
            policy = support.quick(snapshot={"every": "2 steps"}, cleanup={"delete_live_arrays": enabled})
            options = dict(init_fn=support.init_fn, num_steps=5, on_attempt=lambda ctx: starts.append(ctx.step))
            assert_recovers(support.step_fn, policy, [Loss(step=3)], **options)
            print(bystander.is_deleted(), starts[-1])
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["False 2", "True 2"], done.stderr


def test_a_loss_stops_the_profiler_so_that_the_step_can_start_it_again(tmp_path):
    def step(state, ctx):
        if ctx.step == 0:
            jax.profiler.start_trace(tmp_path / str(ctx.attempt))
        if ctx.step == 1:
            jax.profiler.stop_trace()

    run_with_faults(step, POLICY, [Loss(step=0)], num_steps=2)
    assert sorted(path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.xplane.pb")) == ["1", "2"]


def samples(ctx):
    dataset = grain.MapDataset.range(6).seed(0).shuffle().repeat().random_map(lambda x, rng: x + rng.random())
    return iter(dataset.batch(2).to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))


@from_each_source
def test_data_position_and_rng_come_back_with_the_weights(source):
    """keras-team/keras PR 22490"""

    def step(state, ctx):
        return step_fn(state | {"weights": state["weights"] * next(ctx.data).sum()}, ctx)

    assert_restored_exactly(source, init_fn, step, data=samples)


def test_an_iterator_that_outlives_a_loss_before_any_save_is_rewound():
    iterator, drawn = samples(None), []
    run_with_faults(
        lambda state, ctx: drawn.append(next(ctx.data).tolist()),
        POLICY,
        [Loss(step=0)],
        data=lambda ctx: iterator,
        num_steps=2,
    )
    assert drawn[0] == drawn[1] != drawn[2]


def test_data_cannot_join_a_run_that_saved_no_position(tmp_path):
    run_with_policy(keep, POLICY, num_steps=1, run_dir=tmp_path)
    with pytest.raises(ElasticRuntimeError, match="saved without a data position"):
        run_with_policy(keep, POLICY, num_steps=2, run_dir=tmp_path, data=samples)


def test_data_without_a_position_is_refused():
    with pytest.raises(TypeError, match="get_state and set_state, not list_iterator"):
        run_with_policy(keep, POLICY, num_steps=1, data=lambda ctx: iter([1]))
