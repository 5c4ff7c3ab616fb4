"""What changes when a live run is given an edited policy, and whether it can."""

from elastic_fsm.policy.loader import policy_to_data
from elastic_fsm.policy.model import Policy

FIXED_AT_LAUNCH = ("slices.lease", "slices.probe_timeout", "preemption.signals", "exit_codes.")
"""Connections, signal handlers and job files are set up with these."""

# Only the machine and the healer read these, so they can change under a running attempt.
_APPLY_AT_ONCE = (
    *("transitions", "retries.", "healing.", "preemption.grace", "slices.poll_interval", "slices.stable_for"),
    *("timeouts.job", "timeouts.wait", "timeouts.kill", "timeouts.drain"),
    *("numerics.max_", "numerics.skip.", "numerics.quarantine_for", "stragglers.avoid_for"),
)


def changes(old: Policy, new: Policy) -> dict[str, str]:
    """A sentence for each setting that differs, and for the error rules and the table if they do."""
    found = {
        name: f"{name}: {old.settings[name].value} -> {setting.value}"
        for name, setting in new.settings.items()
        if setting.value != old.settings[name].value
    }
    old_data, new_data = policy_to_data(old), policy_to_data(new)
    for key in ("errors", "transitions"):
        before, after = old_data[key], new_data[key]
        if before != after:
            removed = [str(entry.get("name", "one with no name")) for entry in before if entry not in after]
            added = [str(entry.get("name", "one with no name")) for entry in after if entry not in before]
            groups = {
                "changed": [name for name in added if name in removed],
                "added": [name for name in added if name not in removed],
                "removed": [name for name in removed if name not in added],
            }
            words = "; ".join(f"{verb} {', '.join(names)}" for verb, names in groups.items() if names)
            found[key] = f"{key}: {words or 'in another order'}"
    return found


def needs_new_attempt(changed: dict[str, str]) -> bool:
    return not all(name.startswith(_APPLY_AT_ONCE) for name in changed)


def overwrite(live: Policy, new: Policy) -> None:
    """Turns a run's own policy into `new`. Every part of the run holds that one object, so all see the change."""
    vars(live).update(vars(new))
