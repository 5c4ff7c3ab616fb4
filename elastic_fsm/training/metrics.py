"""Holds what steps give to `ctx.log` until the devices have computed it."""

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elastic_fsm.checkpoint.tree_structure import is_prng_key
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime.listeners import ListenerDispatcher
from elastic_fsm.training.programs.checks import ProgramChecks

_copy = jax.jit(jnp.copy)


class LoggedValues:
    """One attempt's queue of `ctx.log` calls. It passes them to the listeners without blocking the step loop."""

    def __init__(self, listeners: ListenerDispatcher, attempt: int, policy: Policy, checks: ProgramChecks) -> None:
        self.on_values: Callable[[int, Mapping[str, Any]], None] = lambda step, values: None  # it may raise
        self.scores: dict[str, float] = {}  # the newest reading of what `checkpoint.keep_best` goes by, if finite
        self._score_name = policy.checkpoint.keep_best.by
        self._names_read = {self._score_name, *policy.numerics.watch}
        # A copy delays the next step on the devices. A value that is only watched goes without, unless it is donated.
        self._names_not_copied = set() if listeners else set(policy.numerics.watch) - {self._score_name}
        self._listeners = listeners
        self._attempt = attempt
        self._checks = checks
        self._pending: collections.deque[tuple[int, list[str], list[Any], Any]] = collections.deque()

    def add(self, step: int, values: dict[str, Any]) -> None:
        """Queues copies of the values, if anything will read them."""
        if not self._listeners:
            values = {name: value for name, value in values.items() if name in self._names_read}
        if self._listeners or values:
            leaves, treedef = jax.tree.flatten(list(values.values()))
            if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
                raise TypeError("ctx.log was called inside a jitted function; return the value, and log it in step_fn")
            if not (self._names_not_copied.issuperset(values) and all(isinstance(leaf, jax.Array) for leaf in leaves)):
                with jax.set_mesh(None):
                    leaves = list(map(_private_copy, leaves))
            self._pending.append((step, list(values), leaves, treedef))

    def clear(self) -> None:
        self._pending.clear()

    def deliver(self, wait: bool) -> None:
        """Dispatches the values that are ready, in order; with `wait`, all of them. It holds back all that
        a kept program has computed, until that is confirmed.

        Raises the error of the computation behind a value, if that failed.
        """
        while self._pending and not self._checks.are_pending:
            step, names, leaves, treedef = self._pending[0]
            if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves):
                self._names_not_copied.difference_update(names)  # this reading is lost, and later ones will not be
                self._pending.popleft()
                continue
            if not wait and not all(leaf.is_ready() for leaf in leaves if hasattr(leaf, "is_ready")):
                return
            values = dict(zip(names, treedef.unflatten(map(_on_host, leaves)), strict=True))
            self._listeners.dispatch("on_log", step, self._attempt, values)
            self._pending.popleft()
            if self._score_name in values:
                score = as_number(values[self._score_name], f"checkpoint.keep_best goes by {self._score_name}")
                self.scores = {self._score_name: score} if math.isfinite(score) else {}
            self.on_values(step, values)


def as_number(value: Any, use: str) -> float:
    """`use` says, for the error, which setting needs it."""
    try:
        return value if type(value) is float else float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise TypeError(f"{use}, which must be one number") from None


def _private_copy(leaf: Any) -> Any:
    """Copies an array, because the next step may donate or overwrite the original."""
    if isinstance(leaf, jax.Array):
        leaf = jax.random.key_data(leaf) if is_prng_key(leaf) else leaf
        return _copy(leaf.addressable_data(0) if leaf.is_fully_replicated else leaf)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _on_host(leaf: Any) -> Any:
    """Converts a JAX array to NumPy, or to a Python number if it is a scalar."""
    if not isinstance(leaf, jax.Array):
        return leaf
    array = np.asarray(leaf.block_until_ready())
    return array if array.ndim else array.item()
