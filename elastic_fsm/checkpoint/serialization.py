"""A snapshot outside the process that took it: without its classes, and joined from each process's own values."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from elastic_fsm.checkpoint import json_values, tree_structure
from elastic_fsm.checkpoint.layout import Layout
from elastic_fsm.checkpoint.snapshot import CheckpointMetadata, Leaf, StateSnapshot
from elastic_fsm.checkpoint.tree_structure import StructureError, Template
from elastic_fsm.runtime.errors import ElasticRuntimeError

MAX_DIFFERENCES_NAMED = 10

OwnValues = dict[str, Any]
"""What may differ from one process to the next, encoded: the data `position`, and `leaves` by path."""


@dataclass(frozen=True)
class SerializedSnapshot:
    """A function's place among the leaves holds None."""

    metadata: CheckpointMetadata
    layout: Layout
    structure: Any
    leaves: Sequence[Leaf]

    @classmethod
    def of(cls, snapshot: StateSnapshot) -> "SerializedSnapshot":
        structure = tree_structure.encode_structure(snapshot.treedef.unflatten(leaf.value for leaf in snapshot.leaves))
        leaves = [replace(leaf, value=None) if callable(leaf.value) else leaf for leaf in snapshot.leaves]
        return cls(snapshot.metadata, snapshot.layout, structure, leaves)


def describe(leaf: Leaf) -> dict[str, Any]:
    """All of a leaf but its value, as JSON."""
    return {name: value for name, value in vars(leaf).items() if name != "value"}


def leaf_from_description(entry: dict[str, Any], value: Any) -> Leaf:
    return Leaf(
        entry["path"], value, entry["description"], entry["weak_type"], entry["key_impl"], entry.get("variants")
    )


def join(
    metadata: CheckpointMetadata, leaves: Sequence[Leaf], by_process: Sequence[OwnValues]
) -> tuple[CheckpointMetadata, list[Leaf]]:
    """Adds each process's version of whatever they do not all agree on."""

    def differ(values: list[Any]) -> bool:
        return len(set(map(json.dumps, values))) > 1

    if differ(positions := [own["position"] for own in by_process]):
        metadata = replace(metadata, position=[position for [position] in positions])
    versions = {path: [own["leaves"][path] for own in by_process] for path in by_process[0]["leaves"]}
    variants = {path: values for path, values in versions.items() if differ(values)}
    return metadata, [replace(leaf, variants=variants[leaf.path]) if leaf.path in variants else leaf for leaf in leaves]


def own_version(versions: Sequence[Any], what: str) -> Any:
    """This process's, decoded, from one for all or one for each."""
    if len(versions) not in (1, jax.process_count()):
        raise ElasticRuntimeError(
            f"{what} differs between the {len(versions)} processes that saved it, so it cannot be shared out among "
            f"{jax.process_count()}. Run on {len(versions)} again, and to resize make it the same in every process."
        )
    return json_values.decode(versions[jax.process_index() % len(versions)])


def deserialize(serialized: SerializedSnapshot, template: Template | None, name: str) -> StateSnapshot:
    """Gives the leaves their classes back. Raises `ElasticRuntimeError` if they are not those of `init_fn`."""
    saved = {leaf.path: leaf.description for leaf in serialized.leaves}
    problems = template.differences(saved, serialized.metadata.first_signature) if template else []
    if not problems:
        try:
            return _reassemble(serialized, template)
        except StructureError as error:
            problems = [str(error)]
    if (more := len(problems) - MAX_DIFFERENCES_NAMED) > 0:
        problems[MAX_DIFFERENCES_NAMED:] = [f"and {more} more"]
    detail = "\n  ".join(problems)
    raise ElasticRuntimeError(
        f"{name} does not fit the state that init_fn gives:\n  {detail}\n"
        "Bring back the model that wrote it, or choose another run_dir to start from step 0."
    )


def _reassemble(serialized: SerializedSnapshot, template: Template | None) -> StateSnapshot:
    slots = [None if leaf.value is None else _own(leaf) for leaf in serialized.leaves]
    tree = tree_structure.decode_structure(
        serialized.structure, slots, template and template.tree, strict=template is not None
    )
    # Without init_fn a class comes back as a dict, which changes its leaves' paths.
    paths, found, treedef = tree_structure.flatten(tree)
    leaves, placements = [], {}
    for path, leaf in zip(paths, found, strict=True):
        is_saved = isinstance(leaf, Leaf)
        leaves.append(replace(leaf, path=path) if is_saved else Leaf(path, leaf, tree_structure.describe_leaf(leaf)))
        if is_saved and leaf.path in serialized.layout.placements:
            placements[path] = serialized.layout.placements[leaf.path]
    return StateSnapshot(serialized.metadata, replace(serialized.layout, placements=placements), treedef, leaves)


def _own(leaf: Leaf) -> Leaf:
    return replace(leaf, value=own_version(leaf.variants, leaf.path)) if leaf.variants else leaf
