"""Durations, sizes, save intervals and slice counts, as a policy and the messages about it spell them."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

NEVER = math.inf

_UNITS = {"d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_NUMBER = r"([0-9]{1,12}(?:\.[0-9]{1,12})?)"
_DURATION = re.compile("".join(rf"(?:{_NUMBER} ?{unit} ?)?" for unit in _UNITS))
_STEPS = re.compile(r"([0-9]{1,12}) ?steps?")
_PERCENTAGE = re.compile(rf"{_NUMBER} ?%")


def parse_duration(text: str) -> float:
    """Seconds, from text such as `1h30m`. `never` is infinity."""
    spelling = " ".join(text.lower().split())
    if spelling == "never":
        return NEVER
    match = _DURATION.fullmatch(spelling)
    if not spelling or not match:
        raise ValueError(f"{text!r} is not a duration; write one such as 250ms, 30s, 10m, 1h30m or 2d")
    parts = zip(match.groups(), _UNITS.values(), strict=True)
    return sum(float(amount) * unit for amount, unit in parts if amount)


def format_duration(seconds: float) -> str:
    """The reverse of `parse_duration`, rounded for people."""
    if seconds == NEVER:
        return "never"
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.3g}ms"
    if seconds < 60:
        return f"{seconds:.3g}s"
    text, rest = "", round(seconds)
    for unit in "dhms":
        amount, rest = divmod(rest, int(_UNITS[unit]))
        text += f"{amount}{unit}" if amount else ""
    return text


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} TiB"


@dataclass(frozen=True)
class Interval:
    """How often to save, in stepping time or in steps. At most one of the two is finite."""

    seconds: float = NEVER
    steps: float = NEVER

    @classmethod
    def parse(cls, text: str) -> "Interval":
        if match := _STEPS.fullmatch(" ".join(text.lower().split())):
            if not int(match[1]):
                raise ValueError("write at least 1 step")
            return cls(steps=int(match[1]))
        return cls(seconds=parse_duration(text))

    @property
    def never(self) -> bool:
        return self.seconds == self.steps == NEVER


@dataclass(frozen=True)
class SliceCount:
    """A number of slices, or a share of all of them."""

    count: int = 0
    share: Fraction = Fraction(0)

    @classmethod
    def parse(cls, value: int | str) -> "SliceCount":
        if not isinstance(value, str):
            return cls(count=int(value))
        if value == "all":
            return cls(share=Fraction(1))
        match = _PERCENTAGE.fullmatch(value)
        if not match or not 0 < Fraction(match[1]) <= 100:
            raise ValueError("write a percentage above 0% and at most 100%")
        return cls(share=Fraction(match[1]) / 100)

    def of(self, total: int, round_up: bool) -> int:
        """The number of slices that this stands for in a job that has `total`."""
        whole, rest = divmod(self.share.numerator * total, self.share.denominator)
        return self.count + whole + (round_up and rest > 0)
