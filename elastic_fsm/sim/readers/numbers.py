"""Parses numbers as spreadsheets write them: with a decimal comma, or with thousands separators."""

import re

_GAPS = " '\u2019\u00a0\u202f"
_MARKS = {"point": (".", ","), "comma": (",", ".")}
_PATTERNS = {
    name: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(?:[1-9]\d{{0,2}}(?:[{group}{_GAPS}]\d{{3}})+|\d*)(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?"
    )
    for name, (mark, group) in _MARKS.items()
}
_CLEANUPS = {name: str.maketrans(mark, ".", group + _GAPS) for name, (mark, group) in _MARKS.items()}


def parse_number(text: str, decimal_mark: str) -> float | None:
    return float(text.translate(_CLEANUPS[decimal_mark])) if _PATTERNS[decimal_mark].fullmatch(text) else None


def parse_whole(text: str) -> int | None:
    """A whole number, or None. It accepts `3.0`, which pandas writes in a column that has an empty cell."""
    match = re.fullmatch(r"\+?(\d{1,18})(?:[.,]0{1,2})?", text)
    return int(match[1]) if match else None
