"""A saved state's description: all of it but the arrays' data, as JSON with no classes and no functions.

A snapshot's header and a checkpoint's manifest both hold one, and docs/checkpoints.md lists its fields. A leaf's entry
has either its `value`, or the `shape` and `dtype` of an array that is kept in chunks.
"""

import functools
import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

Description = dict[str, Any]
Entry = dict[str, Any]

ORBAX_DTYPE = re.compile(r"bool|int4|u?int(8|16|32|64)|bfloat16|float(16|32|64|8_e4m3fn|8_e5m2)|complex(64|128)")


def can_be_chunked(array: Any) -> bool:
    """Whether this JAX or NumPy array is one that Orbax can hold, if need be as integers with the same bits."""
    return 0 not in array.shape and _has_orbax_bits(array.dtype)


@functools.cache
def _has_orbax_bits(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and bool(ORBAX_DTYPE.fullmatch(dtype.name) or hasattr(ml_dtypes, dtype.name))


def digest(header: Description) -> str:
    """A hash of the values that may differ between processes. Those with the same digest have the same header."""
    values = [entry["value"] for entry in header["leaves"] if "value" in entry]
    own = [header["position"], header["nan_at_start"], header["readings"], values]
    return hashlib.sha256(json.dumps(own).encode()).hexdigest()[:32]


def merge(headers: Sequence[Description]) -> Description:
    """Merges the headers of all the processes, in order. Where their values differ, the result keeps each one's."""
    first = headers[0]
    if len(headers) == 1:
        return dict(first)

    def differ(values: list[Any]) -> bool:
        return len(set(map(json.dumps, values))) > 1

    leaves = []
    for entries in zip(*(header["leaves"] for header in headers), strict=True):
        values = [entry.get("value") for entry in entries]
        leaves.append(entries[0] | {"variants": values} if "value" in entries[0] and differ(values) else entries[0])
    positions = [header["position"] for header in headers]
    position = [own for [own] in positions] if differ(positions) else first["position"]
    nan_at_start = sorted({path for header in headers for path in header["nan_at_start"] or ()})
    return first | {"leaves": leaves, "position": position, "nan_at_start": nan_at_start}
