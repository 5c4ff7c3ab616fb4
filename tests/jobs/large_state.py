"""A job whose state is as large as its options say. `large_state.py FOLDER [JSON options]`

After N steps each value is its own position plus N, so every step can check the whole state.
"""

import functools
import json
import os
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from elastic_fsm import Listener, run_with_policy

FOLDER, OPTIONS = Path(sys.argv[1]), json.loads(sys.argv[2])
LEAVES, ROWS = OPTIONS.get("leaves", 8), OPTIONS.get("rows", 24)
SHAPE = ROWS, OPTIONS["mib"] * 2**20 // LEAVES // ROWS // 4
EVERYWHERE = PartitionSpec(("slice", "device"))


def record(name, **fields):
    with (FOLDER / f"{name}.jsonl").open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), "rank": jax.process_index(), **fields}) + "\n")


def positions():
    return jnp.arange(SHAPE[0] * SHAPE[1], dtype=jnp.int32).reshape(SHAPE)


def init_fn(ctx):
    make = jax.jit(positions, out_shardings=NamedSharding(ctx.mesh, EVERYWHERE))
    return [make() for _ in range(LEAVES)]


@functools.partial(jax.jit, donate_argnums=0)
def train(state):
    return [leaf + 1 for leaf in state]


@jax.jit
def meet(state):
    """A collective, so that the workers keep step as a real job's do."""
    return state[0][:, 0].sum()


def check(state, step):
    for shard in (shard for leaf in state for shard in leaf.addressable_shards):
        for row, values in enumerate(np.asarray(shard.data), start=shard.index[0].start or 0):
            assert np.array_equal(values, np.arange(SHAPE[1], dtype=np.int32) + (row * SHAPE[1] + step)), "wrong values"


def bytes_received():
    lines = Path("/proc/self/net/dev").read_text().splitlines()[2:]
    return sum(int(line.split()[1]) for line in lines if line.split()[0] != "lo:")


@functools.cache
def memcpy_target(size):
    return np.ones(size, np.int32)


def time_a_memcpy(state, ctx):
    """Of this worker's shards, while the other workers do the same."""
    sources = [np.asarray(shard.data).reshape(-1) for leaf in state for shard in leaf.addressable_shards]
    targets = np.split(memcpy_target(sum(map(len, sources))), len(sources))
    meet(state).block_until_ready()
    started = time.perf_counter()
    for target, source in zip(targets, sources, strict=True):
        np.copyto(target, source)
    record("memcpy", attempt=ctx.attempt, step=ctx.step, seconds=time.perf_counter() - started)


class Saves(Listener):
    def on_commit(self, step):
        record("saves", commit=step)

    def on_checkpoint(self, step, path):
        record("saves", checkpoint=step, path=path)


returned = None


def step_fn(state, ctx):
    global returned
    if returned is None:
        record("starts", attempt=ctx.attempt, step=ctx.step, workers=jax.process_count(), received=bytes_received())
        check(state, ctx.step)
    else:
        record("stalls", attempt=ctx.attempt, step=ctx.step, seconds=time.perf_counter() - returned)
    while ctx.step == OPTIONS.get("waits_at") and not (FOLDER / "go").exists():
        time.sleep(0.01)
    state = train(state)
    meet(state).block_until_ready()
    if "memcpy_every" in OPTIONS and ctx.step % OPTIONS["memcpy_every"] == 0:
        time_a_memcpy(state, ctx)
    time.sleep(OPTIONS.get("pause", 0))
    if ctx.step + 1 in OPTIONS.get("checkpoints", ()):
        ctx.checkpoint()
    meet(state).block_until_ready()
    returned = time.perf_counter()
    return state


def probe():
    return [index for index in range(OPTIONS["probe"]) if not (FOLDER / f"down-{index}").exists()]


if __name__ == "__main__":
    if "COORDINATOR" in os.environ:  # as a launcher's script would
        address, count, rank = os.environ["COORDINATOR"].split()
        jax.distributed.initialize(
            address, int(count), int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
        )
    result = run_with_policy(
        step_fn,
        OPTIONS.get("policy", "pause_resume"),
        init_fn=init_fn,
        num_steps=OPTIONS.get("steps"),
        run_dir=FOLDER / "run",
        slices=jax.process_count(),
        probe=probe if "probe" in OPTIONS else None,
        listeners=[Saves()],
    )
    check(result.state, result.step)
    record("result", step=result.step)
