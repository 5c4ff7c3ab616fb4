"""Reads a checkpoint outside a run: `elastic_fsm.load_checkpoint`."""

from dataclasses import replace
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, Sharding, SingleDeviceSharding

from elastic_fsm.checkpoint import catalog, matching, snapshot, tree_structure
from elastic_fsm.checkpoint.manifest import MANIFEST
from elastic_fsm.checkpoint.serialization import SavedState, describe_mismatch
from elastic_fsm.checkpoint.sources import read_checkpoint
from elastic_fsm.checkpoint.tree_aliases import TreeAliases
from elastic_fsm.runtime.errors import ElasticRuntimeError


def load(path: str, step: int | None, like: Any) -> Any:
    folder = catalog.find_checkpoint(path, step)
    with catalog.reading(folder):
        read = catalog.key_reader(folder)
        saved = read_checkpoint(folder, read, read(MANIFEST))
        return _as_plain_containers(saved) if like is None else _like(saved, like)


def _as_plain_containers(saved: SavedState) -> Any:
    """A function was not saved, and becomes None."""
    tree = tree_structure.decode_structure(saved.structure, saved.leaves, template=None, strict=False)
    return saved.metadata.aliases.restore(jax.tree.map(snapshot.Leaf.read, tree))


def _like(saved: SavedState, like: Any) -> Any:
    places = matching.places_of(saved, like)
    if len(places) > 1:
        named = ", ".join("/".join(keys) for keys in places[:5])
        raise ElasticRuntimeError(
            f"`like` has the keys of several parts of {saved.name} ({named}); put it under the keys of the one to read"
        )
    matches = matching.match(saved, like, below=places[0] if places else ())
    if problems := matches.problems():
        advice = "Call load_checkpoint without `like` to see what it holds."
        raise ElasticRuntimeError(describe_mismatch(f"{saved.name} does not fit `like`", problems, advice))
    paths, wanted, treedef = tree_structure.flatten(like)
    leaves = [matches.leaves.get(number) or snapshot.Leaf(paths[number], own, "") for number, own in enumerate(wanted)]
    shardings = {
        path: _sharding_of(leaf)
        for path, leaf in zip(paths, wanted, strict=True)
        if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
    }
    result = snapshot.StateSnapshot(
        replace(saved.metadata, aliases=TreeAliases.of(like)), saved.layout, treedef, leaves
    )
    with jax.set_mesh(None):
        return snapshot.assemble(result, snapshot.read_leaves(leaves, shardings))


def _sharding_of(leaf: jax.Array | jax.ShapeDtypeStruct) -> Sharding:
    """Shapes from `jax.eval_shape` name no devices, or only an abstract mesh, which stands for the current one."""
    sharding: Sharding | None = leaf.sharding
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        mesh = jax.sharding.get_mesh()
        sharding = None if mesh.empty else NamedSharding(mesh, sharding.spec)
    return sharding or SingleDeviceSharding(jax.local_devices()[0])
