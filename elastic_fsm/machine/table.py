"""Finds the row of a policy's table that answers a trigger."""

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import transitions

from elastic_fsm.policy.table import Row
from elastic_fsm.policy.vocabulary import Facts, State, Trigger


@dataclass
class _Lookup:
    """The model that `transitions` works on. Each lookup has its own, so the table itself holds no state."""

    state: str
    facts: Facts
    row: Row | None = None


class _QuietState(transitions.State):
    """`transitions` logs every entry, exit and callback at INFO, which would litter the user's own log."""

    def enter(self, event_data: transitions.EventData) -> None:
        pass

    def exit(self, event_data: transitions.EventData) -> None:
        pass


class Table:
    """A policy's rows, loaded into the `transitions` library, with a cache of its answers."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._machine = transitions.Machine(
            model=None,
            states=[_QuietState(state.value) for state in State],
            initial=State.WAITING_FOR_SLICES.value,
            auto_transitions=False,
            send_event=True,
        )
        self._guards: dict[tuple[State, Trigger], list[Callable[[Facts], bool]]] = collections.defaultdict(list)
        self._answers: dict[tuple[object, ...], tuple[Row | None, State]] = {}
        for row in rows:
            for trigger in row.triggers:
                for source in row.sources:
                    self._guards[source, trigger] += [row.guard.holds] if row.guard else []
                self._machine.add_transition(
                    trigger.value,
                    source=[source.value for source in row.sources],
                    dest=row.to.value if row.to else None,
                    conditions=functools.partial(_take, row),
                )

    def lookup(self, state: State, trigger: Trigger, facts: Facts) -> tuple[Row | None, State]:
        """The first row that matches, if any, and the state that it leads to."""
        # The answer depends on nothing but the guards' verdicts, so `transitions` is asked once for each.
        key: tuple[object, ...] = (state, trigger)
        for holds in self._guards[state, trigger]:
            key += (holds(facts),)
        return self._answers.get(key) or self._answers.setdefault(key, self._ask(state, trigger, facts))

    def _ask(self, state: State, trigger: Trigger, facts: Facts) -> tuple[Row | None, State]:
        lookup = _Lookup(state.value, facts)
        event = self._machine.events.get(trigger.value)
        if event and state.value in event.transitions:
            event.trigger(lookup)
        return lookup.row, State(lookup.state)


def _take(row: Row, data: transitions.EventData) -> bool:
    """The condition of one transition. It notes the row in the lookup if the guard holds."""
    lookup = cast(_Lookup, data.model)
    if row.guard is None or row.guard.holds(lookup.facts):
        lookup.row = row
    return lookup.row is row
