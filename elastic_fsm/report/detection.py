"""Finds how long a failure went unnoticed, where it was a timeout that noticed it."""

import re

from elastic_fsm.machine import events
from elastic_fsm.policy.quantities import parse_duration
from elastic_fsm.runtime.journal import Entry

# A step may have its own limit, so the policy does not tell which one ran out. Only the fault's message does.
_TIMEOUT = re.compile(
    r"(?:no work finished in time:|silent too long;) "
    r"(?:[\w.]+ is (?P<setting>.+?) at |.+? gave it (?P<allowed>[\w.]+))"
)


def detection_time(entry: Entry) -> float | None:
    """The timeout that found this line's hang or silent host. None for any other line."""
    # A hang that the policy waits out is reported again at each timeout, with no change of state.
    if not isinstance(entry.input, events.Faulted) or "to" not in entry.line:
        return None
    if not (match := _TIMEOUT.search(str(entry.input.message))):
        return None
    try:
        return parse_duration(match["setting"] or match["allowed"])
    except ValueError:
        return None
