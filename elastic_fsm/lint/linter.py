"""All the findings of a policy."""

import functools
from collections.abc import Iterator

from elastic_fsm.lint import error_rules, guards, healer, proofs, settings, waivers
from elastic_fsm.policy.bundled import bundled_policies
from elastic_fsm.policy.findings import Finding, PolicyError
from elastic_fsm.policy.loader import PolicySource, load_policy
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.table import Row


def lint(source: PolicySource, waived: list[Finding] | None = None) -> list[Finding]:
    """The findings that stand. The others are added to `waived`."""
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
    """Raises `PolicyError` for the error-level findings."""
    # The tests prove the bundled tables under generated limits, so only an edited table is explored here.
    unproved = () if policy.transitions in _bundled_tables() else proofs.prove(policy)
    if errors := [found for found in waivers.apply(policy, [*_static(policy), *unproved]) if found.is_error]:
        raise PolicyError(errors)
    return policy


def _static(policy: Policy) -> Iterator[Finding]:
    yield from settings.check(policy)
    yield from error_rules.check(policy)


@functools.cache
def _bundled_tables() -> list[tuple[Row, ...]]:
    return [load_policy(bundled_policies()[name]).transitions for name in ("pause_resume", "fail_fast")]
