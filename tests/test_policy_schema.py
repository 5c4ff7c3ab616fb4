"""The schema, the code and the reference pages describe one format."""

import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from policy_files import empty_directory, load, write  # noqa: F401

from elastic_fsm import load_policy
from elastic_fsm.policy.bundled import SCHEMA_FILE, bundled_policies
from elastic_fsm.policy.document import read_document
from elastic_fsm.policy.schema import policy_schema
from elastic_fsm.policy.vocabulary import Effect, ErrorKind, Facts, Outcome, State, Trigger

DOCS = Path(__file__).parents[1] / "docs"
SCHEMA = policy_schema()
ROW = SCHEMA["properties"]["transitions"]["items"]["properties"]
RULE = SCHEMA["properties"]["errors"]["items"]["properties"]
SETTINGS = load_policy("pause_resume").settings


def keys(schema, prefix=""):
    """Every key, by dotted name, with its schema."""
    for key, inner in schema.get("items", schema).get("properties", {}).items():
        yield prefix + key, inner
        yield from keys(inner, f"{prefix}{key}.")


def page(name):
    return (DOCS / name).read_text(encoding="utf-8")


def test_the_schema_is_valid_and_describes_every_key():
    jsonschema.Draft7Validator.check_schema(SCHEMA)
    assert [name for name, schema in keys(SCHEMA) if not schema.get("description")] == []


def test_every_mapping_refuses_unknown_keys():
    mappings = {name: schema.get("items", schema) for name, schema in [("", SCHEMA), *keys(SCHEMA)]}
    assert [name for name, s in mappings.items() if "properties" in s and s.get("additionalProperties", True)] == []


def test_every_setting_in_the_schema_has_a_default():
    leaves = {name for name, schema in keys(SCHEMA) if "." in name and "properties" not in schema}
    assert {name for name in leaves if not name.startswith(("errors.", "transitions."))} == set(SETTINGS)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (SCHEMA["definitions"]["source"], {*State, "any"} - {State.FAILED}),
        (SCHEMA["definitions"]["event"], {*Trigger, "loss", "request"}),
        (SCHEMA["definitions"]["effect"], set(Effect)),
        (ROW["to"], set(State)),
        (ROW["outcome"], set(Outcome)),
        (RULE["kind"], set(ErrorKind)),
    ],
)
def test_the_schema_offers_and_explains_the_vocabulary(schema, words):
    assert {choice["const"] for choice in schema["anyOf"] if choice["description"]} == words


def test_every_kind_of_error_is_an_event():
    assert set(ErrorKind) <= set(Trigger)


def test_the_hover_texts_list_the_guard_variables_and_the_bundled_policies():
    numbers, flags = re.findall(r"(?:Numbers|Flags): ([^.]+)", ROW["guard"]["description"])
    assert numbers.split(", ") == [name for name, kind in Facts.__annotations__.items() if kind is not bool]
    assert flags.split(", ") == [name for name, kind in Facts.__annotations__.items() if kind is bool]
    assert set(SCHEMA["properties"]["extends"]["examples"]) == set(bundled_policies())


@pytest.mark.parametrize("path", bundled_policies().values(), ids=bundled_policies())
def test_an_editor_finds_the_schema_and_accepts_a_bundled_policy(path):
    link = path.read_text().splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    assert (path.parent / link).resolve() == SCHEMA_FILE
    assert jsonschema.Draft7Validator(SCHEMA).is_valid(read_document(path.read_bytes(), path.name).data)


@pytest.mark.parametrize("name", ["policies.md", "machine.md"])
def test_every_example_in_the_docs_loads_and_changes_something(name):
    blocks = re.findall(r"```yaml\n(.*?)```", page(name), re.DOTALL)
    assert blocks
    assert [block for block in blocks if load(block) == load_policy("pause_resume")] == []


def test_the_error_in_the_reference_is_what_the_loader_says():
    source, expected = re.findall(r"```text\n(.*?)```", page("policies.md"), re.DOTALL)
    with pytest.raises(ValueError) as caught:
        load_policy(write("policy.yaml", source))
    assert str(caught.value) == expected.strip()


def test_the_reference_gives_every_setting_its_default():
    listed = re.findall(r"^\| `(\w+\.[\w.]+)` \| `([^`]+)` \|", page("policies.md"), re.MULTILINE)
    assert {name: yaml.safe_load(text) for name, text in listed} == {name: s.value for name, s in SETTINGS.items()}


def test_the_reference_names_every_word():
    words = [*State, *Trigger, *Effect, *Outcome, *Facts._fields, *ROW, *bundled_policies()]
    assert [word for word in words if f"`{word}`" not in page("policies.md")] == []
