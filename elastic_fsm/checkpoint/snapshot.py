"""A whole copy of the state in host memory, and the ways from the devices to it and back."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from elastic_fsm.checkpoint import json_values, transfer
from elastic_fsm.checkpoint.layout import ActiveMesh, Layout
from elastic_fsm.checkpoint.tree_aliases import TreeAliases
from elastic_fsm.checkpoint.tree_structure import Signature, describe_leaf, flatten, is_prng_key
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.runtime.errors import ElasticRuntimeError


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
class CheckpointMetadata:
    """All that a run needs, beside its state, to go on from a step."""

    progress: Progress
    position: Any  # of the data iterator, encoded, in a list: one for all processes, or one each; else None
    finished_within: int | None  # the `num_steps` under which a step called `ctx.finish()`
    first_signature: Signature
    aliases: TreeAliases = field(default_factory=TreeAliases)

    def to_json(self) -> dict[str, Any]:
        """Without the stepping time, which counts only within one call."""
        plain_fields = {name: getattr(self, name) for name in ("position", "finished_within", "first_signature")}
        return {"step": self.progress.step, **plain_fields, "quirks": vars(self.aliases)}

    @classmethod
    def from_json(cls, data: dict[str, Any], seconds: float = 0.0) -> "CheckpointMetadata":
        progress, aliases = Progress(data["step"], seconds), TreeAliases(**data.get("quirks", {}))
        return cls(progress, data["position"], data["finished_within"], data["first_signature"], aliases)

    def is_complete(self, num_steps: int | None) -> bool:
        if num_steps is None:
            return self.finished_within is not None
        return num_steps <= max(self.progress.step, self.finished_within or 0)


@dataclass(frozen=True, eq=False)
class StateSnapshot:
    metadata: CheckpointMetadata
    layout: Layout
    treedef: Any
    leaves: Sequence[Leaf]

    @property
    def step(self) -> int:
        return self.metadata.progress.step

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
            json_values.encode(np.empty(0, leaf.dtype) if type(leaf) is np.ndarray else leaf)
        except TypeError as error:
            raise TypeError(f"{path}: {error}; keep arrays, numbers and text in the state") from None


def _is_function(leaf: Any) -> bool:
    """A function is not saved. An object that is merely callable may be a model, whose weights would be lost."""
    return isinstance(leaf, functools.partial) or (callable(leaf) and hasattr(leaf, "__name__"))


def flatten_state(state: Any, metadata: CheckpointMetadata, layout: Layout, active_mesh: ActiveMesh) -> StateSnapshot:
    """A snapshot whose arrays are still on the devices, ready to be copied. Raises any error that one carries."""
    paths, values, treedef = flatten(state)
    require_saveable(paths, values)
    leaves = list(map(_leaf, paths, values))
    jax.block_until_ready([leaf.value for leaf in leaves if isinstance(leaf.value, jax.Array)])
    return StateSnapshot(
        replace(metadata, aliases=TreeAliases.of(state)), layout.seen(paths, values, active_mesh), treedef, leaves
    )


def _leaf(path: str, value: Any) -> Leaf:
    if not isinstance(value, jax.Array):
        return Leaf(path, _private(value), describe_leaf(value))
    if is_prng_key(value):
        return Leaf(path, jax.random.key_data(value), describe_leaf(value), key_impl=str(jax.random.key_impl(value)))
    return Leaf(path, value, describe_leaf(value), value.weak_type)


def capture(flattened: StateSnapshot, reusable: StateSnapshot | None) -> StateSnapshot:
    """Copies the arrays into `donor`'s buffers, where they fit."""
    spare = {leaf.path: leaf.value for leaf in reusable.leaves} if reusable else {}
    arrays = {leaf.path: leaf.value for leaf in flattened.leaves if isinstance(leaf.value, jax.Array)}
    buffers = {path: _buffer_for(array, spare.pop(path, None)) for path, array in arrays.items()}
    transfer.to_host(list(arrays.values()), list(buffers.values()))
    return replace(
        flattened, leaves=[replace(leaf, value=buffers.get(leaf.path, leaf.value)) for leaf in flattened.leaves]
    )


def _buffer_for(array: jax.Array, old: Any) -> Any:
    fits = isinstance(old, np.ndarray) and (old.shape, old.dtype) == (array.shape, array.dtype)
    return old if fits and old.flags.writeable else np.empty(array.shape, array.dtype)


def _private(value: Any) -> Any:
    return value if callable(value) else copy.deepcopy(value)


def place(snapshot: StateSnapshot, shardings: Mapping[str, NamedSharding]) -> Any:
    """The state, back on the devices."""
    on_devices = [leaf for leaf in snapshot.leaves if leaf.path in shardings]
    arrays = transfer.to_devices([leaf.value for leaf in on_devices], [shardings[leaf.path] for leaf in on_devices])
    placed = {leaf.path: _retyped(leaf, array) for leaf, array in zip(on_devices, arrays, strict=True)}
    leaves = [placed[leaf.path] if leaf.path in placed else _private(leaf.value) for leaf in snapshot.leaves]
    return snapshot.metadata.aliases.restore(snapshot.treedef.unflatten(leaves))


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
