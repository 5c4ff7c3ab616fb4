"""Rewrites a plain Orbax checkpoint as the first checkpoint of a new run, one of its chunks at a time."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from elastic_fsm.checkpoint import array_store, catalog, checkpoint_files, chunks, json_values, tree_structure
from elastic_fsm.checkpoint.chunks import Bytes, DamageError
from elastic_fsm.checkpoint.description import Description, Entry
from elastic_fsm.checkpoint.file_systems import file_system_of
from elastic_fsm.checkpoint.layout import Layout
from elastic_fsm.checkpoint.manifest import MANIFEST, Summary
from elastic_fsm.checkpoint.orbax_layout import LIST_KEY, STEP_METADATA, STRINGS, TREE_METADATA
from elastic_fsm.checkpoint.snapshot import CheckpointMetadata, Leaf
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.runtime.error_to_event import summarize
from elastic_fsm.runtime.errors import ElasticRuntimeError


def import_checkpoint(
    source: str, step: int | None, item: str | None, run_dir: Path, location: str | None
) -> tuple[str, int]:
    """Returns the Orbax tree that was read, and the step that the new run begins at."""
    folder, step = _find_step(source, step)
    folder = _find_item(folder, item)
    with catalog.reading(folder):
        try:
            tree = _open_tree(folder)
            paths, values, _ = tree_structure.flatten(tree)
            described = _describe(step, tree, paths, values)
            with catalog.new_checkpoint(run_dir, location, step) as draft:
                stores = checkpoint_files.write_chunks(draft, described, _read_chunks(values))
                manifest = checkpoint_files.complete(draft, described, stores, Summary())
                array_store.write_files(draft, {MANIFEST: manifest})
        except (LookupError, TypeError, ValueError) as error:
            raise DamageError(summarize(error)) from error
    return folder, step


def _find_step(source: str, step: int | None) -> tuple[str, int]:
    """`source` is a CheckpointManager's directory, one of its steps, or a tree that was saved alone."""
    files = file_system_of(source)
    if not files.exists(source):
        raise ElasticRuntimeError(f"{source} does not exist")
    names = files.names(source)
    if TREE_METADATA in names or STEP_METADATA in names:
        named = next((found for part in source.split("/")[:-3:-1] if (found := _step_in(part)) is not None), None)
        if step is None and named is None:
            raise ElasticRuntimeError(f"the name of {source} does not say which step it is; give it with --step")
        return source, step if step is not None else named or 0
    if not (steps := {found: name for name in names if (found := _step_in(name)) is not None}):
        raise ElasticRuntimeError(f"there is no Orbax checkpoint in {source}")
    if step is not None and step not in steps:
        raise ElasticRuntimeError(f"{source} has no step {step}; it has {', '.join(map(str, sorted(steps)[-20:]))}")
    step = max(steps) if step is None else step
    return f"{source}/{steps[step]}", step


def _step_in(name: str) -> int | None:
    """Orbax names a step `1000`, or with a prefix `step_1000`. An unfinished one has a suffix."""
    number = name.rpartition("_")[2]
    return int(number) if number.isdecimal() else None


def _find_item(folder: str, item: str | None) -> str:
    files = file_system_of(folder)
    if item is None and files.exists(f"{folder}/{TREE_METADATA}"):
        return folder
    trees = sorted(name for name in files.names(folder) if files.exists(f"{folder}/{name}/{TREE_METADATA}"))
    if item in trees or (item is None and len(trees) == 1):
        return f"{folder}/{item or trees[0]}"
    if not trees:
        raise ElasticRuntimeError(f"{folder} has no item that is a tree of arrays (one with a {TREE_METADATA} file)")
    raise ElasticRuntimeError(f"{folder} has the items {', '.join(trees)}; choose one of them with --item")


def _open_tree(folder: str) -> Any:
    """Nested dicts and lists, with a TensorStore in place of each array."""
    files = file_system_of(folder)
    metadata = json.loads(files.read(f"{folder}/{TREE_METADATA}"))
    context = ts.Context()
    root: dict[Any, Any] = {}
    for entry in metadata["tree_metadata"].values():
        keys = [int(key["key"]) if key["key_type"] == LIST_KEY else key["key"] for key in entry["key_metadata"]]
        name, kind = ".".join(map(str, keys)), entry["value_metadata"]["value_type"]
        if entry["value_metadata"]["skip_deserialize"]:  # None, or an empty container
            value = None
        elif kind == "string":
            value = json.loads(files.read(f"{folder}/{STRINGS}"))[name]
        else:
            value = _open_array(folder, name, metadata, context)
            value = value.read().result().item() if kind == "scalar" else value
        node = root
        for key in keys[:-1]:
            node = node.setdefault(key, {})
        node[keys[-1]] = value
    return _with_lists(root)


def _open_array(folder: str, name: str, metadata: Mapping[str, Any], context: ts.Context) -> ts.TensorStore:
    kvstore: dict[str, Any] = array_store.kvstore_spec(f"{folder}/{name}")
    if file_system_of(folder).exists(f"{folder}/{array_store.INDEX}"):
        kvstore = {"driver": "ocdbt", "base": array_store.kvstore_spec(folder), "path": f"{name}/"}
    spec = {"driver": "zarr3" if metadata.get("use_zarr3") else "zarr", "kvstore": kvstore}
    # Otherwise a chunk that is missing would be read as zeros.
    spec["fill_missing_data_reads"] = not metadata.get("store_array_data_equal_to_fill_value")  # type: ignore[assignment]
    return ts.open(spec, read=True, context=context).result()


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and node.keys() == set(range(len(node))):
        return [_with_lists(node[place]) for place in range(len(node))]
    return {key: _with_lists(child) for key, child in node.items()}


def _describe(step: int, tree: Any, paths: list[str], values: list[Any]) -> Description:
    return CheckpointMetadata(Progress(step), position=None, finished_within=None, first_signature={}).to_json() | {
        "imported": True,
        "layout": Layout().to_json(),
        "outline": tree_structure.encode_structure(tree),
        "leaves": list(map(_entry, paths, values)),
    }


def _entry(path: str, value: Any) -> Entry:
    if not isinstance(value, ts.TensorStore):
        return Leaf(path, None, tree_structure.describe_leaf(value)).to_json() | {"value": json_values.encode(value)}
    dtype = value.dtype.numpy_dtype
    fields = {"shape": value.shape, "dtype": dtype.name, "chunks": chunks.chunk_shape(_block(value), dtype.itemsize)}
    return Leaf(path, None, f"{dtype}{list(value.shape)}").to_json() | fields


def _block(array: ts.TensorStore) -> chunks.Shape:
    """The part that is read at one time: Orbax's own chunk, since a compressed one cannot be read in pieces."""
    own: Any = array.chunk_layout.read_chunk.shape or ()
    return tuple(size if length % size == 0 else length for size, length in zip(own, array.shape, strict=True))


def _read_chunks(values: list[Any]) -> Iterator[tuple[str, Bytes, int]]:
    for number, array in enumerate(values):
        if isinstance(array, ts.TensorStore):
            block = _block(array)
            shape = chunks.chunk_shape(block, array.dtype.numpy_dtype.itemsize)
            for corner in itertools.product(*map(range, itertools.repeat(0), array.shape, block)):
                index = tuple((start, start + size) for start, size in zip(corner, block, strict=True))
                data = np.asarray(array[tuple(slice(*bounds) for bounds in index)].read().result())
                positions = list(chunks.positions(index, shape))
                for position, chunk in zip(positions, np.split(chunks.as_bytes(data), len(positions)), strict=True):
                    yield chunks.chunk_key(number, position), chunk.tobytes(), chunks.crc32(chunk)
