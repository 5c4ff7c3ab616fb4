"""Findings as text for people, JSON for programs, and annotations for GitHub Actions."""

import json
from collections.abc import Callable, Sequence

from elastic_fsm.policy.findings import MAX_SHOWN, Finding, Position

_SHOWN_COLUMNS = 120


def as_text(findings: Sequence[Finding]) -> str:
    lines = []
    for found in findings[:MAX_SHOWN]:
        lines += [f"{found.position}: {_level(found)}: {found.message} [{found.rule}]", *_underlined(found.position)]
        lines += str(found.proof).split("\n") if found.proof else []
    if hidden := findings[MAX_SHOWN:]:
        lines.append(f"{hidden[0].position}: and {len(hidden)} more from here on")
    return "".join(f"{printable(line)}\n" for line in lines)


def as_json(findings: Sequence[Finding]) -> str:
    entries = [
        {
            "file": found.position.label,
            "line": found.position.line,
            "column": found.position.column,
            "rule": found.rule,
            "level": _level(found),
            "message": found.message,
            "counterexample": found.proof and [line.strip() for line in str(found.proof).split("\n")],
        }
        for found in findings
    ]
    return json.dumps(entries, indent=2) + "\n"


def as_github(findings: Sequence[Finding]) -> str:
    def escaped(text: str, also: str = "") -> str:
        return text.translate({ord(letter): f"%{ord(letter):02X}" for letter in f"%\r\n{also}"})

    return "".join(
        f"::{_level(found)} file={escaped(found.position.label, ':,')},line={found.position.line},"
        f"col={found.position.column},title={found.rule}::"
        + escaped(found.message + (f"\n{found.proof}" if found.proof else ""))
        + "\n"
        for found in findings
    )


FORMATS: dict[str, Callable[[Sequence[Finding]], str]] = {"text": as_text, "json": as_json, "github": as_github}


def printable(line: str) -> str:
    """Replaces control characters with spaces, so that text from a file cannot send commands to the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in line)


def _level(found: Finding) -> str:
    return "error" if found.is_error else "warning"


def _underlined(position: Position) -> list[str]:
    """The source line of a finding, and a line of carets under the text that it is about."""
    lines = position.source_lines
    if not (position.line <= len(lines) and (text := lines[position.line - 1].rstrip())):
        return []
    skipped = max(0, position.column - _SHOWN_COLUMNS // 2) if len(text) > _SHOWN_COLUMNS else 0
    text, start, number = text[skipped : skipped + _SHOWN_COLUMNS], position.column - 1 - skipped, str(position.line)
    marks = "^" * max(1, min(position.width, len(text) - start))
    return [f"  {number} | {text}", f"  {' ' * len(number)} | {' ' * start}{marks}"]
