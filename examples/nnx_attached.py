"""A Flax NNX training loop, data-parallel over all devices. See nnx_plain.py and nnx_attached.py side by side."""

import sys
import time

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import elastic_fsm

STEPS, BATCH = int(sys.argv[1]) if sys.argv[1:] else 300, 48  # the batch divides over 1, 2, 3, 4, 6 or 8 devices

mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))


def batch(index):
    x = np.random.default_rng(index).normal(size=(BATCH, 8)).astype(np.float32)
    time.sleep(0.01)  # as if it were read from a disk
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, PartitionSpec("data")), x.__getitem__)


@jax.jit(out_shardings=NamedSharding(mesh, PartitionSpec()))
def create():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(8, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 8, rngs=rngs))
    return model, nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: ((model(x) - jax.numpy.sin(x)) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


def train(model, optimizer):
    for step in range(job.step, STEPS):
        loss = train_step(model, optimizer, batch(job.data_step))
        job.advance((model, optimizer), loss=loss)
        if step % 100 == 0 and jax.process_index() == 0:
            print(f"step {step}: loss {loss:.4f} on {mesh.size} devices")
    return model


with elastic_fsm.attach("replica_resize", run_dir="runs/nnx") as job:
    model = train(*job.restore(create()))
print(f"final weights: {np.asarray(model.layers[0].kernel[...]).sum():.9f}")
