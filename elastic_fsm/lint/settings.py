"""Finds settings that are each allowed, but conflict with each other."""

import math
from collections.abc import Iterator

from elastic_fsm.lint.catalog import finding
from elastic_fsm.machine.budget import grown_delay
from elastic_fsm.policy.findings import Finding
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER, format_duration

_Conflict = tuple[str, tuple[str, ...], str]
"""The lint rule, the names of the settings that conflict, and the consequence with advice."""


def check(policy: Policy) -> Iterator[Finding]:
    for rule, names, result in _conflicts(policy):
        # The user's own line is the one to change.
        first, *others = sorted(names, key=lambda name: policy.settings[name].position.file != policy.file)
        cited = " and ".join([f"{first} is {policy.settings[first].value}", *map(policy.cite, others)])
        yield finding(rule, policy.settings[first].position, f"{cited}: {result}")


def _conflicts(policy: Policy) -> Iterator[_Conflict]:
    timeouts, retries = policy.timeouts, policy.retries
    delays = {
        "slices.poll_interval": (policy.slices.poll_interval, "a second poll"),
        "slices.stable_for": (policy.slices.stable_for, "a returning slice is used"),
        "healing.resume_delay": (policy.healing.resume_delay * (policy.slices.min.share == 1), "a heal ends"),
    }
    for name, (seconds, event) in delays.items():
        if timeouts.wait < seconds:
            advice = f"wait longer than {format_duration(seconds)}, or shorten {name}"
            yield "short-wait", ("timeouts.wait", name), f"the run fails before {event}; {advice}"
    if backoff := _backoff_past_the_job(policy):
        yield "long-backoff", (backoff, "timeouts.job"), "the job ends in the wait; shorten the backoff"
    grace = policy.preemption.grace
    if 0 < grace < timeouts.drain and policy.settings["preemption.grace"].position.file == policy.file:
        advice = f"set timeouts.drain a few seconds under {format_duration(grace)}"
        yield "long-drain", ("preemption.grace", "timeouts.drain"), f"the save may be killed half done; {advice}"
    if policy.snapshot.every.never and policy.checkpoint.every.never:
        result = "each loss goes back to the start, and no retry is ever earned back; give one of them an interval"
        yield "never-saved", ("snapshot.every", "checkpoint.every"), result
    best = policy.checkpoint.keep_best
    if not best.by and (best.count, best.mode) != (1, "min"):
        name = "checkpoint.keep_best.count" if best.count != 1 else "checkpoint.keep_best.mode"
        result = "without `by` it keeps nothing; set that to the name of a value that ctx.log is given"
        yield "unnamed-best", (name,), result
    if retries.max == retries.total == timeouts.job == NEVER:
        result = "a job that cannot progress holds its cluster for ever; limit one of them"
        yield "unlimited-retries", ("retries.max", "retries.total", "timeouts.job"), result
    if policy.numerics.max_rollbacks == timeouts.job == NEVER:
        result = "a job whose numbers stay bad holds its cluster for ever; limit one of them"
        yield "unlimited-retries", ("numerics.max_rollbacks", "timeouts.job"), result


def _backoff_past_the_job(policy: Policy) -> str | None:
    """The name of the setting to change, if one backoff can last as long as `timeouts.job`."""
    backoff, job, in_a_row = policy.retries.backoff, policy.timeouts.job, min(policy.retries.max, policy.retries.total)
    if job == NEVER or in_a_row < 2:
        return None
    if backoff.initial >= job:
        return "retries.backoff.initial"
    longest = min(backoff.max, grown_delay(backoff, int(min(in_a_row, 10**6)) - 2))
    is_own = policy.settings["retries.backoff.max"].position.file == policy.file and math.isfinite(backoff.max)
    return "retries.backoff.max" if (backoff.max if is_own else longest) >= job else None
