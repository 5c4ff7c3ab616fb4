"""Writes and reads one checkpoint: an ordinary Orbax step directory, plus a manifest.

The manifest holds what Orbax would lose: exact types, shardings, the data position and checksums. docs/checkpoints.md
describes its fields.
"""

import contextlib
import json
import logging
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import jax
import ml_dtypes
import numpy as np
from etils import epath

from elastic_fsm.checkpoint import json_values
from elastic_fsm.checkpoint.layout import Layout
from elastic_fsm.checkpoint.serialization import SerializedSnapshot, describe, leaf_from_description
from elastic_fsm.checkpoint.snapshot import CheckpointMetadata, Leaf
from elastic_fsm.runtime.errors import ElasticRuntimeError

VERSION = 1
MANIFEST = "elastic_fsm.json"

Folder: TypeAlias = Path | epath.Path

_ITEM = "default"  # the item name under which a CheckpointManager looks for a single tree
_CHUNK_BYTES = 32 * 2**20
# Orbax uses a key as a path, so some distinct keys would collide, such as "a/" and "a".
_SAFE_KEY = re.compile(r"\w([\w\-.~ ]|/[\w~])*")
_ORBAX_DTYPE = re.compile(r"bool|int4|u?int(8|16|32|64)|bfloat16|float(16|32|64|8_e4m3fn|8_e5m2)|complex(64|128)")


@contextlib.contextmanager
def _root_logger_kept() -> Iterator[None]:
    """Stops Orbax from configuring the root logger.

    Orbax calls `logging.basicConfig` if the root logger has no handler, and the user's own call would then do
    nothing.
    """
    placeholder = logging.StreamHandler() if not logging.root.handlers else logging.NullHandler()
    placeholder.setLevel(logging.WARNING)
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)


with _root_logger_kept():
    import orbax.checkpoint as ocp


def write(snapshot: SerializedSnapshot, folder: Folder) -> None:
    """Writes the snapshot into a new directory: the arrays first, and the manifest last."""
    tree, addresses = _orbax_tree(snapshot)
    chunked = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES), tree)
    with _root_logger_kept(), _checkpointer() as checkpointer:
        checkpointer.save(folder, args=ocp.args.Composite(**{_ITEM: ocp.args.PyTreeSave(tree, chunked)}))
    manifest = {
        "version": VERSION,
        **snapshot.metadata.to_json(),
        "layout": snapshot.layout.to_json(),
        "outline": snapshot.structure,
        "leaves": [_entry(leaf, address) for leaf, address in zip(snapshot.leaves, addresses, strict=True)],
    }
    with (folder / MANIFEST).open("w") as file:
        json.dump(manifest | {"crc32": _manifest_crc(manifest)}, file)
        if isinstance(folder, Path):  # in a bucket, closing the file is what makes it durable
            file.flush()
            os.fsync(file.fileno())


def read_metadata(folder: Folder) -> CheckpointMetadata:
    """Reads only the manifest, and none of the arrays."""
    return CheckpointMetadata.from_json(_read_manifest(folder))


def read(folder: Folder) -> SerializedSnapshot:
    """Reads the whole checkpoint into host memory. Raises if any part is missing or fails its checksum."""
    manifest = _read_manifest(folder)
    with _root_logger_kept(), _checkpointer() as checkpointer:
        tree = checkpointer.restore(folder, args=ocp.args.Composite(**{_ITEM: ocp.args.PyTreeRestore()}))[_ITEM]
    leaves = [_leaf(entry, tree) for entry in manifest["leaves"]]
    return SerializedSnapshot(
        metadata=CheckpointMetadata.from_json(manifest),
        layout=Layout.from_json(manifest["layout"]),
        structure=manifest["outline"],
        leaves=leaves,
    )


def _checkpointer() -> Any:
    # Nothing changes the snapshot while it is written, so Orbax need not copy it.
    arrays = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    types = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, arrays),
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),
        *((kind, ocp.type_handlers.get_type_handler(kind)) for kind in (int, float, np.number, str)),
    )
    # One process reads or writes the whole checkpoint, so Orbax must not wait for the other processes.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    # Weights barely compress, so compression would only cost time.
    handler = ocp.PyTreeCheckpointHandler(
        type_handler_registry=types, use_compression=False, multiprocessing_options=alone
    )
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    registry.add(_ITEM, ocp.args.PyTreeSave, handler)
    registry.add(_ITEM, ocp.args.PyTreeRestore, handler)
    options = ocp.CompositeOptions(multiprocessing_options=alone)
    composite = ocp.CompositeCheckpointHandler(handler_registry=registry, composite_options=options)
    return ocp.Checkpointer(composite, multiprocessing_options=alone)


def _is_stored_by_orbax(value: Any) -> bool:
    """Whether this is an array that is read back from Orbax's files. Every other value is in the manifest."""
    if not (isinstance(value, np.ndarray) and value.size > 0 and value.dtype.isnative):
        return False
    return bool(_ORBAX_DTYPE.fullmatch(value.dtype.name)) or hasattr(ml_dtypes, value.dtype.name)


def _for_orbax(value: Any) -> Any:
    """Converts a leaf's value for Orbax, or returns None if Orbax cannot hold it.

    An array of a dtype that Orbax may not know is stored as unsigned integers with the same bits.
    """
    if _is_stored_by_orbax(value):
        return value if _ORBAX_DTYPE.fullmatch(value.dtype.name) else value.view(f"u{value.itemsize}")
    if isinstance(value, np.number):
        return value if _ORBAX_DTYPE.fullmatch(value.dtype.name) else None
    if type(value) is str:
        return value.encode(errors="backslashreplace").decode()
    return value if type(value) is float or (isinstance(value, int) and abs(value) < 2**63) else None


def _orbax_tree(snapshot: SerializedSnapshot) -> tuple[Any, list[list[str]]]:
    """Returns the tree to give Orbax, and each leaf's address, which is its list of keys in that tree.

    The tree has the state's own keys if Orbax can take them all. Otherwise it is a flat list of leaves.
    """
    values = [_for_orbax(leaf.value) for leaf in snapshot.leaves]
    addresses: list[list[str]] = []

    # Plain containers only: Orbax writes a class with both named and numbered children, but cannot read it back.
    def build(node: Any, address: list[str]) -> Any:
        if isinstance(node, int):
            addresses.append(address)
            return values[node]
        if node is None:
            return None
        keys = map(str, node.get("keys") or range(len(node["children"])))
        children = {key: build(child, [*address, key]) for key, child in zip(keys, node["children"], strict=True)}
        return children if "keys" in node else list(children.values())

    tree = build(snapshot.structure, [])
    names = {".".join(address) for address in addresses}
    if len(names) == len(addresses) and all(map(_SAFE_KEY.fullmatch, names)) and any(v is not None for v in values):
        return tree, addresses
    flat_tree = {"step": snapshot.metadata.progress.step, "leaves": values}
    return flat_tree, [["leaves", str(index)] for index in range(len(values))]


def _entry(leaf: Leaf, address: list[str]) -> dict[str, Any]:
    """Returns the leaf's entry in the manifest: its address and checksum, or else its value."""
    entry = describe(leaf)
    if _is_stored_by_orbax(leaf.value):
        return entry | {"address": address, "dtype": leaf.value.dtype.name, "crc32": _array_crc(leaf.value)}
    return entry | {"value": json_values.encode(leaf.value)}


def _leaf(entry: dict[str, Any], tree: Any) -> Leaf:
    """Rebuilds a leaf from its manifest entry and the tree that Orbax has read."""
    if "address" in entry:
        for key in entry["address"]:
            tree = tree[int(key) if isinstance(tree, list) else key]
        value = np.asarray(tree).view(entry["dtype"])
        if _array_crc(value) != entry["crc32"]:
            raise ValueError(f"{entry['path']} does not match its checksum")
    else:
        value = json_values.decode(entry["value"])
    return leaf_from_description(entry, value)


def _array_crc(array: Any) -> int:
    kind = zlib.crc32(f"{array.dtype.name}{array.shape}".encode())
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8), kind)  # type: ignore[arg-type]


def _manifest_crc(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _read_manifest(folder: Folder) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
    if manifest["version"] > VERSION:
        raise ElasticRuntimeError(
            f"{folder} has format version {manifest['version']}, and this release reads version {VERSION}; "
            "upgrade elastic-fsm"
        )
    if manifest.pop("crc32") != _manifest_crc(manifest):
        raise ValueError(f"{MANIFEST} does not match its checksum")
    return manifest
