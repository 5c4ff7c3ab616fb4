"""Reads the end of a journal, in a time that does not grow with its length."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.journal import MAX_LINE_BYTES, VERSION, Entry

TAIL_BYTES = 4 * 2**20

_RECENT_LINES = 20
_RARE_LINES = (b'"stored"', b'"committed"', b'"message"', b'"policy"', b'"started"')


def read_tail(path: Path) -> list[Entry]:
    """The last lines, and the newest checkpoint, commit, decision and policy before them, oldest first.

    The journal's first line is included too, for its policy, since the tail may hold no launch. Damaged lines are left
    out. The entries' `number`s are not line numbers.
    """
    if not path.is_file():
        return []
    for size in (TAIL_BYTES, 2 * MAX_LINE_BYTES):
        with path.open("rb") as file:
            first = file.readline(MAX_LINE_BYTES)
            file.seek(max(len(first), path.stat().st_size - size))
            lines = [first, *file.read().split(b"\n")]
        chosen = list(itertools.islice(_newest_first(path, lines), _RECENT_LINES))
        if chosen and chosen[0].number:  # else the last line may be longer than this tail
            break
    for mark in _RARE_LINES:
        chosen += itertools.islice(_newest_first(path, lines, mark), 1)
    by_number = {entry.number: entry for entry in chosen}
    return [by_number[number] for number in sorted(by_number)]


def _newest_first(path: Path, lines: list[bytes], mark: bytes = b"") -> Iterator[Entry]:
    """Parses only the lines that hold `mark`."""
    next_version = VERSION
    for number in reversed(range(len(lines))):
        if mark not in lines[number]:
            continue
        with contextlib.suppress(AttributeError, KeyError, RecursionError, TypeError, ValueError):
            line = json.loads(lines[number])
            if line["version"] == next_version > VERSION:  # one such line alone is damage
                raise ElasticRuntimeError(
                    f"{path} has format version {next_version}, and this release reads version {VERSION}; "
                    "upgrade elastic-fsm"
                )
            next_version = line["version"]
            if next_version == VERSION and "time" in line:
                yield Entry.of(number, line)
