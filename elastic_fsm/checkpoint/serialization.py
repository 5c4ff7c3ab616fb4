"""Rebuilds a state from its description, which has no classes and no functions. The arrays are left unread."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from elastic_fsm.checkpoint import json_values, tree_structure
from elastic_fsm.checkpoint.chunks import ChunkedArray
from elastic_fsm.checkpoint.description import Description
from elastic_fsm.checkpoint.layout import Layout
from elastic_fsm.checkpoint.snapshot import CheckpointMetadata, Leaf, StateSnapshot
from elastic_fsm.checkpoint.tree_structure import StructureError, Template
from elastic_fsm.runtime.errors import ElasticRuntimeError

MAX_DIFFERENCES_NAMED = 10


@dataclass(frozen=True)
class SavedState:
    """A snapshot or a checkpoint that has been opened. A leaf that was a function has the value None."""

    name: str  # says in an error where it came from
    metadata: CheckpointMetadata
    layout: Layout
    structure: Any  # from `tree_structure.encode_structure`
    leaves: Sequence[Leaf]
    is_imported: bool  # it was made from a plain Orbax checkpoint, so it knows no shardings and no classes

    @classmethod
    def of(cls, name: str, described: Description, open_array: Callable[[int], ChunkedArray]) -> "SavedState":
        """`open_array` takes the number of a leaf that is kept in chunks."""
        leaves = [
            Leaf.from_json(entry, json_values.decode(entry["value"]) if "value" in entry else open_array(number))
            for number, entry in enumerate(described["leaves"])
        ]
        return cls(
            name=name,
            metadata=CheckpointMetadata.from_json(described),
            layout=Layout.from_json(described["layout"]),
            structure=described["outline"],
            leaves=leaves,
            is_imported=described.get("imported", False),
        )

    def differences_from(self, template: Template) -> list[str]:
        saved = {leaf.path: leaf.description for leaf in self.leaves}
        return template.differences(saved, self.metadata.first_signature)

    def lacks_leaves_of(self, template: Template) -> bool:
        """Whether `init_fn` has gained leaves since the saved run began."""
        return bool(template.signature.keys() - self.metadata.first_signature.keys() - {x.path for x in self.leaves})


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


def for_this_process(saved: SavedState) -> SavedState:
    """Gives each leaf that differed between the processes the value that this one had."""
    leaves = [replace(x, value=own_version(x.variants, x.path)) if x.variants else x for x in saved.leaves]
    return replace(saved, leaves=leaves)


def with_outline(saved: SavedState, outline: StateSnapshot) -> StateSnapshot:
    """Rebuilds a snapshot that this very process took, with the classes and functions that it had then."""
    leaves = [own if callable(own.value) else leaf for own, leaf in zip(outline.leaves, saved.leaves, strict=True)]
    return replace(outline, leaves=leaves)


def with_template(saved: SavedState, template: Template | None) -> StateSnapshot:
    """Rebuilds the state with the classes and functions of `template`, the state that `init_fn` returns.

    Raises `ElasticRuntimeError` if the two do not match.
    """
    if not (problems := saved.differences_from(template) if template else []):
        try:
            return _reassemble(saved, template)
        except StructureError as error:
            problems = [str(error)]
    advice = "Bring back the model that wrote it, or choose another run_dir to start from step 0."
    if template and saved.lacks_leaves_of(template):
        advice = f"To take the new leaves from init_fn, pass allow_new_leaves=True. {advice}"
    raise ElasticRuntimeError(
        describe_mismatch(f"{saved.name} does not fit the state that init_fn gives", problems, advice)
    )


def describe_mismatch(headline: str, problems: Sequence[str], advice: str) -> str:
    lines = list(problems[:MAX_DIFFERENCES_NAMED])
    if (more := len(problems) - MAX_DIFFERENCES_NAMED) > 0:
        lines.append(f"and {more} more")
    return "\n  ".join([f"{headline}:", *lines]) + f"\n{advice}"


def _reassemble(saved: SavedState, template: Template | None) -> StateSnapshot:
    slots = [None if leaf.value is None else leaf for leaf in saved.leaves]
    tree = tree_structure.decode_structure(
        saved.structure, slots, template and template.tree, strict=template is not None
    )
    # Without init_fn a class comes back as a dict, which changes its leaves' paths.
    paths, found, treedef = tree_structure.flatten(tree)
    leaves = []
    placements = {}
    for path, leaf in zip(paths, found, strict=True):
        is_saved = isinstance(leaf, Leaf)
        leaves.append(replace(leaf, path=path) if is_saved else Leaf(path, leaf, tree_structure.describe_leaf(leaf)))
        if is_saved and leaf.path in saved.layout.placements:
            placements[path] = saved.layout.placements[leaf.path]
    return StateSnapshot(saved.metadata, replace(saved.layout, placements=placements), treedef, leaves)
