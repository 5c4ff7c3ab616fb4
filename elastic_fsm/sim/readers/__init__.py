"""Reads a trace file in any supported format.

The text is parsed into a `TraceTable` (`delimited`, `records`), rows are dropped on request (`filters`), and the
columns decide how the rest is interpreted (`events`, `capacity`). Nothing in a file is ever executed.
"""

import re
from dataclasses import replace
from pathlib import Path

from elastic_fsm.sim.readers.capacity import read_counts, read_membership
from elastic_fsm.sim.readers.delimited import parse_delimited
from elastic_fsm.sim.readers.events import has_membership, read_events, read_outages
from elastic_fsm.sim.readers.filters import apply_where, skip_bad_rows
from elastic_fsm.sim.readers.options import MAX_BYTES, ReadOptions, UnreadableTrace
from elastic_fsm.sim.readers.records import parse_records
from elastic_fsm.sim.readers.table import TraceTable
from elastic_fsm.sim.trace import Trace, TraceError

__all__ = ["ReadOptions", "read_trace"]

_JSON = re.compile(r"(?:\s|(?:#|//|```).*)*+[\[{]")


def read_trace(path: Path, options: ReadOptions) -> Trace:
    """Reads the file, recognising its format from its content. Any problem raises `TraceError`."""
    try:
        options.check()
        table = _parse(_text(path), options)
        apply_where(table, options)
        if options.skip_bad_rows:
            skip_bad_rows(table, options)
        trace = _interpret(table, options)
    except OSError as error:
        raise TraceError(f"{path}: {error.strerror}; give the path of a trace file") from None
    except UnreadableTrace as error:
        raise TraceError(f"{path}:{error.line}: {error}" if error.line else f"{path}: {error}") from None
    return replace(trace, notes=(*trace.notes, *table.notes))


def _text(path: Path) -> str:
    too_large = UnreadableTrace(0, f"the file is over {MAX_BYTES >> 20} MiB; keep a shorter period, or fewer columns")
    if path.stat().st_size > MAX_BYTES:
        raise too_large
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(MAX_BYTES + 1)  # a pipe has no size to check first
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UnreadableTrace(line, "this is not UTF-8 text; unpack it, or save it as CSV or JSON in UTF-8")
    if len(text) > MAX_BYTES:
        raise too_large
    if not text or text.isspace():
        raise UnreadableTrace(1, "the file is empty; for a trace with no failures, write the header time,slice,event")
    return text


def _parse(text: str, options: ReadOptions) -> TraceTable:
    return parse_records(text, options) if _JSON.match(text) else parse_delimited(text, options)


def _interpret(table: TraceTable, options: ReadOptions) -> Trace:
    if "start" in table.columns:
        return read_outages(table, options)
    if "count" in table.columns:
        return read_counts(table, options)
    return read_membership(table, options) if has_membership(table) else read_events(table, options)
