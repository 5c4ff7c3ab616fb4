"""One round of `checkpoints.py`: restores and saves the same state with elastic-fsm, and with plain Orbax."""

import json
import os
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import NamedSharding, PartitionSpec

from elastic_fsm import Listener, run_with_policy

FOLDER, OPTIONS = Path(sys.argv[1]), json.loads(sys.argv[2])
STEPS_PER_ROUND = 7
orbax = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))
stored, began = threading.Semaphore(0), 0.0


def start():
    global began
    with jax.set_mesh(None):
        sync_global_devices("start")
    began = time.perf_counter()


def rest():
    """Before each write, since a cloud disk is faster in a burst after a rest."""
    os.sync()
    time.sleep(3)
    start()


def record(name):
    with (FOLDER / "times.jsonl").open("a") as file:
        file.write(json.dumps({"name": name, "round": OPTIONS["round"], "seconds": time.perf_counter() - began}) + "\n")


def init_fn(ctx):
    shape, sharding = tuple(OPTIONS["shape"]), NamedSharding(ctx.mesh, PartitionSpec(("slice", "device")))
    if ctx.restoring:
        return {f"w{number}": np.broadcast_to(np.float32(0), shape) for number in range(OPTIONS["leaves"])}
    random = np.random.default_rng(jax.process_index())
    return {
        f"w{number}": jax.make_array_from_callback(
            shape, sharding, lambda _: random.random(sharding.shard_shape(shape), "f4")
        )
        for number in range(OPTIONS["leaves"])
    }


class Stored(Listener):
    def on_checkpoint(self, step, path):
        if step % STEPS_PER_ROUND == 6:
            record("our write")
        stored.release()


def with_orbax(state):
    if OPTIONS["round"]:
        restore_args = ocp.checkpoint_utils.construct_restore_args(state)
        start()
        jax.block_until_ready(orbax.restore(FOLDER / f"orbax-{OPTIONS['round'] - 1}", restore_args=restore_args))
        record("Orbax's restore")
    rest()
    orbax.save(FOLDER / f"orbax-{OPTIONS['round']}", state)
    record("Orbax's write")


def step_fn(state, ctx):
    match ctx.step % STEPS_PER_ROUND:
        case 0:
            record("our restore")
        case 1 | 3:
            ctx.checkpoint()  # not timed: an attempt allocates its two buffers for its first two snapshots
        case 2:
            stored.acquire()
        case 4:
            stored.acquire()
            with jax.set_mesh(None):
                with_orbax(state)
        case 5:
            ctx.checkpoint()
            rest()
        case 6:
            stored.acquire()
    return state


start()
num_steps = STEPS_PER_ROUND * (OPTIONS["round"] + 1)
run_with_policy(step_fn, "pause_resume", init_fn=init_fn, num_steps=num_steps, listeners=[Stored()])
