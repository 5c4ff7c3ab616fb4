"""A snapshot is a complete copy of the training state in host memory.

To take one, call `flatten_state` and then `capture`. `place` puts it back on the devices.
"""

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
    """One leaf of the state. `value` is an array, a plain Python value or a function.

    `weak_type` and `key_impl` record what a JAX array loses when it is converted to NumPy.
    """

    path: str
    value: Any
    description: str  # the dtype and shape, or the type, as `describe_leaf` gives it
    weak_type: bool = False
    key_impl: str | None = None  # set for a typed PRNG key, whose `value` is its raw data
    variants: list[Any] | None = None  # each process's value, encoded, if they differ


@dataclass(frozen=True)
class CheckpointMetadata:
    """Everything besides the state that a run needs in order to continue from a step."""

    progress: Progress
    # The data iterator's encoded state, in a list: one for all processes, or one for each. None without `data=`.
    position: Any
    finished_within: int | None  # the `num_steps` under which a step called `ctx.finish()`
    first_signature: Signature  # of the state that the run began with, to compare with `init_fn`'s at a restore
    aliases: TreeAliases = field(default_factory=TreeAliases)

    def to_json(self) -> dict[str, Any]:
        """Returns the manifest's fields. The stepping time is left out, because it counts only within one launch."""
        plain_fields = {name: getattr(self, name) for name in ("position", "finished_within", "first_signature")}
        return {"step": self.progress.step, **plain_fields, "quirks": vars(self.aliases)}

    @classmethod
    def from_json(cls, data: dict[str, Any], seconds: float = 0.0) -> "CheckpointMetadata":
        return cls(
            progress=Progress(data["step"], seconds),
            position=data["position"],
            finished_within=data["finished_within"],
            first_signature=data["first_signature"],
            aliases=TreeAliases(**data.get("quirks", {})),
        )

    def is_complete(self, num_steps: int | None) -> bool:
        """Whether a run that is asked for `num_steps` steps has nothing left to do from here."""
        if num_steps is None:
            return self.finished_within is not None
        return num_steps <= max(self.progress.step, self.finished_within or 0)


@dataclass(frozen=True, eq=False)
class StateSnapshot:
    """The flattened state at one step, with all that is needed to rebuild it on any mesh."""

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
        """Returns the state with a `ShapeDtypeStruct` in place of each JAX array."""
        placements = self.layout.placements
        return self.treedef.unflatten(
            _shape(leaf, placements[leaf.path].shape) if leaf.path in placements else leaf.value for leaf in self.leaves
        )


def _shape(leaf: Leaf, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    dtype = jax.random.key_dtype(leaf.key_impl) if leaf.key_impl else leaf.value.dtype
    return jax.ShapeDtypeStruct(shape, dtype)


def require_saveable(paths: Sequence[str], leaves: Sequence[Any]) -> None:
    """Raises `TypeError`, naming the leaf's path, if any leaf could not be saved and restored exactly."""
    for path, leaf in zip(paths, leaves, strict=True):
        if isinstance(leaf, jax.Array) or _is_function(leaf):
            continue
        try:
            json_values.encode(np.empty(0, leaf.dtype) if type(leaf) is np.ndarray else leaf)
        except TypeError as error:
            raise TypeError(f"{path}: {error}; keep arrays, numbers and text in the state") from None


def _is_function(leaf: Any) -> bool:
    """Whether the leaf is a function, which is not saved but taken from `init_fn` at a restore.

    Being callable is not enough: such an object may be a model, whose weights would then be lost.
    """
    return isinstance(leaf, functools.partial) or (callable(leaf) and hasattr(leaf, "__name__"))


def flatten_state(state: Any, metadata: CheckpointMetadata, layout: Layout, active_mesh: ActiveMesh) -> StateSnapshot:
    """Returns a snapshot whose arrays are still on the devices, ready for `capture` to copy.

    It waits until the arrays are computed, so the error of a failed step is raised here and is never saved.
    """
    paths, values, treedef = flatten(state)
    require_saveable(paths, values)
    leaves = list(map(_leaf, paths, values))
    jax.block_until_ready([leaf.value for leaf in leaves if isinstance(leaf.value, jax.Array)])
    return StateSnapshot(
        metadata=replace(metadata, aliases=TreeAliases.of(state)),
        layout=layout.seen(paths, values, active_mesh),
        treedef=treedef,
        leaves=leaves,
    )


def _leaf(path: str, value: Any) -> Leaf:
    if not isinstance(value, jax.Array):
        return Leaf(path, _copy_unless_function(value), describe_leaf(value))
    if is_prng_key(value):
        return Leaf(path, jax.random.key_data(value), describe_leaf(value), key_impl=str(jax.random.key_impl(value)))
    return Leaf(path, value, describe_leaf(value), value.weak_type)


def capture(flattened: StateSnapshot, reusable: StateSnapshot | None) -> StateSnapshot:
    """Copies the arrays to host memory. Where they fit, it overwrites the buffers of `reusable`, an old snapshot."""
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


def _copy_unless_function(value: Any) -> Any:
    return value if callable(value) else copy.deepcopy(value)


def place(snapshot: StateSnapshot, shardings: Mapping[str, NamedSharding]) -> Any:
    """Rebuilds the state, with each array on the devices that `shardings` gives for its path."""
    on_devices = [leaf for leaf in snapshot.leaves if leaf.path in shardings]
    arrays = transfer.to_devices([leaf.value for leaf in on_devices], [shardings[leaf.path] for leaf in on_devices])
    placed = {leaf.path: _with_original_type(leaf, array) for leaf, array in zip(on_devices, arrays, strict=True)}
    leaves = [
        placed[leaf.path] if leaf.path in placed else _copy_unless_function(leaf.value) for leaf in snapshot.leaves
    ]
    return snapshot.metadata.aliases.restore(snapshot.treedef.unflatten(leaves))


def _with_original_type(leaf: Leaf, array: jax.Array) -> Any:
    """Turns a restored array back into a typed PRNG key or a weakly typed array, if it was one."""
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
