"""Findings: each says what is wrong with a policy, and where in which file."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from elastic_fsm.policy.bundled import bundled_names

MAX_SHOWN = 50


@dataclass(frozen=True, order=True)
class Position:
    """A place in a policy file. `width` and `source` let a finding underline the text that it is about."""

    file: str
    line: int = 1
    column: int = 1
    width: int = field(default=1, compare=False, repr=False)
    source: str = field(default="", compare=False, repr=False)  # the whole file, if it was read

    @property
    def is_bundled(self) -> bool:
        return self.file in bundled_names()

    @property
    def label(self) -> str:
        """What messages call the file: a bundled policy's name, or else the path that the user gave."""
        return bundled_names().get(self.file, self.file)

    @property
    def source_lines(self) -> list[str]:
        return re.split("\r\n|[\r\n\x85\u2028\u2029]", self.source.lstrip("\ufeff").rstrip("\0"))

    def __str__(self) -> str:
        return f"{self.label}:{self.line}:{self.column}"


@dataclass(frozen=True, order=True)
class Finding:
    """One mistake in a policy, and the name of the lint rule that it breaks."""

    position: Position
    message: str
    rule: str
    is_error: bool = True  # an error stops a run from starting; a warning is only reported by the linter
    proof: Any = field(default=None, compare=False, repr=False)  # a counterexample, if there is one

    def __str__(self) -> str:
        return f"{self.position}: {self.message}" + (f"\n{self.proof}" if self.proof else "")


class PolicyError(ValueError):
    """A policy cannot be used. Its text has a `file:line:column: message` line for each finding."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = tuple(sorted(set(findings)))
        super().__init__(self.findings)

    def __str__(self) -> str:
        lines = [str(finding) for finding in self.findings[:MAX_SHOWN]]
        if hidden := self.findings[MAX_SHOWN:]:
            lines.append(f"{hidden[0].position}: and {len(hidden)} more from here on")
        return "\n".join(lines)


def quote(value: object) -> str:
    """A user's value, short enough for a message and on one line."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def suggest(word: object, choices: Iterable[str]) -> str:
    """Advice on what to write in place of `word`: the nearest of `choices`, or else all of them."""
    by_lower = {choice.lower(): choice for choice in choices}
    typed = str(word)[:100].lower()
    nearest = difflib.get_close_matches(typed, by_lower, n=1) or [c for c in by_lower if c.startswith(typed)]
    if typed and nearest:
        return f"did you mean '{by_lower[nearest[0]]}'?"
    return f"write one of: {', '.join(by_lower.values())}"
