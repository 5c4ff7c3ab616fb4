"""Replays a journal through the machine, to check that it gives the recorded decisions."""

import json
from pathlib import Path

from elastic_fsm.machine import events
from elastic_fsm.machine.engine import Machine
from elastic_fsm.machine.state import Decision, MachineState
from elastic_fsm.policy.findings import PolicyError
from elastic_fsm.policy.loader import policy_from_data
from elastic_fsm.runtime import journal
from elastic_fsm.runtime.errors import ElasticRuntimeError

_COMPARED = ("row", "event", "from", "to", "outcome", "state", "slices", "budget", "numerics", "speed", "control")


def verify(path: Path) -> int:
    """Returns the number of decisions. Raises `ElasticRuntimeError` at the first line where the replay differs."""
    machine = None
    state = MachineState()
    decisions = 0
    for entry in journal.JournalReader(path):
        place = f"{path}:{entry.number}"
        try:
            if isinstance(entry.input, events.Started | events.Reloaded):
                machine = Machine(policy_from_data(entry.line["policy"], place))
            if isinstance(entry.input, events.Started):
                state = MachineState()
            if machine is None:
                raise ElasticRuntimeError(f"{place}: the `started` line with the policy is missing before this one")
            state, actions = machine.step(state, entry.input)
        except (ArithmeticError, AssertionError, AttributeError, KeyError, TypeError, ValueError, PolicyError) as error:
            raise ElasticRuntimeError(f"{place}: this line cannot be replayed ({error!r})") from None
        decision = next((action for action in actions if isinstance(action, Decision)), None)
        replayed = json.loads(json.dumps(journal.describe(entry.input, state, decision, entry.step), default=sorted))
        for key in _COMPARED:
            if (recorded := entry.line.get(key)) != replayed.get(key):
                raise ElasticRuntimeError(
                    f"{place}: the journal has {key} {recorded!r}, but replaying it gives {replayed.get(key)!r}; "
                    "a line has been edited or lost"
                )
        decisions += decision is not None
    return decisions
