"""What a pytree forgets when it is flattened: which of its nodes are one object, and the order of a dict's keys."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from elastic_fsm.checkpoint.tree_structure import key_name, one_level


@dataclass(frozen=True)
class TreeAliases:
    """Both go by the node's path."""

    ties: dict[str, str] = field(default_factory=dict)  # such as tied NNX weights: to the first of them
    orders: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, state: Any) -> "TreeAliases":
        aliases = cls()
        first: dict[int, tuple[Any, Any]] = {}  # holds each node, so that no other takes its id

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
        named = {*self.ties, *self.ties.values(), *self.orders}
        on_the_way = {name[:end] for name in named for end, letter in enumerate(name) if letter == "\n"}
        built: dict[str, Any] = {}

        def visit(name: str, node: Any) -> Any:
            if self.ties.get(name) in built:
                return built[self.ties[name]]
            if name in on_the_way and not jax.tree_util.all_leaves([node]):
                keyed, treedef = one_level(node)
                node = treedef.unflatten([visit(f"{name}\n{key_name(key)}", child) for key, child in keyed])
            if name in self.orders and type(node) is dict:
                place = {key: index for index, key in enumerate(self.orders[name])}
                node = {key: node[key] for key in sorted(node, key=lambda key: place.get(str(key), 0))}
            built[name] = node
            return node

        return visit("", state)


def _can_change_in_place(node: Any) -> bool:
    if isinstance(node, jax.Array | tuple) or node is None:
        return False
    return isinstance(node, np.ndarray) or not jax.tree_util.all_leaves([node])


def _name(path: Any) -> str:
    return "".join(f"\n{key_name(key)}" for key in path)
