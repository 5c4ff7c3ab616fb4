"""`# lint: ignore[rule]` waives a finding on its line or the next; `ignore-file[rule]`, anywhere in the policy."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from elastic_fsm.lint.catalog import WAIVABLE, finding
from elastic_fsm.policy.findings import Finding, Position, quote, suggest
from elastic_fsm.policy.model import Policy

_COMMENT = re.compile(r"#\s{0,9}lint:\s{0,9}ignore(-file)?\[([^\]#]{0,500})\]", re.IGNORECASE)


class _Waiver(NamedTuple):
    rule: str
    line: int | None  # None for the whole file
    position: Position


def apply(policy: Policy, findings: Iterable[Finding]) -> list[Finding]:
    """The findings that are not waived. An `ignore-file` in a parent policy covers only that parent's lines."""
    everywhere = {waiver.rule for waiver in _read(policy.file, policy.position.source) if waiver.line is None}

    def is_waived(found: Finding) -> bool:
        lines = _lines_by_rule(found.position.file, found.position.source).get(found.rule, set())
        return found.rule in everywhere or None in lines or bool(lines and not lines.isdisjoint(_span(found.position)))

    return [found for found in findings if not is_waived(found)]


def check(policy: Policy) -> Iterator[Finding]:
    """Reports waivers that name no rule, or a rule that cannot be waived."""
    for waiver in _read(policy.file, policy.position.source):
        if waiver.rule not in WAIVABLE:
            message = f"{quote(waiver.rule)} is not a rule that can be waived; {suggest(waiver.rule, WAIVABLE)}"
            yield finding("unknown-waiver", waiver.position, message)


def _span(position: Position) -> Iterator[int]:
    """The numbers of the lines that a value covers, since a row may be written over several."""
    number, rest = position.line, position.column - 1 + position.width
    for text in position.source_lines[number - 1 :]:
        yield number
        number, rest = number + 1, rest - len(text) - 1
        if rest <= position.column:  # a block ends where the next one's indentation does
            return


@functools.lru_cache(maxsize=32)
def _lines_by_rule(file: str, source: str) -> dict[str, set[int | None]]:
    lines: dict[str, set[int | None]] = {}
    for waiver in _read(file, source):
        lines.setdefault(waiver.rule, set()).add(waiver.line)
    return lines


def _read(file: str, source: str) -> Iterator[_Waiver]:
    for number, text in enumerate(Position(file, source=source).source_lines, start=1):
        if comment := _COMMENT.search(text):
            line = None if comment[1] else number + (not text[: comment.start()].strip())
            position = Position(file, number, comment.start(2) + 1, len(comment[2]), source)
            yield from (_Waiver(name.strip().lower(), line, position) for name in comment[2].split(","))
