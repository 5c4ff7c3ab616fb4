"""The state machine: `step(state, event) -> (state, actions)`.

A step records the event in the state (`observation.py`), looks up the row of the policy's table that answers it
(`table.py`), and enters the state that the row names.
"""

from elastic_fsm.machine import control, numerics, skips, stragglers
from elastic_fsm.machine.actions import Abort, Action, Close, Discard, Resume, Run, Save, SaveNow, StepPlan, Write
from elastic_fsm.machine.bisection import next_move
from elastic_fsm.machine.budget import backoff_delay, charge, exhausted_limits
from elastic_fsm.machine.events import Event, NumbersBad, Requested, Started, Tick
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.machine.observation import fallback_trigger, is_late, observe
from elastic_fsm.machine.state import Deadline, Decision, MachineState, allowed_sizes, facts, wait_deadline
from elastic_fsm.machine.table import Table
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import REQUESTS, VERDICTS, Effect, Facts, Outcome, State, Trigger

Step = tuple[MachineState, tuple[Action, ...]]

OPTIONAL_TRIGGERS = frozenset({Trigger.POLLED, Trigger.NOTICE})
"""The run can go on without a row for these. After any other it would stand still, so it fails instead."""

TRIGGERS_WITH_FALLBACK = VERDICTS | {
    Trigger.WRITE_FAILED,
    Trigger.DATA_ENDED,
    Trigger.STALE_PROGRAM,
    Trigger.SLOW_SLICE,
    Trigger.STILL_SLOW,
    *REQUESTS,
}
"""Tables written for an earlier release have no row for these, and get `fallback_trigger` in their place."""

_NO_DEADLINE = Deadline()


class Machine:
    """Makes the recovery decisions of one policy. It keeps no state: the caller passes that to each `step`."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._table = Table(policy.transitions)
        self._enter = {
            State.WAITING_FOR_SLICES: self._wait,
            State.RESUMING: self._resume,
            State.RUNNING: self._run,
            State.DRAINING: self._drain,
        }

    def step(self, state: MachineState, event: Event) -> Step:
        """Returns the next state and the actions to carry out. If a row was taken, its `Decision` comes first.

        Start from `MachineState()` with a `Started` event.
        """
        if is_late(state, event):
            return state, ()
        if state.write_again_at <= event.time and type(event) is Tick and not state.ending:
            return replace(state, write_again_at=NEVER), (Write(),)
        state, trigger = observe(self.policy, state, event)
        state, actions = self._decide(state, trigger, event) if trigger else (state, ())
        if state.numerics.must_discard and isinstance(event, NumbersBad | Started):
            # Whatever the row says, and before its actions: no restore and no ending may use a save that is in doubt.
            assert state.numerics.good_step is not None
            actions = (*actions[:1], Discard(state.numerics.good_step), *actions[1:])
        return state, actions

    def _decide(self, state: MachineState, trigger: Trigger, event: Event) -> Step:
        """Takes the row that answers `trigger`. With no row the run fails, unless the trigger may go without."""
        request = event if type(event) is Requested else None
        known = facts(self.policy, state, event.time, request is not None and _interrupts(request, state))
        row, to = self._table.lookup(state.phase, trigger, known)
        if row is None and trigger in TRIGGERS_WITH_FALLBACK:
            fallback = fallback_trigger(state, event)
            return self._decide(state, fallback, event) if fallback else (state, ())
        if row is None and trigger in OPTIONAL_TRIGGERS:
            return state, ()
        outcome = row.outcome if row else None
        limits: tuple[str, ...] = ()
        if row is None or (not known.usable_slices and row.to is State.RESUMING):
            to, outcome = State.FAILED, Outcome.FAILED
        if outcome:
            limits = _expired_limits(self.policy, state, trigger)
            limits += exhausted_limits(known, row.guard.variables) if row and row.guard else ()
        decision = Decision(trigger, state.phase, to, row, outcome, limits)
        effects, now = row.effects if row else frozenset(), event.time
        if effects or trigger in VERDICTS:
            state = self._apply_effects(state, trigger, effects, now)
        if request:
            state = self._accept(state, request)
            known = facts(self.policy, state, now)
        if row and row.to is None:
            if trigger is Trigger.CTL_CHECKPOINT:
                return state, (decision, SaveNow(state.phase is State.RUNNING and not state.is_trial))
            return state, (decision,)
        if outcome:
            return self._end(state, decision, Effect.SNAPSHOT in effects, now)
        return self._enter[to](state, decision, known, now)

    def ignores_poll(self, state: MachineState, answering: frozenset[int], now: float) -> bool:
        """Whether a poll with this answer would change nothing and match no row, so a simulation may skip it."""
        availability = state.availability
        if (
            availability.notices
            or not availability.polled
            or availability.stabilizing
            or availability.healthy != answering
        ):
            return False
        if state.live and (state.lost or not answering.issuperset(state.active)):
            return False
        return self._table.lookup(state.phase, Trigger.POLLED, facts(self.policy, state, now))[0] is None

    def _apply_effects(
        self, state: MachineState, trigger: Trigger, effects: frozenset[Effect], now: float
    ) -> MachineState:
        """All but those that say how the attempt is left."""
        policy = self.policy
        if Effect.CHARGE in effects:
            state = self._charge(state, not state.lost and trigger is Trigger.UNKNOWN, now)
        if trigger in VERDICTS:
            known = numerics.apply_effects(policy.numerics, state.numerics, state.verdict, effects, now)
            blamed = state.verdict.blamed if Effect.QUARANTINE in effects else ()
            return _without_slices(replace(state, numerics=known), blamed)
        if Effect.EVICT in effects and state.straggler:
            speed = stragglers.after_eviction(policy.stragglers, state.speed, state.straggler, now)
            return _without_slices(replace(state, speed=speed), (state.straggler.slice,))
        return replace(state, speed=stragglers.after_readmission(state.speed)) if Effect.READMIT in effects else state

    def _charge(self, state: MachineState, unexplained: bool, now: float) -> MachineState:
        budget = charge(state.budget, unexplained)
        state = replace(state, budget=budget, backoff_until=now + backoff_delay(self.policy.retries.backoff, budget))
        return self._with_new_wait(state, now)

    def _accept(self, state: MachineState, request: Requested) -> MachineState:
        before = state.control
        state = replace(state, control=control.after_request(before, request.kind, request.slice))
        if request.kind is Trigger.CTL_STOP:  # it wins over a signal, after which a scheduler would start the job again
            state = replace(state, signal=control.STOP)
        if state.control.suspends_waiting != before.suspends_waiting:
            state = self._with_new_wait(state, request.time)
        return _without_slices(state, state.control.drained)

    def _with_new_wait(self, state: MachineState, now: float) -> MachineState:
        is_waiting = state.phase is State.WAITING_FOR_SLICES
        return replace(state, timeout=wait_deadline(self.policy, state, now)) if is_waiting else state

    def _run(self, state: MachineState, decision: Decision, known: Facts, now: float) -> Step:
        state = replace(state, phase=decision.to, since=now, job_end_seen=False, timeout=_NO_DEADLINE)
        return state, (decision, Run(state.budget.attempt))

    def _wait(self, state: MachineState, decision: Decision, known: Facts, now: float) -> Step:
        timeout = wait_deadline(self.policy, state, now)
        waiting = replace(
            state, phase=decision.to, since=now, job_end_seen=False, timeout=timeout, live=False, finished=False
        )
        return waiting, _with_abort(state, decision)

    def _resume(self, state: MachineState, decision: Decision, known: Facts, now: float) -> Step:
        trial = self._next_trial(state)
        attempt = state.budget.attempt + 1
        active = trial or state.availability.choose(known.usable_slices, state.active)
        resuming = replace(
            state,
            phase=decision.to,
            since=now,
            job_end_seen=False,
            timeout=Deadline(now + self.policy.timeouts.resume, "timeouts.resume"),
            budget=replace(state.budget, attempt=attempt),
            live=True,
            active=active,
            lost=frozenset(),
            progressed=False,
            finished=False,
            is_trial=bool(trial),
            straggler=None,
        )
        return resuming, (*_with_abort(state, decision), Resume(attempt, active, self._step_plan(resuming)))

    def _next_trial(self, state: MachineState) -> tuple[int, ...]:
        """Its slices. There are none outside a bisection, or if too few are healthy now to go on with it."""
        if not (state.numerics.is_bisecting and state.numerics.bisection):
            return ()
        return next_move(state.numerics.bisection, state.availability.healthy, allowed_sizes(self.policy, state)).trial

    def _step_plan(self, state: MachineState) -> StepPlan:
        known, trial_end = state.numerics, None
        past_fault = known.fault.steps.last + 1 if known.fault else None
        if state.is_trial and past_fault:  # on other slices, a spike may take a little longer to show
            trial_end = past_fault + self.policy.numerics.spike.in_a_row
        ranges = tuple(skips.merged(known.skips)) if known.skips else ()
        return StepPlan(state.data_end, known.good_step, ranges, trial_end, state.speed.hung_at, past_fault)

    def _drain(self, state: MachineState, decision: Decision, known: Facts, now: float) -> Step:
        """Leaves the attempt: with a save if the row asks for one and the attempt is live, else by aborting it."""
        assert decision.row
        attempt, effects = state.budget.attempt, decision.row.effects
        saving = state.live and Effect.ABORT not in effects
        timeout = self._deadline(state, "save" if saving and not known.noticed else "drain", now)
        if saving and known.noticed and state.phase is State.DRAINING:
            timeout = min(timeout, state.timeout)  # the notice's time keeps running through a second save
        finished = state.finished and saving
        state = replace(
            state, phase=decision.to, since=now, job_end_seen=False, timeout=timeout, live=saving, finished=finished
        )
        return state, (decision, Save(attempt, Effect.CHECKPOINT in effects) if saving else Abort(attempt))

    def _end(self, state: MachineState, decision: Decision, salvage: bool, now: float) -> Step:
        """Ends the run. With `salvage`, a live attempt first takes one more snapshot."""
        # A run that asks for a new process has given up on this one's step already.
        stop_timeout = 0.0 if decision.outcome is Outcome.RESTART else self.policy.timeouts.drain
        close = Close(state.budget.attempt, salvage and state.live, stop_timeout)
        timeout = self._deadline(state, "save", now)
        state = replace(
            state, phase=decision.to, since=now, job_end_seen=False, timeout=timeout, ending=decision, live=False
        )
        return state, (decision, close)

    def _deadline(self, state: MachineState, name: str, now: float) -> Deadline:
        """When `timeouts.<name>` runs out, or the time by which a signalled run must exit if that is sooner."""
        time = now + getattr(self.policy.timeouts, name)
        return (
            Deadline(state.leave_by, "timeouts.drain") if state.leave_by < time else Deadline(time, f"timeouts.{name}")
        )


def _interrupts(request: Requested, state: MachineState) -> bool:
    return state.live and control.interrupts(request.kind, request.slice, state.active, request.needs_new_attempt)


def _without_slices(state: MachineState, slices: tuple[int, ...]) -> MachineState:
    """Takes them out at once, for a row that starts the next attempt before any poll."""
    healthy = state.availability.healthy.difference(slices)
    return replace(state, availability=replace(state.availability, healthy=healthy))


def _with_abort(state: MachineState, decision: Decision) -> tuple[Action, ...]:
    """The decision, and an `Abort` if the row skips DRAINING while an attempt is still live."""
    if state.live and decision.trigger is not Trigger.DRAINED:
        return decision, Abort(state.budget.attempt)
    return (decision,)


def _expired_limits(policy: Policy, state: MachineState, trigger: Trigger) -> tuple[str, ...]:
    """The settings whose expiry raised this trigger, for the message that explains an ending."""
    if trigger is Trigger.TIMEOUT:
        return (state.timeout.setting,)
    if trigger is Trigger.WRITE_FAILED and state.failed_writes > policy.retries.max:
        return ("retries.max",)
    return ("timeouts.job",) if trigger is Trigger.JOB_TIMEOUT else ()
