"""Limits how many steps the host may dispatch before the devices have finished them.

JAX dispatches asynchronously. Without a limit the step counter would keep rising while a device hangs, and a device's
error would surface many steps late.
"""

import time
import weakref
from typing import Any

import jax
import jax.numpy as jnp

MAX_STRIDE = 64  # a stride is the number of steps between two waits for the devices
MAX_CPU_MESH_STRIDE = 4  # CPU collectives deadlock past 32 computations in flight, and a step may have several
STRIDE_SECONDS = 0.1  # how long a stride should take
MAX_CHECKS_BETWEEN_SCANS = 1024

# A marker becomes ready when its argument does, carries that argument's error, and survives its donation.
_marker_of = jax.jit(lambda array: jnp.zeros((), bool), keep_unused=True)


class InflightLimiter:
    """Makes the step loop wait for the devices once every `stride` steps.

    After each stride it dispatches a marker, a tiny computation that depends on the new state. It then waits for the
    previous stride's marker, so that the devices always have work queued.
    """

    def __init__(self, state: Any) -> None:
        self.stride = 1
        self.step_seconds = 0.0
        self.markers_passed = 0
        self._on_cpu_mesh = False
        self._marker: jax.Array | None = None
        self._path: tuple[Any, ...] | None = None  # of the leaf that markers are made from
        self._seen: dict[tuple[Any, ...], weakref.ref[jax.Array]] = {}
        self._checks = 0
        self._next_scan = 0
        self._scan_state(state)
        self._last_call = time.monotonic()

    def after_steps(self, state: Any, steps: int) -> None:
        """Call this after each stride of `steps` steps. It waits for the previous marker, and adapts `stride`."""
        leaf = self._changed_leaf(state)
        if self._on_cpu_mesh:
            # These devices share the host's cores, so running ahead of them gains nothing.
            self._marker = leaf
            longest = MAX_CPU_MESH_STRIDE
            self.wait_for_marker()
        else:
            marker = _mark(leaf)
            longest = MAX_STRIDE
            self.wait_for_marker()
            self._marker = marker
        now = time.monotonic()
        self.step_seconds = (now - self._last_call) / steps
        self._last_call = now
        self.stride = max(1, min(longest, 2 * self.stride, int(STRIDE_SECONDS / (self.step_seconds + 1e-9))))

    def wait_for_marker(self) -> None:
        """Waits for the pending marker, if any, and raises the error of any step before it."""
        if self._marker is not None:
            self._marker.block_until_ready()
            self._marker = None
            self.markers_passed += 1

    def _changed_leaf(self, state: Any) -> jax.Array | None:
        """Returns an array that the last steps wrote, or None.

        The same leaf is used for as long as it keeps changing, because flattening a large state is slow.
        """
        self._checks += 1
        if self._path is not None:
            leaf = _leaf_at(state, self._path)
            if isinstance(leaf, jax.Array) and leaf is not self._seen[self._path]():
                self._seen[self._path] = weakref.ref(leaf)
                return leaf
        elif self._checks < self._next_scan:
            return None
        self._next_scan = self._checks + min(self._checks, MAX_CHECKS_BETWEEN_SCANS)
        return self._scan_state(state)

    def _scan_state(self, state: Any) -> jax.Array | None:
        """Flattens the whole state, and chooses the leaf to make markers from among those that have changed."""
        arrays = {path: leaf for path, leaf in jax.tree.leaves_with_path(state) if isinstance(leaf, jax.Array)}
        changed = [path for path, leaf in arrays.items() if path not in self._seen or self._seen[path]() is not leaf]
        self._on_cpu_mesh = any(_spans_cpu_devices(arrays[path]) for path in changed)
        self._seen = {path: weakref.ref(leaf) for path, leaf in arrays.items()}
        self._path = (
            max(changed, key=lambda path: _marker_preference(arrays[path]), default=None) if self._checks else None
        )
        return None if self._path is None else arrays[self._path]


def _mark(leaf: jax.Array | None) -> jax.Array | None:
    if leaf is None:
        return None
    # The devices of a step wait for each other, so marking one shard is enough, at a tenth of the cost.
    with jax.set_mesh(None):
        return _marker_of(leaf.addressable_data(0))  # type: ignore[no-any-return]


def _spans_cpu_devices(leaf: jax.Array) -> bool:
    devices: set[Any] = leaf.sharding.device_set
    return len(devices) > 1 and next(iter(devices)).platform == "cpu"


def _marker_preference(leaf: jax.Array) -> tuple[bool, int]:
    # The largest array on a device is most likely a weight, whose new value depends on all of the step's work.
    return "host" not in (leaf.sharding.memory_kind or ""), leaf.size


def _leaf_at(node: Any, path: tuple[Any, ...]) -> Any:
    """Returns the leaf at this key path without flattening the tree, or None if it is no longer there."""
    try:
        for key in path:
            if isinstance(key, jax.tree_util.DictKey) and isinstance(node, dict):
                node = node[key.key]
            elif isinstance(key, jax.tree_util.SequenceKey) and isinstance(node, list | tuple):
                node = node[key.idx]
            elif isinstance(key, jax.tree_util.GetAttrKey) and key.name in getattr(node, "__dict__", ()):
                node = vars(node)[key.name]
            else:
                node = dict(jax.tree_util.flatten_one_level_with_keys(node)[0])[key]
    except (LookupError, ValueError):  # the state has changed its structure
        return None
    return node
