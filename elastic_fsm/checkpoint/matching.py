"""Matches the leaves of a saved state to those of a tree that has other classes, or other leaves, by their keys."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elastic_fsm.checkpoint.chunks import ChunkedArray
from elastic_fsm.checkpoint.layout import Layout
from elastic_fsm.checkpoint.serialization import SavedState, describe_mismatch
from elastic_fsm.checkpoint.snapshot import Leaf, StateSnapshot
from elastic_fsm.checkpoint.tree_structure import describe_leaf, is_prng_key, key_name
from elastic_fsm.runtime.errors import ElasticRuntimeError

Keys = tuple[str, ...]
"""The way to a leaf, the same through dicts, lists and classes."""

_VARIABLE = "value"  # an NNX variable adds this last key, which a plain dict of its arrays does not have
_MAX_NAMED = 5

logger = logging.getLogger("elastic_fsm")


@dataclass(frozen=True)
class Matches:
    leaves: dict[int, Leaf]  # by the number of the tree's leaf, and with its path
    absent: list[str]  # the paths of the tree's leaves that were not saved
    mismatches: list[str]  # a sentence for each leaf that was saved with another shape or dtype
    unused: list[str]  # the paths of the saved leaves that the tree lacks

    def problems(self, may_be_absent: bool = False) -> list[str]:
        return self.mismatches + [f"{path} is absent in the checkpoint" for path in self.absent if not may_be_absent]


def match(saved: SavedState, tree: Any, below: Keys = ()) -> Matches:
    """Finds a saved leaf for each leaf of `tree` but its functions. `below` is where `tree` lies in the saved state."""
    by_keys = {keys: saved.leaves[number] for keys, number in _saved_keys(saved.structure, ())}
    matches = Matches({}, [], [], [])
    for number, (key_path, wanted) in enumerate(jax.tree.leaves_with_path(tree)):
        path, keys = f"state{jax.tree_util.keystr(key_path)}", (*below, *map(key_name, key_path))
        leaf = next((by_keys.pop(each) for each in _spellings(keys) if each in by_keys), None)
        if callable(wanted):
            continue
        if leaf is None:
            matches.absent.append(path)
        elif converted := _converted(leaf, wanted):
            matches.leaves[number] = replace(converted, path=path)
        else:
            matches.mismatches.append(
                f"{path} is {leaf.description} in the checkpoint, but {describe_leaf(wanted)} now"
            )
    matches.unused.extend(leaf.path for leaf in by_keys.values() if leaf.value is not None)
    return matches


def fill_in(fresh: StateSnapshot, saved: SavedState, state: Any, allow_new_leaves: bool) -> StateSnapshot:
    """Gives `fresh`, which is `init_fn`'s `state` flattened, the saved values. Every saved leaf must have a place."""
    matches = match(saved, state)
    unused = [f"{path} is in the checkpoint, but absent now" for path in matches.unused]
    if problems := matches.problems(may_be_absent=allow_new_leaves) + unused:
        advice = "Make init_fn give the same keys, shapes and dtypes."
        if matches.absent and not allow_new_leaves:
            advice += " To take leaves that the checkpoint lacks from init_fn, pass allow_new_leaves=True."
        headline = f"{saved.name} does not fit the state that init_fn gives"
        raise ElasticRuntimeError(describe_mismatch(headline, problems, advice))
    if matches.absent and jax.process_index() == 0:
        named = ", ".join(matches.absent[:_MAX_NAMED]) + (", ..." if len(matches.absent) > _MAX_NAMED else "")
        logger.warning("%s lacks %d of the leaves, which init_fn supplies: %s", saved.name, len(matches.absent), named)
    leaves = [
        replace(own, value=matches.leaves[number].value) if number in matches.leaves else own
        for number, own in enumerate(fresh.leaves)
    ]
    # The saved placements are those of the largest size that the run has had.
    placements = {path: saved.layout.placements.get(path, own) for path, own in fresh.layout.placements.items()}
    return replace(fresh, leaves=leaves, layout=Layout(max(saved.layout.devices, fresh.layout.devices), placements))


def places_of(saved: SavedState, tree: Any) -> list[Keys]:
    """The nodes of the saved state that have all the keys of `tree`. If the root has, no other is returned."""
    saved_keys = {keys for keys, _ in _saved_keys(saved.structure, ())}
    wanted = [tuple(map(key_name, path)) for path, leaf in jax.tree.leaves_with_path(tree) if not callable(leaf)]
    nodes = sorted({keys[:end] for keys in saved_keys for end in range(len(keys) + 1)})
    places = [at for at in nodes if all(not saved_keys.isdisjoint(_spellings((*at, *keys))) for keys in wanted)]
    return [()] if () in places else places


def _saved_keys(node: Any, keys: Keys) -> Iterator[tuple[Keys, int]]:
    if isinstance(node, int):
        yield keys, node
    elif node is not None:
        for key, child in zip(node.get("keys") or range(len(node["children"])), node["children"], strict=True):
            yield from _saved_keys(child, (*keys, str(key)))


def _spellings(keys: Keys) -> Sequence[Keys]:
    return keys, keys[:-1] if keys[-1:] == (_VARIABLE,) else (*keys, _VARIABLE)


def _converted(leaf: Leaf, wanted: Any) -> Leaf | None:
    """The saved leaf in the form of `wanted`, or None if that would change its values."""
    value = leaf.value
    is_array = isinstance(value, ChunkedArray | np.ndarray | np.generic)
    if not hasattr(wanted, "dtype"):
        if is_array and value.shape == () and isinstance(wanted, int | float):  # a counter that a step made an array
            return Leaf(leaf.path, leaf.read().item(), describe_leaf(wanted))
        return None if is_array or value is None else leaf
    if isinstance(value, int | float) and wanted.shape == () and not is_prng_key(wanted):
        is_exact = isinstance(value, int) or jnp.issubdtype(wanted.dtype, jnp.inexact)
        return replace(leaf, value=np.asarray(value, wanted.dtype)) if is_exact else None
    if is_prng_key(wanted):
        if leaf.key_impl and leaf.description != describe_leaf(wanted):
            return None
        leaf = replace(leaf, key_impl=_key_impl(wanted))
        wanted = jax.eval_shape(jax.random.key_data, wanted)
    else:
        leaf = replace(leaf, key_impl=None)
    return leaf if is_array and (value.shape, value.dtype) == (wanted.shape, wanted.dtype) else None


def _key_impl(key: jax.Array | jax.ShapeDtypeStruct) -> str:
    """JAX gives it for an array or a tracer, and not for a shape."""
    names = []
    jax.eval_shape(lambda tracer: names.append(str(jax.random.key_impl(tracer))), key)
    return names[0]
