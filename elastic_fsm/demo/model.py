"""A byte-level transformer, sharded over every device, that learns the standard library's own sources."""

import functools
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from elastic_fsm.api import jit
from elastic_fsm.training.job import Context

# The width and the batch divide over 2, 4, 6 and 8 devices, so every number of slices fits.
WIDTH, BATCH = 72, 24
LAYERS, HEADS, CONTEXT, VOCABULARY = 2, 4, 48, 256
TEXT_FILES = 40

_LAYER_SIZE = 8 * WIDTH * WIDTH  # attention, and a hidden layer twice as wide
_EVERYWHERE = ("slice", "device")
_BY_ROW = PartitionSpec(_EVERYWHERE)
_OPTIMIZER = optax.adamw(4e-3)

State = dict[str, Any]


@functools.cache
def corpus() -> Any:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))[:TEXT_FILES]
    return np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)


class Batches:
    """Random windows of the text. Its position does not depend on the number of slices."""

    def __init__(self, ctx: Context) -> None:
        self._mesh = ctx.mesh
        self._served = 0

    def __next__(self) -> Any:
        starts = np.random.default_rng(self._served).integers(len(corpus()) - CONTEXT, size=(BATCH, 1))
        self._served += 1
        return _place(corpus()[starts + np.arange(CONTEXT + 1)].astype(np.int32), self._mesh)

    def get_state(self) -> int:
        return self._served

    def set_state(self, served: int) -> None:
        self._served = served


def _place(values: Any, mesh: Any) -> Any:
    """Shards `values` by row over the mesh. Each process has all of them, and keeps only its own rows."""
    return jax.make_array_from_callback(values.shape, NamedSharding(mesh, _BY_ROW), values.__getitem__)


def init_fn(ctx: Context, layers: int = LAYERS) -> State:
    """The first state. The weights are one vector, so a step needs only two collectives, which are slow on CPUs."""
    count = WIDTH * (VOCABULARY + CONTEXT) + layers * _LAYER_SIZE
    params = _place(np.random.default_rng(0).normal(0, 0.05, count).astype(np.float32), ctx.mesh)
    return {"params": params, "optimizer": _OPTIMIZER.init(params), "key": jax.random.key(0)}


def step_fn(state: State, ctx: Context, rate: float = 1.0) -> State:
    """`rate` multiplies the learning rate. A large one makes the model diverge."""
    state, loss = train(state, next(ctx.data), rate)
    ctx.log(loss=loss, slices=len(ctx.slices))
    return state


def update(state: State, tokens: Any, rate: float = 1.0) -> tuple[State, Any]:
    key, dropout_key = jax.random.split(state["key"])
    kept = jax.random.bernoulli(dropout_key, 0.95, (len(tokens), CONTEXT, 1))
    loss, gradients = jax.shard_map(
        _gradients, in_specs=_BY_ROW, out_specs=(PartitionSpec(), _BY_ROW), check_vma=False
    )(state["params"], tokens, kept)
    updates, optimizer = _OPTIMIZER.update(gradients, state["optimizer"], state["params"])
    return {"params": state["params"] + rate * updates, "optimizer": optimizer, "key": key}, loss


train: Callable[..., tuple[State, Any]] = jit(update, donate_argnums=0)


def _gradients(own_params: Any, tokens: Any, kept: Any) -> tuple[Any, Any]:
    """On each device: the whole batch's loss, and its gradient for this device's share of the weights."""
    loss, gradients = jax.value_and_grad(_loss)(jax.lax.all_gather(own_params, _EVERYWHERE, tiled=True), tokens, kept)
    mean = jax.lax.pmean(jnp.append(gradients, loss), _EVERYWHERE)
    share = len(own_params)
    return mean[-1], jax.lax.dynamic_slice_in_dim(mean, jax.lax.axis_index(_EVERYWHERE) * share, share)


def _loss(params: Any, tokens: Any, kept: Any) -> Any:
    embedding, position, layers = jnp.split(params.reshape(-1, WIDTH), [VOCABULARY, VOCABULARY + CONTEXT])
    x = (embedding[tokens[:, :-1]] + position) * kept
    x, _ = jax.lax.scan(_layer, x, layers.reshape(-1, _LAYER_SIZE // WIDTH, WIDTH))
    logits = jax.nn.standardize(x) @ embedding.T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def _layer(x: Any, weights: Any) -> tuple[Any, None]:
    qkv, out, up, down = jnp.split(weights, [3 * WIDTH, 4 * WIDTH, 6 * WIDTH])
    heads = (jax.nn.standardize(x) @ qkv.T).reshape(*x.shape[:2], 3 * HEADS, -1)
    attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
    x += attended.reshape(x.shape) @ out
    return x + jax.nn.relu(jax.nn.standardize(x) @ up.T) @ down, None
