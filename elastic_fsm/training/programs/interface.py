"""Describes, as JSON, what goes into a compiled program and what comes out, and calls the program from that alone.

JAX's own way to store this is a pickle, which must not travel between hosts.
"""

import ast
import functools
import hashlib
import json
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef
from numpy.typing import NDArray

from elastic_fsm.training import jax_patches
from elastic_fsm.training.programs.call import Call, sharding_of

MAX_PROGRAM_BYTES = 2**30

Interface = dict[str, Any]
_Subtrees = list[tuple[PyTreeDef, list[int]]]
"""Each part of the arguments, with the numbers of the children that lead to it."""

_LEAF = jax.tree.structure(0)


class NotKeptError(Exception):
    """The program cannot be kept. The message says why."""


def require_within_limit(size: int) -> None:
    if size > MAX_PROGRAM_BYTES:
        raise NotKeptError(f"its program has over {MAX_PROGRAM_BYTES >> 30} GiB; pass large arrays as arguments")


def constants_of(compiled: jax.stages.Compiled) -> list[NDArray[Any]]:
    constants = jax_patches.constants_of(compiled)
    require_within_limit(sum(each.nbytes for each in constants))
    return [np.asarray(each, jax.typeof(each).dtype) for each in constants]


def describe(
    traced: jax.stages.Traced, compiled: jax.stages.Compiled, call: Call, arguments: Sequence[Any]
) -> Interface:
    """`arguments` has the shardings of the call's leaves, as they were spelt when the program was lowered."""
    meshes: dict[Any, int] = {}

    def sharding_json(sharding: Any) -> Any:
        if not isinstance(sharding, NamedSharding):
            return None
        return [meshes.setdefault(sharding.mesh, len(meshes)), list(sharding.spec), sharding.memory_kind]

    # Only the trace knows which results are weakly typed, and only the compiler where they are placed.
    outputs = zip(jax.tree.leaves(traced.out_info), jax.tree.leaves(compiled.out_info), strict=True)
    interface = {
        "constants": [[c.shape, str(c.dtype), hashlib.sha256(c.tobytes()).hexdigest()] for c in constants_of(compiled)],
        "arguments": list(map(sharding_json, arguments)),
        "used": [index for index, each in enumerate(input_shardings(compiled)) if each is not None],
        "outputs": [[out.shape, str(out.dtype), out.weak_type, sharding_json(at.sharding)] for out, at in outputs],
        "tree": _tree_json(compiled.out_tree, _paths_of_subtrees(call.tree)),
        "meshes": [[m.device_ids.tolist(), m.axis_names, [each.name for each in m.axis_types]] for m in meshes],
    }
    return json.loads(json.dumps(interface))  # type: ignore[no-any-return]


def input_shardings(compiled: jax.stages.Compiled) -> list[Any]:
    """One for each leaf of the arguments. It is None for a leaf that the program does not read."""
    tree: Any = compiled.in_tree
    return list(tree.flatten_up_to(compiled.input_shardings))


class ProgramCaller:
    """Calls a program as `jax.jit` would, through a stand-in function that takes no time to trace.

    The stand-in only has the program's inputs and outputs. Its compilation must be answered with the program.
    """

    def __init__(self, interface: Interface, constants: Sequence[NDArray[Any]], call: Call) -> None:
        devices = {each.id: each for each in jax.devices()}
        meshes = [
            Mesh(np.vectorize(devices.get)(ids), tuple(names), axis_types=tuple(AxisType[each] for each in types))
            for ids, names, types in interface["meshes"]
        ]

        def sharding(item: Any) -> NamedSharding | None:
            return item and NamedSharding(meshes[item[0]], _spec(item[1]), memory_kind=item[2])

        # NumPy has no name for the type of a PRNG key.
        dtypes = {str(dtype): dtype for dtype in {getattr(leaf, "dtype", None) for leaf in call.leaves}}
        if any(dtype.startswith("key<") and dtype not in dtypes for _, dtype, *_ in interface["outputs"]):
            default = jax.eval_shape(jax.random.key, 0).dtype
            dtypes[str(default)] = default
        self._outputs = [
            jax.ShapeDtypeStruct(shape, dtypes.get(dtype, dtype), weak_type=is_weak, sharding=sharding(placed))
            for shape, dtype, is_weak, placed in interface["outputs"]
        ]
        self._constants = constants
        self._used = interface["used"]
        self.tree = _tree(interface["tree"], call.tree)
        self.arguments = [
            sharding(item) or sharding_of(leaf) for item, leaf in zip(interface["arguments"], call.leaves, strict=True)
        ]

    def compile(self, leaves: Sequence[Any]) -> jax.stages.Compiled:
        def stand_in(*_inputs: Any) -> list[Any]:
            return list(map(functools.cache(_zeros_like), self._outputs))  # a state has few different shapes

        jitted = jax.jit(stand_in, out_shardings=[each.sharding for each in self._outputs], keep_unused=True)
        return jitted.lower(*self._inputs_of(leaves)).compile()

    def bind(self, compiled: jax.stages.Compiled) -> Callable[[Sequence[Any]], Any]:
        """A function from the leaves of a call to its result."""
        return lambda leaves: self.tree.unflatten(compiled(*self._inputs_of(leaves)))

    def acts_like(self, real: jax.stages.Compiled, stand_in: jax.stages.Compiled) -> bool:
        """It does not if the program has inputs that JAX passes to it in some other way."""
        executable: Any = real.runtime_executable()
        return (
            len(executable.get_parameter_layouts()) == len(self._constants) + len(self._used)
            and self.tree == real.out_tree
            and stand_in.out_info == jax.tree.leaves(real.out_info)
        )

    def _inputs_of(self, leaves: Sequence[Any]) -> list[Any]:
        return [*self._constants, *(leaves[index] for index in self._used)]


def _zeros_like(output: jax.ShapeDtypeStruct) -> jax.Array:
    return jnp.full(output.shape, np.zeros((), output.dtype).item()) if output.weak_type else jnp.zeros_like(output)


def _spec(entries: list[Any]) -> PartitionSpec:
    return PartitionSpec(*(tuple(entry) if isinstance(entry, list) else entry for entry in entries))


def _paths_of_subtrees(tree: PyTreeDef) -> _Subtrees:
    found: _Subtrees = [(tree, [])]
    for node, path in found:
        found += ((child, [*path, number]) for number, child in enumerate(node.children()) if child != _LEAF)
    return found


def _tree_json(tree: PyTreeDef, arguments: _Subtrees) -> Any:
    """A state may hold functions and other objects, so it is named by the argument that has the same structure."""
    if (node := tree.node_data()) is None:
        return None
    for subtree, path in arguments:  # not a lookup, because JAX gives equal trees different hashes
        if subtree == tree:
            return {"like": path}
    kind, data = node
    name = "types:NoneType" if kind is type(None) else f"{kind.__module__}:{kind.__qualname__}"
    try:
        is_plain = _class_named(name) is kind and ast.literal_eval(repr(data)) == data
    except (AttributeError, LookupError, SyntaxError, ValueError):
        is_plain = False
    if not is_plain:
        raise NotKeptError(
            f"it returns a {kind.__name__} that is like none of its arguments, "
            "and is not plain data in a class at the top level of a module"
        )
    return {"class": name, "data": repr(data), "children": [_tree_json(child, arguments) for child in tree.children()]}


def _tree(item: Any, arguments: PyTreeDef) -> PyTreeDef:
    if item is None:
        return _LEAF
    if "like" in item:
        return functools.reduce(lambda node, number: node.children()[number], item["like"], arguments)
    node = _class_named(item["class"]), ast.literal_eval(item["data"])
    children = [_tree(child, arguments) for child in item["children"]]
    return PyTreeDef.from_node_data_and_children(jax.tree_util.default_registry, node, children)


def _class_named(name: str) -> Any:
    module, _, qualified = name.partition(":")
    return operator.attrgetter(qualified)(sys.modules[module])
