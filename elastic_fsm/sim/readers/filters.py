"""Drops rows from a table before it is read as a trace: `--where` and `--skip-bad-rows`.

Every dropped row is counted in the table's notes, which the commands print.
"""

import unicodedata
from collections.abc import Collection, Sequence

from elastic_fsm.sim.readers.events import FORMATS_BY_EVENT, NEED_NO_NODE, NO_END, NO_VALUE
from elastic_fsm.sim.readers.numbers import parse_number, parse_whole
from elastic_fsm.sim.readers.options import Condition, ReadOptions, UnreadableTrace, counted, quoted
from elastic_fsm.sim.readers.table import TraceTable, normalize
from elastic_fsm.sim.readers.times import is_time, parse_times

_MAX_LISTED_VALUES = 6


def apply_where(table: TraceTable, options: ReadOptions) -> None:
    """Keeps the rows that `--where` selects, and notes any column that the user may have meant to select by."""
    conditions: dict[str, list[Condition]] = {}
    for condition in options.conditions:
        conditions.setdefault(normalize(condition.column), []).append(condition)
    for column, on_column in conditions.items():
        _select(table, column, on_column)
    for column, (name, cells) in table.take_filter_columns().items():
        if column not in conditions and len(values := set(cells) - {""}) > 1:
            advice = f"to keep only some, give --where {quoted(name + '=VALUE')}"
            table.notes.append(f"rows are read alike whether {quoted(name)} is {_listed(values, 'or')}; {advice}")


def skip_bad_rows(table: TraceTable, options: ReadOptions) -> None:
    """Drops each row that lacks what its format needs. An ambiguous time is not bad: it still needs its option."""
    for problem, find_rows in (
        ("with an unknown event", _rows_with_unknown_event),
        ("with no node or slice", _rows_without_node),
        ("with a missing or unreadable time", _rows_without_time),
        ("with a missing or unreadable count", _rows_without_count),
    ):
        _skip(table, find_rows(table), problem)
    _skip(table, _rows_that_end_too_early(table, options), "with the end before the start")


def _select(table: TraceTable, column: str, conditions: Sequence[Condition]) -> None:
    """Applies the conditions on one column. The note lists the values left out, so that a stray spelling shows."""
    cells = table.filter_column(column)
    name = conditions[0].column
    if cells is None:
        known = ", ".join(map(quoted, table.header[:12])) or "its columns, but this file has none"
        raise UnreadableTrace(0, f"there is no column {quoted(name)}; give --where one of {known}")
    wanted = {_comparable(condition.value) for condition in conditions if not condition.negated}
    unwanted = {_comparable(condition.value) for condition in conditions if condition.negated}
    values = {cell: _comparable(cell) for cell in set(cells)}
    selected = {cell for cell, value in values.items() if (not wanted or value in wanted) and value not in unwanted}
    if cells and not selected:  # else a slip in the value would pass for a cluster that never failed
        cause = f"--where leaves no row, as {quoted(name)} holds {_listed(values, 'and')}"
        raise UnreadableTrace(0, f"{cause}; select one of those")
    if rows := [row for row, cell in enumerate(cells) if cell not in selected]:
        left_out = _listed(values.keys() - selected, "or")
        table.notes.append(f"--where left out {counted(len(rows), 'row')} whose {quoted(name)} is {left_out}")
        table.drop(rows)


def _comparable(value: str) -> float | str:
    """Makes `20` equal `20.0` and `2E+01`, and `down` equal `DOWN` and `Down.`."""
    text = unicodedata.normalize("NFKC", value).casefold().rstrip(".")
    number = parse_whole(text)  # first, since a float would round a long id
    if number is None:
        return text if (decimal := parse_number(text, "point")) is None else decimal
    return number


def _listed(values: Collection[str], conjunction: str) -> str:
    shown = [quoted(value) for value in sorted(values)[:_MAX_LISTED_VALUES]]
    if len(values) > len(shown):
        shown.append(f"{len(values) - len(shown):,} more")
    return f" {conjunction} ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def _skip(table: TraceTable, rows: Sequence[int], problem: str) -> None:
    if not rows:
        return
    first_line = table.lines[rows[0]]
    if len(rows) == len(table.lines):
        advice = "check which columns and values the file uses"
        raise UnreadableTrace(first_line, f"--skip-bad-rows would leave no row: all are rows {problem}; {advice}")
    table.notes.append(f"skipped {counted(len(rows), 'row')} {problem}, the first on line {first_line}")
    table.drop(rows)


def _rows_with_unknown_event(table: TraceTable) -> list[int]:
    """The first event that any format knows decides the format."""
    events = table.columns.get("event", [])
    words = {event: normalize(event) for event in dict.fromkeys(events)}
    known = next((FORMATS_BY_EVENT[word] for word in words.values() if word in FORMATS_BY_EVENT), {})
    return [row for row, event in enumerate(events) if words[event] not in known]


def _rows_without_node(table: TraceTable) -> list[int]:
    names = table.columns.get("slice") or table.columns.get("node") or []
    events = table.columns.get("event")
    need_no_node = set(map(normalize, NEED_NO_NODE))
    unnamed = (row for row, name in enumerate(names) if name.lower() in NO_VALUE)
    return [row for row in unnamed if not (events and normalize(events[row]) in need_no_node)]


def _rows_without_time(table: TraceTable) -> list[int]:
    if "start" not in table.columns:
        return [row for row, text in enumerate(table.times()) if not is_time(text)]
    outages = enumerate(zip(table.dated("start"), table.dated("end"), strict=True))
    return [row for row, (start, end) in outages if not (is_time(start) and (end.lower() in NO_END or is_time(end)))]


def _rows_without_count(table: TraceTable) -> list[int]:
    if table.gap:  # a series has no times, so dropping a count would move all that follow
        return []
    return [row for row, text in enumerate(table.columns.get("count", [])) if parse_whole(text) is None]


def _rows_that_end_too_early(table: TraceTable, options: ReadOptions) -> list[int]:
    if "start" not in table.columns:
        return []
    starts = table.dated("start")
    ends = table.dated("end")
    ended = [row for row, end in enumerate(ends) if end.lower() not in NO_END]
    texts = starts + [ends[row] for row in ended]
    seconds = parse_times(texts, [*table.lines, *(table.lines[row] for row in ended)], table, options).seconds
    return [row for row, end in zip(ended, seconds[len(starts) :], strict=True) if end < seconds[row]]
