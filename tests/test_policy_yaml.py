"""YAML as people save and type it, and the limits on it."""

import codecs

import pytest
from policy_files import HEAD, child, empty_directory, findings, load  # noqa: F401

from elastic_fsm.policy.document import MAX_BYTES

SAMPLE = """\
# Zoë's policy
version: 1
extends: pause_resume
retries:
  max: 3
timeouts:
  job: 1h30m
transitions:
  - name: give-up
    from: RUNNING
    on: hang
    guard: retries > 1
    to: FAILED
"""

SAVED_AS = {
    "lf": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16 le": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16 be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "no last newline": lambda text: text.rstrip().encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "trailing separator": lambda text: f"{text}---\n".encode(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_the_way_of_saving_changes_neither_values_nor_positions(save):
    policy = load(save(SAMPLE))
    assert (policy.retries.max, policy.timeouts.job, policy.transitions[0].triggers) == (3, 5400, ("hang",))
    assert policy == load(SAMPLE)
    assert findings(save(SAMPLE.replace("1h30m", "soon")))[0].startswith("p.yaml:7:8: ")


@pytest.mark.parametrize(
    ("plain", "typed"),
    [
        ("retries:\n  max", "Retries:\n  MAX"),
        ("RUNNING", "running"),
        ("on: hang", "'on': [Hang]"),
        ("1h30m", '" 1H 30M "'),
        ("retries > 1", ">\n      RETRIES\n      > 1"),
        ("max: 3", "max: +3  # three"),
        ("max: 3", "max: 3.0"),
        ("max: 3", "max: !!int 3"),
        ("version: 1", "---\nversion: 1"),
    ],
)
def test_other_spellings_mean_the_same(plain, typed):
    assert plain in SAMPLE
    assert load(SAMPLE.replace(plain, typed)) == load(SAMPLE)


def test_names_and_patterns_stay_as_typed():
    (rule,) = load(child("errors: [{name: No, type: MyError, contains: [2026-13-45, !!str 429], kind: FATAL}]")).errors
    assert (rule.name, rule.types, rule.patterns) == ("No", ("MyError",), ("2026-13-45", "429"))


def test_exponents_are_numbers():
    assert load(child("retries: {max: 1e3}")).retries.max == 1000


@pytest.mark.parametrize("text", ["010", "0x10", "1_000", "12:00:00", "2026-13-45", ".nan", ".inf", "1e999", "off"])
def test_what_yaml_1_1_would_turn_into_another_value_is_refused(text):
    (finding,) = findings(child(f"retries:\n  backoff:\n    factor: {text}"))
    assert finding == f"p.yaml:5:13: retries.backoff.factor cannot be '{text}'; write a number from 1 to 1000"


def test_anchors_and_merge_keys_work():
    body = """
        timeouts: {step: &long 2h, save: *long}
        transitions:
          - &first {name: a, from: RUNNING, on: hang, to: FAILED}
          - &second {name: b, <<: *first, on: transient}
          - {<<: [*second, *first], name: c}
    """
    policy = load(child(body))
    assert policy.timeouts.step == policy.timeouts.save == 7200
    rows = [(row.name, *row.triggers, row.to) for row in policy.transitions[:3]]
    assert rows == [("a", "hang", "FAILED"), ("b", "transient", "FAILED"), ("c", "transient", "FAILED")]


@pytest.mark.parametrize(
    ("body", "start", "advice"),
    [
        ("retries:\n\tmax: 3", "4:1", "it has a tab; indent with spaces"),
        ("retries:\n  max:\N{NO-BREAK SPACE}3\n  total: 4", "5:8", "retype them as plain spaces"),
        ("retries:\n  max: 3\n total: 4", "5:2", "check the indentation"),
        ("retries: {max: 3\n", "4:1", "check the indentation and brackets"),
        ("retries: *missing", "3:10", "undefined alias"),
        ("retries: !custom {}", "3:10", "a policy takes no tags"),
        ("retries: !!python/tuple []", "3:10", "a policy takes no tags"),
        ("retries: {<<: 3}", "3:15", "`<<` merges mappings"),
        ("[a]: 1", "3:1", "a key must be a plain word"),
        ("---\nversion: 1", "4:1", "a file holds one policy"),
        ('a: "\\UFFFFFFFF"', "1:1", "use single quotes"),
    ],
)
def test_broken_yaml(body, start, advice):
    (finding,) = findings((HEAD + body).encode())
    assert finding.startswith(f"p.yaml:{start}: ")
    assert advice in finding


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_an_encoding_that_does_not_name_itself_is_refused(encoding):
    (finding,) = findings(SAMPLE.encode(encoding))
    assert finding.startswith("p.yaml:1:1: ")
    assert finding.endswith("save it as UTF-8")


def doubling(pattern):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {pattern.replace('@', f'*a{n}')}\n" for n in range(9))


OVERSIZED = {
    "aliases": (doubling("[@, @, @, @, @, @, @, @, @]"), "with aliases expanded"),
    "merges": (doubling("{<<: [@, @, @, @, @, @, @, @, @]}"), "with aliases expanded"),
    "an alias in itself": ("a: &a [*a]", "with aliases expanded"),
    "a merge in itself": ("a: &a {<<: *a}", "with aliases expanded"),
    "brackets": ("a: " + "[" * 5000 + "]" * 5000, "may nest at most 20 deep"),
    "indentation": ("a:\n" + "- " * 5000, "may nest at most 20 deep"),
    "bytes": ("#" * MAX_BYTES, "at most 256 KiB"),
}


@pytest.mark.parametrize(("body", "message"), OVERSIZED.values(), ids=OVERSIZED)
def test_an_oversized_file_gets_one_short_message(body, message):
    (finding,) = findings(HEAD + body)
    assert message in finding
    assert len(finding) < 150
    assert finding.count("p.yaml") == 1


def test_a_file_of_the_largest_size_loads():
    assert load(SAMPLE.encode().ljust(MAX_BYTES, b"#")) == load(SAMPLE)
