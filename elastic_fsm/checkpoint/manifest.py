"""A checkpoint's manifest: the state's description, with what Orbax would lose, and the checksums.

It is one JSON object. Its first line is the `Summary`, so that listing checkpoints reads only the start of each.
"""

import contextlib
import json
import zlib
from dataclasses import dataclass, field
from typing import Any

from elastic_fsm.checkpoint.chunks import Bytes, DamageError
from elastic_fsm.checkpoint.description import Description
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.journal import differs_by_one_bit

VERSION = 2
MANIFEST = "elastic_fsm.json"
SUMMARY_BYTES = 4096


@dataclass(frozen=True)
class Summary:
    """What decides whose a checkpoint is, and how long it is kept. The defaults describe one of format version 1."""

    run: float | None = None  # when the run that wrote it was first launched; None if it belongs to any run
    snapshot: str = ""  # the name of the snapshot that it was written from
    time: float | None = None  # when it was written
    nbytes: int | None = None  # of its arrays
    permanent: bool = False  # it is kept for `checkpoint.keep_every`
    scores: dict[str, float] = field(default_factory=dict)  # for `checkpoint.keep_best`
    new_nan: str = ""  # the path of a leaf in which NaN has appeared since the run began


def encode(summary: Summary, described: Description) -> bytes:
    fields = {"summary": vars(summary) | {"crc32": _crc(vars(summary))}, "version": VERSION, **described}
    fields["crc32"] = _crc(fields)
    first_line = json.dumps({"summary": fields.pop("summary")})
    return f"{first_line[:-1]},\n{json.dumps(fields)[1:]}\n".encode()


def decode(data: Bytes, folder: str) -> Description:
    """Reads a manifest of any version up to ours. Raises `DamageError`, or `ElasticRuntimeError` for a newer one."""
    try:
        fields: Description = json.loads(bytes(data))
        version, crc = fields["version"], fields.pop("crc32", None)
        is_newer = version > VERSION
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise DamageError(f"{MANIFEST} cannot be parsed: {error}") from None
    is_flipped = any(
        differs_by_one_bit(version, known) and crc == _crc(fields | {"version": known})
        for known in range(1, VERSION + 1)
        if is_newer
    )
    if is_newer and not is_flipped:
        raise ElasticRuntimeError(
            f"{folder} has format version {version}, and this release reads up to version {VERSION}; "
            "upgrade elastic-fsm"
        )
    if crc != _crc(fields):
        raise DamageError(f"{MANIFEST} does not match its checksum")
    return fields


def decode_summary(start: bytes) -> Summary | None:
    """Reads the summary from a manifest's first `SUMMARY_BYTES`. Returns None if it is damaged."""
    if start.startswith(b'{"version": 1,'):
        return Summary()
    with contextlib.suppress(AttributeError, LookupError, RecursionError, TypeError, ValueError):
        fields = json.loads(start.partition(b",\n")[0] + b"}")["summary"]
        if fields.pop("crc32") == _crc(fields):
            return Summary(**fields)
    return None


def _crc(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
