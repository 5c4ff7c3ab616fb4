"""Which checkpoints are written and kept, who is told, and the warnings when they cannot fit."""

import collections
import shutil

import jax.numpy as jnp
import pytest
from support import Recorder, init_fn, lost_slice, quick, step_fn

from elastic_fsm import load_checkpoint, run_with_policy
from elastic_fsm.runtime.memory import free_memory
from elastic_fsm.training import snapshot_store


def run(run_dir, num_steps, step=step_fn, listeners=(), **rules):
    policy = quick(checkpoint=rules)
    run_with_policy(step, policy, init_fn=init_fn, num_steps=num_steps, run_dir=run_dir, listeners=listeners)
    return sorted(int(folder.name) for folder in (run_dir / "checkpoints").iterdir())


def logging(losses):
    def step(state, ctx):
        ctx.log(val_loss=jnp.float32(losses[ctx.step]))
        return step_fn(state, ctx)

    return step


def test_keep_every_saves_its_own_steps_and_keeps_them_across_launches(tmp_path):
    assert run(tmp_path, 8, every="2 steps", keep=1, keep_every="3 steps") == [3, 6, 8]
    assert run(tmp_path, 10, every="2 steps", keep=1, keep_every="3 steps") == [3, 6, 9, 10]


def test_keep_every_saves_its_step_after_a_recovery_too(tmp_path):
    def step(state, ctx):
        if (ctx.attempt, ctx.step) in [(1, 2), (2, 4)]:
            raise lost_slice()
        return step_fn(state, ctx)

    assert run(tmp_path, 7, step, keep=1, keep_every="3 steps") == [3, 6, 7]


@pytest.mark.parametrize(("mode", "count", "kept"), [("min", 1, [2, 6]), ("min", 2, [2, 4, 6]), ("max", 1, [1, 6])])
def test_keep_best_keeps_the_best_logged_values_and_never_a_nan(tmp_path, mode, count, kept):
    step = logging([9, 1, float("nan"), 2, float("-inf"), 5])
    rules = {"every": "1 step", "keep": 1, "keep_best": {"by": "val_loss", "mode": mode, "count": count}}
    run(tmp_path, 3, step, **rules)
    assert run(tmp_path, 6, step, **rules) == kept


@pytest.mark.parametrize(("name", "warnings"), [("val_loss", 0), ("val_los", 1)])
def test_keep_best_by_a_value_that_is_never_logged_gets_one_warning(tmp_path, caplog, name, warnings):
    run(tmp_path, 3, logging([3, 2, 1]), every="1 step", keep_best={"by": name})
    assert caplog.text.count("keep_best will not keep") == warnings


def test_a_step_asks_for_a_checkpoint_and_a_listener_can_load_it(tmp_path):
    loaded = {}

    class Loader(Recorder):
        def on_checkpoint(self, step, path):
            loaded[step] = load_checkpoint(path)["weights"].tolist()

    weights = {}

    def step(state, ctx):
        assert ctx.run_dir == tmp_path
        if ctx.step == 2:
            ctx.checkpoint()
        state = step_fn(state, ctx)
        weights[ctx.step + 1] = state["weights"].tolist()
        return state

    assert run(tmp_path, 7, step, [Loader()]) == [3, 7]
    assert loaded == {3: weights[3], 7: weights[7]}


def test_asking_for_a_checkpoint_needs_a_run_directory():
    with pytest.raises(ValueError, match="needs a run_dir"):
        run_with_policy(lambda state, ctx: ctx.checkpoint(), quick())


@pytest.mark.parametrize(("free", "warns"), [(700, True), (900, False)])
def test_a_disk_with_no_room_for_the_kept_checkpoints_gets_a_warning(tmp_path, monkeypatch, caplog, free, warns):
    """The state has 200 bytes, and a fourth checkpoint is written before the oldest is deleted."""
    monkeypatch.setattr(shutil, "disk_usage", lambda path: collections.namedtuple("Usage", "free")(free))
    run(tmp_path, 1, keep=3)
    assert ("need 800 B (4 of 200 B each)" in caplog.text) == warns


def test_the_warning_about_the_disk_cites_the_setting_that_keeps_most(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: collections.namedtuple("Usage", "free")(700))
    run(tmp_path, 4, keep=1, keep_every="1 step")
    assert "keep fewer (checkpoint.keep_every" in caplog.text


@pytest.mark.parametrize(("free", "warns"), [(100, True), (2**20, False)])
def test_a_host_with_no_room_for_the_snapshots_gets_a_warning(tmp_path, monkeypatch, caplog, free, warns):
    monkeypatch.setattr(snapshot_store, "free_memory", lambda: free)
    run(tmp_path, 1)
    assert ("snapshots will need" in caplog.text) == warns


def test_free_memory_is_bounded_by_the_limit_of_any_enclosing_cgroup(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 64 kB\nMemAvailable: 32 kB\n",
        "proc/self/cgroup": "0::/job/step\n",
        "cgroups/job/step/memory.max": "max\n",
        "cgroups/job/step/memory.stat": "anon 10\nshmem 0\n",
        "cgroups/job/memory.stat": "anon 1000\nfile 7000\nshmem 24\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path / "proc", tmp_path / "cgroups") == 32 * 1024
    (tmp_path / "cgroups/job/memory.max").write_text("9000\n")
    assert free_memory(tmp_path / "proc", tmp_path / "cgroups") == 7976
