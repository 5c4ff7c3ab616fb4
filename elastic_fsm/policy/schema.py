"""Checks one document against the JSON Schema, and turns each failure into a finding with advice."""

import functools
import json
import re
from typing import Any

import jsonschema

from elastic_fsm.policy.bundled import SCHEMA_FILE
from elastic_fsm.policy.document import Document, KeyPath, plain_scalar
from elastic_fsm.policy.findings import Finding, quote, suggest

_Schema = dict[str, Any]

_EXPECTED = {"object": "a mapping (`key: value` lines)", "array": "a list (`- item` lines)", "string": "text"}


@functools.cache
def policy_schema() -> _Schema:
    schema: _Schema = json.loads(SCHEMA_FILE.read_bytes())
    return schema


def check_schema(document: Document) -> None:
    """Reports what the schema refuses, and takes it out so that later checks can read the rest."""
    document.data = _canonical(document.data, policy_schema())
    refused: set[KeyPath] = set()
    for error in jsonschema.Draft7Validator(policy_schema()).iter_errors(document.data):
        refused.update(_report(document, error))
    document.data = {} if () in refused else _without(document.data, (), refused)


def _report(document: Document, error: Any) -> list[KeyPath]:
    """Reports one failure, and returns the paths that cannot be used."""
    path, schema, value = tuple(error.absolute_path), error.schema, error.instance
    name = _dotted(path) or "a policy"
    if error.validator == "additionalProperties":
        unknown = [(*path, key) for key in value if key not in schema["properties"]]
        for key_path in unknown:
            key = key_path[-1]
            message = f"{name} has no key {quote(key)}; {_key_advice(key, schema)}"
            document.findings.append(
                Finding(document.keys.get(key_path, document.position(path)), message, "unknown-key")
            )
        return unknown
    if error.validator == "required":
        for key in set(error.validator_value) - set(value):
            example = schema["properties"][key]["examples"][0]
            document.report(path, f"{name} needs `{key}`; add `{key}: {example}`, for example", "missing-key")
        return []
    shown = "is empty" if value is None else f"cannot be {quote(value)}"
    advice = _value_advice(value, schema)
    if clock := "duration" in advice and isinstance(value, str) and re.fullmatch(r"(\d{1,4}):(\d\d):(\d\d)", value):
        duration = "".join(f"{int(part)}{unit}" for part, unit in zip(clock.groups(), "hms", strict=True) if int(part))
        advice = f"YAML tools read that as a number in base 60, so write the units: {duration or '0s'}"
        document.report(path, f"{name} {shown}; {advice}", "misread-value")
    else:
        document.report(path, f"{name} {shown}; {advice}", "bad-value")
    return [path]


def _key_advice(key: str, schema: _Schema) -> str:
    """Advice for an unknown key: the section that it belongs in, or the nearest known key."""
    sections = policy_schema()["properties"]
    homes = [f"under `{name}`" for name, section in sections.items() if key in section.get("properties", ())]
    if key in sections:
        homes = ["at the top level, not indented"]
    if len(homes) == 1:
        return f"it belongs {homes[0]}"
    if ":" in key:
        return "put a space after the colon"
    return suggest(key, schema["properties"])


def _value_advice(value: Any, schema: _Schema) -> str:
    validator = jsonschema.Draft7Validator(policy_schema()).evolve(schema=schema)
    if isinstance(value, str) and validator.is_valid(plain_scalar(value)):
        return "remove the quotes"
    if "errorMessage" in schema:
        return str(schema["errorMessage"])
    if words := _words(schema):
        wrong = [item for item in (value if isinstance(value, list) else [value]) if item not in words]
        return suggest(wrong[0] if wrong and wrong[0] is not None else "", words)
    return f"write {_EXPECTED[schema['type']]}"


def _dotted(path: KeyPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")


def _alternatives(schema: _Schema) -> list[_Schema]:
    """The schema and all that it refers to."""
    if "$ref" in schema:
        return _alternatives(policy_schema()["definitions"][schema["$ref"].rpartition("/")[2]])
    parts = [*schema.get("anyOf", ()), *schema.get("allOf", ())]
    return [schema, *(alternative for part in parts for alternative in _alternatives(part))]


def _words(schema: _Schema) -> list[str]:
    """The keywords that the schema allows."""
    words = (word for part in _alternatives(schema) for word in part.get("enum", [part.get("const")]))
    return [word for word in words if isinstance(word, str)]


def _canonical(value: Any, schema: _Schema) -> Any:
    """Gives keywords and durations the letter case that the schema has."""
    parts = _alternatives(schema)
    if isinstance(value, dict):
        known = {key: child for part in parts for key, child in part.get("properties", {}).items()}
        return {key: _canonical(item, known.get(key, {})) for key, item in value.items()}
    if isinstance(value, list):
        items: _Schema = next((part["items"] for part in parts if "items" in part), {})
        return [_canonical(item, items) for item in value]
    if not isinstance(value, str):
        return value
    spelling = " ".join(value.lower().split())
    words = {word.lower(): word for word in _words(schema)}
    return words.get(spelling, spelling if any("pattern" in part for part in parts) else value)


def _without(value: Any, path: KeyPath, refused: set[KeyPath]) -> Any:
    """A copy of `value` without the parts that the schema refused."""
    # A refused value becomes None, which keeps the places of list items and shows that the key was given.
    if path in refused:
        return None
    if isinstance(value, dict):
        return {key: _without(item, (*path, key), refused) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(item, (*path, index), refused) for index, item in enumerate(value)]
    return value
