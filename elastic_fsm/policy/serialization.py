"""Packs a policy as JSON data for another process, so that its messages still cite the original files' lines."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from elastic_fsm.policy.findings import Position
from elastic_fsm.policy.loader import policy_from_data, policy_to_data
from elastic_fsm.policy.model import Policy, Setting


def pack_policy(policy: Policy) -> dict[str, Any]:
    """The resolved policy, with the line and column of each setting and row."""
    positions = {name: setting.position for name, setting in policy.settings.items()}
    positions |= {f"row {index}": row.position for index, row in enumerate(policy.transitions)}
    lines: dict[str, dict[str, tuple[int, int]]] = {}
    for name, position in positions.items():
        lines.setdefault(position.label, {})[name] = position.line, position.column
    return {"file": policy.position.label, "policy": policy_to_data(policy), "lines": lines}


def unpack_policy(packed: Mapping[str, Any]) -> Policy:
    """The reverse of `pack_policy`. It needs none of the original files."""
    policy = policy_from_data(packed["policy"], origin=packed["file"])
    at = {name: Position(file, *place) for file, places in packed["lines"].items() for name, place in places.items()}
    # A job file may be older than some of the settings.
    settings = {name: Setting(each.value, at.get(name, each.position)) for name, each in policy.settings.items()}
    rows = tuple(replace(row, position=at[f"row {index}"]) for index, row in enumerate(policy.transitions))
    return replace(policy, settings=settings, transitions=rows, position=Position(packed["file"]))
