"""Finds error rules that match every error or none, and references to rules that do not exist."""

import re
from collections.abc import Iterator

from elastic_fsm.lint.catalog import finding
from elastic_fsm.machine.classification import BUILT_IN_RULE_NAMES
from elastic_fsm.machine.error_families import ENDING
from elastic_fsm.policy.error_rules import ErrorRule, contains
from elastic_fsm.policy.findings import Finding, quote, suggest
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import ErrorKind

MAX_COMPARISONS = 100_000

_EVERY_TYPE = {"Exception", "BaseException", "builtins.Exception", "builtins.BaseException"}
_REGULAR_EXPRESSION = re.compile(r"\.[*+]|\\[dswb.]|[+*]\)[+*{]|\)[+{]|\][+{]|\(\?|^\^|\$$|\w\|\w")


def check(policy: Policy) -> Iterator[Finding]:
    comparisons = 0
    for place, rule in enumerate(policy.errors):
        earlier = policy.errors[:place] if comparisons < MAX_COMPARISONS else ()
        comparisons += sum(1 + len(other.patterns) * len(rule.patterns) for other in earlier)
        if _takes_any_type(rule) and not rule.statuses and _takes_any_text(rule):
            fate = (
                "no loss would ever be retried" if rule.kind is ErrorKind.FATAL else f"your bugs count as {rule.kind}"
            )
            message = f"this rule matches every error, so {fate}; name a narrower `type`, or text that it `contains`"
            yield finding("matches-everything", rule.position, message)
        elif reason := _why_never(rule, earlier if comparisons < MAX_COMPARISONS else ()):
            yield finding("never-matches", rule.position, reason)
    yield from _check_blamed_names(policy)


def _check_blamed_names(policy: Policy) -> Iterator[Finding]:
    known = dict.fromkeys([*(rule.name for rule in policy.errors), *BUILT_IN_RULE_NAMES])
    for name in policy.healing.blame.errors:
        if name not in known:
            message = f"no error rule is named {quote(name)}, so it never blames a slice; {suggest(name, known)}"
            yield finding("never-matches", policy.settings["healing.blame.errors"].position, message)
            return  # one is enough, and a suggestion for each of a long list would be slow


def _why_never(rule: ErrorRule, earlier: tuple[ErrorRule, ...]) -> str | None:
    """The message of a finding, if no error can ever match this rule."""
    for name in rule.types:
        if not all(part.isidentifier() for part in name.split(".")):
            return f"no class is named {quote(name)}; write a name such as OSError, and put text under `contains`"
        if name in ENDING.types:
            return f"{name} always ends the run, before any rule is tried; remove it"
    for pattern in filter(_REGULAR_EXPRESSION.search, rule.patterns):
        return (
            f"{quote(pattern)} is matched letter for letter, not as a regular expression; use `*`, or a list of texts"
        )
    for other in earlier:
        if other.position.file == rule.position.file and _covers(other, rule):
            return f"the rule on line {other.position.line} takes all that this one would; move this one above it"
    return None


def _covers(wide: ErrorRule, narrow: ErrorRule) -> bool:
    """Whether `wide` matches every error that `narrow` matches."""

    def within(ours: tuple[str, ...], theirs: tuple[str, ...]) -> bool:
        return bool(ours) and set(ours) <= set(theirs)

    texts = narrow.patterns and all(any(contains(text, other) for other in wide.patterns) for text in narrow.patterns)
    return (
        (_takes_any_type(wide) or within(narrow.types, wide.types))
        and (not wide.statuses or within(narrow.statuses, wide.statuses))
        and (_takes_any_text(wide) or bool(texts))
    )


def _takes_any_type(rule: ErrorRule) -> bool:
    return not rule.types or not _EVERY_TYPE.isdisjoint(rule.types)


def _takes_any_text(rule: ErrorRule) -> bool:
    return not rule.patterns or any(not pattern.strip("* ") for pattern in rule.patterns)
