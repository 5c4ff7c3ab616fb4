"""All that can happen to the machine next. The world makes no decision: it feeds the production `step`.

It is always time 0. A deadline is either ahead or never, and any that is ahead may be the next to fire.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from elastic_fsm.lint.shrink import Model
from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Action
from elastic_fsm.machine.availability import SliceAvailability
from elastic_fsm.machine.engine import Machine
from elastic_fsm.machine.state import Budget, Deadline, Decision, MachineState
from elastic_fsm.machine.values import replace
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import LOSSES, Outcome, State, Trigger

_AHEAD = 1.0
_ATTEMPT = 1
# These need an attempt that is under way.
_OF_AN_ATTEMPT = frozenset(
    {*LOSSES, Trigger.RESUMED, Trigger.MISFIT, Trigger.FINISHED, Trigger.NOTICE, Trigger.OUT_OF_MEMORY}
)
_PLAIN_LOSSES = (Trigger.TRANSIENT, Trigger.HANG, Trigger.PREEMPTED, Trigger.SLICE_DOWN)
_ENDED: dict[Outcome | None, MachineState] = {
    outcome: MachineState(phase, ending=Decision(Trigger.DRAINED, phase, phase, None, outcome, ()))
    for outcome in Outcome
    for phase in [State.FAILED if outcome is Outcome.FAILED else State.DRAINING]
}


class Move(NamedTuple):
    name: str
    event: events.Event
    changes: tuple[tuple[str, Any], ...] = ()  # brings a deadline forward to now


@dataclass(frozen=True)
class Edge:
    before: MachineState
    move: Move
    actions: tuple[Action, ...]
    reached: MachineState  # as the machine left it
    after: MachineState  # with all that cannot matter any more taken out

    @property
    def decision(self) -> Decision | None:
        return self.actions[0] if self.actions and isinstance(self.actions[0], Decision) else None


class World:
    def __init__(self, model: Model) -> None:
        policy = model.policy
        self.model = model
        self._machine = Machine(policy)
        self._all = frozenset(range(model.total_slices))
        self._has_sizes_to_rule_out = len(policy.sizes(model.total_slices)) > 1
        guarded = [(row, row.guard.variables if row.guard else frozenset()) for row in policy.transitions]
        self._read = {name for _, names in guarded for name in names}
        self._read_between_attempts = {
            name for row, names in guarded for name in names if not _OF_AN_ATTEMPT.issuperset(row.triggers)
        }
        self._roster_outlives_its_poll = any(
            row.triggers != (Trigger.POLLED,)
            and (row.to is State.RESUMING or names & {"healthy_slices", "usable_slices"})
            for row, names in guarded
        )
        self._ceilings = _ceilings(policy)
        # One of the losses that every row treats alike stands for them all.
        alike = {tuple(kind in row.triggers for row in policy.transitions): kind for kind in _PLAIN_LOSSES}
        self._kinds = [*alike.values(), Trigger.UNKNOWN, Trigger.OUT_OF_MEMORY]
        by_lost = {kind for row, names in guarded if "lost_slices" in names for kind in row.triggers}
        if self._roster_outlives_its_poll or "lost_slices" in self._read_between_attempts:
            by_lost.update(self._kinds)
        self._kinds += [Trigger.FATAL] * (Trigger.FATAL in by_lost)
        self._kinds_by_lost = {Trigger.UNKNOWN, *by_lost}  # an unknown error is charged by whether a slice is down
        self.start = self.take(MachineState(), Move("the run starts", events.Started(model.total_slices))).after

    def take(self, state: MachineState, move: Move) -> Edge:
        known = MachineState() if isinstance(move.event, events.Started) else replace(state, **dict(move.changes))
        reached, actions = self._machine.step(known, move.event)
        # The shrunken limits may be too small to reach a backoff, so any retry may have one.
        charged = reached.budget.total_retries > state.budget.total_retries
        backs_off = self.model.backs_off if charged else reached.backoff_until > 0
        return Edge(state, move, actions, reached, self._essence(reached, backs_off))

    def moves(self, state: MachineState) -> Iterator[Move]:
        total = self.model.total_slices
        if state.ending:
            if state.ending.outcome is Outcome.RESTART:
                yield Move("a new process starts", events.Started(total, state.budget, Outcome.RESTART))
            return
        if state.phase in (State.WAITING_FOR_SLICES, State.RUNNING):
            for count in range(total, len(state.active) * state.live - 1, -1):
                healthy = frozenset(range(count))
                yield Move(
                    f"a poll finds {count} of {total} slices healthy", events.Polled(_ATTEMPT, state.phase, healthy)
                )
        if state.phase is State.DRAINING:
            yield Move(
                "the save is done" if state.live else "the clean-up is done", events.Drained(_ATTEMPT, state.live)
            )
            if not state.live and "retry_refused" in self._read:
                yield Move("the caller refuses a retry", events.Drained(_ATTEMPT, False, retry_refused=True))
        if state.live:
            yield from self._moves_of_an_attempt(state)
            yield Move("the process dies and is started again", events.Started(total, state.budget, mid_attempt=True))
        elif state.phase is State.DRAINING:
            yield Move("the process cannot rejoin its peers", events.Stranded(_ATTEMPT))
        yield Move("a fatal error", events.Faulted(None, Trigger.FATAL))
        yield from self._moves_of_time(state)
        yield from (Move(name, events.Signalled(name)) for name in ("SIGTERM", "SIGINT"))

    def _moves_of_an_attempt(self, state: MachineState) -> Iterator[Move]:
        last = state.active[-1]
        if state.phase is State.RESUMING:
            yield Move("the state is restored", events.Resumed(_ATTEMPT, 0))
            if self._has_sizes_to_rule_out:
                yield Move(
                    "the state does not divide", events.Measured(_ATTEMPT, state.ruled_out | {len(state.active)})
                )
        else:
            if not state.finished:
                yield Move("the last step is done", events.Finished(_ATTEMPT))
            yield Move("a new step is committed", events.Committed(_ATTEMPT, 1))
        for kind in self._kinds:
            name = "a hang" if kind is Trigger.HANG else f"an error: {kind}"
            yield Move(name, events.Faulted(_ATTEMPT, kind))
            for count in range(1, len(state.active) + 1) if kind in self._kinds_by_lost else ():
                healthy = self._all.difference(state.active[-count:])
                yield Move(f"{name}, with {count} of its slices down", events.Faulted(_ATTEMPT, kind, healthy=healthy))
        yield Move("a preemption notice", events.Noticed(frozenset({last})))

    def _moves_of_time(self, state: MachineState) -> Iterator[Move]:
        if state.timeout.time != NEVER:
            due = (("timeout", replace(state.timeout, time=-1.0)),)
            yield Move(f"{state.timeout.setting} runs out", events.Tick(), due)
        if state.job_deadline != NEVER:
            yield Move("timeouts.job runs out", events.Tick(), (("job_end", 0.0),))
        if state.backoff_until:
            yield Move("the backoff ends", events.Tick(), (("backoff_until", 0.0),))

    def _essence(self, state: MachineState, backs_off: bool) -> MachineState:
        """Merges the states that no row can tell apart."""
        if state.ending and state.ending.outcome is not Outcome.RESTART:
            return _ENDED[state.ending.outcome]
        counts = {name: min(ceiling, getattr(state.budget, name)) for name, ceiling in self._ceilings.items()}
        budget = Budget(0.0, _ATTEMPT, **counts)
        if state.ending:
            return replace(_ENDED[Outcome.RESTART], budget=budget)
        read = self._read if state.live else self._read_between_attempts
        active = tuple(range(len(state.active))) if state.live else ()
        noticed = frozenset(active[-1:] if state.noticed else ())
        healthy = frozenset(range(len(state.availability.healthy))) if self._roster_outlives_its_poll else self._all
        return MachineState(
            phase=state.phase,
            budget=budget,
            total_slices=state.total_slices,
            availability=SliceAvailability(
                healthy - noticed, (), tuple((index, _AHEAD) for index in noticed), polled=True
            ),
            ruled_out=state.ruled_out if "healthy_slices" in self._read else frozenset(),
            live=state.live,
            active=active,
            lost=frozenset(range(len(state.lost) * ("lost_slices" in read))),
            progressed=state.progressed and "progressed" in read,
            finished=state.finished,
            retry_refused=state.retry_refused,
            backoff_until=_AHEAD * backs_off,
            timeout=Deadline(_ahead(state.timeout.time), state.timeout.setting),
            job_end=_ahead(state.job_end),
            job_end_seen=state.job_end_seen,
            signal=state.signal and "SIGTERM",
            leave_by=_ahead(state.leave_by),
        )


def _ceilings(policy: Policy) -> dict[str, int]:
    """For each count of retries, the value past which no guard or limit can tell one from the next."""
    retries = policy.retries
    limits = {"retries": retries.max, "unexplained_retries": retries.unexplained, "total_retries": retries.total}
    known = {f"max_{name}": limit for name, limit in limits.items()}
    compared = [terms for row in policy.transitions if row.guard for terms in _comparisons(row.guard.text)]
    known |= {term: int(term) for terms in compared for term in terms if term.isdecimal()}
    ceilings = {}
    for name in limits:
        others = {f"max_{name}"}.union(*(terms - {name} for terms in compared if name in terms))
        values = {known[other] for other in others} if others <= known.keys() else {*known.values(), 1}
        ceilings[name] = 1 + int(max(values - {NEVER}, default=-1))
    return ceilings


def _comparisons(text: str) -> list[set[str]]:
    """The terms of each."""
    nodes = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Compare))
    return [set(map(ast.unparse, [node.left, *node.comparators])) for node in nodes]


def _ahead(time: float) -> float:
    return NEVER if time == NEVER else _AHEAD
