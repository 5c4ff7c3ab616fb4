"""The job that wrote the samples in this directory: `train.py NUM_STEPS [STEP_TO_KILL_AT]`.

It writes its final state and the steps that it ran to `result.json`. Its state must keep the shape that is stored in
`supervised_run`. The arithmetic is exact, so the result does not depend on the number of devices.
"""

import json
import os
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from elastic_fsm import run_with_policy

NUM_STEPS = int(sys.argv[1])
STEP_TO_KILL_AT = int(sys.argv[2]) if len(sys.argv) > 2 else None
steps_run = []


class Batches:
    """Yields 1, 2, 3 and so on."""

    def __init__(self, ctx):
        self.served = 0

    def __next__(self):
        self.served += 1
        return self.served

    def get_state(self):
        return {"served": self.served}

    def set_state(self, position):
        self.served = position["served"]


def init_fn(ctx):
    def place(values, *spec):
        return jax.make_array_from_callback(
            values.shape, NamedSharding(ctx.mesh, PartitionSpec(*spec)), values.__getitem__
        )

    arrays = {
        "rows": place(np.arange(16, dtype=np.int32).reshape(8, 2), ("slice", "device")),
        "columns": place(np.arange(16, dtype=np.float32).reshape(2, 8), None, ("slice", "device")),
        "replicated": place(np.zeros(2, jnp.bfloat16)),
    }
    return {"arrays": arrays, "key": jax.random.key(7), "count": 0}


@jax.jit
def update(arrays, batch):
    return {
        "rows": arrays["rows"] * 2 + batch,
        "columns": arrays["columns"] + batch,
        "replicated": arrays["replicated"] + 1,
    }


def step_fn(state, ctx):
    if (ctx.attempt, ctx.step, jax.process_index()) == (1, STEP_TO_KILL_AT, 1):
        os.kill(os.getpid(), signal.SIGKILL)
    steps_run.append(ctx.step)
    return state | {"arrays": update(state["arrays"], next(ctx.data)), "count": state["count"] + 1}


result = run_with_policy(step_fn, "policy.yaml", init_fn=init_fn, data=Batches, num_steps=NUM_STEPS, run_dir="run")
everywhere = NamedSharding(result.state["arrays"]["rows"].sharding.mesh, PartitionSpec())
gathered = jax.jit(lambda arrays: arrays, out_shardings=everywhere)(result.state["arrays"])
if jax.process_index() == 0:
    summary = {name: np.asarray(array).tolist() for name, array in gathered.items()}
    summary["key"] = np.asarray(jax.random.key_data(result.state["key"])).tolist()
    summary["count"] = result.state["count"]
    summary["steps_run"] = steps_run
    Path("result.json").write_text(json.dumps(summary))
