"""A job for real processes. `train.py FOLDER [JSON options]` records each step, and its result, in FOLDER.

The option `faults` lists `[attempt, step, slice, what]`. A step of -1 is the script's top; an attempt of 0 is all.
"""

import ctypes
import functools
import hashlib
import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
import types
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from elastic_fsm import Listener, give_notice, run_with_policy  # noqa: F401 (a fault may name it)

FOLDER = Path(sys.argv[1])
OPTIONS = json.loads(sys.argv[2]) if len(sys.argv) > 2 else {}
ROWS, BATCH = 24, 12
EVERYWHERE = PartitionSpec(("slice", "device"))
WEIGHTS = EVERYWHERE if OPTIONS.get("sharded", True) else PartitionSpec()
optimizer = optax.adam(1e-2)


def record(name, **fields):
    with (FOLDER / f"{name}.jsonl").open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), "rank": jax.process_index(), **fields}) + "\n")


def sleep_in_the_step():
    threading.Event().wait()


def hold_the_gil():
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)


def compile_for_long():
    time.sleep(5)


def await_the_drain():
    while '"row": "heed-notice"' not in (FOLDER / "run/journal.jsonl").read_text():
        time.sleep(0.01)


def await_draining():
    while '"to": "DRAINING"' not in (FOLDER / "run/journal.jsonl").read_text():
        time.sleep(0.01)


def await_a_checkpoint():
    while '"event": "stored"' not in (FOLDER / "run/journal.jsonl").read_text():
        time.sleep(0.01)


def await_a_spare():
    while "stands by" not in (FOLDER / "output").read_text():
        time.sleep(0.01)


def start_a_helper():
    subprocess.Popen([sys.executable, "-c", "import threading; threading.Event().wait()"])


def raise_a_bug():
    raise ZeroDivisionError("my own bug")


def raise_an_ecc_error():
    raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ECC_UNCORRECTABLE: uncorrectable ECC error encountered")


def find_a_service_unavailable():
    raise jax.errors.JaxRuntimeError("UNAVAILABLE: failed to connect to all addresses")


def find_the_tpu_busy():
    raise RuntimeError("Unable to initialize backend 'tpu': open(/dev/vfio/0): Device or resource busy")


def miscompute_the_device_check():
    from elastic_fsm.training import probe

    probe._increment = lambda values: values


def reverse_the_process_indices():
    """On a TPU they follow the wiring. The CPU backend takes its index from this private name as it starts."""
    from jax._src.distributed import global_state

    rank = global_state.process_id
    global_state.process_id = global_state.num_processes - 1 - rank
    jax.devices()
    global_state.process_id = rank


def report_setup():
    """Also whether JAX would write a GPU's program to the cache, asked of the function that does so."""
    from jax._src import compilation_cache, compiler

    written, real = [], compilation_cache.put_executable_and_time
    compilation_cache.put_executable_and_time = lambda *arguments: written.append(arguments)
    state, rank = jax._src.distributed.global_state, jax._src.distributed.global_state.process_id
    state.process_id = 0  # the only one that writes for a GPU
    compiler._cache_write("key", 100.0, "step", types.SimpleNamespace(platform="gpu"), None, [])
    compilation_cache.put_executable_and_time, state.process_id = real, rank
    record(
        "setup",
        attempt=int(os.environ["ELASTIC_FSM_ATTEMPT"]),
        megascale={name[10:]: text for name, text in os.environ.items() if name.startswith("MEGASCALE_")},
        cache=jax.config.jax_compilation_cache_dir,
        caches_gpu=bool(written),
    )


def misbehave(attempt, step, index):
    for *when, what in OPTIONS.get("faults", ()):
        if when in ([attempt, step, index], [0, step, index]):
            if what.startswith("SIG"):
                os.kill(os.getpid(), signal.Signals[what])
            else:
                globals()[what]()


class Samples:
    """Numbers the samples, whatever the size. The batch shrinks with the job."""

    def __init__(self, ctx):
        self.size, self.served = ctx.scale(BATCH) if OPTIONS.get("scaled") else BATCH, 0

    def __next__(self):
        if self.served >= self.size * OPTIONS.get("batches", {}).get(str(jax.process_index()), float("inf")):
            raise StopIteration
        self.served += self.size
        return np.arange(self.served - self.size, self.served, dtype=np.int32)

    def get_state(self):
        return [self.served, jax.process_index()] if OPTIONS.get("own_position") else [self.served]

    def set_state(self, position):
        assert position[1:] in ([], [jax.process_index()])
        self.served = position[0]


class Log(Listener):
    def on_log(self, step, attempt, values):
        record("log", step=step, loss=values["loss"])

    def on_rollback(self, step):
        record("log", rollback=step)

    def on_transition(self, transition):
        record("transitions", event=transition.event, to=transition.to.name)


def place(values, ctx, spec):
    return jax.make_array_from_callback(values.shape, NamedSharding(ctx.mesh, spec), lambda index: values[index])


def mine():
    return jax.process_index() if OPTIONS.get("own_position") else 0


def init_fn(ctx):
    weights = place(np.linspace(-1, 1, ROWS * 8, dtype=np.float32).reshape(ROWS, 8), ctx, WEIGHTS)
    trained = {"weights": weights, "adam": optimizer.init(weights), "key": jax.random.key(0)}
    trained["seen"] = place(np.zeros(2**17, np.int32), ctx, PartitionSpec())
    return {"trained": trained, "steps": 0, "mine": mine(), "my_key": jax.random.fold_in(jax.random.key(1), mine())}


@functools.partial(jax.jit, donate_argnums=0)
def train(state, samples):
    key, noise = jax.random.split(state["key"])
    x = jnp.sin(samples[:, None] * jnp.arange(ROWS)) + jax.random.normal(noise, (len(samples), ROWS)) / 10
    loss, gradients = jax.value_and_grad(lambda weights: jnp.mean((x @ weights - x[:, :8]) ** 2))(state["weights"])
    updates, adam = optimizer.update(gradients, state["adam"])
    weights = jax.lax.with_sharding_constraint(state["weights"] + updates, WEIGHTS)
    return {"weights": weights, "adam": adam, "key": key, "seen": state["seen"].at[samples].add(1)}, loss


def told_to_finish(ctx, loss):
    """Rank 0 looks for the file, now and then, and tells the others."""
    if OPTIONS.get("steps", 0) is not None or ctx.step % 10:
        return False
    loss.block_until_ready()  # gloo needs every rank's collectives in one order
    with jax.set_mesh(None):
        return bool(multihost_utils.broadcast_one_to_all(np.int32((FOLDER / "finish").exists())))


def step_fn(state, ctx):
    by_index = ctx.slices[jax.process_index() * len(ctx.slices) // jax.process_count()]
    index = int(os.environ.get("ELASTIC_FSM_SLICE", by_index))
    record("steps", attempt=ctx.attempt, step=ctx.step, slice=index, slices=ctx.slices, time=time.time())
    misbehave(ctx.attempt, ctx.step, index)
    trained, loss = train(state["trained"], place(next(ctx.data), ctx, EVERYWHERE))
    ctx.log(loss=loss)
    time.sleep(OPTIONS.get("pause", 0))
    if ctx.attempt == OPTIONS.get("last_attempt") or told_to_finish(ctx, loss):
        ctx.finish()
    if OPTIONS.get("own_position"):
        keys = [
            np.asarray(jax.random.key_data(key))
            for key in (state["my_key"], jax.random.fold_in(jax.random.key(1), mine()))
        ]
        assert (state["mine"], np.array_equal(*keys)) == (mine(), True)
    return state | {"trained": trained, "steps": state["steps"] + 1}


def probe():
    record("probes")
    return [index for index in range(3) if not (FOLDER / f"down-{index}").exists()]


if "ELASTIC_FSM_SLICE" in os.environ:
    misbehave(int(os.environ["ELASTIC_FSM_ATTEMPT"]), -1, int(os.environ["ELASTIC_FSM_SLICE"]))
if OPTIONS.get("report_setup"):
    report_setup()
if OPTIONS.get("shared_memory"):  # as a data loader would; its name is noted first, so that no leak goes unseen
    name = f"train-{secrets.token_hex(8)}"
    with (FOLDER / "shared-memory").open("a") as names:
        names.write(f"{name}\n")
    resource_tracker.register(f"/{name}", "shared_memory")
    batch = SharedMemory(name, create=True, size=1)
if "COORDINATOR" in os.environ:  # as a launcher's script would
    address, count, rank = os.environ["COORDINATOR"].split()
    jax.distributed.initialize(
        address, int(count), int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
    )

result = run_with_policy(
    step_fn,
    OPTIONS.get("policy", "pause_resume"),
    init_fn=init_fn,
    data=Samples,
    num_steps=OPTIONS.get("steps", 30),
    run_dir=OPTIONS.get("run_dir"),
    slices=jax.process_count(),
    probe=probe if OPTIONS.get("probe") else None,
    listeners=[Log()],
)
trained = result.state["trained"] | {"key": jax.random.key_data(result.state["trained"]["key"])}
whole = jax.jit(lambda tree: tree, out_shardings=NamedSharding(trained["seen"].sharding.mesh, PartitionSpec()))(trained)
digest = hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(whole))).hexdigest()
seen = np.trim_zeros(np.asarray(whole["seen"]), "b")
shard = result.state["trained"]["weights"].addressable_shards[0].data.shape
record(
    "result",
    digest=digest,
    step=result.step,
    steps=result.state["steps"],
    seen=sorted(set(seen.tolist())),
    samples=len(seen),
    shard=shard,
)
left_open = (FOLDER / "left-open").open("a")
left_open.write(f"{result.step}\n")
