"""One checkpoint: an ordinary Orbax step folder, and a manifest of what Orbax would not keep."""

import json
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from elastic_fsm.machine.schedule import Progress
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.training import plain, structure
from elastic_fsm.training.layout import Layout
from elastic_fsm.training.snapshot import Bookmark, Leaf, Snapshot

VERSION = 1
MANIFEST = "elastic_fsm.json"

_ITEM = "default"  # the name under which a CheckpointManager expects a lone tree
_CHUNK_BYTES = 32 * 2**20
_SAFE_KEY = re.compile(r"\w[\w\-./~ ]*")


@dataclass(frozen=True)
class Stored:
    """A checkpoint that was read whole. A function's place among the leaves holds None."""

    bookmark: Bookmark
    layout: Layout
    outline: Any
    leaves: Sequence[Leaf]


def write(snapshot: Snapshot, folder: Path) -> None:
    tree, addresses = _orbax_tree(snapshot)
    chunked = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES), tree)
    with _checkpointer() as checkpointer:
        checkpointer.save(folder, args=ocp.args.Composite(**{_ITEM: ocp.args.PyTreeSave(tree, chunked)}))
    bookmark = snapshot.bookmark
    manifest = {
        "version": VERSION,
        "step": snapshot.step,
        "position": bookmark.position,
        "finished_within": bookmark.finished_within,
        "first_signature": bookmark.first_signature,
        "layout": snapshot.layout.to_json(),
        "outline": structure.outline(snapshot.treedef.unflatten(leaf.value for leaf in snapshot.leaves)),
        "leaves": [_entry(leaf, address) for leaf, address in zip(snapshot.leaves, addresses, strict=True)],
    }
    with (folder / MANIFEST).open("w") as file:
        json.dump(manifest | {"crc32": _manifest_crc(manifest)}, file)
        file.flush()
        os.fsync(file.fileno())


def read_bookmark(folder: Path) -> Bookmark:
    return _bookmark(_read_manifest(folder))


def read(folder: Path) -> Stored:
    """Raises if any part is missing or differs from what was written."""
    manifest = _read_manifest(folder)
    with _checkpointer() as checkpointer:
        tree = checkpointer.restore(folder, args=ocp.args.Composite(**{_ITEM: ocp.args.PyTreeRestore()}))[_ITEM]
    leaves = [_leaf(entry, tree) for entry in manifest["leaves"]]
    return Stored(_bookmark(manifest), Layout.from_json(manifest["layout"]), manifest["outline"], leaves)


def _checkpointer() -> Any:
    # The snapshot is left alone until it is written, so Orbax need not copy it. And weights barely compress.
    arrays = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    types = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, arrays),
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),
        *((kind, ocp.type_handlers.get_type_handler(kind)) for kind in (int, float, np.number, str)),
    )
    handler = ocp.PyTreeCheckpointHandler(type_handler_registry=types, use_compression=False)
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    registry.add(_ITEM, ocp.args.PyTreeSave, handler)
    registry.add(_ITEM, ocp.args.PyTreeRestore, handler)
    return ocp.Checkpointer(ocp.CompositeCheckpointHandler(handler_registry=registry))


def _is_bulk(value: Any) -> bool:
    """Whether Orbax alone holds this value. All others are in the manifest, with their exact types."""
    return isinstance(value, np.ndarray) and value.size > 0 and value.dtype.kind in "biufcV" and value.dtype.isnative


def _orbax_takes(value: Any) -> bool:
    return (
        _is_bulk(value) or isinstance(value, float | str | np.number) or (isinstance(value, int) and abs(value) < 2**63)
    )


def _orbax_tree(snapshot: Snapshot) -> tuple[Any, list[list[str]]]:
    """The tree to give Orbax, and each leaf's keys in it: the user's own, wherever Orbax can take them."""
    values = [leaf.value if _orbax_takes(leaf.value) else None for leaf in snapshot.leaves]
    keyed, _ = jax.tree.flatten_with_path(snapshot.treedef.unflatten(leaf.value for leaf in snapshot.leaves))
    addresses = [[structure.key_name(key) for key in path] for path, _ in keyed]
    names = {".".join(address) for address in addresses}
    if len(names) == len(addresses) and all(map(_SAFE_KEY.fullmatch, names)) and any(v is not None for v in values):
        return snapshot.treedef.unflatten(values), addresses
    return {"step": snapshot.step, "leaves": values}, [["leaves", str(index)] for index in range(len(values))]


def _entry(leaf: Leaf, address: list[str]) -> dict[str, Any]:
    entry = {"path": leaf.path, "description": leaf.description, "weak_type": leaf.weak_type, "key_impl": leaf.key_impl}
    if _is_bulk(leaf.value):
        return entry | {"address": address, "crc32": _array_crc(leaf.value)}
    return entry | {"value": None if callable(leaf.value) else plain.encode(leaf.value)}


def _leaf(entry: dict[str, Any], tree: Any) -> Leaf:
    if "address" in entry:
        for key in entry["address"]:
            tree = tree[int(key) if isinstance(tree, list) else key]
        value = np.asarray(tree)
        if _array_crc(value) != entry["crc32"]:
            raise ValueError(f"{entry['path']} does not match its checksum")
    else:
        value = plain.decode(entry["value"])
    return Leaf(entry["path"], value, entry["description"], entry["weak_type"], entry["key_impl"])


def _array_crc(array: Any) -> int:
    kind = zlib.crc32(f"{array.dtype.name}{array.shape}".encode())
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8), kind)  # type: ignore[arg-type]


def _manifest_crc(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _read_manifest(folder: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
    if manifest["version"] > VERSION:
        raise ElasticRuntimeError(
            f"{folder} has format version {manifest['version']}, and this release reads version {VERSION}; "
            "upgrade elastic-fsm"
        )
    if manifest.pop("crc32") != _manifest_crc(manifest):
        raise ValueError(f"{MANIFEST} does not match its checksum")
    return manifest


def _bookmark(manifest: dict[str, Any]) -> Bookmark:
    progress = Progress(manifest["step"])
    return Bookmark(progress, manifest["position"], manifest["finished_within"], manifest["first_signature"])
