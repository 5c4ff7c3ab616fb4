"""Reads a failure history. Its format is told from its content, and it is only ever parsed as text."""

import re
from dataclasses import replace
from pathlib import Path

from elastic_fsm.sim.readers.capacity import read_counts, read_membership
from elastic_fsm.sim.readers.delimited import parse_delimited
from elastic_fsm.sim.readers.events import has_membership, read_events, read_outages
from elastic_fsm.sim.readers.reading import MAX_BYTES, Reading, Unreadable
from elastic_fsm.sim.readers.records import parse_records
from elastic_fsm.sim.readers.table import Table
from elastic_fsm.sim.trace import Trace, TraceError

__all__ = ["Reading", "read_trace"]

_JSON = re.compile(r"(?:\s|(?:#|//|```).*)*+[\[{]")


def read_trace(path: Path, reading: Reading) -> Trace:
    """Raises only `TraceError`."""
    try:
        reading.check()
        table = _parse(_text(path), reading)
        trace = _interpret(table, reading)
    except OSError as error:
        raise TraceError(f"{path}: {error.strerror}; give the path of a trace file") from None
    except Unreadable as error:
        raise TraceError(f"{path}:{error.line}: {error}" if error.line else f"{path}: {error}") from None
    return replace(trace, notes=(*trace.notes, *table.notes))


def _text(path: Path) -> str:
    too_large = Unreadable(0, f"the file is over {MAX_BYTES >> 20} MiB; keep a shorter period, or fewer columns")
    if path.stat().st_size > MAX_BYTES:
        raise too_large
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(MAX_BYTES + 1)  # a pipe has no size to check first
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise Unreadable(line, "this is not UTF-8 text; unpack it, or save it as CSV or JSON in UTF-8")
    if len(text) > MAX_BYTES:
        raise too_large
    if not text or text.isspace():
        raise Unreadable(1, "the file is empty; for a trace with no failures, write the header time,slice,event")
    return text


def _parse(text: str, reading: Reading) -> Table:
    return parse_records(text, reading) if _JSON.match(text) else parse_delimited(text, reading)


def _interpret(table: Table, reading: Reading) -> Trace:
    if "start" in table.columns:
        return read_outages(table, reading)
    if "count" in table.columns:
        return read_counts(table, reading)
    return read_membership(table, reading) if has_membership(table) else read_events(table, reading)
