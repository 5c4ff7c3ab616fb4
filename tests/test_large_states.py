"""A state above `SMALL_STATE_BYTES` in one process: the steps wait only for the copy."""

import gc
import os
import threading
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from support import EVERYWHERE, Recorder, bits, lost_slice, quick

from elastic_fsm import load_checkpoint, run_with_policy
from elastic_fsm.checkpoint import checkpoint_files, transfer
from elastic_fsm.checkpoint.snapshot_buffers import SnapshotBuffers
from elastic_fsm.machine.schedule import SMALL_STATE_BYTES

STATE_BYTES = 2 * SMALL_STATE_BYTES
add_one = jax.jit(lambda state: state + 1, donate_argnums=0)


def init_fn(ctx):
    return jnp.zeros(STATE_BYTES // 4, jnp.int32, device=NamedSharding(ctx.mesh, EVERYWHERE))


def held_up(monkeypatch, owner, name):
    """Makes the function wait while the event that this returns is clear."""
    gate, sound = threading.Event(), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: gate.wait(60) and sound(*arguments))
    return gate


def snapshot_bytes():
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        if "memfd:elastic-fsm" in os.path.realpath(link):
            sizes[link.stat().st_ino] = link.stat().st_size
    return sum(sizes.values())


def test_the_steps_go_on_and_snapshots_are_put_off_while_a_commit_is_under_way(monkeypatch, tmp_path):
    recorder = Recorder()
    run_with_policy(lambda state, ctx: add_one(state), quick(), init_fn=init_fn, num_steps=1, run_dir=tmp_path)
    gate = held_up(monkeypatch, SnapshotBuffers, "finish")

    def step(state, ctx):
        if ctx.step == 9:
            assert not recorder.commits
            gate.set()
        if len(recorder.commits) > 1:
            ctx.finish()
        return add_one(state)

    run_with_policy(step, quick(snapshot={"every": "2 steps"}), init_fn=init_fn, run_dir=tmp_path, listeners=[recorder])
    assert recorder.commits[0] == 2 and recorder.commits[1] > 9


def test_a_slow_write_puts_snapshots_off_and_never_takes_a_third_copy(monkeypatch, tmp_path):
    gc.collect()
    gate, recorder, peak = held_up(monkeypatch, checkpoint_files, "write_chunks"), Recorder(), 0
    steps_after_commit = 0

    def step(state, ctx):
        nonlocal peak, steps_after_commit
        if ctx.step == 0:
            ctx.checkpoint()
        peak = max(peak, snapshot_bytes())
        if (steps_after_commit := steps_after_commit + (len(recorder.commits) > 1)) == 20:
            assert len(recorder.commits) == 2
            gate.set()
        if len(recorder.commits) > 3:
            ctx.finish()
        return add_one(state)

    run_with_policy(step, quick(snapshot={"every": "1 step"}), init_fn=init_fn, run_dir=tmp_path, listeners=[recorder])
    assert peak / STATE_BYTES == pytest.approx(2, abs=0.01)
    assert np.all(load_checkpoint(tmp_path, 1) == 1)
    assert snapshot_bytes() == 0


def test_a_fault_just_after_the_copy_restores_that_snapshot():
    steps = []

    def step(state, ctx):
        steps.append(ctx.step)
        if (ctx.attempt, ctx.step) == (1, 3):
            raise lost_slice()
        return add_one(state)

    result = run_with_policy(step, quick(snapshot={"every": "3 steps"}), init_fn=init_fn, num_steps=5)
    assert (steps, bool(jnp.all(result.state == 5))) == ([0, 1, 2, 3, 3, 4], True)


def test_a_snapshot_runs_nothing_on_the_devices_and_leaves_no_array_there():
    """C4"""
    compiled, live = [], []

    def note(event, seconds, **details):
        compiled.extend([event] * ("compile" in event and bool(live)))

    def step(state, ctx):
        if ctx.step > 1:
            shards = [shard.data for array in jax.live_arrays() for shard in array.addressable_shards]
            live.append(sum({shard.unsafe_buffer_pointer(): shard.nbytes for shard in shards}.values()))
        return jax.block_until_ready(add_one(state))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        run_with_policy(step, quick(snapshot={"every": "4 steps"}), init_fn=init_fn, num_steps=6)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert not compiled
    assert max(live) - live[0] < 1024


def test_no_more_than_a_window_is_on_its_way_from_an_accelerator(monkeypatch):
    """C5. As on a GPU, the fake's copy is made when it is asked for."""
    copies, peak = weakref.WeakValueDictionary(), 0

    class AcceleratorShard:
        def copy_to_host_async(self):
            nonlocal peak
            self.copy = copies[id(self)] = np.ones(1024, np.uint8)
            peak = max(peak, len(copies))

        def __array__(self, dtype=None, copy=None):
            return vars(self).pop("copy")

    monkeypatch.setattr(transfer, "WINDOW_BYTES", 4096)
    targets = np.zeros((32, 1024), np.uint8)
    transfer.to_host([(target, AcceleratorShard()) for target in targets])
    assert (peak, targets.min()) == (4, 1)


def test_jax_keeps_no_host_copy_on_the_states_own_array():
    """C5. A CPU array of 4-bit values is copied to reach NumPy, as every array of an accelerator is."""
    ours, control = jnp.ones(2**20, jnp.int4), jnp.ones(2**20, jnp.int4)
    np.asarray(control)
    transfer.to_host([(np.empty(ours.shape, ours.dtype), ours)])
    assert (ours._npy_value is None, control._npy_value is None) == (True, False)


@pytest.mark.long
def test_ten_thousand_leaves_are_written_into_a_few_files(tmp_path):
    """C12. `benchmarks/checkpoints.py` has the times."""
    state = {f"w{number}": jax.device_put(np.full(1200, number, np.float32)) for number in range(10_000)}
    run_with_policy(lambda state, ctx: state, quick(), init_fn=lambda ctx: state, num_steps=1, run_dir=tmp_path)
    assert len([path for path in (tmp_path / "checkpoints/1").rglob("*") if path.is_file()]) < 30
    assert bits(load_checkpoint(tmp_path)) == bits(state)
