"""Holds what steps give to `ctx.log` until the devices have computed it."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elastic_fsm.checkpoint.tree_structure import is_prng_key
from elastic_fsm.runtime.listeners import ListenerDispatcher

_copy = jax.jit(jnp.copy)


class LoggedValues:
    def __init__(self, listeners: ListenerDispatcher, attempt: int) -> None:
        self._listeners = listeners
        self._attempt = attempt
        self._pending: collections.deque[tuple[int, list[str], list[Any], Any]] = collections.deque()

    def add(self, step: int, values: dict[str, Any]) -> None:
        if self._listeners:
            leaves, treedef = jax.tree.flatten(list(values.values()))
            if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
                raise TypeError("ctx.log was called inside a jitted function; return the value, and log it in step_fn")
            with jax.set_mesh(None):
                self._pending.append((step, list(values), [_keep(leaf) for leaf in leaves], treedef))

    def deliver(self, wait: bool) -> None:
        """Passes on what is ready, in order; with `wait`, all. Raises the error that a value carries."""
        while self._pending:
            step, names, leaves, treedef = self._pending[0]
            if not wait and not all(leaf.is_ready() for leaf in leaves if hasattr(leaf, "is_ready")):
                return
            values = treedef.unflatten(map(_on_host, leaves))
            self._listeners.dispatch("on_log", step, self._attempt, dict(zip(names, values, strict=True)))
            self._pending.popleft()


def _keep(leaf: Any) -> Any:
    """A copy, because the next step may donate or overwrite the original."""
    if isinstance(leaf, jax.Array):
        leaf = jax.random.key_data(leaf) if is_prng_key(leaf) else leaf
        return _copy(leaf.addressable_data(0) if leaf.is_fully_replicated else leaf)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _on_host(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    array = np.asarray(leaf.block_until_ready())
    return array if array.ndim else array.item()
