"""A two-layer network with Adam, whose weights are replicated, and the ways in which its numbers can go wrong.

Tests import it to run it in one process. As a script it is `watched.py FOLDER [JSON options]`, as `train.py` is.
"""

import functools
import hashlib
import json
import os
import random
import signal
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from elastic_fsm import run_with_policy
from elastic_fsm.testing.corruption import with_flipped_bit

BATCH, WIDTH = 24, 32
optimizer = optax.adam(1e-2)


class Counter:
    """Gives the batches' numbers, leaving out those in `without`."""

    def __init__(self, without=(), end=None):
        self.served, self.without, self.end = 0, without, end

    def __next__(self):
        while self.served in self.without:
            self.served += 1
        if self.served == self.end:
            raise StopIteration
        self.served += 1
        return self.served - 1

    def get_state(self):
        return self.served

    def set_state(self, served):
        self.served = served


def place(values, ctx, *spec):
    return jax.make_array_from_callback(values.shape, NamedSharding(ctx.mesh, PartitionSpec(*spec)), values.__getitem__)


def init_fn(ctx):
    values = np.random.default_rng(0).normal(0, 0.2, (2, WIDTH, WIDTH)).astype(np.float32)
    weights = [place(layer, ctx) for layer in values]
    return {"weights": weights, "adam": optimizer.init(weights)}


@functools.partial(jax.jit, donate_argnums=0)
def train(state, x):
    def loss_of(weights):
        return jnp.mean((jnp.tanh(x @ weights[0]) @ weights[1] - jnp.sin(3 * x)) ** 2)

    loss, gradients = jax.value_and_grad(loss_of)(state["weights"])
    updates, adam = optimizer.update(gradients, state["adam"])
    state = {"weights": optax.apply_updates(state["weights"], updates), "adam": adam}
    return jax.lax.with_sharding_constraint(state, PartitionSpec()), loss


@dataclass
class Job:
    steps: int = 40
    draws: int = 0  # batches a step from `data=`; with 0 the job goes by `ctx.data_step`
    without: list = field(default_factory=lambda: [0, 0])  # the range of data steps that this job never has
    poisoned: list = field(default_factory=list)  # numbers of batches
    nan_at: list = field(default_factory=list)  # [attempt, step]; an attempt of 0 is all
    corrupt: list | None = None  # [slice, from which step]
    flip: list | None = None  # likewise
    kill_after_skip: bool = False
    pause: float = 0.0
    noise: float = 0.0  # each worker also sleeps up to this long, at random
    hiccups: float = 0.0  # the chance that a worker sleeps for ten times `noise` in a step
    computes: float = 0.0  # the processor time that each worker spends on a step's batch
    slow: list | None = None  # [slice, from which step, by how many seconds]
    waits: bool = False  # for the loss, inside the step
    folder: Path | None = None

    def data(self, ctx):
        return Counter(range(self.without[0] * self.draws, self.without[1] * self.draws))

    def step_fn(self, state, ctx):
        own_slice = int(os.environ.get("ELASTIC_FSM_SLICE", -1))
        if self.folder and jax.process_index() == 0:
            self._record("steps", attempt=ctx.attempt, step=ctx.step, slices=ctx.slices, time=time.time())
        if self.kill_after_skip and ctx.data_step > ctx.step and own_slice == 1 and self._is_first_time("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        is_slow = self.slow and own_slice == self.slow[0] and ctx.step >= self.slow[1]
        time.sleep(self.pause + random.uniform(0, self.noise) + (self.slow[2] if is_slow else 0))
        time.sleep(10 * self.noise * (random.random() < self.hiccups))
        computed = time.thread_time() + self.computes
        while time.thread_time() < computed:
            pass
        for number in [next(ctx.data) for _ in range(self.draws)] or [self._batch_number(ctx)]:
            x = np.random.default_rng(number).normal(size=(BATCH, WIDTH)).astype(np.float32)
            if number in self.poisoned or [ctx.attempt, ctx.step] in self.nan_at or [0, ctx.step] in self.nan_at:
                x[0] = np.nan
            if self.corrupt and self.corrupt[0] in ctx.slices and ctx.step >= self.corrupt[1]:
                x.reshape(len(ctx.slices), -1)[ctx.slices.index(self.corrupt[0])] = np.nan  # only its own rows
            state, loss = train(state, place(x, ctx, ("slice", "device")))
        ctx.log(loss=float(loss) if self.waits else loss)
        if self.flip and self.flip[0] in ctx.slices and ctx.step == self.flip[1]:
            state = with_flipped_bit(state, [ctx.mesh.devices[ctx.slices.index(self.flip[0]), -1]])
        return state

    def run(self, policy, **options):
        data = self.data if self.draws else None
        return run_with_policy(self.step_fn, policy, init_fn=init_fn, data=data, num_steps=self.steps, **options)

    def _batch_number(self, ctx):
        start, stop = self.without
        return ctx.data_step + (stop - start) * (ctx.data_step >= start)

    def _is_first_time(self, name):
        is_first = not (self.folder / name).exists()
        (self.folder / name).touch()
        return is_first

    def _record(self, name, **fields):
        with (self.folder / f"{name}.jsonl").open("a") as file:
            file.write(json.dumps({"rank": jax.process_index(), **fields}) + "\n")


def digest(state):
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state))).hexdigest()


if __name__ == "__main__":
    options = json.loads(sys.argv[2])
    policy, run_dir = options.pop("policy", "pause_resume"), options.pop("run_dir", None)
    job = Job(folder=Path(sys.argv[1]), **options)
    (job.folder / f"pid-{os.environ.get('ELASTIC_FSM_SLICE')}").write_text(str(os.getpid()))
    if "COORDINATOR" in os.environ:  # as a launcher's script would
        address, count, rank = os.environ["COORDINATOR"].split()
        jax.distributed.initialize(
            address, int(count), int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
        )
    result = job.run(policy, run_dir=run_dir, slices=jax.process_count())
    job._record("result", digest=digest(result.state), step=result.step)
