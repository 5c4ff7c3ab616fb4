"""Parses CSV and similar text into a `TraceTable`, as programs write it and as spreadsheets save it."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from elastic_fsm.sim.readers.options import MAX_LINE, MAX_ROWS, ReadOptions, UnreadableTrace, check_size, counted
from elastic_fsm.sim.readers.table import (
    CHUNK,
    TraceTable,
    find_roles,
    header_score,
    new_table,
    no_trace_columns,
    normalize,
    with_filter_columns,
)

_SYNTAXES = {",": "CSV", ";": "CSV with semicolons", "\t": "CSV with tabs", "|": "CSV with bars"}
_SACCTMGR = ("Cluster", "NodeName", "TimeStart", "TimeEnd", "State", "Reason", "User")
_MAX_TITLE = 100  # lines above the header
_MAX_COLUMNS = 1000
_LINE = re.compile(r".*\n|.+")
_COMMENT_WORD = re.compile(r"[^\s,;|]+(?: [(\[]\w+[)\]])?")  # with its unit, as in `time (ms)`
_LONG_LINE = re.compile(rf"\n.{{{MAX_LINE + 1}}}")

# The forms that come with no header: a pattern for a row's cells joined by bars, and the header that it implies.
_HEADERLESS = {
    r"[^|]*\d[^|]*\|(add|remove)\|[^|]+": ("milliseconds", "event", "node"),
    r"[^|]*\d[^|]*\|\d+:\d\d[^|]*\|[\d.,]+": ("date", "time", "count"),
    r"\d[^|]*\|[\d.,]+": ("time", "count"),
    r"\d[^|]*\|[^|]*\|(down|up|notice|hang|error)(\|.*)?": ("time", "node", "event", "message"),
    r"[^|]*\|[^|]*\|[\d-]+T[\d:]+\|([\d-]+T[\d:]+|unknown)\|.*": _SACCTMGR,
}


class _Header(NamedTuple):
    line: int  # for a header that is only implied, the line before the first row
    delimiter: str
    names: Sequence[str]
    implied: bool


def parse_delimited(text: str, options: ReadOptions) -> TraceTable:
    _check_limits(text)
    header = _find_header(list(islice(_lines(text), _MAX_TITLE)), options)
    roles = find_roles(header.names, options)
    columns = with_filter_columns(roles, header.names, options)
    table = new_table(_SYNTAXES[header.delimiter], header.line, header.names, columns)
    if header.delimiter == ";":
        table.decimal_mark = None
    if title := sum(not _is_blank(line) for line in islice(_lines(text), header.line - (not header.implied))):
        table.notes.append(f"skipped {counted(title, 'line')} above the table")
    for lines, rows in _chunks(text, header, roles):
        table.extend(lines, {role: map(itemgetter(index), rows) for role, index in columns.items()})
    _drop_total(table)
    return table


def _drop_total(table: TraceTable) -> None:
    """Drops a spreadsheet's last row of totals, which would otherwise be read as an outage of a node called Total."""
    last = [column[-1] for role, column in table.columns.items() if column and role != "message"]
    if any(normalize(cell) in ("total", "totals", "grandtotal", "sum") for cell in last):
        table.notes.append(f"skipped the total on line {table.lines.pop()}")
        for column in table.columns.values():
            column.pop()


def _lines(text: str) -> Iterator[str]:
    return map(itemgetter(0), _LINE.finditer(text))  # io.StringIO would copy it, at four bytes a character


def _is_blank(line: str) -> bool:
    return not line.strip(' \n,;\t|"')


def _check_limits(text: str) -> None:
    check_size(text.count("\n") - 1, MAX_ROWS + 2)
    first = _LONG_LINE.match("\n" + text[: MAX_LINE + 1])
    later = _LONG_LINE.search(text)
    if match := first or later:
        line = 1 if first else text.count("\n", 0, match.end()) + 1
        raise UnreadableTrace(line, f"the line is over {MAX_LINE:,} characters; write one row a line")


def _find_header(lines: Sequence[str], options: ReadOptions) -> _Header:
    """The first of these lines that names a trace's columns, or is the first row of a format that has no header."""
    others: list[_Header] = []
    comments: list[_Header] = []
    for number, line in enumerate(lines, 1):
        if _is_blank(line):
            continue
        for header in _comment_as_header(lines, number):
            if find_roles(header.names, options):
                return header
            comments.append(header)
        for delimiter in _SYNTAXES:
            header = _Header(number, delimiter, _cells(line, delimiter), implied=False)
            if find_roles(header.names, options):
                return header
            if find_roles(names := _implied_names(header, others), options):
                return _Header(number - 1, delimiter, names, implied=True)
            others.append(header)
    no_header = _Header(1, ",", (), implied=False)
    best = max([*reversed(comments), *others], key=lambda other: header_score(other.names), default=no_header)
    raise no_trace_columns(best.line, best.names, options)


def _comment_as_header(lines: Sequence[str], number: int) -> Iterator[_Header]:
    """Reads line `number` as a header such as `# node start end`, whose words need not be separated as the rows are.

    To tell it from prose, the next row must have one cell for each word, and must not be a header itself.
    """
    comment = lines[number - 1].lstrip()
    if not comment.startswith("#"):
        return
    names = _COMMENT_WORD.findall(comment.lstrip("#"))
    row = next((line for line in lines[number:] if not (_is_blank(line) or line.startswith("#"))), "")
    for delimiter in _SYNTAXES:
        cells = _cells(row, delimiter)
        if 1 < len(names) <= len(cells) and not any(cells[len(names) :]) and header_score(cells)[0] < 2:
            yield _Header(number, delimiter, names, implied=False)


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells[:_MAX_COLUMNS]]


def _implied_names(row: _Header, above: Sequence[_Header]) -> Sequence[str]:
    """The column names of a format with no header, if `row` looks like its first row. Otherwise empty.

    A line of the same shape above it rules that out: such a line is a header in unknown words, or a bad row.
    """
    for other in above:
        is_title = _is_comment(other.names) or (other.names[0][:1].isalpha() and not any(other.names[1:]))
        if other.delimiter == row.delimiter and len(other.names) >= len(row.names) and not is_title:
            return ()
    joined = "|".join(cell.replace("|", " ") for cell in row.names).rstrip("|")[:500]
    return next((names for shape, names in _HEADERLESS.items() if re.fullmatch(shape, joined, re.IGNORECASE)), ())


def _chunks(text: str, header: _Header, roles: dict[str, int]) -> Iterator[tuple[list[int], list[list[str]]]]:
    """Batches of rows with their line numbers. Leaves out blank rows, comments and repeats of the header."""
    # Slurm never quotes, so a quotation mark in a reason is only a character.
    is_slurm = header.delimiter == "|" and "TimeStart" in header.names and not text.startswith('"')
    reader = csv.reader(
        islice(_lines(text), header.line, None),
        delimiter=header.delimiter,
        skipinitialspace=True,
        strict=True,  # otherwise a stray quotation mark would swallow the rows below it
        quoting=csv.QUOTE_NONE if is_slurm else csv.QUOTE_MINIMAL,
    )
    names = list(header.names)
    key = min(roles.values())
    width = len(header.names)
    lines: list[int] = []
    rows: list[list[str]] = []
    line = header.line + 1
    try:
        for row in reader:
            usual = len(row) == width and row[key] and row[key].strip() != names[key] and row[0][:1] != "#"
            if usual or _is_data(row, names):
                lines.append(line)
                rows.append(row if usual else _fit_to_header(row, line, header, roles))
                if len(rows) == CHUNK:
                    yield lines, rows
                    lines = []
                    rows = []
            line = header.line + reader.line_num + 1
    except csv.Error:
        fix = 'put "..." around the whole cell, and double each " inside it'
        raise UnreadableTrace(line, f"a quoted cell does not end where it should; {fix}") from None
    if rows:
        yield lines, rows


def _is_data(row: list[str], names: list[str]) -> bool:
    cells = [cell.strip() for cell in row]
    return any(cells) and not _is_comment(cells) and cells != names


def _is_comment(cells: Sequence[str]) -> bool:
    """Whether a row is a comment or a Markdown fence. A row that begins with `#DIV/0!` or ticket `#12` is data."""
    return cells[0].startswith(("# ", "##", "```")) or (cells[0].startswith("#") and len(cells) == 1)


def _fit_to_header(row: list[str], line: int, header: _Header, roles: dict[str, int]) -> list[str]:
    """Pads a short row, and joins the cells of a message that held the delimiter without quotes."""
    width = len(header.names)
    if not "".join(row[width:]).strip():
        return row + [""] * (width - len(row))
    message = roles.get("message")
    if message is None or message < max(roles.values()):
        fix = f"put quotation marks around a cell that holds {header.delimiter!r}"
        raise UnreadableTrace(line, f"the row has {len(row)} cells, but the table has {width} columns; {fix}")
    end = message + len(row) - width + 1  # the delimiter was typed inside a message
    glue = ", " if header.delimiter == "," else header.delimiter
    return [*row[:message], glue.join(row[message:end]), *row[end:]]
