"""The state, the mesh and the data follow a change of slices."""

import collections
import itertools

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from support import EVERYWHERE, Recorder, bits, init_fn, lost_slice, quick, step_fn, wait_until

from elastic_fsm import ElasticRuntimeError, run_with_policy
from elastic_fsm.testing import Loss, Sigterm, assert_recovers

ALL = (0, 1, 2, 3)
EACH_STEP = {"every": "1 steps"}
RESIZE = quick("replica_resize", snapshot=EACH_STEP)
ONE_SPARE = quick(slices={"min": 3, "max": 3}, snapshot=EACH_STEP)

AttemptStart = collections.namedtuple("AttemptStart", "slices mesh state")


def run_through_resizes(*stages, step=step_fn, policy=RESIZE, init_fn=init_fn, **options):
    """Takes three steps with each set of healthy slices in turn. Returns the result, and how each attempt began."""
    stage, growths, steps, attempts, recorder = 0, 0, collections.Counter(), {}, Recorder()

    def has_begun_to_grow():
        return sum((seen.source, seen.event) == ("RUNNING", "polled") for seen in recorder.transitions) == growths

    def guided_step(state, ctx):
        nonlocal stage, growths
        shardings = jax.tree.map(lambda leaf: leaf.sharding, state)
        attempts.setdefault(ctx.attempt, AttemptStart(ctx.slices, ctx.mesh, shardings))
        state = step(state, ctx)
        steps[ctx.attempt] += 1
        if steps[ctx.attempt] == 3 and stage == len(stages) - 1:
            ctx.finish()
        elif steps[ctx.attempt] == 3:
            stage += 1
            if not set(ctx.slices) <= set(stages[stage]):
                raise lost_slice()
            growths += 1
            wait_until(has_begun_to_grow)
        return state

    options["listeners"] = [recorder, *options.get("listeners", ())]
    result = run_with_policy(guided_step, policy, init_fn=init_fn, slices=4, probe=lambda: stages[stage], **options)
    return result, list(attempts.values())


def rows_per_device(attempts, name="weights", length=48):
    return [attempt.state[name].shard_shape((length,))[0] for attempt in attempts]


def unbroken(steps):
    return run_with_policy(step_fn, RESIZE, init_fn=init_fn, num_steps=steps, slices=4).state


def test_a_run_shrinks_and_grows_back_to_the_unbroken_result():
    result, attempts = run_through_resizes(ALL, (0, 2, 3), ALL)
    assert [attempt.slices for attempt in attempts] == [ALL, (0, 2, 3), ALL]
    assert [device.id for device in attempts[1].mesh.devices.flat] == [0, 1, 4, 5, 6, 7]
    assert rows_per_device(attempts) == [6, 8, 6]
    np.testing.assert_allclose(result.state["weights"], unbroken(result.step)["weights"], atol=1e-5)


def test_four_slices_to_one_and_back_gives_the_same_shards():
    _, attempts = run_through_resizes(ALL, (2,), ALL)
    assert rows_per_device(attempts) == [6, 24, 6]


def test_four_slices_to_one_and_back_gives_the_same_shards_across_restarts(tmp_path):
    shards = []
    for steps, healthy in enumerate([ALL, (2,), ALL], start=1):
        options = {"init_fn": init_fn, "slices": 4, "probe": lambda healthy=healthy: healthy, "run_dir": tmp_path}
        weights = run_with_policy(step_fn, RESIZE, num_steps=steps, **options).state["weights"]
        shards.append(weights.addressable_data(0).shape)
    assert shards == [(6,), (24,), (6,)]


def test_every_kind_of_array_follows_a_resize():
    def init(ctx):
        sharded = NamedSharding(ctx.mesh, EVERYWHERE)
        return {
            "keys": jax.device_put(jax.random.split(jax.random.key(0), 48), sharded),
            "weak": jax.device_put(jnp.full(48, 1.0), sharded),
            "pinned": jax.device_put(np.arange(48), sharded.with_memory_kind("pinned_host")),
            "on one device": jax.device_put(np.arange(48), ctx.devices[0]),
        }

    result, attempts = run_through_resizes(ALL, (1, 2, 3), step=lambda state, ctx: state, init_fn=init)
    rows = {name: rows_per_device(attempts, name)[-1] for name in result.state}
    assert rows == {"keys": 8, "weak": 8, "pinned": 8, "on one device": 48}
    assert all(leaf.sharding.mesh == attempts[-1].mesh for leaf in result.state.values())
    assert result.state["weak"].weak_type
    assert result.state["pinned"].sharding.memory_kind == "pinned_host"


def test_a_run_that_began_on_one_slice_grows_and_warns_that_axes_may_be_lost(caplog):
    _, attempts = run_through_resizes((1,), ALL)
    assert rows_per_device(attempts) == [24, 6]
    assert "has only been on one slice" in caplog.text


def test_a_spare_takes_a_lost_slice_s_place():
    result, attempts = run_through_resizes(ALL, (0, 2, 3), policy=ONE_SPARE)
    assert [attempt.slices for attempt in attempts] == [(0, 1, 2), (0, 2, 3)]
    assert {device.id for device in result.state["weights"].devices()} == {0, 1, 4, 5, 6, 7}
    assert bits(result.state) == bits(run_with_policy(step_fn, ONE_SPARE, init_fn=init_fn, num_steps=5, slices=4).state)


def test_the_loss_of_a_spare_disturbs_nothing():
    attempts = []
    options = {"init_fn": init_fn, "num_steps": 5, "slices": 4, "on_attempt": lambda ctx: attempts.append(ctx.attempt)}
    assert_recovers(step_fn, ONE_SPARE, [Loss(step=1, slice=3, down_for="ever")], **options)
    assert attempts == [1, 1]


def init_64(ctx):
    return init_fn(ctx) | {"table": jax.device_put(np.zeros(64), NamedSharding(ctx.mesh, EVERYWHERE))}


def test_a_size_that_does_not_divide_is_logged_before_the_first_step_and_skipped(caplog):
    def step(state, ctx):
        wait_until(lambda: "ruled out" in caplog.text)  # the log is written by another thread
        return state

    _, attempts = run_through_resizes(ALL, (0, 1, 3), step=step, init_fn=init_64)
    assert "3 slices are ruled out: state['table'] has a dimension of 64, which cannot be split in 6" in caplog.text
    assert [len(attempt.slices) for attempt in attempts] == [4, 2]
    assert rows_per_device(attempts, "table", 64) == [8, 16]
    assert caplog.text.count("ruled out") == 1
    assert "weights" not in caplog.text


def test_a_first_start_on_a_size_that_does_not_divide_takes_the_next(caplog):
    _, attempts = run_through_resizes((0, 1, 3), step=lambda state, ctx: state, init_fn=init_64)
    assert [len(attempt.slices) for attempt in attempts] == [2]
    assert "3 slices are ruled out" in caplog.text


def test_a_restart_on_a_size_that_does_not_divide_takes_the_next(tmp_path):
    options = {"init_fn": init_64, "slices": 4, "run_dir": tmp_path}
    run_with_policy(lambda state, ctx: state, RESIZE, num_steps=1, **options)
    result = run_with_policy(lambda state, ctx: state, RESIZE, num_steps=2, probe=lambda: (0, 1, 3), **options)
    assert len(result.state["table"].devices()) == 4


def test_a_checkpoint_that_fits_no_allowed_size_is_refused_by_leaf(tmp_path):
    options = {"slices": 4, "run_dir": tmp_path}
    run_with_policy(lambda state, ctx: init_64(ctx), RESIZE, num_steps=1, **options)
    with pytest.raises(ElasticRuntimeError, match=r"fits no size.*state\['table'\]"):
        run_with_policy(lambda state, ctx: state, ONE_SPARE, num_steps=2, **options)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_builder_s_mesh_is_rebuilt_with_its_axis_types(kind):
    def init(ctx):
        rows = NamedSharding(ctx.mesh, PartitionSpec("data"))
        arrays = {"weights": np.zeros(48), "weak": jnp.full(48, 1.0), "keys": jax.random.split(jax.random.key(0), 48)}
        return jax.device_put(arrays, rows)

    def step(state, ctx):
        assert jax.sharding.get_abstract_mesh() == ctx.mesh.abstract_mesh
        return state | {"weights": state["weights"] + state["weak"]}

    result, attempts = run_through_resizes(
        ALL, (3,), ALL, step=step, init_fn=init, mesh=lambda grid: Mesh(grid, ("data", "model"), (kind, kind))
    )
    assert [attempt.mesh.shape["data"] for attempt in attempts] == [4, 1, 4]
    assert {attempt.mesh.axis_types for attempt in attempts} == {(kind, kind)}
    assert [rows_per_device(attempts, name) for name in result.state] == [[12, 48, 12]] * 3
    assert set(np.asarray(result.state["weights"])) == {result.step}


def test_a_size_that_the_builder_refuses_is_ruled_out(caplog):
    _, attempts = run_through_resizes(ALL, (0, 1, 2), mesh=lambda grid: Mesh(grid.reshape(-1, 4), ("slice", "device")))
    assert [len(attempt.slices) for attempt in attempts] == [4, 2]
    assert "3 slices are ruled out: the mesh builder raised ValueError" in caplog.text


def test_a_builder_that_ignores_its_devices_cannot_bring_a_lost_slice_back(caplog):
    whole = Mesh(np.array(jax.devices()).reshape(4, 2), ("slice", "device"))
    run_with_policy(step_fn, RESIZE, init_fn=init_fn, num_steps=1, slices=4, mesh=lambda grid: whole)
    assert caplog.text.count("the mesh builder used devices of inactive slices") == 3


@pytest.mark.parametrize("wrap", [lambda mesh, spec: spec, NamedSharding], ids=["spec", "sharding"])
def test_the_shardings_hook_places_leaves_and_makes_an_indivisible_size_usable(wrap):
    def shardings(mesh, shapes):
        spec = PartitionSpec("device") if shapes["table"].shape[0] % mesh.size else EVERYWHERE
        return {"table": wrap(mesh, spec), "weights": None, "key": None}

    _, attempts = run_through_resizes(
        ALL, (0, 1, 3), ALL, step=lambda state, ctx: state, init_fn=init_64, shardings=shardings
    )
    assert rows_per_device(attempts, "table", 64) == [8, 32, 8]
    assert rows_per_device(attempts) == [6, 8, 6]


def test_a_wrong_shardings_hook_is_refused_before_any_loss():
    with pytest.raises(TypeError, match="shardings= must give each leaf a PartitionSpec"):
        run_with_policy(step_fn, RESIZE, init_fn=init_fn, num_steps=1, shardings=lambda mesh, shapes: "slice")


def test_on_attempt_rebuilds_what_holds_devices():
    held = []

    def on_attempt(ctx):
        assert jax.sharding.get_abstract_mesh() == ctx.mesh.abstract_mesh
        held.append(jax.device_put(np.ones(48, np.float32), NamedSharding(ctx.mesh, EVERYWHERE)))

    def step(state, ctx):
        return step_fn(state | {"weights": state["weights"] * held[-1]}, ctx)

    run_through_resizes(ALL, (1, 2), step=step, on_attempt=on_attempt)
    assert [len(frozen.devices()) for frozen in held] == [8, 4]


def job_with_its_own_mesh():
    rows = NamedSharding(Mesh(np.array(jax.devices()).reshape(2, 4), ("x", "y")), PartitionSpec("y"))
    update = jax.jit(lambda weights, count: (jnp.sin(weights) + count, count + 1), out_shardings=(rows, None))

    def init(ctx):
        return jax.device_put(np.arange(48.0), rows), jnp.zeros((), int)

    return rows, init, lambda state, ctx: update(*state)


def test_a_job_with_its_own_mesh_recovers_on_it():
    rows, init, step = job_with_its_own_mesh()
    faults = [Loss(step=2), Sigterm(step=3)]
    result = assert_recovers(step, quick(snapshot=EACH_STEP), faults, init_fn=init, num_steps=6, slices=4)
    assert result.state[0].sharding == rows


def test_a_job_with_its_own_mesh_is_told_why_it_cannot_shrink(caplog):
    _, init, step = job_with_its_own_mesh()
    assert_recovers(step, RESIZE, [Loss(step=2)], init_fn=init, num_steps=4, slices=4)
    assert "3 slices are ruled out: state[0] lies on a mesh of the job's own" in caplog.text


def test_scale_follows_the_active_slices():
    seen = []

    def on_attempt(ctx):
        seen.append((ctx.scale(8), ctx.scale(0.5), ctx.total_slices))

    run_through_resizes(ALL, (0, 1, 2), on_attempt=on_attempt)
    assert repr(seen) == "[(8, 0.5, 4), (6, 0.375, 4)]"


def test_scale_refuses_an_int_that_does_not_divide():
    with pytest.raises(ValueError, match=r"10 \* 3 / 4 slices is not a whole number"):
        run_through_resizes((0, 1, 2), on_attempt=lambda ctx: ctx.scale(10))


def test_each_sample_is_committed_exactly_once_through_a_shrink_and_a_grow():
    """huggingface/transformers issue 40245"""
    dataset, recorder = grain.MapDataset.range(480).shuffle(seed=0), Recorder()

    def data(ctx):
        return grain.experimental.ElasticIterator(dataset, ctx.scale(16), grain.sharding.NoSharding())

    def step(state, ctx):
        batch = next(ctx.data)
        ctx.log(batch=batch)
        return state.at[batch].add(1)

    policy = quick("replica_resize", snapshot={"every": "2 steps"})
    options = {"init_fn": lambda ctx: jnp.zeros(480, int), "data": data, "listeners": [recorder]}
    result, _ = run_through_resizes(ALL, (0, 1, 3), ALL, step=step, policy=policy, **options)
    batches = [values["batch"].tolist() for _, values in recorder.kept]
    drawn = [sample for batch in batches for sample in batch]
    assert [size for size, _ in itertools.groupby(map(len, batches))] == [16, 12, 16]
    assert len(batches) == result.step
    assert drawn == list(dataset[: len(drawn)])
    assert result.state.tolist() == np.bincount(drawn, minlength=480).tolist()
