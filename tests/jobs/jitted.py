"""A job whose step is `elastic_fsm.jit`: `jitted.py FOLDER OPTIONS_JSON`.

Each attempt reads `FOLDER/settings.json` anew, so a test can change what the step closes over. The job appends what
it does to `FOLDER/events.jsonl`. While `FOLDER/hold-trace` exists, a trace does not end. The steps wait at each
step in `pauses` until `FOLDER/go-STEP` exists.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import elastic_fsm

FOLDER, OPTIONS = Path(sys.argv[1]), json.loads(sys.argv[2])
SETTINGS = json.loads((FOLDER / "settings.json").read_text())
RANK, ATTEMPT = jax.process_index(), int(os.environ["ELASTIC_FSM_ATTEMPT"])
SETTINGS |= SETTINGS.get(f"rank {RANK}", {})
TABLE = np.arange(4, dtype=np.float32) * SETTINGS.get("array", 1)
RATE = SETTINGS.get("constant", 0.5)
OFFSET = 1.0  # a test edits this line
rules = threading.local()


def note(what, **more):
    with (FOLDER / "events.jsonl").open("a") as file:
        file.write(json.dumps({"what": what, "attempt": ATTEMPT, "rank": RANK, "pid": os.getpid(), **more}) + "\n")


def wait_for(condition):
    while not condition():
        time.sleep(0.01)


def update(state, step):
    note("trace")
    wait_for(lambda: not (FOLDER / "hold-trace").exists())
    if SETTINGS.get("callback"):
        jax.debug.callback(lambda: None)
    key, noise = jax.random.split(state["key"])
    weights = state["weights"] * RATE + TABLE * rules.scale + OFFSET + step + jax.random.uniform(noise)
    extra = (weights.max(),) if SETTINGS.get("third_result") else ()
    return {"weights": weights - weights.mean(), "key": key}, weights.mean(), *extra


train = (jax.jit if OPTIONS.get("plain") else elastic_fsm.jit)(update, donate_argnums=0)
double = elastic_fsm.jit(lambda x: 2 * x)


def fresh_state(mesh):
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    weights = jax.make_array_from_callback((12, 4), sharding, np.ones((12, 4), np.float32).__getitem__)
    return {"weights": weights, "key": jax.random.key(0)}


def take_step(state, step):
    if step in OPTIONS.get("pauses", ()):
        note("pause", step=step)
        wait_for((FOLDER / f"go-{step}").exists)
    if step == SETTINGS.get("bug_at"):
        raise KeyError("a bug")
    if SETTINGS.get("local"):
        with jax.set_mesh(None):
            assert double(np.float32(RANK)) == 2 * RANK
    rules.scale = SETTINGS.get("thread_local", 1)
    if SETTINGS.get("third_result"):
        state, loss, _ = train(state, step)
    else:
        state, loss = train(state, step)
    note("step", step=step, loss=float(loss))
    return state, loss


def step_fn(state, ctx):
    state, loss = take_step(state, ctx.step)
    ctx.log(loss=loss)
    return state


class Notes(elastic_fsm.Listener):
    def on_log(self, step, attempt, values):
        note("log", step=step, loss=values["loss"])


if OPTIONS.get("attach"):
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    with elastic_fsm.attach("pause_resume", listeners=[Notes()]) as job, jax.set_mesh(mesh):
        state = job.restore(fresh_state(mesh))
        while job.step < OPTIONS["steps"]:
            state, loss = take_step(state, job.step)
            job.advance(state, loss=loss)
else:
    state = elastic_fsm.run_with_policy(
        step_fn,
        "pause_resume",
        init_fn=lambda ctx: fresh_state(ctx.mesh),
        num_steps=OPTIONS["steps"],
        listeners=[Notes()],
    ).state
note(
    "result",
    weights=np.asarray(
        jax.jit(jnp.copy, out_shardings=NamedSharding(state["weights"].sharding.mesh, PartitionSpec()))(
            state["weights"]
        )
    ).tolist(),
)
