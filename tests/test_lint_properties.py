import math
import re

import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, run_state_machine_as_test
from machine_world import World
from mutants import mutated, mutations
from test_machine_properties import LIMITS, SETTINGS, TOTAL, Runs

from elastic_fsm import PolicyError, load_policy
from elastic_fsm.lint import formats, guards, proofs
from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Close, Resume, Save
from elastic_fsm.machine.state import Decision
from elastic_fsm.policy.bundled import bundled_policies
from elastic_fsm.policy.loader import override
from elastic_fsm.policy.vocabulary import Outcome, State, Trigger

SOURCES = [path.read_bytes() for path in bundled_policies().values()]
SCRAPS = [
    *(bytes([byte]) for byte in b"\0\t\n\r \"#&'*,-:[]{}!|>%\xff"),
    b"<<: ",
    b"---\n",
    b"1e999",
    b"~",
    b"*a",
    b"&a ",
]
FEW = settings().max_examples // 10


@st.composite
def damaged(draw):
    source = draw(st.sampled_from(SOURCES))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(source)))
        source = (
            source[:start]
            + draw(st.sampled_from(SCRAPS) | st.binary(max_size=4))
            + source[start + draw(st.integers(0, 12)) :]
        )
    return source


KEYS = st.sampled_from(sorted(set(re.findall(r"(\w+):", b"".join(SOURCES).decode()))))
WORDS = st.sampled_from(
    [
        "1",
        "0",
        "-1",
        "1.5",
        "1h",
        "never",
        "all",
        "50%",
        "any",
        "loss",
        "RUNNING",
        "FAILED",
        "abort",
        "spot",
        "true",
        "fatal",
        "saving",
        "1e99",
    ]
)
VALUES = st.recursive(
    WORDS | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.dictionaries(KEYS, inner, max_size=4).map(
            lambda pairs: "{" + ", ".join(map(": ".join, pairs.items())) + "}"
        )
    ),
    max_leaves=10,
)
GENERATED = st.dictionaries(KEYS, VALUES, max_size=3).map(
    lambda pairs: "\n".join(map(": ".join, ({"version": "1"} | pairs).items())).encode()
)


@given(damaged() | GENERATED | st.binary())
def test_the_loader_raises_nothing_but_policy_error_and_its_findings_can_be_shown(tmp_path_factory, source):
    (file := tmp_path_factory.getbasetemp() / "policy.yaml").write_bytes(source)
    try:
        load_policy(file)
    except PolicyError as error:
        assert all(show(error.findings) for show in formats.FORMATS.values())


def test_a_bundled_table_holds_under_tight_limits():
    limits = {"retries": {"max": 1, "total": 3}, "timeouts": {"job": "10m", "drain": "never"}}
    assert list(proofs.prove(override(load_policy("pause_resume"), limits, "limits"))) == []


@pytest.mark.long
@settings(max_examples=FEW, phases=[Phase.generate])
@given(st.sampled_from(list(bundled_policies())), LIMITS)
def test_the_bundled_tables_hold_under_any_limits(name, limits):
    """`require_sound` relies on this: it does not explore an unedited table before a run."""
    assert list(proofs.prove(override(load_policy(name), limits, "limits"))) == []


class ProvedWorld(World):
    """Real limits and a real clock. It checks what the linter proves, and not what only the bundled table does."""

    def _check(self, before, actions):
        state, limits = self.state, self.policy.retries
        decision = actions[0] if actions and isinstance(actions[0], Decision) else None
        assert not decision or decision.row, "an event had no row"
        assert state.ending or (state.budget.retries <= limits.max and state.budget.total_retries <= limits.total)
        if decision and decision.trigger is Trigger.FATAL:
            assert state.ending, "a bug was retried"
        if decision and (decision.trigger, decision.source) == (Trigger.NOTICE, State.RUNNING):
            assert any(isinstance(action, Save | Close) for action in actions)
        for action in actions:
            if isinstance(action, Resume):
                assert len(action.slices) >= self.policy.bounds(self.total_slices)[0]
                assert self.now >= before.backoff_until
        if self.outcome is Outcome.COMPLETED:
            assert self.attempt.step == self.num_steps
        if state.phase is State.WAITING_FOR_SLICES and self.policy.timeouts.wait < math.inf:
            assert state.next_deadline < math.inf, "a wait has no end"

    def fail_until_the_end(self, kind):
        for _ in range(50 * 20):
            if self.outcome:
                return
            if self.attempt.stepping:
                self.send(events.Faulted(self.attempt.number, kind))
            else:
                self.proceed()
        raise AssertionError(f"{kind} is retried for ever")


ROWS = st.fixed_dictionaries(
    {
        "from": st.sampled_from(["RUNNING", "RESUMING", ["RESUMING", "RUNNING"]]),
        "on": st.sampled_from(["hang", "transient", "loss", "fatal", "out_of_memory", "notice"]),
        "guard": st.lists(
            st.sampled_from(["retries < max_retries", "retries < 2", "progressed", "retries > 4", "active_slices > 1"]),
            min_size=1,
            max_size=2,
        ).map(" and ".join),
    }
).flatmap(
    lambda row: st.sampled_from(
        [{"to": "FAILED"}, {"to": "DRAINING", "do": "abort"}, {"to": "DRAINING", "do": ["charge", "abort"]}]
    ).map(row.__or__)
)
BASE = override(load_policy("replica_resize"), {"retries": {"max": 6}, "slices": {"min": 2}}, "base")


@pytest.mark.long
@settings(max_examples=FEW, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
@given(ROWS | st.sampled_from([entry for _, entry in mutations(BASE)]))
def test_no_policy_that_the_linter_passes_breaks_a_proved_property(entry):
    policy = mutated(BASE, entry)
    assume(policy and next(proofs.prove(policy), None) is None and not any(guards.check(policy)))

    class ProvedRuns(Runs):
        @initialize()
        def start(self):
            self.world = ProvedWorld(policy, TOTAL, 50)

        def teardown(self):
            if self.world:
                self.world.up = set(range(TOTAL))
                self.world.fail_until_the_end(Trigger.TRANSIENT)

    run_state_machine_as_test(
        lambda: ProvedRuns(policy),
        settings=settings(SETTINGS, max_examples=20, phases=[Phase.generate], suppress_health_check=list(HealthCheck)),
    )
