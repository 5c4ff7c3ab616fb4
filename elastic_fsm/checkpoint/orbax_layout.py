"""Says where each leaf goes in an Orbax checkpoint, and builds the small files by which plain Orbax opens it.

Orbax's own `save` needs every process of the job. These files are written in its format without it, so that a
checkpoint needs no collective and no living worker.
"""

import json
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from elastic_fsm.checkpoint import json_values
from elastic_fsm.checkpoint.description import ORBAX_DTYPE, Description, Entry, can_be_chunked

ITEM = "default"  # the name under which a CheckpointManager looks for a single tree
COMMIT_MARKER = "commit_success.txt"
STEP_METADATA = "_CHECKPOINT_METADATA"
TREE_METADATA = "_METADATA"
STRINGS = "_strings.json"
LIST_KEY, DICT_KEY = 1, 2  # the values of `key_type` in `TREE_METADATA`

Address = tuple[str | int, ...]
"""A leaf's keys in Orbax's tree: text for the key of a dict, and a number for a place in a list."""

# Orbax uses a key as a path, so some distinct keys would collide, such as "a/" and "a".
_SAFE_KEY = re.compile(r"\w([\w\-.~ ]|/[\w~])*")
_HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"


class OrbaxLayout:
    """The tree has the state's own keys if Orbax can take them all. Otherwise it is a flat list of leaves.

    It has plain containers only: Orbax writes a class with both named and numbered children, but cannot read it back.
    """

    def __init__(self, described: Description) -> None:
        self._entries: Sequence[Entry] = described["leaves"]
        self._nodes: dict[Address, Any] = {}  # each leaf's number, and the name of each empty node
        self._extra: dict[Address, Any] = {}
        self._visit(described["outline"], ())
        self.addresses = [address for address, node in self._nodes.items() if isinstance(node, int)]
        names = set(map(name_of, self.addresses))
        if not (names and len(names) == len(self.addresses) and all(map(_SAFE_KEY.fullmatch, names))):
            self.addresses = [("leaves", number) for number in range(len(self._entries))]
            self._nodes = dict(zip(self.addresses, range(len(self._entries)), strict=True)) or {("leaves",): "List"}
            self._extra = {("step",): described["step"]}

    def values(self) -> dict[Address, Any]:
        """Those leaves that are not kept in chunks, as Orbax takes them. None is for one that it cannot hold."""
        own = zip(self.addresses, self._entries, strict=True)
        return self._extra | {address: _for_orbax(entry["value"]) for address, entry in own if "value" in entry}

    def small_files(self, values: Mapping[Address, Any]) -> dict[str, bytes]:
        """The files, by their paths in the checkpoint, apart from the arrays and the manifest."""
        kinds = {address: node if isinstance(node, str) else "np.ndarray" for address, node in self._nodes.items()}
        kinds |= {address: _value_type(value) for address, value in values.items()}
        metadata = {
            "tree_metadata": {str(tuple(map(str, at))): _leaf_metadata(at, kind) for at, kind in kinds.items()},
            "use_ocdbt": True,
            "use_zarr3": False,
            "store_array_data_equal_to_fill_value": True,
            "custom_metadata": None,
        }
        now = time.time_ns()
        step_metadata = {
            "item_handlers": {ITEM: _HANDLER},
            "metrics": {},
            "performance_metrics": {},
            "init_timestamp_nsecs": now,
            "commit_timestamp_nsecs": now,
            "custom_metadata": {},
        }
        files: dict[str, Any] = {f"{ITEM}/{TREE_METADATA}": metadata, STEP_METADATA: step_metadata}
        if strings := {name_of(address): value for address, value in values.items() if isinstance(value, str)}:
            files[f"{ITEM}/{STRINGS}"] = strings
        markers = dict.fromkeys([f"{ITEM}/{COMMIT_MARKER}", COMMIT_MARKER], b"Checkpoint commit was successful")
        return {path: json.dumps(content).encode() for path, content in files.items()} | markers

    def _visit(self, node: Any, address: Address) -> None:
        if node is None or isinstance(node, int):
            self._nodes[address] = "None" if node is None else node
        elif not node["children"]:
            self._nodes[address] = "Dict" if "keys" in node else "List"
        else:
            keys: Any = map(str, node["keys"]) if "keys" in node else range(len(node["children"]))
            for key, child in zip(keys, node["children"], strict=True):
                if (*address, key) in self._nodes:  # such as the keys 1 and "1"
                    key = ""
                self._visit(child, (*address, key))


def name_of(address: Sequence[str | int]) -> str:
    """The folder of a leaf's chunks, within the arrays' store."""
    return ".".join(map(str, address))


def zarr_metadata(shape: Sequence[int], dtype: np.dtype[Any], chunks: Sequence[int]) -> bytes:
    """An array's `.zarray`. One of a dtype that Orbax may not know is unsigned integers with the same bits."""
    if not ORBAX_DTYPE.fullmatch(dtype.name):
        dtype = np.dtype(f"u{dtype.itemsize}")
    fields = {
        "chunks": chunks,
        "compressor": None,  # weights barely compress, so it would only cost time
        "dimension_separator": ".",
        "dtype": dtype.str if dtype.isbuiltin == 1 else dtype.name,
        "fill_value": None,
        "filters": None,
        "order": "C",
        "shape": shape,
        "zarr_format": 2,
    }
    return json.dumps(fields, separators=(",", ":")).encode()


def _for_orbax(encoded: Any) -> Any:
    value = json_values.decode(encoded)
    if isinstance(value, np.ndarray):
        return value if can_be_chunked(value) else None
    if isinstance(value, np.generic):
        return value if ORBAX_DTYPE.fullmatch(value.dtype.name) else None
    if type(value) is str:
        return value.encode(errors="backslashreplace").decode()
    return value if type(value) is float or (isinstance(value, int) and abs(value) < 2**63) else None


def _value_type(value: Any) -> str:
    if value is None:
        return "None"
    return "np.ndarray" if isinstance(value, np.ndarray) else "string" if isinstance(value, str) else "scalar"


def _leaf_metadata(address: Address, kind: str) -> dict[str, Any]:
    return {
        "key_metadata": [
            {"key": str(key), "key_type": LIST_KEY if isinstance(key, int) else DICT_KEY} for key in address
        ],
        "value_metadata": {"value_type": kind, "skip_deserialize": kind in ("None", "Dict", "List")},
    }
