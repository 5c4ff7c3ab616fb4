"""Finding a policy, `extends`, editing the table, and turning a policy back into data."""

import json
import math
import pickle
import subprocess
import sys
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import pytest
import yaml
from policy_files import child, empty_directory, findings, load, refusal, write  # noqa: F401

from elastic_fsm import PolicyError, load_policy
from elastic_fsm.policy.bundled import bundled_policies
from elastic_fsm.policy.loader import MAX_ANCESTORS, override, policy_from_data, policy_to_data
from elastic_fsm.policy.quantities import Interval
from elastic_fsm.policy.serialization import pack_policy, unpack_policy
from elastic_fsm.policy.vocabulary import LOSSES, State

BUNDLED = ["batch_job", "fail_fast", "heal_cells", "pause_resume", "replica_resize", "spot", "unattended"]


def names(policy):
    return [row.name for row in policy.transitions]


def test_the_defaults():
    policy = load_policy("pause_resume")
    assert policy.bounds(4) == (4, 4)
    assert (policy.slices.poll_interval, policy.slices.stable_for) == (10, 0)
    assert (policy.retries.max, policy.retries.total) == (10, math.inf)
    assert (policy.retries.backoff.initial, policy.retries.backoff.factor, policy.retries.backoff.max) == (1, 2, 300)
    assert vars(policy.timeouts) == {
        "job": math.inf, "first_step": 1800, "step": 600, "drain": 25, "save": 1800, "wait": 3600, "resume": 600,
        "kill": 10, "learns_step": False,
    }  # fmt: skip
    assert (policy.snapshot.every, policy.checkpoint.every) == (Interval(seconds=30), Interval(seconds=600))
    assert (policy.exit_codes.preempted, policy.exit_codes.restart) == (143, 42)


def test_each_bundled_policy_is_what_its_name_says():
    assert list(bundled_policies()) == BUNDLED
    batch_job, fail_fast, _, _, replica_resize, spot, unattended = map(load_policy, BUNDLED)
    assert (batch_job.timeouts.job, batch_job.retries.total) == (12 * 3600, 10)
    assert fail_fast.retries.max == 0
    assert (replica_resize.bounds(4), replica_resize.retries.total) == ((1, 4), math.inf)
    assert spot.timeouts.drain < spot.preemption.grace == 15
    assert (unattended.numerics.watch, unattended.bounds(4)) == (("loss",), (1, 4))
    assert unattended.numerics.compare_replicas and unattended.stragglers.evict and unattended.timeouts.learns_step


@pytest.mark.parametrize("spelling", ["policies/{}.yaml", "./policies/{}.yaml"])
@pytest.mark.parametrize("name", BUNDLED)
def test_the_checkout_path_of_a_bundled_policy_works_from_any_directory(name, spelling):
    assert load_policy(spelling.format(name)).file == str(bundled_policies()[name])


@pytest.mark.parametrize("path", ["spot", "policies/spot.yaml"])
def test_a_file_wins_over_the_bundled_policy(path):
    write(path, "version: 1\nretries: {max: 77}")
    assert load_policy(path).retries.max == load_policy(Path(path)).retries.max == 77


def test_a_bundled_policy_is_cited_by_its_name():
    policy = load(child("retries: {total: 5}"))
    assert policy.cite("retries.max") == "retries.max is 10 at pause_resume:16:8"
    assert str(policy.transitions[0]).startswith("row 'save-and-leave' at pause_resume:")


def test_a_users_file_at_a_bundled_policys_path_is_cited_by_that_path():
    policy = load_policy(write("policies/pause_resume.yaml", "version: 1\nretries: {max: 77}"))
    assert policy.cite("retries.max") == "retries.max is 77 at policies/pause_resume.yaml:2:16"


def test_a_packed_policy_cites_bundled_policies_by_name_and_holds_no_path_of_this_installation():
    packed = pack_policy(load_policy("spot"))
    assert ".yaml" not in json.dumps(packed)
    assert unpack_policy(packed).cite("retries.max") == load_policy("spot").cite("retries.max")


def test_a_directory_does_not_hide_a_bundled_policy():
    Path("spot").mkdir()
    assert load_policy("spot").retries.max == 30


@pytest.mark.parametrize("path", ["spot.yaml", "configs/spot.yaml", "policies/spot.yml", "spto"])
def test_any_other_missing_path_is_an_error(path):
    assert refusal(path) == [
        f"{path}:1:1: there is no such policy file; among the bundled policies, did you mean 'spot'?"
    ]


def test_a_loaded_policy_is_frozen_and_passes_through():
    policy = load_policy("spot")
    assert load_policy(policy) is policy
    with pytest.raises(FrozenInstanceError):
        policy.retries.max = 1


def test_an_edited_file_is_read_again():
    assert [load(child(f"retries: {{max: {limit}}}")).retries.max for limit in (1, 2, 1)] == [1, 2, 1]


def test_one_load_leaves_nothing_behind_for_the_next():
    write("p.yaml", "version: 1\nextends: base.yaml")
    assert "cannot read 'base.yaml'" in refusal("p.yaml")[0]
    write("base.yaml", "version: 1")
    policy_to_data(load_policy("p.yaml"))["preemption"]["signals"].append("SIGHUP")
    assert load_policy("p.yaml") == load_policy("pause_resume")
    assert load_policy("p.yaml").preemption.signals == ("SIGTERM",)


def test_loading_a_policy_does_not_import_jax():
    script = "import sys, elastic_fsm; elastic_fsm.load_policy('spot'); print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_a_file_with_only_a_version_is_the_default_policy():
    assert load("version: 1") == load_policy("pause_resume")


def test_mappings_merge_key_by_key_and_lists_replace():
    write("base.yaml", "version: 1\nextends: spot\npreemption: {signals: [SIGHUP, SIGUSR1]}")
    policy = load("version: 1\nextends: base.yaml\nretries: {backoff: {factor: 3}}\npreemption: {signals: SIGUSR2}")
    spot = load_policy("spot")
    assert policy.retries == replace(spot.retries, backoff=replace(spot.retries.backoff, factor=3))
    assert policy.preemption == replace(spot.preemption, signals=("SIGUSR2",))


def test_a_parent_is_found_beside_its_child_and_is_cited():
    write("team/base.yaml", "version: 1\nretries: {max: 7}")
    write("team/jobs/big.yaml", "version: 1\nextends: ../base.yaml\ntimeouts: {job: 2h}")
    policy = load_policy("team/jobs/big.yaml")
    assert policy.cite("retries.max") == "retries.max is 7 at team/jobs/../base.yaml:2:16"
    assert policy.cite("timeouts.job") == "timeouts.job is 2h at team/jobs/big.yaml:3:17"


def test_a_cycle_is_reported_where_it_closes():
    write("base.yaml", "version: 1\nextends: p.yaml")
    assert findings("version: 1\nextends: base.yaml") == [
        "base.yaml:2:10: extending 'p.yaml' leads back to this file; extend a bundled policy"
    ]


def test_the_number_of_ancestors_is_limited():
    write("0.yaml", "version: 1\nretries: {max: 7}")
    for number in range(1, MAX_ANCESTORS + 2):
        write(f"{number}.yaml", f"version: 1\nextends: {number - 1}.yaml")
    assert load_policy(f"{MAX_ANCESTORS}.yaml").retries.max == 7
    assert "goes over 16 deep" in refusal(f"{MAX_ANCESTORS + 1}.yaml")[0]


def test_a_childs_error_rules_come_before_its_parents():
    write("base.yaml", "version: 1\nerrors: [{name: old, type: OSError, kind: fatal}]")
    policy = load("version: 1\nextends: base.yaml\nerrors: [{contains: [a, b], kind: transient}]")
    assert [(rule.name, rule.kind) for rule in policy.errors] == [("p.yaml:3:10", "transient"), ("old", "fatal")]


def test_new_rows_come_first_in_their_order():
    body = """
        transitions:
          - {name: first, from: RUNNING, on: hang, to: FAILED}
          - {from: RUNNING, on: transient, to: FAILED}
    """
    assert names(load(child(body))) == ["first", None, *names(load_policy("pause_resume"))]


def test_a_known_name_replaces_the_whole_row_in_place():
    policy = load(child("transitions: [{name: grow, from: RUNNING, on: polled}]"))
    assert names(policy) == names(load_policy("pause_resume"))
    row = policy.transitions[names(policy).index("grow")]
    assert (row.guard, row.to, row.effects, str(row)) == (None, None, set(), "row 'grow' at p.yaml:3:15")


def test_a_row_can_be_removed():
    policy = load(child("transitions: [{name: grow, remove: true}]"))
    assert names(policy) == [name for name in names(load_policy("pause_resume")) if name != "grow"]


def test_a_table_without_a_parent_is_the_whole_table():
    policy = load("version: 1\ntransitions: [{name: only, from: any, on: [loss, hang, fatal], to: FAILED}]")
    (row,) = policy.transitions
    assert (set(row.sources), row.triggers, row.outcome) == (set(State) - {State.FAILED}, (*LOSSES, "fatal"), "failed")
    assert policy.retries == load_policy("pause_resume").retries


def test_override_acts_as_a_child_file_would():
    spot = load_policy("spot")
    changed = override(spot, {"retries": {"max": 1}}, "flags")
    assert changed == replace(spot, retries=replace(spot.retries, max=1))
    with pytest.raises(PolicyError, match=r"^flags:1:1: retries\.max cannot be -1"):
        override(spot, {"retries": {"max": -1}}, "flags")


CUSTOM = """
    slices: {min: 50%, sizes: [4, 2]}
    checkpoint: {every: 50 steps, keep: all}
    errors:
      - {type: [A, B], status: UNAVAILABLE, contains: "x * y", kind: transient}
      - {name: second, contains: z, kind: fatal}
    transitions:
      - {from: RUNNING, on: hang, guard: retries > 1, to: DRAINING, do: charge, outcome: restart}
      - {name: grow, remove: true}
"""


@pytest.mark.parametrize("name", [*BUNDLED, "custom.yaml"])
def test_a_policy_survives_json_yaml_and_pickle(name):
    write("custom.yaml", child(CUSTOM))
    policy = load_policy(name)
    data = policy_to_data(policy)
    assert policy_from_data(json.loads(json.dumps(data)), "journal") == policy
    assert load(yaml.safe_dump(data)) == policy
    assert pickle.loads(pickle.dumps(policy)) == policy
