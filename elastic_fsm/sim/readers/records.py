"""Parses JSON Lines, a JSON array of objects, or SkyPilot's series into a `TraceTable`."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from elastic_fsm.sim.readers.numbers import parse_number
from elastic_fsm.sim.readers.options import ReadOptions, UnreadableTrace, quoted
from elastic_fsm.sim.readers.table import (
    CHUNK,
    TraceTable,
    find_roles,
    new_table,
    no_trace_columns,
    normalize,
    with_filter_columns,
)
from elastic_fsm.sim.trace import MAX_DURATION

_BETWEEN = re.compile(r"[\s,]*+(?:(?:#|//|```).*+[\s,]*+)*+")
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)  # every cell is text, as in a CSV
_MAX_KEYS = 1000

Record = dict[str, Any]


def parse_records(text: str, options: ReadOptions) -> TraceTable:
    start = _skip(text, 0)
    is_array = text.startswith("[", start)
    syntax = "JSON" if is_array else "JSON Lines"
    records = _records(text, start + is_array, is_array)
    table = TraceTable(syntax, {"time": [], "event": []})
    names: dict[str, None] = {}
    while chunk := list(islice(records, CHUNK)):
        lines, objects = zip(*chunk, strict=True)
        if not names and len(objects) == 1 and isinstance(_get(objects[0], "data"), list):
            return _series(lines[0], objects[0])
        keys = dict.fromkeys(chain.from_iterable(objects))
        if not names or keys.keys() - names:
            names |= keys
            table = _widened(table, list(names), lines[0], options)
        spellings = {role: [key for key in keys if normalize(key) == table.named(role)] for role in table.columns}
        table.extend(lines, {role: _cells(objects, spellings[role]) for role in table.columns})
    return table


def _skip(text: str, position: int) -> int:
    """The position after any white space, commas, comments and Markdown fences."""
    match = _BETWEEN.match(text, position)
    return match.end() if match else position


def _records(text: str, position: int, is_array: bool) -> Iterator[tuple[int, Record]]:
    """Each object with its line number. They are decoded one at a time, to keep a large file's memory low."""
    line = 1
    counted_to = 0
    while True:
        if not text.startswith("{", position):
            position = _skip(text, position)
        line += text.count("\n", counted_to, position)
        counted_to = position
        if not text.startswith("{", position):
            break
        try:
            record, position = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            at = line if text[error.pos :].isspace() or error.pos == len(text) else error.lineno
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            raise UnreadableTrace(
                at, f"this is not valid JSON ({cause}, column {error.colno}); mend or drop it"
            ) from None
        except RecursionError:
            raise UnreadableTrace(
                line, "this JSON is nested too deeply; write one flat object for each event"
            ) from None
        yield line, record
        position += text.startswith("\n", position)
    if is_array and position == len(text):
        raise UnreadableTrace(line, "the JSON array never ends; copy the whole file, or close it with ]")
    if is_array and text.startswith("]", position):
        position = _skip(text, position + 1)
    if rest := text[position : position + 100].partition("\n")[0]:
        example = '{"time": 60, "slice": 0, "event": "down"}'
        line += text.count("\n", counted_to, position)
        raise UnreadableTrace(line, f"{quoted(rest)} is not a row; write one JSON object for each, such as {example}")


def _widened(table: TraceTable, names: list[str], line: int, options: ReadOptions) -> TraceTable:
    """The table with columns for all the keys so far, since one such as `message` may first appear late."""
    if len(names) > _MAX_KEYS:
        raise UnreadableTrace(line, f"the objects have over {_MAX_KEYS:,} different keys; keep those of the trace")
    if not (roles := find_roles(names, options)):
        raise no_trace_columns(line, names, options)
    roles = with_filter_columns(roles, names, options)
    wider = new_table(table.syntax, line, names, roles)
    wider.lines = table.lines
    wider.columns = {role: table.columns.get(role) or [""] * len(table.lines) for role in roles}
    return wider


def _cells(objects: tuple[Record, ...], keys: list[str]) -> list[str]:
    cells: list[Any] = [""] * len(objects)
    for key in keys:
        cells = [record.get(key, cell) for record, cell in zip(objects, cells, strict=True)]
    return [cell if type(cell) is str and cell.isascii() else _text(cell) for cell in cells]


def _text(value: Any, depth: int = 0) -> str:
    """Any JSON value as one cell of text."""
    if isinstance(value, dict | list):
        glue, parts = (": ", value.values()) if isinstance(value, dict) else (",", value)
        return glue.join(_text(part, depth + 1) for part in parts) if depth < 5 else "..."
    return "" if value is None else str(value).encode(errors="replace").decode()  # JSON allows lone surrogates


def _get(record: Any, name: str) -> Any:
    items = record.items() if isinstance(record, dict) else ()
    return next((value for key, value in items if normalize(key) == name), None)


def _series(line: int, record: Record) -> TraceTable:
    """Reads SkyPilot's format: a list of counts, `metadata.gap_seconds` apart."""
    data = _get(record, "data")
    spelling = _text(_get(_get(record, "metadata"), "gapseconds"))
    gap = parse_number(spelling.strip(), "point") or 0.0
    if not (gap > 0 and gap * len(data) <= MAX_DURATION):
        fix = "give the seconds between two counts in `data`, for a series of at most 20 years"
        raise UnreadableTrace(line, f"metadata.gap_seconds is {quoted(spelling) if spelling else 'missing'}; {fix}")
    table = TraceTable("JSON", {"count": []}, gap=gap)
    if data:
        table.extend([line] * len(data), {"count": map(_text, data)})
    return table
