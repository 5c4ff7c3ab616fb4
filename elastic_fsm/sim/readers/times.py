"""Parses a column of times. What one cell leaves ambiguous is resolved from the rest of the column."""

import math
import operator
import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from elastic_fsm.policy.quantities import parse_duration
from elastic_fsm.sim.readers.dates import YEAR_LAST, parse_date, to_unix_time
from elastic_fsm.sim.readers.numbers import parse_number
from elastic_fsm.sim.readers.options import DECIMAL_MARKS, UNITS, ReadOptions, UnreadableTrace, counted, quoted
from elastic_fsm.sim.readers.table import TraceTable
from elastic_fsm.sim.trace import MAX_DURATION

_UNIT_NAMES = {"ms": "milliseconds", "s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
_PACKED_DATE = re.compile(r"20\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")
_STOPWATCH = re.compile(r"(\d{1,6}):([0-5]\d):([0-5]\d(?:\.\d+)?)")
_CALENDAR_TIMES = 9e8, 5.2e9  # seconds since 1970, or a spreadsheet's since 1900: too late to be times in a trace
_SPREADSHEET_DAYS = 40_000, 60_000  # the years 2009 to 2064


class ParsedTimes(NamedTuple):
    seconds: Sequence[float]
    note: str  # how they were understood, for the user to check


def read_times(texts: Sequence[str], lines: Sequence[int], table: TraceTable, options: ReadOptions) -> ParsedTimes:
    """Seconds from time 0. That is the earliest row for dates and Unix times, and 0 for other numbers."""
    seconds, how = parse_times(texts, lines, table, options)
    are_dates = _are_dates(texts)
    if are_dates or _CALENDAR_TIMES[0] < min(seconds, default=0.0) < _CALENDAR_TIMES[1]:
        zero = min(seconds)
        how = f"time 0 is the earliest row, {' '.join(texts[seconds.index(zero)].split())}; {how}"
        seconds = array("d", (round((time - zero) * 1e6) / 1e6 for time in seconds))
    else:
        how = f"time 0 is 0; {how}"
    if max(seconds, default=0.0) > MAX_DURATION:
        row = next(row for row, time in enumerate(seconds) if time > MAX_DURATION)
        unit = _UNIT_NAMES[_unit(table, options)]
        fix = "the earliest row" if are_dates else f"give --time-unit if these are not {unit}"
        cause = f"the time {quoted(texts[row])} is over 20 years after time 0"
        raise UnreadableTrace(lines[row], f"{cause}; correct it, or {fix}")
    return ParsedTimes(seconds, how)


def parse_times(texts: Sequence[str], lines: Sequence[int], table: TraceTable, options: ReadOptions) -> ParsedTimes:
    """The times in seconds as they are written, so that dates count from 1970."""
    if _are_dates(texts):
        return ParsedTimes(*_dates(texts, lines, options))
    unit = _unit(table, options)
    seconds = _numbers(texts, lines, UNITS[unit], table, options)
    if not (options.time_unit or table.unit):
        _refuse_spreadsheet_days(seconds, texts, lines)
        if texts and all(_PACKED_DATE.fullmatch(text.strip()) for text in texts):
            advice = "write dates as 2024-03-01, or give --time-unit s"
            raise UnreadableTrace(lines[0], f"{quoted(texts[0])} could be seconds, or a date; {advice}")
    return ParsedTimes(seconds, f"plain numbers are {_UNIT_NAMES[unit]}")


def is_time(text: str) -> bool:
    """Whether this one cell is a time under any decimal mark or date order."""
    for mark in DECIMAL_MARKS:
        if (seconds := _elapsed(text, 1.0, mark)) is not None:
            return 0 <= seconds < math.inf
    return bool(parse_date(text, day_first=True) or parse_date(text, day_first=False))


def time_order(seconds: Sequence[float]) -> Sequence[int]:
    """The row numbers sorted by time. Rows with the same time keep their order in the file."""
    rows = range(len(seconds))
    return array("i", sorted(rows, key=seconds.__getitem__)) if _steps_back(seconds) else rows


def disorder_note(seconds: Sequence[float]) -> list[str]:
    """A note if the rows were not in order of time."""
    steps = _steps_back(seconds)
    return [f"{counted(steps, 'row')} earlier than the row above; sorted by time"] if steps else []


def _are_dates(texts: Sequence[str]) -> bool:
    """The first cell decides for the whole column."""
    return bool(texts) and all(_elapsed(texts[0], 1.0, mark) is None for mark in DECIMAL_MARKS)


def _unit(table: TraceTable, options: ReadOptions) -> str:
    return options.time_unit or table.unit or "s"


def _steps_back(seconds: Sequence[float]) -> int:
    return sum(map(operator.gt, seconds, islice(seconds, 1, None)))


def _numbers(
    texts: Sequence[str], lines: Sequence[int], unit: float, table: TraceTable, options: ReadOptions
) -> "array[float]":
    mark = options.decimal_mark
    if (mark or table.decimal_mark) == "point":
        with suppress(ValueError):  # a fast path for the usual file
            seconds = array("d", map(unit.__mul__, map(float, texts)))
            if math.isfinite(sum(seconds)) and min(seconds, default=0.0) >= 0:
                return seconds
    mark = mark or _decimal_mark(texts, lines)
    seconds = array("d")
    for text, line in zip(texts, lines, strict=True):
        time = _elapsed(text, unit, mark)
        if time is None and parse_date(text, True):
            raise _mixed_forms(line, text, "a date", texts[0], "a number")
        if time is None and any(parse_number(text, other) is not None for other in DECIMAL_MARKS):
            raise UnreadableTrace(line, f"{quoted(text)} does not have a decimal {mark}; write every number one way")
        if time is None or not math.isfinite(time):
            raise _not_a_time(line, text)
        if time < 0:
            raise UnreadableTrace(line, f"the time {quoted(text)} is negative; count from 0, or write dates")
        seconds.append(time)
    return seconds


def _refuse_spreadsheet_days(seconds: Sequence[float], texts: Sequence[str], lines: Sequence[int]) -> None:
    """Refuses numbers such as 45352.416667, which is how a spreadsheet saves a date that has lost its format."""
    if all(_SPREADSHEET_DAYS[0] < time < _SPREADSHEET_DAYS[1] for time in seconds):
        for text, line in zip(texts, lines, strict=True):
            if re.search(r"[.,]\d{4}", text):
                cause = f"{quoted(text)} could be seconds, or a spreadsheet's date in days"
                raise UnreadableTrace(line, f"{cause}; give --time-unit s or --time-unit d")


def _decimal_mark(texts: Sequence[str], lines: Sequence[int]) -> str:
    """The decimal mark of the first number that can be read only one way."""
    ambiguity = None
    for text, line in zip(texts, lines, strict=True):
        if "," in text or "." in text:
            point = parse_number(text, "point")
            comma = parse_number(text, "comma")
            if (point is None) != (comma is None):
                return "comma" if point is None else "point"
            if point != comma and not ambiguity:
                fix = "give --decimal-mark point or --decimal-mark comma"
                ambiguity = UnreadableTrace(line, f"{quoted(text)} could be {point:g} or {comma:g}; {fix}")
    if ambiguity:
        raise ambiguity
    return "point"


def _elapsed(text: str, unit: float, decimal_mark: str) -> float | None:
    """Seconds, from a number in `unit`, `01:30:00` or a duration such as `5m`. None for anything else."""
    if (number := parse_number(text, decimal_mark)) is not None:
        return number * unit
    if match := _STOPWATCH.fullmatch(text.replace(",", ".")):
        return int(match[1]) * 3600 + int(match[2]) * 60 + float(match[3])
    with suppress(ValueError):
        return parse_duration(text)
    return None


def _dates(texts: Sequence[str], lines: Sequence[int], options: ReadOptions) -> tuple["array[float]", str]:
    order = _date_order(texts, lines, options)
    seconds = array("d")
    zoned = False
    for text, line in zip(texts, lines, strict=True):
        moment = parse_date(text, order == "day-first")
        if moment is None:
            if _elapsed(text, 1.0, "point") is not None:
                raise _mixed_forms(line, text, "a number", texts[0], "a date")
            if order and parse_date(text, order != "day-first"):
                raise UnreadableTrace(
                    line, f"{quoted(text)} is not {order}; write every date one way, such as 2024-03-01"
                )
            raise _not_a_time(line, text)
        if seconds and zoned != bool(moment.tzinfo):
            kinds = "a time with no zone", "a time with a zone"
            raise _mixed_forms(line, text, kinds[not zoned], texts[0], kinds[zoned])
        zoned = bool(moment.tzinfo)
        seconds.append(to_unix_time(moment))
    return seconds, f"dates {f'are {order} and ' if order else ''}have {'time zones' if zoned else 'no time zone'}"


def _date_order(texts: Sequence[str], lines: Sequence[int], options: ReadOptions) -> str | None:
    """`day-first` or `month-first`. None if every date has its year first, or its month in letters."""
    ambiguity = None
    order = None
    for text, line in zip(texts, lines, strict=True):
        if match := YEAR_LAST.match(text):
            first = int(match[1])
            second = int(match[3])
            if options.date_order:
                return options.date_order
            if max(first, second) > 12:
                return "day-first" if first > 12 else "month-first"
            order = "day-first"
            if first != second and match[2] != "." and not ambiguity:  # nobody writes the month first with dots
                fix = "give --date-order day-first or --date-order month-first"
                ambiguity = UnreadableTrace(line, f"{quoted(text)} could have its day or its month first; {fix}")
    if ambiguity:
        raise ambiguity
    return order


def _mixed_forms(line: int, text: str, kind: str, first: str, first_kind: str) -> UnreadableTrace:
    cause = f"{quoted(text)} is {kind}, but the first time, {quoted(first)}, is {first_kind}"
    return UnreadableTrace(line, f"{cause}; write them all one way")


def _not_a_time(line: int, text: str) -> UnreadableTrace:
    cause = f"{quoted(text)} is not a time" if text else "the time is missing"
    forms = "seconds, a duration such as 5m, or a date such as 2024-03-01T12:00:00Z"
    return UnreadableTrace(line, f"{cause}; write {forms}, or give --skip-bad-rows")
