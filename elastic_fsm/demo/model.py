"""A byte-level transformer, sharded over every device, that learns the standard library's own sources."""

import functools
import sysconfig
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from elastic_fsm.training.job import Context

# The width and the batch divide over 2, 4, 6 and 8 devices, so every number of slices fits.
WIDTH, BATCH = 72, 24
LAYERS, HEADS, CONTEXT, VOCABULARY = 2, 4, 48, 256
TEXT_FILES = 40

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
        self._sharding = NamedSharding(ctx.mesh, _BY_ROW)
        self._served = 0

    def __next__(self) -> Any:
        starts = np.random.default_rng(self._served).integers(len(corpus()) - CONTEXT, size=(BATCH, 1))
        self._served += 1
        return jax.device_put(corpus()[starts + np.arange(CONTEXT + 1)].astype(np.int32), self._sharding)

    def get_state(self) -> int:
        return self._served

    def set_state(self, served: int) -> None:
        self._served = served


def init_fn(ctx: Context) -> State:
    random = np.random.default_rng(0)

    def weights(rows: int, columns: int) -> Any:
        values = random.normal(0, 0.05, (rows, columns)).astype(np.float32)
        return jax.device_put(values, NamedSharding(ctx.mesh, _BY_ROW))

    widths = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 2 * WIDTH), "down": (2 * WIDTH, WIDTH)}
    params = {
        "embedding": weights(WIDTH, VOCABULARY),
        "position": weights(CONTEXT, WIDTH),
        "layers": [{name: weights(*shape) for name, shape in widths.items()} for _ in range(LAYERS)],
    }
    return {"params": params, "optimizer": _OPTIMIZER.init(params), "key": jax.random.key(0)}


def step_fn(state: State, ctx: Context) -> State:
    state, loss = _train(state, next(ctx.data))
    ctx.log(loss=loss, slices=len(ctx.slices))
    return state


@functools.partial(jax.jit, donate_argnums=0)
def _train(state: State, tokens: Any) -> tuple[State, Any]:
    key, dropout_key = jax.random.split(state["key"])
    loss, gradients = jax.value_and_grad(_loss)(state["params"], tokens, dropout_key)
    updates, optimizer = _OPTIMIZER.update(gradients, state["optimizer"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    params, optimizer = jax.tree.map(_by_row, (params, optimizer))
    return {"params": params, "optimizer": optimizer, "key": key}, loss


def _by_row(array: Any) -> Any:
    return jax.lax.with_sharding_constraint(array, _BY_ROW if array.ndim else PartitionSpec())


def _loss(params: State, tokens: Any, dropout_key: Any) -> Any:
    params = jax.lax.with_sharding_constraint(params, PartitionSpec())
    x = params["embedding"].T[tokens[:, :-1]] + params["position"]
    x = _by_row(x * jax.random.bernoulli(dropout_key, 0.95, (*x.shape[:2], 1)))
    for layer in params["layers"]:
        heads = (jax.nn.standardize(x) @ layer["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x += attended.reshape(x.shape) @ layer["out"]
        x += jax.nn.relu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    logits = jax.nn.standardize(x) @ params["embedding"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
