"""The demo's training script: `script.py DIRECTORY STEPS FAULTS`.

FAULTS is `none`, `signals` (which the workers send themselves), `bad-numbers`, or `bad-numbers-and-slow`. Rank 0 writes
each step's loss and a digest of the final state to DIRECTORY.
"""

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
from elastic_fsm.demo import model, silent_faults
from elastic_fsm.demo.constants import FAULTS

DIRECTORY, STEPS, INJECTED = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]


class LossWriter(Listener):
    def on_log(self, step: int, attempt: int, values: Mapping[str, Any]) -> None:
        (DIRECTORY / f"step-{step}.json").write_text(json.dumps(values))


def step_fn(state: model.State, ctx: Context) -> model.State:
    if INJECTED.startswith("bad-numbers"):
        return silent_faults.step_fn(state, ctx, slows_down=INJECTED.endswith("slow"))
    if len(ctx.slices) < ctx.total_slices:
        time.sleep(0.1)  # slows a shrunken job down, so that steps remain when the lost slice returns
    elif INJECTED == "signals":
        for step, index, name in FAULTS:
            if ctx.step >= step and index == jax.process_index() and not (DIRECTORY / name).exists():
                (DIRECTORY / name).touch()
                os.kill(os.getpid(), signal.Signals[name])
    return model.step_fn(state, ctx)


listeners = [LossWriter()] if jax.process_index() == 0 else []
result = run_with_policy(
    step_fn, "pause_resume", init_fn=model.init_fn, data=model.Batches, num_steps=STEPS, listeners=listeners
)
arrays = jax.tree.leaves(result.state | {"key": jax.random.key_data(result.state["key"])})
own = b"".join(np.asarray(shard.data).tobytes() for array in arrays for shard in array.addressable_shards)
digests = multihost_utils.process_allgather(np.frombuffer(hashlib.sha256(own).digest(), np.uint8))
if jax.process_index() == 0:
    (DIRECTORY / "digest").write_bytes(digests.tobytes())
