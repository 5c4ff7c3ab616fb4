"""A whole copy of the state in host memory, and the ways from the devices to it and back."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from elastic_fsm.machine.schedule import Progress
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.training import plain, transfer
from elastic_fsm.training.layout import Layout, Site
from elastic_fsm.training.quirks import Quirks
from elastic_fsm.training.structure import Signature, describe_leaf, flatten, is_prng_key


@dataclass(frozen=True)
class Leaf:
    """`value` is a NumPy array, a plain value or a function. The rest is what NumPy forgets of a JAX array."""

    path: str
    value: Any
    description: str
    weak_type: bool = False
    key_impl: str | None = None
    variants: list[Any] | None = None  # each process's value, encoded, if they differ


@dataclass(frozen=True)
class Bookmark:
    """All that a run needs, beside its state, to go on from a step."""

    progress: Progress
    position: Any  # of the data iterator, encoded, in a list: one for all processes, or one each; else None
    finished_within: int | None  # the `num_steps` under which a step called `ctx.finish()`
    first_signature: Signature
    quirks: Quirks = field(default_factory=Quirks)

    def to_json(self) -> dict[str, Any]:
        """Without the stepping time, which counts only within one call."""
        plain_fields = {name: getattr(self, name) for name in ("position", "finished_within", "first_signature")}
        return {"step": self.progress.step, **plain_fields, "quirks": vars(self.quirks)}

    @classmethod
    def from_json(cls, data: dict[str, Any], seconds: float = 0.0) -> "Bookmark":
        progress, quirks = Progress(data["step"], seconds), Quirks(**data.get("quirks", {}))
        return cls(progress, data["position"], data["finished_within"], data["first_signature"], quirks)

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


def survey(state: Any, bookmark: Bookmark, layout: Layout, site: Site) -> Snapshot:
    """A snapshot whose arrays are still on the devices, ready to be copied. Raises any error that one carries."""
    paths, values, treedef = flatten(state)
    require_saveable(paths, values)
    leaves = list(map(_leaf, paths, values))
    jax.block_until_ready([leaf.value for leaf in leaves if isinstance(leaf.value, jax.Array)])
    return Snapshot(replace(bookmark, quirks=Quirks.of(state)), layout.seen(paths, values, site), treedef, leaves)


def _leaf(path: str, value: Any) -> Leaf:
    if not isinstance(value, jax.Array):
        return Leaf(path, _private(value), describe_leaf(value))
    if is_prng_key(value):
        return Leaf(path, jax.random.key_data(value), describe_leaf(value), key_impl=str(jax.random.key_impl(value)))
    return Leaf(path, value, describe_leaf(value), value.weak_type)


def capture(surveyed: Snapshot, donor: Snapshot | None) -> Snapshot:
    """Copies the arrays into `donor`'s buffers, where they fit."""
    spare = {leaf.path: leaf.value for leaf in donor.leaves} if donor else {}
    arrays = {leaf.path: leaf.value for leaf in surveyed.leaves if isinstance(leaf.value, jax.Array)}
    buffers = {path: _buffer_for(array, spare.pop(path, None)) for path, array in arrays.items()}
    transfer.to_host(list(arrays.values()), list(buffers.values()))
    return replace(
        surveyed, leaves=[replace(leaf, value=buffers.get(leaf.path, leaf.value)) for leaf in surveyed.leaves]
    )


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
    leaves = [placed[leaf.path] if leaf.path in placed else _private(leaf.value) for leaf in snapshot.leaves]
    return snapshot.bookmark.quirks.restore(snapshot.treedef.unflatten(leaves))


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
