"""Checkpoints on disk: which are kept, who can open them, and what happens when they are damaged."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding
from support import EVERYWHERE, bits, init_fn, journal, quick, step_fn

from elastic_fsm import ElasticRuntimeError, run_with_policy

POLICY = quick(checkpoint={"every": "2 steps"})
MANIFEST = "elastic_fsm.json"


def run(run_dir, num_steps, policy=POLICY, init_fn=init_fn, step=step_fn):
    """Runs the job. Returns its final state, and the steps that this call ran."""
    taken = []

    def counted(state, ctx):
        taken.append(ctx.step)
        return step(state, ctx)

    return run_with_policy(counted, policy, init_fn=init_fn, num_steps=num_steps, run_dir=run_dir).state, taken


def checkpoint_steps(run_dir):
    return sorted(int(folder.name) for folder in (run_dir / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def completed_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("completed_run")
    run(folder, 4)
    return folder


@pytest.fixture
def run_dir(completed_run, tmp_path):
    """A run that was completed at step 4, with checkpoints of steps 2 and 4."""
    return shutil.copytree(completed_run, tmp_path / "run")


@pytest.mark.parametrize(("keep", "steps"), [(1, [7]), (3, [4, 6, 7]), ("all", [2, 4, 6, 7])])
def test_only_the_newest_checkpoints_are_kept(tmp_path, keep, steps):
    run(tmp_path, 7, quick(checkpoint={"every": "2 steps", "keep": keep}))
    assert checkpoint_steps(tmp_path) == steps
    assert not (tmp_path / "unfinished").exists()


def test_retention_keeps_directories_without_a_manifest(run_dir):
    for name in ("1", "best"):
        (run_dir / "checkpoints" / name).mkdir()
    run(run_dir, 5, quick(checkpoint={"keep": 1}))
    assert {folder.name for folder in (run_dir / "checkpoints").iterdir()} == {"1", "5", "best"}


def test_a_half_written_checkpoint_is_removed_at_the_next_start(run_dir):
    (run_dir / "unfinished" / "draft" / "step").mkdir(parents=True)
    assert run(run_dir, 5)[1] == [4]
    assert not (run_dir / "unfinished").exists()


def test_plain_orbax_opens_a_checkpoint(run_dir):
    with ocp.CheckpointManager(run_dir / "checkpoints") as manager:
        assert sorted(manager.all_steps()) == [2, 4]
        tree = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore())
    assert tree.keys() == {"key", "weights"}
    assert bits(tree) == bits(run(None, 4)[0])


def test_plain_orbax_restores_into_the_state_s_own_classes(tmp_path):
    def init(ctx):
        params = {"layers": [jnp.arange(3.0), jnp.ones(2, jnp.bfloat16)]}
        return {"params": params, "optimizer": optax.adamw(0.1).init(params)}

    state, _ = run(tmp_path, 1, init_fn=init, step=lambda state, ctx: state)
    with ocp.CheckpointManager(tmp_path / "checkpoints") as manager:
        tree = manager.restore(1, args=ocp.args.StandardRestore(jax.tree.map(jnp.zeros_like, state)))
    assert (jax.tree.structure(tree), bits(tree)) == (jax.tree.structure(state), bits(state))


def test_a_run_leaves_the_root_logger_for_the_user_to_configure(tmp_path):
    script = (
        "import logging, sys, elastic_fsm\n"
        "for steps in (1, 2):\n"
        "    elastic_fsm.run_with_policy(lambda state, ctx: 1, 'fail_fast', num_steps=steps, run_dir=sys.argv[1])\n"
        "print(logging.root.handlers)"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr


def truncate_the_arrays(folder):
    for file in folder.glob("default/**/d/*"):
        file.write_bytes(file.read_bytes()[:-9])


def swap_in_other_arrays(folder):
    """Leaves a checkpoint that Orbax finds nothing wrong with, so only our checksums can catch it."""
    shutil.rmtree(folder / "default")
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(folder / "default", {"key": np.zeros(2, np.uint32), "weights": np.zeros(48, np.float32)})


def flip_a_byte_of_the_arrays(folder):
    for file in folder.glob("default/**/d/*"):
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)


def flip_a_byte_of_the_manifest(folder):
    (folder / MANIFEST).write_text((folder / MANIFEST).read_text().replace('"step": ', '"step":1'))


def truncate_the_manifest(folder):
    (folder / MANIFEST).write_text((folder / MANIFEST).read_text()[:100])


def remove_the_manifest(folder):
    (folder / MANIFEST).unlink()


def remove_the_arrays(folder):
    shutil.rmtree(folder / "default")


DAMAGE = [
    truncate_the_arrays,
    swap_in_other_arrays,
    flip_a_byte_of_the_arrays,
    remove_the_arrays,
    flip_a_byte_of_the_manifest,
    truncate_the_manifest,
    remove_the_manifest,
]


@pytest.mark.parametrize("num_steps", [4, 5], ids=["complete", "unfinished"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(run_dir, damage, num_steps, caplog):
    damage(run_dir / "checkpoints" / "4")
    state, taken = run(run_dir, num_steps)
    assert taken == list(range(2, num_steps))
    assert bits(state) == bits(run(None, num_steps)[0])
    assert "the checkpoint of step 4 is damaged" in caplog.text
    assert [folder.name[:2] for folder in (run_dir / "damaged").iterdir()] == ["4-"]
    assert 4 in checkpoint_steps(run_dir)


def test_a_flipped_bit_in_a_large_array_is_found(tmp_path, caplog):
    """Orbax has no checksum of its own for an array too large to lie inside its index."""
    options = {"init_fn": lambda ctx: {"large": jnp.ones(2**16)}, "step": lambda state, ctx: state}
    run(tmp_path, 4, **options)
    file = max((tmp_path / "checkpoints" / "4").glob("default/**/d/*"), key=lambda file: file.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    assert run(tmp_path, 5, **options)[1] == [2, 3, 4]
    assert "state['large'] does not match its checksum" in caplog.text


def test_a_deleted_checkpoint_falls_back_to_the_one_before_with_a_warning(run_dir, caplog):
    shutil.rmtree(run_dir / "checkpoints" / "4")
    assert run(run_dir, 5)[1] == [2, 3, 4]
    assert "the checkpoint of step 4 is gone; restoring step 2" in caplog.text


def test_checkpoints_without_their_journal_are_continued(run_dir):
    (run_dir / "journal.jsonl").unlink()
    assert run(run_dir, 5)[1] == [4]


def no_step(state, ctx):
    raise AssertionError(f"step {ctx.step} ran")


def assert_refused(run_dir, message, **options):
    """Checks twice, because a first refusal must not change anything that lets the next run start from step 0."""
    for _ in range(2):
        with pytest.raises(ElasticRuntimeError, match=message):
            run(run_dir, 6, step=no_step, **options)


def test_a_run_whose_checkpoints_are_all_unreadable_stops_and_leaves_them(run_dir):
    truncate_the_arrays(run_dir / "checkpoints" / "4")
    remove_the_manifest(run_dir / "checkpoints" / "2")
    assert_refused(run_dir, r"(?s)no checkpoint in .* can be read:\n  step 4: .*\n  step 2: FileNotFoundError")
    assert checkpoint_steps(run_dir) == [2, 4]


def test_a_run_whose_checkpoints_are_all_deleted_stops_until_one_is_put_back(run_dir, completed_run):
    shutil.rmtree(run_dir / "checkpoints")
    assert_refused(run_dir, "the journal records one at step 4, which is gone")
    shutil.copytree(completed_run / "checkpoints", run_dir / "checkpoints")
    assert run(run_dir, 5)[1] == [4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": np.zeros(8, np.float32)}, r"\['weights'\] is float32\[48\] in the checkpoint, but float32\[8\]"),
        ({"weights": np.zeros(48, np.int32)}, r"\['weights'\] is float32\[48\] in the checkpoint, but int32\[48\]"),
        ({"bias": 0.0}, r"\['bias'\] is absent in the checkpoint, but a number now"),
        ({"key": None}, r"\['key'\] is key<fry>\[\] in the checkpoint, but absent now"),
    ],
    ids=["shape", "dtype", "added", "removed"],
)
def test_a_checkpoint_that_does_not_fit_init_fn_stops_the_run(run_dir, change, message):
    assert_refused(run_dir, message, init_fn=lambda ctx: init_fn(ctx) | change)
    assert checkpoint_steps(run_dir) == [2, 4]
    assert run(run_dir, 5)[1] == [4]


def test_a_newer_format_is_refused_and_not_taken_for_damage(run_dir):
    (run_dir / "checkpoints" / "4" / MANIFEST).write_text(json.dumps({"version": 3}))
    assert_refused(run_dir, "has format version 3, and this release reads up to version 2; upgrade")
    assert checkpoint_steps(run_dir) == [2, 4]


@pytest.mark.parametrize("num_steps", [3, 4])
def test_a_completed_run_returns_its_result(run_dir, num_steps):
    result = run_with_policy(no_step, POLICY, init_fn=init_fn, num_steps=num_steps, run_dir=run_dir)
    assert (result.step, bits(result.state)) == (4, bits(run(None, 4)[0]))
    assert journal(run_dir)[-1]["outcome"] == "completed"


def test_a_completed_run_continues_if_num_steps_grew(run_dir):
    state, taken = run(run_dir, 6)
    assert (taken, bits(state)) == ([4, 5], bits(run(None, 6)[0]))


@pytest.mark.parametrize("num_steps", [None, 10])
def test_a_run_that_finished_itself_stays_finished_until_num_steps_grows(tmp_path, num_steps):
    def step(state, ctx):
        ctx.finish()
        return state

    assert [run(tmp_path, total, step=step)[1] for total in (num_steps, num_steps, 11)] == [[0], [], [1]]


class Counter:
    def __init__(self, ctx):
        self.drawn = 0

    def get_state(self):
        return {"drawn": self.drawn}

    def set_state(self, state):
        self.drawn = state["drawn"]


def continue_version_1_job(run_dir, num_steps):
    """The job that wrote `data/run_v1`, with 2 steps. Neither may change."""

    def init(ctx):
        weights = jax.device_put(np.arange(8, dtype=np.float32), NamedSharding(ctx.mesh, EVERYWHERE))
        arrays = {"weights": weights, "weak": jnp.asarray(0.5), "bits": jnp.ones(2, jnp.uint4)}
        return optax.ScaleByAdamState(count=0, mu=arrays, nu=[jax.random.key(7), ("text", np.float16(2), None)])

    def step(state, ctx):
        ctx.data.drawn += 10
        return state._replace(count=ctx.data.drawn, mu=state.mu | {"weights": state.mu["weights"] * 2})

    return run_with_policy(step, POLICY, init_fn=init, num_steps=num_steps, run_dir=run_dir, data=Counter, slices=4)


def test_a_run_directory_of_format_version_1_is_continued(tmp_path):
    run_dir = shutil.copytree(Path(__file__).parent / "data" / "run_v1", tmp_path / "run")
    history = journal(run_dir)
    count, arrays, (key, values) = continue_version_1_job(run_dir, 3).state
    assert (count, values, type(values[1])) == (30, ("text", 2, None), np.float16)
    assert arrays["weights"].tolist() == list(range(0, 64, 8))
    assert arrays["weights"].sharding.shard_shape((8,)) == (1,)
    assert (arrays["weak"].weak_type, arrays["bits"].dtype, key) == (True, jnp.uint4, jax.random.key(7))
    assert checkpoint_steps(run_dir) == [2, 3]
    assert journal(run_dir)[: len(history)] == history
    assert journal(run_dir)[-1]["budget"]["attempt"] == 2
