"""The result of an export, and the comment at its top, which has the same form in a shell script and in YAML."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from elastic_fsm.lint.formats import printable
from elastic_fsm.policy.model import Policy

FORMAT = 2
"""Format 1 ran `elastic_fsm.task` on each host. Format 2 runs a supervisor, and an agent on each host."""


@dataclass(frozen=True)
class JobFile:
    """A file to submit to a scheduler."""

    text: str
    notes: tuple[str, ...]
    """What the user must add, and the settings that the job treats differently. `text` has them as comments too."""


def header_comment(policy: Policy, notes: Sequence[str]) -> str:
    """Returns comment lines that name the policy which the file was exported from, and list the notes."""
    name = policy.position.label
    origin = (
        f"Exported by elastic-fsm in job file format {FORMAT}, with a copy of the policy {name}. "
        "Export again after you edit the policy."
    )
    lines = _comment_lines(origin, prefix="# ")
    lines += ["#", "# Before you submit it:"]
    lines += [line for note in notes for line in _comment_lines(note, prefix="# - ")]
    return "\n".join(lines)


def _comment_lines(text: str, prefix: str) -> list[str]:
    return textwrap.wrap(printable(text), 120, initial_indent=prefix, subsequent_indent="#   ", break_on_hyphens=False)
