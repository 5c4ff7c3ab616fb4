"""Every error reads `file:line:column`, says what to write, and comes with all the others."""

import pickle
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from policy_files import child, empty_directory, findings, load, write  # noqa: F401

from elastic_fsm import PolicyError, load_policy
from elastic_fsm.policy.loader import override, policy_from_data, policy_to_data


@pytest.mark.parametrize(
    ("line", "column", "message"),
    [
        ("retrys: {max: 3}", 1, "a policy has no key 'retrys'; did you mean 'retries'?"),
        ("retries: {mx: 3}", 11, "retries has no key 'mx'; did you mean 'max'?"),
        ("drain: 5s", 1, "it belongs under `timeouts`"),
        ("slices: {retries: 3}", 10, "it belongs at the top level, not indented"),
        ("retries: {max:3}", 11, "put a space after the colon"),
        ("retries: {max: 1, MAX: 2}", 19, "'max' is already set on line 3; keep only one"),
        ("retries: 3", 10, "retries cannot be 3; write a mapping"),
        ("retries:", 9, "retries is empty; write a mapping"),
        ("retries: {max: -1}", 16, "write a whole number from 0, or never"),
        ("retries: {max: true}", 16, "write a whole number from 0, or never"),
        ("retries: {max: '3'}", 16, "retries.max cannot be '3'; remove the quotes"),
        ("cleanup: {clear_caches: 'true'}", 25, "remove the quotes"),
        ("retries: {backoff: {jitter: 2}}", 29, "write a number from 0 to 1"),
        ("timeouts: {step: 600}", 18, "timeouts.step cannot be 600; write a duration with its units"),
        ("timeouts: {step: '600'}", 18, "write a duration with its units"),
        ("timeouts: {step: 0s}", 18, "write a duration above zero"),
        ("slices: {poll_interval: never}", 25, "write a duration with its units"),
        ("slices: {min: 150%}", 15, "write a percentage above 0% and at most 100%"),
        ("slices: {min: 3, max: 2}", 15, "raise the maximum (slices.max is 2 at p.yaml:3:23)"),
        ("slices: {min: 75%, max: 50%}", 15, "slices.min is above slices.max"),
        ("snapshot: {every: 0 steps}", 19, "write at least 1 step"),
        ("preemption: {signals: [SIGKILL]}", 23, "write one of: SIGTERM, SIGHUP, SIGUSR1, SIGUSR2"),
        ("exit_codes: {preempted: 0}", 25, "0 would claim that the work is complete"),
        ("errors: [{kind: fatal}]", 10, "would match every error; add `type`, `status` or `contains`"),
        ("errors: [{type: OSError}]", 10, "needs `kind`; add `kind: transient`"),
        ("errors: [{kind: fatal, contains: 429}]", 34, "in quotes, if it is a number"),
        ("transitions: {name: grow}", 14, "write a list"),
    ],
)
def test_a_bad_setting(line, column, message):
    (finding,) = findings(child(line))
    assert finding.startswith(f"p.yaml:3:{column}: ")
    assert message in finding


@pytest.mark.parametrize(
    ("row", "at", "message"),
    [
        ("{on: hang, to: FAILED}", "{", "this row needs `from`"),
        ("{from: RUNING, on: hang}", "RUNING", "did you mean 'RUNNING'?"),
        ("{from: FAILED, on: hang}", "FAILED", "write one of: WAITING_FOR_SLICES, RESUMING, RUNNING, DRAINING, any"),
        ("{from: any, on: [hang, slicedown], to: FAILED}", "[", "did you mean 'slice_down'?"),
        ("{from: any, on: hang, guard: retrys > 1}", "retrys", "did you mean 'retries'?"),
        ("{from: any, on: hang, to: FAILED, outcome: completed}", "completed", "write `to: DRAINING`"),
        ("{from: any, on: hang, to: FAILED, do: abort}", "abort", "write `do: snapshot` or no `do`"),
        ("{from: any, on: hang, to: DRAINING}", "{", "exactly one of abort, snapshot and checkpoint"),
        ("{from: any, on: hang, do: abort}", "abort", "write `to: DRAINING`"),
        ("{from: any, on: fatal, to: DRAINING, do: snapshot}", "snapshot", "no state left to save; write `abort`"),
        ("{from: any, on: drained}", "drained", "would stand still for ever; add a `to`"),
        ("{from: any, on: polled, to: RUNNING}", "RUNNING", "only a restored state can run"),
        ("{name: grwo, remove: true}", "grwo", "no inherited row is named 'grwo'; did you mean 'grow'?"),
        ("{name: grow, remove: true, on: hang}", "{", "write only `{name: ITS-NAME, remove: true}`"),
        ("{name: grow, remove: false}", "false", "write `remove: true`, or leave it out"),
    ],
)
def test_a_bad_row(row, at, message):
    (finding,) = findings(child(f"transitions:\n  - {row}"))
    assert finding.startswith(f"p.yaml:4:{5 + row.index(at)}: ")
    assert message in finding


@pytest.mark.parametrize(
    ("source", "start", "message"),
    [
        ("", "1:1", "write a mapping that starts with `version: 1`"),
        ("- a", "1:1", "write a mapping that starts with `version: 1`"),
        ("retries: {max: 1}", "1:1", "add `version: 1`"),
        ("version: 2", "1:10", "this release reads only `version: 1`"),
        ("version: 1\nextends: spto", "2:10", "did you mean 'spot'?"),
        ("version: 1\ntransitions: [{name: grow, remove: true}]", "2:22", "add `extends`"),
        (child("transitions:\n" + "- {name: a, from: any, on: hang}\n" * 2), "5:10", "line 4 already has a row 'a'"),
    ],
)
def test_a_bad_file(source, start, message):
    (finding,) = findings(source)
    assert finding.startswith(f"p.yaml:{start}: ")
    assert message in finding


def test_all_errors_of_a_file_and_its_parent_come_at_once_in_order():
    write("base.yaml", "version: 1\ntimeouts: {wait: soon}")
    found = findings("""
        version: 1
        extends: base.yaml
        slices: {min: 3, max: 2}
        retries: {mx: 3, total: -1}
        snapshot: {every: 0 steps}
        snapshot: {every: 1s}
        errors:
          - {kind: fatal}
        transitions:
          - 7
          - {from: NOWHERE, on: hang, guard: nope and retries}
          - {from: any, on: drained}
    """)
    places = [line.partition(": ")[0].removeprefix("p.yaml:") for line in found]
    assert places == [
        "base.yaml:2:18", "3:15", "4:11", "4:25", "5:19", "6:1", "8:5", "10:5", "11:12", "11:38", "11:38", "12:21"
    ]  # fmt: skip


def test_a_flood_of_errors_is_cut_short_in_the_text_only():
    with pytest.raises(PolicyError) as caught:
        load(child("\n".join(f"key{number}: 1" for number in range(80))))
    assert len(caught.value.findings) == 80
    assert str(caught.value).splitlines()[50:] == ["p.yaml:53:1: and 30 more from here on"]
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_long_value_is_not_quoted_whole():
    (finding,) = findings(child("timeouts:\n  job: |\n" + "    line\n" * 1000))
    assert len(finding) < 250


ROW = {"name": "a", "from": "any", "on": "hang", "guard": "saving", "to": "FAILED", "do": "charge", "outcome": "failed"}
RULE = {"name": "a", "type": "A", "status": "UNKNOWN", "contains": "a", "kind": "fatal"}
PLACES = [
    *(tuple(name.split(".")) for name in load_policy("pause_resume").settings),
    *(("transitions", key) for key in [*ROW, "remove"]),
    *(("errors", key) for key in RULE),
]
WORDS = st.sampled_from(["never", "all", "any", "1s", "0s", "5 steps", "50%", "RUNNING", "loss", "abort", "1", "1s\n"])
SCALARS = WORDS | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)


@given(st.sampled_from(PLACES), SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(WORDS, SCALARS, max_size=1))
def test_any_value_anywhere_is_either_kept_or_refused_with_advice(place, value):
    for key in reversed(place[1:]):
        value = {key: value}
    if entry := {"transitions": ROW, "errors": RULE}.get(place[0]):
        value = [entry | value]
    try:
        policy = override(load_policy("pause_resume"), {place[0]: value}, "p.yaml")
    except PolicyError as error:
        assert all(re.fullmatch(r"p\.yaml:1:1: .+[;,:] .+", str(finding)) for finding in error.findings)
    else:
        assert policy_from_data(policy_to_data(policy), "again") == policy
