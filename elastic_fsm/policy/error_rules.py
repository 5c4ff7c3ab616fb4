"""Rules that give an error its kind. A policy lists the user's own under `errors`."""

from collections.abc import Collection
from dataclasses import dataclass, field

from elastic_fsm.policy.document import Document, listed
from elastic_fsm.policy.findings import Position
from elastic_fsm.policy.vocabulary import ErrorKind


@dataclass(frozen=True)
class ErrorRule:
    """Matches an error if its type, status and text conditions all hold. Any one entry satisfies a condition."""

    name: str
    kind: ErrorKind
    types: tuple[str, ...] = ()
    statuses: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    position: Position = field(default=Position("built-in"), compare=False, repr=False)

    def matches(self, type_names: Collection[str], status: str | None, message: str) -> bool:
        """`type_names` names the error's class and its bases, both bare and with their modules."""
        return (
            (not self.types or any(name in type_names for name in self.types))
            and (not self.statuses or status in self.statuses)
            and (not self.patterns or any(contains(message, pattern) for pattern in self.patterns))
        )


def contains(message: str, pattern: str) -> bool:
    """Whether `pattern` occurs in `message`, ignoring case. A `*` in the pattern stands for any text."""
    # One pass, left to right: unlike a regular expression, no pattern can make it backtrack.
    text, start = message.casefold(), 0
    for piece in pattern.casefold().split("*"):
        found = text.find(piece, start)
        if found < 0:
            return False
        start = found + len(piece)
    return True


def read_error_rules(document: Document) -> list[ErrorRule]:
    rules = []
    for index, entry in enumerate(document.data.get("errors") or ()):
        if entry is None:
            continue
        path = ("errors", index)
        if not entry.keys() & {"type", "status", "contains"}:
            document.report(
                path, "this rule would match every error; add `type`, `status` or `contains`", "matches-everything"
            )
        if entry.get("kind"):
            rules.append(
                ErrorRule(
                    name=entry.get("name") or str(document.position(path)),
                    kind=ErrorKind(entry["kind"]),
                    types=listed(entry.get("type")),
                    statuses=listed(entry.get("status")),
                    patterns=listed(entry.get("contains")),
                    position=document.position(path),
                )
            )
    return rules
