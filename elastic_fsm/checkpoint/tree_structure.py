"""Describes a pytree's structure as JSON. Classes are never stored: a restore takes them from `init_fn`'s state."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Signature = dict[str, str]
"""Each leaf's dtype and shape, by its path."""

_DICT_SUBCLASSES = (collections.OrderedDict, collections.defaultdict)


def flatten(state: Any) -> tuple[list[str], list[Any], Any]:
    """Returns the state's paths, such as `state['w']`, its leaves and its treedef."""
    keyed, treedef = jax.tree.flatten_with_path(state)
    return [f"state{jax.tree_util.keystr(path)}" for path, _ in keyed], [leaf for _, leaf in keyed], treedef


def is_prng_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def describe_leaf(leaf: Any) -> str:
    """Describes a leaf as `float32[4, 8]` or `a number`, for comparing states and for error messages."""
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic):
        return f"{leaf.dtype}{list(leaf.shape)}"
    if isinstance(leaf, int | float):
        return "a number"
    return "a function" if callable(leaf) else type(leaf).__name__


def signature(state: Any) -> Signature:
    paths, leaves, _ = flatten(state)
    return dict(zip(paths, map(describe_leaf, leaves), strict=True))


@dataclass(frozen=True)
class Template:
    """The state that `init_fn` returns, without its arrays. A restore takes classes and functions from it."""

    tree: Any
    signature: Signature

    def differences(self, saved: Signature, first: Signature) -> list[str]:
        """Lists how a checkpoint's leaves, `saved`, differ from `init_fn`'s.

        Steps may add leaves or change their types. So nothing is listed if `init_fn` still gives `first`, the
        signature that the saved run began with.
        """
        if self.signature == first:
            return []
        return [
            f"{path} is {saved.get(path, 'absent')} in the checkpoint, but {self.signature.get(path, 'absent')} now"
            for path in {**saved, **self.signature}
            if self.signature.get(path) != saved.get(path)
        ]


def key_name(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)


def encode_structure(tree: Any, numbers: Iterator[int] | None = None) -> Any:
    """Returns the tree as JSON data. A leaf becomes its index, and a node a dict of its kind and its children."""
    numbers = numbers or itertools.count()
    if tree is None:
        return None
    if jax.tree_util.all_leaves([tree]):
        return next(numbers)
    keyed, _ = one_level(tree)
    children = [encode_structure(child, numbers) for _, child in keyed]
    if type(tree) in (list, tuple):
        return {"kind": type(tree).__name__, "children": children}
    if type(tree) is dict and all(type(key) in (str, int) for key in tree):
        return {"kind": "dict", "keys": [key.key for key, _ in keyed], "children": children}
    has_plain_keys = isinstance(tree, dict) and all(type(getattr(key, "key", None)) in (str, int) for key, _ in keyed)
    keys = [key.key if has_plain_keys else key_name(key) for key, _ in keyed]
    return {"kind": "node", "class": type(tree).__name__, "keys": keys, "children": children}


class StructureError(ValueError):
    """A saved state has a class or a function that `init_fn`'s state does not supply."""


def decode_structure(node: Any, leaves: Sequence[Any], template: Any, strict: bool, path: str = "state") -> Any:
    """The reverse of `encode_structure`, with classes and functions from the same places in `template`.

    A class that `template` lacks raises `StructureError` if `strict`, and otherwise becomes a dict.
    """
    if node is None:
        return None
    if isinstance(node, int):
        if leaves[node] is None and not callable(template):
            raise StructureError(f"{path} is a function in the saved state, and init_fn has none in its place")
        return template if leaves[node] is None else leaves[node]
    keyed, treedef = ([], None) if jax.tree_util.all_leaves([template]) else one_level(template)
    known = {key_name(key): child for key, child in keyed}
    keys = node.get("keys") or range(len(node["children"]))
    children = [
        decode_structure(child, leaves, known.get(str(key)), strict, f"{path}[{key!r}]")
        for key, child in zip(keys, node["children"], strict=True)
    ]
    if treedef and template is not None and list(known) == list(map(str, keys)):
        return treedef.unflatten(children)
    template_type = type(template)
    if template_type in _DICT_SUBCLASSES and template_type.__name__ == node.get("class"):
        grown = template.copy()  # its keys have changed since init_fn
        grown.clear()
        grown.update(zip(keys, children, strict=True))
        return grown
    if node["kind"] == "node" and strict:
        raise StructureError(
            f"{path} is a {node['class']} in the saved state, and init_fn has none like it there; "
            "a class is never stored, so init_fn must return one, even if a step fills it in"
        )
    if node["kind"] == "node" and all(str(key).isdecimal() and str(key) == str(int(key)) for key in keys):
        keys = list(map(int, keys))  # as text, JAX would sort a model's layers as 0, 1, 10, 11, 2
    if "keys" in node:
        return dict(zip(keys, children, strict=True))
    return tuple(children) if node["kind"] == "tuple" else children


def one_level(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Flattens only the top level of a node. Returns its (key, child) pairs and its treedef."""
    asked = itertools.count()  # `is_leaf` is called for the node itself first
    keyed, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda _: next(asked) > 0)
    return [(path[0], child) for path, child in keyed], treedef
