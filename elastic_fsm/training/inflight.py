"""Keeps the host a bounded way ahead of the devices, so that the step counter tells of finished work."""

import time
import weakref
from typing import Any

import jax
import jax.numpy as jnp

MAX_STRIDE = 64
MAX_CPU_MESH_STRIDE = 4  # CPU collectives deadlock past 32 computations in flight, and a step may have several
STRIDE_SECONDS = 0.1
MAX_CHECKS_BETWEEN_SCANS = 1024

# Its result is ready when its argument is, carries that argument's error, and outlives its donation.
_marker_of = jax.jit(lambda array: jnp.zeros((), bool), keep_unused=True)


class InflightLimiter:
    def __init__(self, state: Any) -> None:
        self.stride = 1
        self.step_seconds = 0.0
        self.markers_passed = 0
        self._on_cpu_mesh = False
        self._marker: jax.Array | None = None
        self._path: tuple[Any, ...] | None = None
        self._seen: dict[tuple[Any, ...], weakref.ref[jax.Array]] = {}
        self._checks = self._next_scan = 0
        self._scan_state(state)
        self._lap = time.monotonic()

    def after_steps(self, state: Any, steps: int) -> None:
        """After `steps` more steps: marks the newest, and waits for the previous mark."""
        leaf = self._changed_leaf(state)
        if self._on_cpu_mesh:
            # These devices share the host's cores, so running ahead of them gains nothing.
            self._marker, longest = leaf, MAX_CPU_MESH_STRIDE
            self.wait_for_marker()
        else:
            marker, longest = _mark(leaf), MAX_STRIDE
            self.wait_for_marker()
            self._marker = marker
        now = time.monotonic()
        self.step_seconds, self._lap = (now - self._lap) / steps, now
        self.stride = max(1, min(longest, 2 * self.stride, int(STRIDE_SECONDS / (self.step_seconds + 1e-9))))

    def wait_for_marker(self) -> None:
        """Waits for the newest mark, and raises the error that it carries."""
        if self._marker is not None:
            self._marker.block_until_ready()
            self._marker = None
            self.markers_passed += 1

    def _changed_leaf(self, state: Any) -> jax.Array | None:
        """An array that the steps wrote. Flattening a large model costs too much to do each time."""
        self._checks += 1
        if self._path is not None:
            leaf = _follow(state, self._path)
            if isinstance(leaf, jax.Array) and leaf is not self._seen[self._path]():
                self._seen[self._path] = weakref.ref(leaf)
                return leaf
        elif self._checks < self._next_scan:
            return None
        self._next_scan = self._checks + min(self._checks, MAX_CHECKS_BETWEEN_SCANS)
        return self._scan_state(state)

    def _scan_state(self, state: Any) -> jax.Array | None:
        arrays = {path: leaf for path, leaf in jax.tree.leaves_with_path(state) if isinstance(leaf, jax.Array)}
        changed = [path for path, leaf in arrays.items() if path not in self._seen or self._seen[path]() is not leaf]
        self._on_cpu_mesh = any(_spans_cpu_devices(arrays[path]) for path in changed)
        self._seen = {path: weakref.ref(leaf) for path, leaf in arrays.items()}
        self._path = max(changed, key=lambda path: _weight(arrays[path]), default=None) if self._checks else None
        return None if self._path is None else arrays[self._path]


def _mark(leaf: jax.Array | None) -> jax.Array | None:
    if leaf is None:
        return None
    # One shard is enough, and a tenth of the cost: the devices of a step wait for each other.
    with jax.set_mesh(None):
        return _marker_of(leaf.addressable_data(0))  # type: ignore[no-any-return]


def _spans_cpu_devices(leaf: jax.Array) -> bool:
    devices: set[Any] = leaf.sharding.device_set
    return len(devices) > 1 and next(iter(devices)).platform == "cpu"


def _weight(leaf: jax.Array) -> tuple[bool, int]:
    # The largest array is the likeliest to be a weight, which all of the step's work leads to.
    return "host" not in (leaf.sharding.memory_kind or ""), leaf.size


def _follow(node: Any, path: tuple[Any, ...]) -> Any:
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
