"""Finds the row of a policy's table that answers a trigger."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import transitions

from elastic_fsm.policy.table import Row
from elastic_fsm.policy.vocabulary import Facts, State, Trigger


@dataclass
class _Lookup:
    """The model that `transitions` works on. Each lookup has its own, so the table itself holds no state."""

    state: str
    facts: Facts
    row: Row | None = None


class Table:
    def __init__(self, rows: Sequence[Row]) -> None:
        self._machine = transitions.Machine(
            model=None,
            states=[state.value for state in State],
            initial=State.WAITING_FOR_SLICES.value,
            auto_transitions=False,
            send_event=True,
        )
        for row in rows:
            for trigger in row.triggers:
                self._machine.add_transition(
                    trigger.value,
                    source=[source.value for source in row.sources],
                    dest=row.to.value if row.to else None,
                    conditions=functools.partial(_guard_holds, row),
                    after=functools.partial(_note, row),
                )

    def lookup(self, state: State, trigger: Trigger, facts: Facts) -> tuple[Row | None, State]:
        """The first row that matches, if any, and the state that it leads to."""
        lookup = _Lookup(state.value, facts)
        event = self._machine.events.get(trigger.value)
        if event and state.value in event.transitions:
            event.trigger(lookup)
        return lookup.row, State(lookup.state)


def _guard_holds(row: Row, data: transitions.EventData) -> bool:
    return row.guard is None or row.guard.holds(data.model.facts)  # type: ignore[attr-defined]


def _note(row: Row, data: transitions.EventData) -> None:
    data.model.row = row  # type: ignore[attr-defined]
