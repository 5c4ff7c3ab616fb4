"""Parses one date and time, in ISO 8601 or as spreadsheets and logs spell it."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:size]: at for at, name in enumerate(_MONTHS.split(), 1) for size in (3, 4, None)}
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_CLOCK = re.compile(
    r"(?:t|at )?(?<!\d)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?\s*(?P<half>[ap]m)?"
    r"\s*(?P<utc>z|utc|gmt)?(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?(?: utc)?"
)
_EPOCH = datetime(1970, 1, 1)
_ZONED_EPOCH = _EPOCH.replace(tzinfo=UTC)

YEAR_LAST = re.compile(r"(?:[A-Za-z]+,? )?(\d\d?)([/.-]) ?(\d\d?)\2 ?(?:\d{4}|\d\d)(?!\d)")


def parse_date(text: str, day_first: bool) -> datetime | None:
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    with suppress(ValueError, KeyError, OverflowError):
        return _parse_free_form(_WEEKDAY.sub("", text.lower()), day_first) if len(text) < 100 else None
    return None


def to_unix_time(moment: datetime) -> float:
    """Seconds since 1970. A time with no zone is read as UTC, so that the result does not depend on the machine."""
    return (moment - (_ZONED_EPOCH if moment.tzinfo else _EPOCH)).total_seconds()


def _parse_free_form(text: str, day_first: bool) -> datetime:
    """Parses a lower-case date that is not ISO 8601, such as `mar 1st, 2024 11:00 pm`. Raises if it is no date."""
    clock = _CLOCK.search(text)
    rest = text.replace(clock[0], " ") if clock else text
    first, second, third = re.findall(r"[^\s,./-]+", re.sub(r"(?<=\d)(?:st|nd|rd|th)\b", "", rest))
    if len(first) == 4 and first.isdigit():
        year = first
        month = second
        day = third
    elif second.isalpha() or (day_first and first.isdigit()):
        day = first
        month = second
        year = third
    else:
        month = first
        day = second
        year = third
    century = {2: 2000, 4: 0}[len(year)]
    date = datetime(century + int(year), int(month) if month.isdigit() else _MONTH_NUMBERS[month], int(day))
    if not clock:
        return date
    hour = int(clock["hour"])
    if clock["half"] and hour <= 12:
        hour = hour % 12 + 12 * (clock["half"] == "pm")
    zone = UTC if clock["utc"] else None
    if clock["sign"]:
        offset = timedelta(hours=int(clock["hours"]), minutes=int(clock["minutes"] or 0))
        zone = timezone(offset if clock["sign"] == "+" else -offset)
    seconds = timedelta(seconds=float((clock["second"] or "0").replace(",", ".")))
    return date.replace(hour=hour, minute=int(clock["minute"]), tzinfo=zone) + seconds
