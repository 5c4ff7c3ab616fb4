"""The comments at the top of a job file, the same in a shell script and in YAML."""

import textwrap
from collections.abc import Sequence

from elastic_fsm.lint.formats import printable
from elastic_fsm.policy.model import Policy


def header(policy: Policy, notes: Sequence[str]) -> str:
    lines = _wrapped(f"Exported by elastic-fsm with a copy of {policy.file}. Export again when that changes.", "# ")
    lines += ["#", "# What this file cannot express, or leaves to you:"]
    lines += [line for note in notes for line in _wrapped(note, "# - ")]
    return "\n".join(lines)


def _wrapped(text: str, start: str) -> list[str]:
    return textwrap.wrap(printable(text), 120, initial_indent=start, subsequent_indent="#   ", break_on_hyphens=False)
