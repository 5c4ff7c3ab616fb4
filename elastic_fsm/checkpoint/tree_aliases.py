"""Records what flattening a pytree loses: which of its nodes are the same object, and the order of dict keys."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from elastic_fsm.checkpoint.tree_structure import key_name, one_level


@dataclass(frozen=True)
class TreeAliases:
    """Shared nodes and key orders, each by the node's path. The field names are keys in a checkpoint's manifest."""

    # For a node that is the same object as an earlier one, such as a tied NNX weight: the earlier one's path.
    ties: dict[str, str] = field(default_factory=dict)
    # For a dict whose keys are not sorted: its keys, in order.
    orders: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, state: Any) -> "TreeAliases":
        """Finds the shared nodes and the unsorted dicts in the state."""
        aliases = cls()
        first: dict[int, tuple[Any, Any]] = {}  # keeps each node alive, so that its id is not reused

        def visit(path: Any, node: Any) -> bool:
            if not _can_change_in_place(node):
                return False
            if id(node) in first:
                aliases.ties[_name(path)] = _name(first[id(node)][0])
                return True
            first[id(node)] = path, node
            if type(node) is dict and list(node) != sorted(node):
                aliases.orders[_name(path)] = list(map(str, node))
            return False

        jax.tree.flatten_with_path(state, visit, is_leaf_takes_path=True)
        return aliases

    def restore(self, state: Any) -> Any:
        """Returns a freshly unflattened state with its nodes shared, and its keys ordered, as they were."""
        named = {*self.ties, *self.ties.values(), *self.orders}
        ancestors = {name[:end] for name in named for end, letter in enumerate(name) if letter == "\n"}
        built: dict[str, Any] = {}

        def visit(name: str, node: Any) -> Any:
            if self.ties.get(name) in built:
                return built[self.ties[name]]
            if name in ancestors and not jax.tree_util.all_leaves([node]):
                keyed, treedef = one_level(node)
                node = treedef.unflatten([visit(f"{name}\n{key_name(key)}", child) for key, child in keyed])
            if name in self.orders and type(node) is dict:
                place = {key: index for index, key in enumerate(self.orders[name])}
                node = {key: node[key] for key in sorted(node, key=lambda key: place.get(str(key), 0))}
            built[name] = node
            return node

        return visit("", state)


def _can_change_in_place(node: Any) -> bool:
    """Whether the node is mutable. Only then does it matter that two places hold the same object."""
    if isinstance(node, jax.Array | tuple) or node is None:
        return False
    return isinstance(node, np.ndarray) or not jax.tree_util.all_leaves([node])


def _name(path: Any) -> str:
    return "".join(f"\n{key_name(key)}" for key in path)
