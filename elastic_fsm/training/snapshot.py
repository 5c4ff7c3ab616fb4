"""A whole copy of the state in host memory, and the ways from the devices to it and back."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from elastic_fsm.machine.schedule import Progress
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.training import plain, transfer
from elastic_fsm.training.layout import Layout, Site
from elastic_fsm.training.structure import Signature, describe_leaf, flatten, is_prng_key


@dataclass(frozen=True)
class Leaf:
    """`value` is a NumPy array, a plain value or a function. The rest is what NumPy forgets of a JAX array."""

    path: str
    value: Any
    description: str
    weak_type: bool = False
    key_impl: str | None = None


@dataclass(frozen=True)
class Bookmark:
    """All that a run needs, beside its state, to go on from a step."""

    progress: Progress
    position: Any  # of the data iterator, encoded, in a list; None if there is no iterator
    finished_within: int | None  # the `num_steps` under which a step called `ctx.finish()`
    first_signature: Signature

    def is_complete(self, num_steps: int | None) -> bool:
        if num_steps is None:
            return self.finished_within is not None
        return num_steps <= max(self.progress.step, self.finished_within or 0)


@dataclass(frozen=True, eq=False)
class Snapshot:
    bookmark: Bookmark
    layout: Layout
    treedef: Any
    leaves: Sequence[Leaf]

    @property
    def step(self) -> int:
        return self.bookmark.progress.step

    @property
    def nbytes(self) -> int:
        return sum(getattr(leaf.value, "nbytes", 0) for leaf in self.leaves)

    def shapes(self) -> Any:
        """The state, with a `ShapeDtypeStruct` for each JAX array."""
        placements = self.layout.placements
        return self.treedef.unflatten(
            _shape(leaf, placements[leaf.path].shape) if leaf.path in placements else leaf.value for leaf in self.leaves
        )


def _shape(leaf: Leaf, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    dtype = jax.random.key_dtype(leaf.key_impl) if leaf.key_impl else leaf.value.dtype
    return jax.ShapeDtypeStruct(shape, dtype)


def require_saveable(paths: Sequence[str], leaves: Sequence[Any]) -> None:
    for path, leaf in zip(paths, leaves, strict=True):
        if isinstance(leaf, jax.Array) or _is_function(leaf):
            continue
        try:
            plain.encode(np.empty(0, leaf.dtype) if type(leaf) is np.ndarray else leaf)
        except TypeError as error:
            raise TypeError(f"{path}: {error}; keep arrays, numbers and text in the state") from None


def _is_function(leaf: Any) -> bool:
    """A function is not saved. An object that is merely callable may be a model, whose weights would be lost."""
    return isinstance(leaf, functools.partial) or (callable(leaf) and hasattr(leaf, "__name__"))


def capture(state: Any, bookmark: Bookmark, layout: Layout, site: Site, donor: Snapshot | None) -> Snapshot:
    """Copies the state into `donor`'s buffers, where they fit. Raises any error that an array carries."""
    paths, values, treedef = flatten(state)
    require_saveable(paths, values)
    spare = {leaf.path: leaf.value for leaf in donor.leaves} if donor else {}
    leaves, arrays, buffers = [], [], []
    for path, value in zip(paths, values, strict=True):
        if not isinstance(value, jax.Array):
            leaves.append(Leaf(path, _private(value), describe_leaf(value)))
            continue
        is_key = is_prng_key(value)
        array = jax.random.key_data(value) if is_key else value
        arrays.append(array)
        buffers.append(_buffer_for(array, spare.pop(path, None)))
        key_impl = str(jax.random.key_impl(value)) if is_key else None
        leaves.append(Leaf(path, buffers[-1], describe_leaf(value), array.weak_type, key_impl))
    jax.block_until_ready(arrays)
    transfer.to_host(arrays, buffers)
    return Snapshot(bookmark, layout.seen(paths, values, site), treedef, leaves)


def _buffer_for(array: jax.Array, old: Any) -> Any:
    fits = isinstance(old, np.ndarray) and (old.shape, old.dtype) == (array.shape, array.dtype)
    return old if fits and old.flags.writeable else np.empty(array.shape, array.dtype)


def _private(value: Any) -> Any:
    return value if callable(value) else copy.deepcopy(value)


def place(snapshot: Snapshot, shardings: Mapping[str, NamedSharding]) -> Any:
    """The state, back on the devices."""
    on_devices = [leaf for leaf in snapshot.leaves if leaf.path in shardings]
    arrays = transfer.to_devices([leaf.value for leaf in on_devices], [shardings[leaf.path] for leaf in on_devices])
    placed = {leaf.path: _retyped(leaf, array) for leaf, array in zip(on_devices, arrays, strict=True)}
    return snapshot.treedef.unflatten(
        placed[leaf.path] if leaf.path in placed else _private(leaf.value) for leaf in snapshot.leaves
    )


def _retyped(leaf: Leaf, array: jax.Array) -> Any:
    if array.dtype != leaf.value.dtype:
        raise ElasticRuntimeError(
            f"{leaf.path} was saved as {leaf.value.dtype} and would come back as {array.dtype}; set jax_enable_x64"
        )
    if leaf.key_impl:
        typed = jax.random.wrap_key_data(array, impl=leaf.key_impl)
    elif leaf.weak_type:
        typed = jax.lax.convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)
    else:
        return array
    assert isinstance(array.sharding, NamedSharding)
    return jax.device_put(typed, array.sharding.update(spec=array.sharding.spec[: typed.ndim]))
