"""A policy's table as a Mermaid or DOT diagram."""

import json
import re

from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import State


def as_mermaid(policy: Policy) -> str:
    lines = ["stateDiagram-v2", f"    [*] --> {State.WAITING_FOR_SLICES}"]
    for (source, target), names in _arrows(policy).items():
        label = "<br>".join(re.sub(r"[^\w ,-]", lambda letter: f"#{ord(letter[0])};", name) for name in names)
        lines.append(f"    {source} --> {target}: {label}")
    return "\n".join(lines) + "\n"


def as_dot(policy: Policy) -> str:
    lines = ["digraph policy {", "    start [shape=point]", f"    start -> {State.WAITING_FOR_SLICES}"]
    for (source, target), names in _arrows(policy).items():
        label = json.dumps("\n".join(names), ensure_ascii=False)
        lines.append(f"    {source} -> {target} [label={label}]")
    return "\n".join([*lines, "}"]) + "\n"


def _arrows(policy: Policy) -> dict[tuple[str, str], list[str]]:
    """The rows' names for each pair of states. An outcome that ends in DRAINING is drawn as a node of its own."""
    arrows: dict[tuple[str, str], list[str]] = {}
    for row in policy.transitions:
        for source in row.sources if row.to else ():
            target = row.outcome if row.outcome and row.to is State.DRAINING else row.to
            arrows.setdefault((source, str(target)), []).append(row.name or ", ".join(row.triggers))
    return arrows
