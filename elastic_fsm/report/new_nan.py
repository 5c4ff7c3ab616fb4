"""Finds out whether a run stands on a checkpoint in which NaN has appeared."""

from elastic_fsm.machine import events
from elastic_fsm.policy.vocabulary import State
from elastic_fsm.runtime.journal import Entry


def first_checkpoint_with_nan(earlier: events.Stored | None, entry: Entry) -> events.Stored | None:
    """As of this line, given the answer for the line before. None if there is none, or the run has left it behind."""
    match event := entry.input:
        case events.Stored() if event.new_nan:
            return earlier or event
        case events.Stored() if entry.state is not State.RESUMING:  # one that a restore has only found has no mark
            return None
        case events.Rewound() | events.SetAside() | events.Resumed() if earlier and event.step < earlier.step:
            return None
    return earlier
