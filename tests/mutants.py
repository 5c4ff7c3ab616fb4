"""Small changes to a policy's table, each of which still loads."""

from elastic_fsm import PolicyError
from elastic_fsm.policy.loader import override, policy_to_data


def mutations(policy):
    """Each one's name, and the entry that a child policy would need for it."""
    for row in policy_to_data(policy)["transitions"]:
        name = row["name"]
        yield f"delete {name}", {"name": name, "remove": True}
        if "guard" in row:
            yield f"unguard {name}", {key: value for key, value in row.items() if key != "guard"}
        kept = {key: value for key, value in row.items() if key not in ("to", "do", "outcome")}
        for to in ("WAITING_FOR_SLICES", "FAILED"):
            if row.get("to") != to:
                yield f"redirect {name} to {to}", kept | {"to": to}


def mutated(policy, *entries):
    """None if the loader refuses it."""
    try:
        return override(policy, {"transitions": list(entries)}, "mutant.yaml")
    except PolicyError:
        return None
