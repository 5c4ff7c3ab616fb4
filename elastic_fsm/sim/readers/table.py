"""Any file as columns of text, each known by its role whatever the header calls it."""

import re
import sys
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from elastic_fsm.sim.readers.reading import Reading, Unreadable, check_size, counted, quoted

CHUNK = 2000  # rows turned into columns at a time

_TIMES = ("time", "start", "end")
_NAMES = {
    "time": "time timestamp datetime eventtime ts t when elapsed",
    "date": "date",
    "start": "start starttime timestart startdate startedat started begin from down downat downtimestart",
    "end": "end endtime timeend enddate endedat ended finish to until up upat downtimeend",
    "slice": "slice sliceid sliceindex",
    "node": "node nodename nodeid nodelist host hostname machine instance instanceid nodes",
    "event": "event eventtype action kind type status state",
    "count": "count capacity available instances nodecount nodes slices",
    "message": "message msg reason faulttype description cause",
}
_UNIT_WORDS = {
    "ms": "ms millis milliseconds",
    "s": "s sec secs seconds",
    "m": "min mins minutes",
    "h": "h hr hrs hours",
    "d": "d days",
}
_UNITS = {word: unit for unit, words in _UNIT_WORDS.items() for word in words.split()}


@dataclass
class Table:
    syntax: str
    columns: dict[str, list[str]]  # by role
    names: Mapping[str, str] = field(default_factory=dict)  # by role, as the header spells them
    unit: str | None = None  # of plain numbers, where the file tells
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

    def take_times(self) -> list[str]:
        """Hands the column over, so that it is freed once it has been parsed."""
        dates, times = self.columns.pop("date", None), self.columns.pop("time", None)
        if dates and times:
            return [f"{date} {time}".strip() for date, time in zip(dates, times, strict=True)]
        return dates or times or []

    def named(self, role: str) -> str:
        return plain(self.names.get(role, ""))

    def summary(self, form: str) -> str:
        return f"{form} ({self.syntax}), {counted(len(self.lines), 'row')}"


def plain(name: str) -> str:
    """So that `Time Start`, `time_start` and `TimeStart` are one name."""
    return re.sub(r"[\W_]+", "", name.casefold())


def find_roles(names: Sequence[str], reading: Reading) -> dict[str, int]:
    """Which column plays which role. Empty unless they add up to a trace."""
    found = _known(names)
    spellings = [plain(name) for name in names]
    for role, name in _asked(reading).items():
        if plain(name) not in spellings:
            return {}
        index = spellings.index(plain(name))
        found = {other: at for other, at in found.items() if at != index} | {role: index}
    place = "slice" if "slice" in found and not reading.node_column else "node"
    timed = "time" in found or "date" in found
    if {"start", "end", place} <= found.keys():
        roles = ["date", "start", "end", place, "message"]
    elif reading.start_column or reading.end_column or not timed:
        roles = []
    elif "event" in found and (place in found or "count" not in found):
        roles = ["date", "time", "event", place, "message"]
    else:
        roles = ["date", "time", "count"] if "count" in found else []
    return {role: found[role] for role in roles if role in found}


def new_table(syntax: str, line: int, names: Sequence[str], roles: Mapping[str, int]) -> Table:
    chosen = {role: names[index] for role, index in roles.items()}
    units = {_split_unit(chosen[role])[1] for role in _TIMES if role in chosen} - {None}
    if len(units) > 1:
        raise Unreadable(line, "the start and the end are in different units; write both in one")
    return Table(syntax, {role: [] for role in roles}, chosen, units.pop() if units else None)


def resemblance(names: Sequence[str]) -> tuple[int, int]:
    """Highest for the line that was most likely meant as the header."""
    return len(_known(names)), len(names)


def unrecognised(line: int, names: Sequence[str], reading: Reading) -> Unreadable:
    listed = ", ".join(quoted(name.strip()) for name in names[:12]) or "none"
    for role, name in _asked(reading).items():
        if plain(name) not in map(plain, names):
            return Unreadable(line, f"there is no column {quoted(name)}; give --{role}-column one of {listed}")
    if len(names) == 1 and "TimeStart" in names[0].split():
        return Unreadable(line, "these columns are only aligned with spaces; run sacctmgr with -P")
    return Unreadable(
        line,
        f"these columns do not make a trace: {listed}; write the header time,slice,event or time,count, "
        "or name a table of outages with --start-column, --end-column and --node-column",
    )


def _asked(reading: Reading) -> dict[str, str]:
    asked = {"start": reading.start_column, "end": reading.end_column, "node": reading.node_column}
    return {role: name for role, name in asked.items() if name}


def _known(names: Sequence[str]) -> dict[str, int]:
    bare = [_split_unit(name)[0] for name in names]
    found = {}
    for role, spellings in _NAMES.items():
        if indices := [bare.index(spelling) for spelling in spellings.split() if spelling in bare]:
            found[role] = indices[0]
    return found


def _split_unit(name: str) -> tuple[str, str | None]:
    """`Time (ms)` is the time, in milliseconds; so is `milliseconds` alone."""
    *stem, last = re.findall(r"[^\W_]+", name.casefold()) or [""]
    if last in _UNITS and (stem or len(last) > 1):
        return "".join(stem) or "time", _UNITS[last]
    return "".join(stem) + ("" if last == "utc" else last), None
