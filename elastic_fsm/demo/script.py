"""The demo's training script: `script.py FOLDER [break]`. Rank 0 leaves the losses and the result in FOLDER."""

import hashlib
import json
import os
import signal
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from elastic_fsm import Context, Listener, run_with_policy
from elastic_fsm.demo import model
from elastic_fsm.demo.plan import FAULTS, STEPS

FOLDER, BREAKING = Path(sys.argv[1]), len(sys.argv) > 2


class Losses(Listener):
    def on_log(self, step: int, attempt: int, values: Mapping[str, Any]) -> None:
        (FOLDER / f"step-{step}.json").write_text(json.dumps(values))


def step_fn(state: model.State, ctx: Context) -> model.State:
    if len(ctx.slices) < ctx.total_slices:
        time.sleep(0.1)  # on any machine, leaves steps for the slice to come back to
    elif BREAKING:
        for step, index, name in FAULTS:
            if ctx.step >= step and index == jax.process_index() and not (FOLDER / name).exists():
                (FOLDER / name).touch()
                os.kill(os.getpid(), signal.Signals[name])
    return model.step_fn(state, ctx)


listeners = [Losses()] if jax.process_index() == 0 else []
result = run_with_policy(
    step_fn, "pause_resume", init_fn=model.init_fn, data=model.Batches, num_steps=STEPS, listeners=listeners
)
arrays = jax.tree.leaves(result.state | {"key": jax.random.key_data(result.state["key"])})
own = b"".join(np.asarray(shard.data).tobytes() for array in arrays for shard in array.addressable_shards)
digests = multihost_utils.process_allgather(np.frombuffer(hashlib.sha256(own).digest(), np.uint8))
if jax.process_index() == 0:
    (FOLDER / "digest").write_bytes(digests.tobytes())
