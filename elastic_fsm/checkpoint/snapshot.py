"""The training state as a flat list of leaves, with all that is needed to put it together again on any mesh.

`flatten_state` makes one from a live state. For one that was saved, `read_leaves` and `assemble` give the state back.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from elastic_fsm.checkpoint import json_values, transfer
from elastic_fsm.checkpoint.chunks import ChunkedArray
from elastic_fsm.checkpoint.layout import ActiveMesh, Layout
from elastic_fsm.checkpoint.tree_aliases import TreeAliases
from elastic_fsm.checkpoint.tree_structure import Signature, describe_leaf, flatten, is_prng_key
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.runtime.errors import ElasticRuntimeError

_OPTIONAL_FIELDS = ("nan_at_start", "steps_skipped", "readings", "longest_step")  # older manifests lack them


@dataclass(frozen=True)
class Leaf:
    """One leaf of the state. `value` is an array, a `ChunkedArray`, a plain Python value or a function.

    `weak_type` and `key_impl` record what a JAX array loses when it is converted to NumPy.
    """

    path: str
    value: Any
    description: str  # the dtype and shape, or the type, as `describe_leaf` gives it
    weak_type: bool = False
    key_impl: str | None = None  # set for a typed PRNG key, whose `value` is its raw data
    variants: list[Any] | None = None  # each process's value, encoded, if they differ

    def to_json(self) -> dict[str, Any]:
        """Returns every field but the value."""
        return {name: value for name, value in vars(self).items() if name != "value"}

    @classmethod
    def from_json(cls, entry: dict[str, Any], value: Any) -> "Leaf":
        fields = {name: entry[name] for name in ("path", "description", "weak_type", "key_impl")}
        return cls(value=value, variants=entry.get("variants"), **fields)

    def read(self) -> Any:
        """Returns the value, with a saved array read whole into host memory."""
        return self.value.read() if isinstance(self.value, ChunkedArray) else self.value


@dataclass(frozen=True)
class CheckpointMetadata:
    """Everything besides the state that a run needs in order to continue from a step."""

    progress: Progress
    # The data iterator's encoded state, in a list: one for all processes, or one for each. None without `data=`.
    position: Any
    finished_within: int | None  # the `num_steps` under which a step called `ctx.finish()`
    first_signature: Signature  # of the state that the run began with, to compare with `init_fn`'s at a restore
    aliases: TreeAliases = field(default_factory=TreeAliases)
    nan_at_start: list[str] | None = None  # the leaves that held NaN when the run began; None until they are scanned
    steps_skipped: int = 0  # `ctx.data_step` less `ctx.step`
    readings: dict[str, Any] = field(default_factory=dict)  # the state of the spike rule, for each watched name
    longest_step: float = 0.0  # in seconds, under `timeouts.step: auto`

    def to_json(self) -> dict[str, Any]:
        """Returns the manifest's fields. The stepping time is left out, because it counts only within one launch."""
        names = ("position", "finished_within", "first_signature", *_OPTIONAL_FIELDS)
        plain_fields = {name: getattr(self, name) for name in names}
        return {"step": self.progress.step, **plain_fields, "quirks": vars(self.aliases)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "CheckpointMetadata":
        return cls(
            progress=Progress(data["step"], data.get("seconds", 0.0)),
            position=data["position"],
            finished_within=data["finished_within"],
            first_signature=data["first_signature"],
            aliases=TreeAliases(**data.get("quirks", {})),
            **{name: data[name] for name in _OPTIONAL_FIELDS if name in data},
        )

    def is_complete(self, num_steps: int | None) -> bool:
        """Whether a run that is asked for `num_steps` steps has nothing left to do from here."""
        if num_steps is None:
            return self.finished_within is not None
        return num_steps <= max(self.progress.step, self.finished_within or 0)


@dataclass(frozen=True, eq=False)
class StateSnapshot:
    """The flattened state at one step."""

    metadata: CheckpointMetadata
    layout: Layout
    treedef: Any
    leaves: Sequence[Leaf]

    @property
    def step(self) -> int:
        return self.metadata.progress.step

    def shapes(self) -> Any:
        """Returns the state with a `ShapeDtypeStruct` in place of each JAX array."""
        placements = self.layout.placements
        return self.treedef.unflatten(
            _shape(leaf, placements[leaf.path].shape) if leaf.path in placements else _unread(leaf.value)
            for leaf in self.leaves
        )


def _unread(value: Any) -> Any:
    """A saved NumPy array becomes one that has only its shape and dtype, and takes no memory."""
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if isinstance(value, ChunkedArray) else value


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
    """Returns a snapshot whose leaves are still the state's own, to be copied before the next step.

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
        return Leaf(path, value, describe_leaf(value))
    if is_prng_key(value):
        return Leaf(path, jax.random.key_data(value), describe_leaf(value), key_impl=str(jax.random.key_impl(value)))
    return Leaf(path, value, describe_leaf(value), value.weak_type)


def read_leaves(leaves: Sequence[Leaf], shardings: Mapping[str, Sharding]) -> list[Any]:
    """Reads each leaf's value: onto the devices if `shardings` has its path, else into host memory.

    No other process takes part, so each may find damage and stop without leaving the others waiting.
    """
    saved = [leaf for leaf in leaves if leaf.path in shardings and not isinstance(leaf.value, jax.Array)]
    arrays = transfer.to_devices([leaf.value for leaf in saved], [shardings[leaf.path] for leaf in saved])
    placed = {leaf.path: array for leaf, array in zip(saved, arrays, strict=True)}
    return [placed[leaf.path] if leaf.path in placed else leaf.read() for leaf in leaves]


def assemble(snapshot: StateSnapshot, values: Sequence[Any]) -> Any:
    """Makes the state from the values that `read_leaves` gave. Every process must call it."""
    leaves = [
        _with_original_type(leaf, value) if isinstance(value, jax.Array) else value
        for leaf, value in zip(snapshot.leaves, values, strict=True)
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
    if not isinstance(array.sharding, NamedSharding):
        return jax.device_put(typed, array.sharding)
    return jax.device_put(typed, array.sharding.update(spec=array.sharding.spec[: typed.ndim]))
