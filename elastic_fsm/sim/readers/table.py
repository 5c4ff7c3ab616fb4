"""The form that every trace file is parsed into, and how a header's names are matched to roles."""

import re
import sys
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress

from elastic_fsm.sim.readers.options import ReadOptions, UnreadableTrace, check_size, counted, quoted

CHUNK = 2000  # rows turned into columns at a time

_TIMES = ("time", "start", "end")
# For each role, the normalized headers that it goes by. If a file has several, the earlier one here wins.
_NAMES = {
    "time": "time timestamp datetime eventtime ts t when elapsed",
    "date": "date",
    "start": "start starttime timestart startdate startedat started begin from down downat downtimestart "
    "eventstarttime",
    "end": "end endtime timeend enddate endedat ended finish to until up upat downtimeend "
    "stop stoptime eventendtime eventstoptime",
    "slice": "slice sliceid sliceindex",
    "node": "node nodename nodeid nodelist host hostname machine instance instanceid nodenum nodes",
    "event": "event eventtype action kind type status state",
    "count": "count capacity available instances nodecount nodes slices",
    "message": "message msg reason faulttype description cause",
    "factor": "factor",
}
# A column with one of these names and several values may mean that the file mixes clusters, or outages and uptime.
_CATEGORY_NAMES = {*_NAMES["event"].split(), "system", "cluster", "platform", "platformid", "site", "zone", "region"}
_FILTER_PREFIX = "filter:"  # before a column's normalized name, as its key in `TraceTable.columns`
_UNIT_WORDS = {
    "ms": "ms millis milliseconds",
    "s": "s sec secs seconds",
    "m": "min mins minutes",
    "h": "h hr hrs hours",
    "d": "d days",
}
_UNITS = {word: unit for unit, words in _UNIT_WORDS.items() for word in words.split()}


@dataclass
class TraceTable:
    """A file as columns of text. Each is keyed by its role, such as `start` or `node`, whatever its header says."""

    syntax: str
    columns: dict[str, list[str]]  # by role
    names: Mapping[str, str] = field(default_factory=dict)  # by role, as the header spells them
    header: Sequence[str] = ()
    unit: str | None = None  # of times that are plain numbers, if the file says
    gap: float = 0.0  # seconds between rows, for a series with no times
    decimal_mark: str | None = "point"  # how to take 1.234; None where it could as well be 1234
    lines: "array[int]" = field(default_factory=lambda: array("i"))
    notes: list[str] = field(default_factory=list)

    def extend(self, lines: Sequence[int], cells: Mapping[str, Iterable[str]]) -> None:
        self.lines.extend(lines)
        check_size(len(self.lines), lines[-1])
        for role, column in self.columns.items():
            texts = map(str.strip, cells[role])
            column.extend(texts if role in _TIMES else map(sys.intern, texts))  # names and events repeat

    def drop(self, rows: Iterable[int]) -> None:
        """Removes the rows at these positions."""
        keep = [True] * len(self.lines)
        for row in rows:
            keep[row] = False
        self.lines = array("i", compress(self.lines, keep))
        self.columns = {role: list(compress(column, keep)) for role, column in self.columns.items()}

    def filter_column(self, name: str) -> list[str] | None:
        """The cells of a column that `--where` names, by its normalized name. None if the file has no such column."""
        return self.columns.get(_FILTER_PREFIX + name)

    def take_filter_columns(self) -> dict[str, tuple[str, list[str]]]:
        """Removes the columns that were kept only to select rows by. Gives each one's header and cells."""
        keys = [key for key in self.columns if key.startswith(_FILTER_PREFIX)]
        return {key.removeprefix(_FILTER_PREFIX): (self.names[key], self.columns.pop(key)) for key in keys}

    def times(self) -> list[str]:
        """Each row's time, joined to its date where that has a column of its own."""
        dates = self.columns.get("date")
        times = self.columns.get("time")
        if dates and times:
            return [f"{date} {time}".strip() for date, time in zip(dates, times, strict=True)]
        return dates or times or []

    def take_times(self) -> list[str]:
        """Gives `times()` and removes those columns, so that their memory is freed once they have been parsed."""
        times = self.times()
        self.columns.pop("date", None)
        self.columns.pop("time", None)
        return times

    def dated(self, role: str) -> list[str]:
        """The `start` or `end` column. A bare time of day is joined to its row's date, if the table has dates."""
        times = self.columns[role]
        if dates := self.columns.get("date"):
            return [f"{date} {time}" if ":" in time[:3] else time for date, time in zip(dates, times, strict=True)]
        return times

    def named(self, role: str) -> str:
        """The normalized header of the column with this role."""
        return normalize(self.names.get(role, ""))

    def summary(self, form: str) -> str:
        """The first note about a file: its format, its syntax and its number of rows."""
        return f"{form} ({self.syntax}), {counted(len(self.lines), 'row')}"


def normalize(name: str) -> str:
    """Drops case and punctuation, so that `Time Start`, `time_start` and `TimeStart` are one name."""
    return re.sub(r"[\W_]+", "", name.casefold())


def find_roles(names: Sequence[str], options: ReadOptions) -> dict[str, int]:
    """The index of the column for each role. Empty unless the columns make up one of the formats."""
    found = _roles_by_name(names)
    spellings = [normalize(name) for name in names]
    for role, name in _roles_from_options(options).items():
        if normalize(name) not in spellings:
            return {}
        index = spellings.index(normalize(name))
        found = {other: at for other, at in found.items() if at != index} | {role: index}
    place = "slice" if "slice" in found and not options.node_column else "node"
    timed = "time" in found or "date" in found
    if {"start", "end", place} <= found.keys():
        roles = ["date", "start", "end", place, "message"]
    elif options.start_column or options.end_column or not timed:
        roles = []
    elif "event" in found and (place in found or "count" not in found):
        roles = ["date", "time", "event", place, "message", "factor"]
    else:
        roles = ["date", "time", "count"] if "count" in found else []
    return {role: found[role] for role in roles if role in found}


def with_filter_columns(roles: Mapping[str, int], names: Sequence[str], options: ReadOptions) -> dict[str, int]:
    """`roles`, and the columns to select rows by: those that `--where` names, and those that look like categories."""
    asked = {normalize(condition.column) for condition in options.conditions}
    columns = dict(roles)
    for index, name in enumerate(map(normalize, names)):
        if name in asked or (name in _CATEGORY_NAMES and index not in roles.values()):
            columns.setdefault(_FILTER_PREFIX + name, index)
    return columns


def new_table(syntax: str, line: int, names: Sequence[str], roles: Mapping[str, int]) -> TraceTable:
    chosen = {role: names[index] for role, index in roles.items()}
    units = {_split_unit(chosen[role])[1] for role in _TIMES if role in chosen} - {None}
    if len(units) > 1:
        raise UnreadableTrace(line, "the start and the end are in different units; write both in one")
    columns: dict[str, list[str]] = {role: [] for role in roles}
    return TraceTable(syntax, columns, names=chosen, header=names, unit=units.pop() if units else None)


def header_score(names: Sequence[str]) -> tuple[int, int]:
    """How much a line looks like a header. The best one is named in the error if no line is recognised."""
    return len(_roles_by_name(names)), len(names)


def no_trace_columns(line: int, names: Sequence[str], options: ReadOptions) -> UnreadableTrace:
    """The error for a file whose columns make up none of the formats."""
    listed = ", ".join(quoted(name.strip()) for name in names[:12]) or "none"
    for role, name in _roles_from_options(options).items():
        if normalize(name) not in map(normalize, names):
            return UnreadableTrace(line, f"there is no column {quoted(name)}; give --{role}-column one of {listed}")
    if len(names) == 1 and "TimeStart" in names[0].split():
        return UnreadableTrace(
            line, "these columns are only aligned with spaces; run `sacctmgr show event All_Time -P`"
        )
    return UnreadableTrace(
        line,
        f"these columns do not make a trace: {listed}; write the header time,slice,event or time,count, "
        "or name a table of outages with --start-column, --end-column and --node-column",
    )


def _roles_from_options(options: ReadOptions) -> dict[str, str]:
    asked = {"start": options.start_column, "end": options.end_column, "node": options.node_column}
    return {role: name for role, name in asked.items() if name}


def _roles_by_name(names: Sequence[str]) -> dict[str, int]:
    bare = [_split_unit(name)[0] for name in names]
    found = {}
    for role, spellings in _NAMES.items():
        if indices := [bare.index(spelling) for spelling in spellings.split() if spelling in bare]:
            found[role] = indices[0]
    return found


def _split_unit(name: str) -> tuple[str, str | None]:
    """Splits a header into its name and unit. Both `Time (ms)` and `milliseconds` give `time` and `ms`."""
    *stem, last = re.findall(r"[^\W_]+", name.casefold()) or [""]
    if last in _UNITS and (stem or len(last) > 1):
        return "".join(stem) or "time", _UNITS[last]
    return "".join(stem) + ("" if last == "utc" else last), None
