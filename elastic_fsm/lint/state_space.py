"""The states that the linter explores, and the events that can come next in each.

No decision is made here: every event goes to the production `Machine.step`. To keep the states few, the clock stays
at 0. A deadline is either in the future or never, and any that is in the future may be the next to fire.
"""

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from elastic_fsm.lint.moves import ATTEMPT, Move, request_moves, speed_moves, verdict_moves
from elastic_fsm.lint.shrink import ShrunkenPolicy
from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Action
from elastic_fsm.machine.availability import SliceAvailability
from elastic_fsm.machine.control import ControlState
from elastic_fsm.machine.engine import Machine
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.machine.schedule import POLLING_STATES
from elastic_fsm.machine.state import Budget, Deadline, Decision, MachineState
from elastic_fsm.policy.bundled import bundled_policies
from elastic_fsm.policy.loader import load_policy
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.table import Row
from elastic_fsm.policy.vocabulary import LOSSES, REQUESTS, VERDICTS, Effect, Outcome, State, Trigger

_FUTURE = 1.0  # the time of every deadline that has not fired yet
_ON_SPEED = (Trigger.SLOW_SLICE, Trigger.STILL_SLOW)
# These triggers are raised only while an attempt is under way.
_NEED_AN_ATTEMPT = frozenset(
    {
        *LOSSES,
        Trigger.RESUMED,
        Trigger.MISFIT,
        Trigger.FINISHED,
        Trigger.NOTICE,
        Trigger.OUT_OF_MEMORY,
        *VERDICTS,
        *_ON_SPEED,
    }
)
_PLAIN_LOSSES = (Trigger.TRANSIENT, Trigger.HANG, Trigger.PREEMPTED, Trigger.SLICE_DOWN)
_ENDED: dict[Outcome | None, MachineState] = {
    outcome: MachineState(phase, ending=Decision(Trigger.DRAINED, phase, phase, None, outcome, ()))
    for outcome in Outcome
    for phase in [State.FAILED if outcome is Outcome.FAILED else State.DRAINING]
}


@dataclass(frozen=True)
class Edge:
    """One move from one state, and what the machine did about it."""

    before: MachineState
    move: Move
    actions: tuple[Action, ...]
    reached: MachineState  # exactly as the machine returned it
    after: MachineState  # `reached` in canonical form, which is the state to explore next

    @property
    def decision(self) -> Decision | None:
        return self.actions[0] if self.actions and isinstance(self.actions[0], Decision) else None


class StateSpace:
    """Lists the moves that are possible in a state, and applies them. It skips details that no row reads."""

    def __init__(self, model: ShrunkenPolicy) -> None:
        policy = model.policy
        self.model = model
        self._machine = Machine(policy)
        self._all = frozenset(range(model.total_slices))
        self._has_sizes_to_rule_out = len(policy.sizes(model.total_slices)) > 1
        guarded = [(row, row.guard.variables if row.guard else frozenset()) for row in policy.transitions]
        self._read = {name for _, names in guarded for name in names}
        self._read_between_attempts = {
            name for row, names in guarded for name in names if not _NEED_AN_ATTEMPT.issuperset(row.triggers)
        }
        self._reads_health_after_poll = any(
            row.triggers != (Trigger.POLLED,)
            and (row.to is State.RESUMING or names & {"healthy_slices", "usable_slices"})
            for row, names in guarded
        )
        caps = _count_caps(policy)
        self._failed_writes_cap = caps.pop("failed_writes")
        self._retry_caps = caps
        self._tries_failed_writes = _is_worth_exploring(Trigger.WRITE_FAILED, policy)
        self._tries_data_end = _is_worth_exploring(Trigger.DATA_ENDED, policy)
        self._tries_stale_program = _is_worth_exploring(Trigger.STALE_PROGRAM, policy) and policy.has_row_for(
            Trigger.STALE_PROGRAM
        )
        # The bundled rows for these are explored under the policies that turn them on.
        checks_numbers = bool(policy.numerics.watch) or policy.numerics.compare_replicas
        self._tries_verdicts = checks_numbers or any(_has_own_rows(trigger, policy) for trigger in VERDICTS)
        self._tries_speed = policy.stragglers.evict or any(_has_own_rows(trigger, policy) for trigger in _ON_SPEED)
        self._tries_requests = any(_is_worth_exploring(trigger, policy) for trigger in REQUESTS)
        compared = [terms for row in policy.transitions if row.guard for terms in _comparisons(row.guard.text)]
        numbers = {int(term) for terms in compared if "rollbacks" in terms for term in terms if term.isdecimal()}
        self._verdict_moves = functools.cache(lambda active: list(verdict_moves(policy, active, numbers)))
        self._retries_matter = any(
            Effect.CHARGE in row.effects or any("retries" in name for name in names)
            for row, names in guarded
            if not {*VERDICTS, *_ON_SPEED, *REQUESTS, Trigger.STALE_PROGRAM}.isdisjoint(row.triggers)
        )
        # If every row treats several kinds of loss alike, it is enough to try one of them.
        alike = {tuple(kind in row.triggers for row in policy.transitions): kind for kind in _PLAIN_LOSSES}
        self._kinds = [*alike.values(), Trigger.UNKNOWN, Trigger.OUT_OF_MEMORY]
        by_lost = {kind for row, names in guarded if "lost_slices" in names for kind in row.triggers}
        if self._reads_health_after_poll or "lost_slices" in self._read_between_attempts:
            by_lost.update(self._kinds)
        self._kinds += [Trigger.FATAL] * (Trigger.FATAL in by_lost)
        self._kinds_by_lost = {Trigger.UNKNOWN, *by_lost}  # an unknown error is charged by whether a slice is down
        self.start = self.take(MachineState(), Move("the run starts", events.Started(model.total_slices))).after

    def take(self, state: MachineState, move: Move) -> Edge:
        """Feeds the move's event to the machine."""
        known = MachineState() if isinstance(move.event, events.Started) else replace(state, **dict(move.changes))
        reached, actions = self._machine.step(known, move.event)
        # The shrunken limits may be too small to reach a backoff, so any retry may have one.
        charged = reached.budget.total_retries > state.budget.total_retries
        backs_off = self.model.backs_off if charged else reached.backoff_until > 0
        return Edge(state, move, actions, reached, self._canonical(reached, backs_off))

    def moves(self, state: MachineState) -> Iterator[Move]:
        """Every move that is possible in this state. The first is what would happen if nothing went wrong."""
        total = self.model.total_slices
        if state.ending:
            if state.ending.outcome is Outcome.RESTART:
                yield Move("a new process starts", events.Started(total, state.budget, Outcome.RESTART))
            return
        if state.phase in POLLING_STATES:
            for count in range(total, len(state.active) * state.live - 1, -1):
                healthy = frozenset(range(count))
                yield Move(
                    f"a poll finds {count} of {total} slices healthy", events.Polled(ATTEMPT, state.phase, healthy)
                )
        if state.phase is State.DRAINING:
            yield Move(
                "the save is done" if state.live else "the clean-up is done", events.Drained(ATTEMPT, state.live)
            )
            if not state.live and "retry_refused" in self._read:
                yield Move("the caller refuses a retry", events.Drained(ATTEMPT, False, retry_refused=True))
        if state.live:
            yield from self._attempt_moves(state)
            yield Move("the process dies and is started again", events.Started(total, state.budget, mid_attempt=True))
        elif state.phase is State.DRAINING:
            yield Move("the process cannot rejoin its peers", events.Stranded(ATTEMPT))
        yield Move("a fatal error", events.Faulted(None, Trigger.FATAL))
        yield from self._deadline_moves(state)
        yield from (Move(name, events.Signalled(name)) for name in ("SIGTERM", "SIGINT"))
        if self._tries_failed_writes:
            yield from self._failed_write_moves()
        if self._tries_requests and self._stands_for_other_budgets(state):
            yield from request_moves(state.active)

    def _stands_for_other_budgets(self, state: MachineState) -> bool:
        """Events whose rows neither read nor spend retries need be tried only where none is spent."""
        return self._retries_matter or not (state.budget.retries or state.budget.total_retries)

    def _failed_write_moves(self) -> Iterator[Move]:
        """A failed write at each count that a guard can tell apart. Keeping the count would multiply the states."""
        for count in range(1, self._failed_writes_cap + 1):
            is_last = count == self._failed_writes_cap  # it stands for all higher counts too
            yield Move(
                f"a checkpoint write fails (failed_writes is {count}{' or more' if is_last else ''})",
                events.WriteFailed(Trigger.TRANSIENT),
                changes=(("failed_writes", count - 1),),
                can_recur=is_last,
            )

    def _attempt_moves(self, state: MachineState) -> Iterator[Move]:
        last = state.active[-1]
        if state.phase is State.RESUMING:
            yield Move("the state is restored", events.Resumed(ATTEMPT, 0))
            if self._has_sizes_to_rule_out:
                yield Move("the state does not divide", events.Measured(ATTEMPT, state.ruled_out | {len(state.active)}))
        else:
            if not state.finished:
                yield Move("the last step is done", events.Finished(ATTEMPT))
                if self._tries_data_end:
                    yield Move("the data ends inside a step", events.DataEnded(ATTEMPT, 1))
                if self._tries_stale_program and self._stands_for_other_budgets(state):
                    yield Move("a kept program turns out to be stale", events.ProgramStale(ATTEMPT))
            is_watched = self.model.policy.numerics.watch
            yield Move("a new step is committed", events.Checked(1) if is_watched else events.Committed(ATTEMPT, 1))
            if self._stands_for_other_budgets(state):
                yield from self._verdict_moves(state.active) if self._tries_verdicts else ()
                yield from speed_moves(state.active) if self._tries_speed and state.phase is State.RUNNING else ()
        for kind in self._kinds:
            name = "a hang" if kind is Trigger.HANG else f"an error: {kind}"
            yield Move(name, events.Faulted(ATTEMPT, kind))
            for count in range(1, len(state.active) + 1) if kind in self._kinds_by_lost else ():
                healthy = self._all.difference(state.active[-count:])
                yield Move(f"{name}, with {count} of its slices down", events.Faulted(ATTEMPT, kind, healthy=healthy))
        yield Move("a preemption notice", events.Noticed(frozenset({last})))

    def _deadline_moves(self, state: MachineState) -> Iterator[Move]:
        if state.timeout.time != NEVER:
            due = (("timeout", replace(state.timeout, time=-1.0)),)
            yield Move(f"{state.timeout.setting} runs out", events.Tick(), due)
        if state.job_deadline != NEVER:
            yield Move("timeouts.job runs out", events.Tick(), (("job_end", 0.0),))
        if state.backoff_until:
            yield Move("the backoff ends", events.Tick(), (("backoff_until", 0.0),))

    def _canonical(self, state: MachineState, backs_off: bool) -> MachineState:
        """Resets whatever no row can read, so that states which behave alike become equal."""
        if state.ending and state.ending.outcome is not Outcome.RESTART:
            return _ENDED[state.ending.outcome]
        counts = {name: min(cap, getattr(state.budget, name)) for name, cap in self._retry_caps.items()}
        budget = Budget(0.0, ATTEMPT, **counts)
        if state.ending:
            return replace(_ENDED[Outcome.RESTART], budget=budget)
        read = self._read if state.live else self._read_between_attempts
        active = tuple(range(len(state.active))) if state.live else ()
        noticed = frozenset(active[-1:] if state.noticed else ())
        healthy = frozenset(range(len(state.availability.healthy))) if self._reads_health_after_poll else self._all
        return MachineState(
            phase=state.phase,
            budget=budget,
            total_slices=state.total_slices,
            availability=SliceAvailability(
                healthy - noticed, (), tuple((index, _FUTURE) for index in noticed), polled=True
            ),
            ruled_out=state.ruled_out if "healthy_slices" in self._read else frozenset(),
            live=state.live,
            active=active,
            lost=frozenset(range(len(state.lost) * ("lost_slices" in read))),
            progressed=state.progressed and "progressed" in read,
            finished=state.finished,
            retry_refused=state.retry_refused,
            control=ControlState(paused=state.control.paused and not counts["retries"]),
            backoff_until=_FUTURE * backs_off,
            timeout=Deadline(_future_or_never(state.timeout.time), state.timeout.setting),
            job_end=_future_or_never(state.job_end),
            job_end_seen=state.job_end_seen,
            signal=state.signal and "SIGTERM",
            leave_by=_future_or_never(state.leave_by),
        )


@functools.cache
def bundled_tables() -> list[tuple[Row, ...]]:
    """The two tables that the bundled policies use, the default one first."""
    return [load_policy(bundled_policies()[name]).transitions for name in ("pause_resume", "fail_fast")]


def _is_worth_exploring(trigger: Trigger, policy: Policy) -> bool:
    """Whether to try an event such as `write_failed` or a request, which a policy's author need not know about.

    They are tried on the bundled tables, and where a policy has its own rows for them. A policy that has no such rows,
    or only inherits them, therefore gets no finding from events that it was not written for.
    """
    return policy.transitions in bundled_tables() or _has_own_rows(trigger, policy)


def _has_own_rows(trigger: Trigger, policy: Policy) -> bool:
    own, bundled = (
        [row for row in table if trigger in row.triggers] for table in (policy.transitions, bundled_tables()[0])
    )
    return own not in ([], bundled)


def _count_caps(policy: Policy) -> dict[str, int]:
    """For each counter that guards can read, the value from which no guard or limit tells higher ones apart."""
    retries = policy.retries
    limits = {"retries": retries.max, "unexplained_retries": retries.unexplained, "total_retries": retries.total}
    known = {f"max_{name}": limit for name, limit in limits.items()}
    own_limits = {name: f"max_{name}" for name in limits} | {"failed_writes": "max_retries"}
    compared = [terms for row in policy.transitions if row.guard for terms in _comparisons(row.guard.text)]
    known |= {term: int(term) for terms in compared for term in terms if term.isdecimal()}
    caps = {}
    for name, own_limit in own_limits.items():
        others = {own_limit}.union(*(terms - {name} for terms in compared if name in terms))
        values = {known[other] for other in others} if others <= known.keys() else {*known.values(), 1}
        caps[name] = 1 + int(max(values - {NEVER}, default=-1))
    caps["failed_writes"] = max(1, caps["failed_writes"])  # the failure that raises the event is already counted
    return caps


def _comparisons(text: str) -> list[set[str]]:
    """The variables and numbers in each comparison of a guard."""
    nodes = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Compare))
    return [set(map(ast.unparse, [node.left, *node.comparators])) for node in nodes]


def _future_or_never(time: float) -> float:
    return NEVER if time == NEVER else _FUTURE
