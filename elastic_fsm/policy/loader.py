"""Finds a policy file, follows `extends`, and merges each file over its parent."""

import copy
import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from elastic_fsm.policy.bundled import DEFAULT_POLICY, bundled_policies
from elastic_fsm.policy.document import MAX_BYTES, Document, read_document
from elastic_fsm.policy.error_rules import ErrorRule, read_error_rules
from elastic_fsm.policy.findings import Finding, PolicyError, Position, quote, suggest
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.schema import check_schema
from elastic_fsm.policy.settings import build_sections, contradictions, read_settings
from elastic_fsm.policy.table import Row, read_table

MAX_ANCESTORS = 16

PolicySource = str | os.PathLike[str] | Policy


def load_policy(source: PolicySource) -> Policy:
    """Reads the policy at a path, or the bundled one of that name.

    Raises `PolicyError`, with all that is wrong in the file and in those that it extends.
    """
    if isinstance(source, Policy):
        return source
    name = os.fspath(source)
    documents = list(_read_with_ancestors(_locate(name), Position(name)))
    default = _read(bundled_policies()[DEFAULT_POLICY], Position(name))
    root = documents[-1].data
    # A policy that stands alone and has a table gets that table only, so that deleting a row deletes it.
    if root.get("transitions") is not None and "extends" not in root:
        del default.data["transitions"]
    return _merge([default, *reversed(documents)], None)


def override(policy: Policy, changes: Mapping[str, Any], origin: str) -> Policy:
    """Applies `changes` to `policy` as if a child file held them. Messages call that file `origin`."""
    document = Document(origin, {"version": 1, **changes})
    check_schema(document)
    return _merge([document], policy)


def policy_from_data(data: Mapping[str, Any], origin: str) -> Policy:
    """The reverse of `policy_to_data`. Settings that `data` lacks get their defaults, but no rows are added."""
    rows = [{"name": row.name, "remove": True} for row in load_policy(DEFAULT_POLICY).transitions]
    return override(override(load_policy(DEFAULT_POLICY), {"transitions": rows}, origin), data, origin)


def policy_to_data(policy: Policy) -> dict[str, Any]:
    """The whole policy, as one file with no parent would hold it."""
    data: dict[str, Any] = {"version": 1}
    for name, setting in policy.settings.items():
        *sections, key = name.split(".")
        parent = data
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[key] = setting.value
    return data | {
        "errors": [_rule_to_data(rule) for rule in policy.errors],
        "transitions": [_row_to_data(row) for row in policy.transitions],
    }


def _rule_to_data(rule: ErrorRule) -> dict[str, Any]:
    conditions = {"type": rule.types, "status": rule.statuses, "contains": rule.patterns}
    return {"name": rule.name, "kind": rule.kind.value} | {
        key: list(words) for key, words in conditions.items() if words
    }


def _row_to_data(row: Row) -> dict[str, Any]:
    entry = {
        "name": row.name,
        "from": [state.value for state in row.sources],
        "on": [trigger.value for trigger in row.triggers],
        "guard": row.guard and row.guard.text,
        "to": row.to and row.to.value,
        "do": sorted(effect.value for effect in row.effects),
        "outcome": row.outcome and row.outcome.value,
    }
    return {key: value for key, value in entry.items() if value}


def _merge(documents: list[Document], base: Policy | None) -> Policy:
    """Applies the documents, the oldest ancestor first, on top of `base`. Raises all their findings together."""
    settings = dict(base.settings) if base else {}
    rows = list(base.transitions) if base else []
    rules = list(base.errors) if base else []
    for document in documents:
        settings |= read_settings(document)
        rows = read_table(document, rows)
        rules = read_error_rules(document) + rules
    policy = Policy(
        **build_sections(settings),
        errors=tuple(rules),
        transitions=tuple(rows),
        position=base.position
        if base
        else documents[-1].keys.get(("transitions",), documents[-1].position(("version",))),
        settings=settings,
    )
    findings = [finding for document in documents for finding in document.findings]
    if findings := findings + list(contradictions(policy)):
        raise PolicyError(findings)
    return policy


def _locate(name: str) -> Path:
    """The file that a path or a bundled name refers to. An existing file wins over a bundled policy."""
    path, bundled = Path(name), bundled_policies()
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 (Path.exists raises on an overlong name)
        return path
    if path.stem in bundled and str(path) in (path.stem, f"policies/{path.stem}.yaml"):
        return bundled[path.stem]
    if os.path.isdir(path):  # noqa: PTH112
        raise PolicyError(
            [Finding(Position(name), f"this is a directory; name its files, as in {path}/*.yaml", "unreadable")]
        )
    message = f"there is no such policy file; among the bundled policies, {suggest(path.stem, bundled)}"
    raise PolicyError([Finding(Position(name), message, "unreadable")])


def _read_with_ancestors(path: Path, named_at: Position) -> Iterator[Document]:
    """The file, its parent, and so on. A parent that cannot be read is a finding in its child."""
    document = _read(path, named_at)
    seen = [os.path.realpath(path)]
    yield document
    while parent_name := document.data.get("extends"):
        path = bundled_policies().get(parent_name) or path.parent / parent_name
        try:
            parent = _read(path, document.position(("extends",)))
        except PolicyError as error:
            document.findings += error.findings
            return
        if os.path.realpath(path) in seen or len(seen) > MAX_ANCESTORS:
            fault = "leads back to this file" if len(seen) <= MAX_ANCESTORS else f"goes over {MAX_ANCESTORS} deep"
            document.report(
                ("extends",), f"extending {quote(parent_name)} {fault}; extend a bundled policy", "extends-cycle"
            )
            return
        seen.append(os.path.realpath(path))
        document = parent
        yield document


def _read(path: Path, named_at: Position) -> Document:
    """Reads and checks one file. If it cannot be opened, the finding points at `named_at`."""
    try:
        with path.open("rb") as file:
            source = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        advice = f"among the bundled policies, {suggest(path.stem, bundled_policies())}"
        raise PolicyError(
            [Finding(named_at, f"cannot read {str(path)[:300]!r} ({reason}); {advice}", "unreadable")]
        ) from None
    document = _parse_and_check(source, str(path))
    return replace(document, data=copy.deepcopy(document.data), findings=list(document.findings))


@functools.lru_cache(maxsize=32)
def _parse_and_check(source: bytes, file: str) -> Document:
    """Cached by content, so that an edited file is read again. Callers must not change the result."""
    document = read_document(source, file)
    check_schema(document)
    return document
