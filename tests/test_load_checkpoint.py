"""`load_checkpoint`, and restoring into an `init_fn` that has changed."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import bits, init_fn, lost_slice, quick, step_fn

from elastic_fsm import ElasticRuntimeError, load_checkpoint, run_with_policy

POLICY = quick(checkpoint={"every": "2 steps"})
TWO_DEVICES = NamedSharding(Mesh(np.array(jax.devices()[2:4]), ("x",)), PartitionSpec("x"))


def rich_state(ctx):
    params = {"w": init_fn(ctx)["weights"], "b": jnp.ones(2**12, jnp.bfloat16)}
    extras = {
        "key": jax.random.key(3),
        "count": 7,
        "table": np.arange(5),
        "act": jax.nn.relu,
        "scale": jnp.asarray(0.5),
    }
    return {"params": params, "adam": optax.adam(0.1).init(params), "extras": extras}


def save(run_dir, init, num_steps=1, step=lambda state, ctx: state, **options):
    return run_with_policy(step, POLICY, init_fn=init, num_steps=num_steps, run_dir=run_dir, **options).state


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return (run_dir := tmp_path_factory.mktemp("run")), save(run_dir, rich_state)


def test_without_like_it_gives_plain_containers_of_numpy_arrays(saved):
    run_dir, state = saved
    tree = load_checkpoint(run_dir)
    assert list(tree) == ["params", "adam", "extras"]
    assert (type(tree["params"]["b"]), bits(tree["params"])) == (np.ndarray, bits(state["params"]))
    assert bits(tree["adam"][0]["mu"]) == bits(state["adam"][0].mu)
    assert (tree["extras"]["count"], tree["extras"]["act"], tree["extras"]["key"].tolist()) == (7, None, [0, 3])


def test_like_a_state_it_has_that_states_classes_types_and_placement(saved):
    run_dir, state = saved
    tree = load_checkpoint(run_dir, like=state)
    assert jax.tree.structure(tree) == jax.tree.structure(state)
    for ours, theirs in zip(jax.tree.leaves(tree), jax.tree.leaves(state), strict=True):
        assert type(ours) is type(theirs)
        if isinstance(ours, jax.Array):
            assert (bits(ours), ours.dtype, ours.sharding) == (bits(theirs), theirs.dtype, theirs.sharding)
            assert ours.aval.weak_type == theirs.aval.weak_type


def test_like_a_part_it_reads_nothing_else(saved, tmp_path):
    run_dir, state = shutil.copytree(saved[0], tmp_path / "run"), saved[1]
    for file in run_dir.glob("checkpoints/1/default/**/d/*"):
        file.write_bytes(file.read_bytes().replace(bits(state["params"]["b"])[0], bytes(2**13)))
    tree = load_checkpoint(run_dir, like={"params": {"w": jax.ShapeDtypeStruct((48,), "f4", sharding=TWO_DEVICES)}})
    assert (bits(tree), tree["params"]["w"].sharding) == (bits(state["params"]["w"]), TWO_DEVICES)
    with pytest.raises(ElasticRuntimeError, match=r"\['b'\] does not match its checksum"):
        load_checkpoint(run_dir)


def test_like_a_subtree_is_found_if_only_one_part_has_its_keys(saved):
    run_dir, state = saved
    assert bits(load_checkpoint(run_dir, like=jax.eval_shape(lambda: state["adam"]))) == bits(state["adam"])
    with pytest.raises(ElasticRuntimeError, match=r"several parts .*adam/0/mu, adam/0/nu, params"):
        load_checkpoint(run_dir, like=state["params"])


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"params": {"w": np.zeros(8, "f4")}}, r"float32\[48\] in the checkpoint, but float32\[8\]"),
        ({"params": {"w": np.zeros(48, "f2")}}, r"but float16\[48\]"),
        ({"params": {"x": np.zeros(48, "f4")}}, r"\['x'\] is absent"),
    ],
)
def test_a_like_that_does_not_fit_is_refused(saved, like, message):
    with pytest.raises(ElasticRuntimeError, match=message):
        load_checkpoint(saved[0], like=like)


def test_a_run_directory_a_location_and_a_checkpoints_own_path_all_work(tmp_path):
    state = save(tmp_path / "run", init_fn, 4, step_fn, checkpoint_dir=tmp_path / "far")
    for path in ("run", "far", "far/4"):
        assert bits(load_checkpoint(tmp_path / path)) == bits(state)
    assert bits(load_checkpoint(tmp_path / "run", 2)) == bits(save(None, init_fn, 2, step_fn))
    for path, step, message in [
        ("run", 3, "its newest are 2, 4"),
        ("far/4", 2, "of step 4"),
        ("no", None, "not exist"),
    ]:
        with pytest.raises(ElasticRuntimeError, match=message):
            load_checkpoint(tmp_path / path, step)


def test_a_checkpoint_of_format_version_1_is_read_whole_and_in_parts():
    run_dir = Path(__file__).parent / "data/run_v1"
    assert load_checkpoint(run_dir)["mu"]["bits"].tolist() == [1, 1]
    part = load_checkpoint(run_dir, like={"mu": {"weights": jax.ShapeDtypeStruct((8,), "f4", sharding=TWO_DEVICES)}})
    assert part["mu"]["weights"].tolist() == list(range(0, 32, 4))


class Deep(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=rngs) for _ in range(12)])


def test_twelve_nnx_layers_come_back_in_order(tmp_path):
    """C9"""
    graph, state = nnx.split(Deep(0))
    save(tmp_path, lambda ctx: state)
    abstract = nnx.state(nnx.eval_shape(lambda: Deep(1)))
    expected = [layer.kernel[...].tolist() for layer in Deep(0).layers]
    for loaded in (load_checkpoint(tmp_path, like=abstract), load_checkpoint(tmp_path)):
        assert list(loaded["layers"]) == list(range(12))
        assert bits(loaded) == bits(state)
    model = nnx.merge(graph, load_checkpoint(tmp_path, like=abstract))
    assert [layer.kernel[...].tolist() for layer in model.layers] == expected


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_like_the_shapes_of_a_model_with_dropout_it_gives_the_keys_back(tmp_path, impl):
    def model(seed):
        return nnx.Dropout(0.5, rngs=nnx.Rngs(jax.random.key(seed, impl=impl)))

    state = save(tmp_path, lambda ctx: nnx.state(model(4)))
    loaded = load_checkpoint(tmp_path, like=nnx.state(nnx.eval_shape(lambda: model(0))))
    assert (bits(loaded), loaded["rngs"]["key"].dtype) == (bits(state), state["rngs"]["key"].dtype)


def test_a_file_that_is_cut_short_is_reported_with_its_array(saved, tmp_path):
    run_dir = shutil.copytree(saved[0], tmp_path / "run")
    for file in run_dir.glob("checkpoints/1/default/ocdbt.process_*/d/*"):
        file.write_bytes(b"")
    with pytest.raises(ElasticRuntimeError, match=r"\.b/0 cannot be read"):
        load_checkpoint(run_dir)


def with_ema(ctx):
    return {"model": init_fn(ctx), "ema": jnp.full(3, 5.0)}


def model_step(state, ctx):
    return state | {"model": step_fn(state["model"], ctx)}


def test_a_new_leaf_is_taken_from_init_fn_only_when_that_is_allowed(tmp_path, caplog):
    """C11"""
    save(tmp_path, lambda ctx: {"model": init_fn(ctx)}, 2, model_step)
    with pytest.raises(ElasticRuntimeError, match="pass allow_new_leaves=True"):
        save(tmp_path, with_ema, 4, model_step)

    def step(state, ctx):
        if (ctx.attempt, ctx.step) == (3, 3):
            raise lost_slice()
        return model_step(state, ctx)

    expected = bits(save(None, with_ema, 4, model_step))
    assert bits(save(tmp_path, with_ema, 4, step, allow_new_leaves=True)) == expected
    assert "which init_fn supplies: state['ema']" in caplog.text
    assert bits(save(tmp_path, with_ema, 4, model_step)) == expected


def test_allowing_new_leaves_never_drops_a_saved_one(tmp_path):
    save(tmp_path, lambda ctx: {"old": jnp.ones(3)})
    with pytest.raises(ElasticRuntimeError, match=r"\['old'\] is in the checkpoint, but absent now"):
        save(tmp_path, lambda ctx: {"renamed": jnp.ones(3)}, 2, allow_new_leaves=True)


def test_a_run_resumes_without_its_pretrained_file_if_init_fn_heeds_restoring(tmp_path, caplog):
    """C11"""
    np.save(file := tmp_path / "pretrained.npy", np.arange(3.0, dtype="f4"))

    def init(ctx):
        return jnp.zeros(3) if ctx.restoring else jnp.asarray(np.load(file))

    def step(state, ctx):
        assert not ctx.restoring
        return state + 1

    save(tmp_path / "run", init, 1, step)
    file.unlink()
    with pytest.raises(FileNotFoundError):
        save(tmp_path / "run", lambda ctx: jnp.asarray(np.load(file)), 2, step)
    assert "skip loading weights if ctx.restoring" in caplog.text
    assert save(tmp_path / "run", init, 2, step).tolist() == [2, 3, 4]
