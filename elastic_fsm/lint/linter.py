"""Runs the checks on a policy: all of them for `elastic-fsm lint`, and those that find errors before a run."""

from collections.abc import Iterator

from elastic_fsm.lint import error_rules, guards, healer, proofs, settings, waivers
from elastic_fsm.lint.state_space import bundled_tables
from elastic_fsm.policy.findings import Finding, PolicyError
from elastic_fsm.policy.loader import PolicySource, load_policy
from elastic_fsm.policy.model import Policy


def lint(source: PolicySource, waived: list[Finding] | None = None) -> list[Finding]:
    """Every finding that no comment waives, in the order of the files. Waived ones are appended to `waived`."""
    try:
        policy = load_policy(source)
    except PolicyError as error:
        return list(error.findings)
    found = [*_static(policy), *guards.check(policy), *proofs.prove(policy), *healer.prove(policy)]
    standing = set(waivers.apply(policy, found))
    if waived is not None:
        waived += set(found) - standing
    return sorted({*standing, *waivers.check(policy)})


def require_sound(policy: Policy) -> Policy:
    """Returns the policy, or raises `PolicyError` if it has errors that are not waived. Warnings pass."""
    # The tests prove the bundled tables under generated limits, so only an edited table is explored here.
    unproved = () if policy.transitions in bundled_tables() else proofs.prove(policy)
    if errors := [found for found in waivers.apply(policy, [*_static(policy), *unproved]) if found.is_error]:
        raise PolicyError(errors)
    return policy


def _static(policy: Policy) -> Iterator[Finding]:
    yield from settings.check(policy)
    yield from error_rules.check(policy)
