"""A trainer with its own loop and Orbax checkpoints, which knows nothing of its supervisor.

It saves its second step, and when preempted. Only its launch of the number `last` comes to an end by itself.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

folder, options = Path(sys.argv[1]), json.loads(sys.argv[2])
attempt = int(os.environ["ELASTIC_FSM_ATTEMPT"])
jax.distributed.initialize()
settings = ocp.CheckpointManagerOptions(step_prefix="step", step_format_fixed_length=4)
manager = ocp.CheckpointManager(folder / "own", options=settings)
start = manager.latest_step() or 0
with (folder / "starts.jsonl").open("a") as file:
    print(json.dumps({"attempt": attempt, "rank": jax.process_index(), "pid": os.getpid(), "step": start}), file=file)

for step in itertools.count(start + 1):
    multihost_utils.process_allgather(np.zeros(1))
    time.sleep(0.02)
    is_preempted = manager.reached_preemption(step)
    if is_preempted or step == start + 2:
        manager.save(step, args=ocp.args.StandardSave({"step": np.array(step)}), force=True)
        manager.wait_until_finished()
    if is_preempted or (attempt, step) == (options["last"], start + 2):
        sys.exit(0)
