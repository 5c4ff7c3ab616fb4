"""Converts a snapshot to and from the form in which it leaves its process, for disk or for shared memory.

That form holds no classes and no functions. If the processes of a job disagree on a value, it holds each one's.
"""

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
"""One process's encoded values that may differ from its peers': the data `position`, and small `leaves` by path."""


@dataclass(frozen=True)
class SerializedSnapshot:
    """A snapshot whose tree structure is plain JSON. A leaf that was a function has the value None."""

    metadata: CheckpointMetadata
    layout: Layout
    structure: Any  # from `tree_structure.encode_structure`
    leaves: Sequence[Leaf]

    @classmethod
    def of(cls, snapshot: StateSnapshot) -> "SerializedSnapshot":
        structure = tree_structure.encode_structure(snapshot.treedef.unflatten(leaf.value for leaf in snapshot.leaves))
        leaves = [replace(leaf, value=None) if callable(leaf.value) else leaf for leaf in snapshot.leaves]
        return cls(snapshot.metadata, snapshot.layout, structure, leaves)


def describe(leaf: Leaf) -> dict[str, Any]:
    """Returns every field of the leaf except its value, as JSON data."""
    return {name: value for name, value in vars(leaf).items() if name != "value"}


def leaf_from_description(entry: dict[str, Any], value: Any) -> Leaf:
    """The reverse of `describe`."""
    return Leaf(
        path=entry["path"],
        value=value,
        description=entry["description"],
        weak_type=entry["weak_type"],
        key_impl=entry["key_impl"],
        variants=entry.get("variants"),
    )


def join(
    metadata: CheckpointMetadata, leaves: Sequence[Leaf], by_process: Sequence[OwnValues]
) -> tuple[CheckpointMetadata, list[Leaf]]:
    """Merges the processes' own values. Where they differ, the result keeps every process's version."""

    def differ(values: list[Any]) -> bool:
        return len(set(map(json.dumps, values))) > 1

    if differ(positions := [own["position"] for own in by_process]):
        metadata = replace(metadata, position=[position for [position] in positions])
    versions = {path: [own["leaves"][path] for own in by_process] for path in by_process[0]["leaves"]}
    variants = {path: values for path, values in versions.items() if differ(values)}
    return metadata, [replace(leaf, variants=variants[leaf.path]) if leaf.path in variants else leaf for leaf in leaves]


def own_version(versions: Sequence[Any], what: str) -> Any:
    """Decodes this process's version of a value. `versions` has one for all processes, or one for each.

    `what` names the value in the error that is raised if the number of processes has changed.
    """
    if len(versions) not in (1, jax.process_count()):
        raise ElasticRuntimeError(
            f"{what} differs between the {len(versions)} processes that saved it, so it cannot be shared out among "
            f"{jax.process_count()}. Run on {len(versions)} again, and to resize make it the same in every process."
        )
    return json_values.decode(versions[jax.process_index() % len(versions)])


def deserialize(serialized: SerializedSnapshot, template: Template | None, name: str) -> StateSnapshot:
    """Rebuilds the snapshot with the classes and functions of `template`, the state that `init_fn` returns.

    Raises `ElasticRuntimeError` if the two do not match. `name` says in that error where the snapshot came from.
    """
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
    slots = [None if leaf.value is None else _for_this_process(leaf) for leaf in serialized.leaves]
    tree = tree_structure.decode_structure(
        serialized.structure, slots, template and template.tree, strict=template is not None
    )
    # Without init_fn a class comes back as a dict, which changes its leaves' paths.
    paths, found, treedef = tree_structure.flatten(tree)
    leaves = []
    placements = {}
    for path, leaf in zip(paths, found, strict=True):
        is_saved = isinstance(leaf, Leaf)
        leaves.append(replace(leaf, path=path) if is_saved else Leaf(path, leaf, tree_structure.describe_leaf(leaf)))
        if is_saved and leaf.path in serialized.layout.placements:
            placements[path] = serialized.layout.placements[leaf.path]
    return StateSnapshot(serialized.metadata, replace(serialized.layout, placements=placements), treedef, leaves)


def _for_this_process(leaf: Leaf) -> Leaf:
    return replace(leaf, value=own_version(leaf.variants, leaf.path)) if leaf.variants else leaf
