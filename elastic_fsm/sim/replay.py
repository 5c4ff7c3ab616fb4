"""Runs the production state machine against a trace and a simulated job, on a virtual clock."""

import functools
import math

from elastic_fsm.machine import events, schedule
from elastic_fsm.machine.actions import Resume
from elastic_fsm.machine.classification import classify_pasted
from elastic_fsm.machine.engine import Machine
from elastic_fsm.machine.narration import narrate
from elastic_fsm.machine.state import Decision, MachineState
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER, format_duration
from elastic_fsm.policy.table import Row
from elastic_fsm.policy.vocabulary import Effect, Outcome, State, Trigger
from elastic_fsm.sim.costs import Costs, ReturnDetection
from elastic_fsm.sim.job import SimulatedJob
from elastic_fsm.sim.results import GoodputResult, TimelineSpan
from elastic_fsm.sim.trace import SILENT_FAULTS, Change, ChangeKind, Trace, TraceError

MAX_DECISIONS = 100_000
MAX_DECISIONS_PER_CHANGE = 20
"""A replay may take `MAX_DECISIONS`, plus this many for each change in the trace. More means an endless loop."""

_GUARD_VARIABLES_SET_BY_COMMITS = frozenset({"progressed", "retries", "unexplained_retries"})
# A slice that stays slow or corrupt is let back in and found out again and again, with no change in the trace.
_EFFECTS_THAT_RECUR = frozenset({Effect.EVICT, Effect.BISECT, Effect.QUARANTINE})
_END_OF_TRACE = Change(NEVER, None, ChangeKind.UP)


def simulate(name: str, policy: Policy, trace: Trace, costs: Costs, timeline: bool = False) -> GoodputResult:
    """Replays `trace` under one policy. `timeline` also records each change of state, for the charts."""
    policy.sizes(trace.slices)  # refuses a policy that this job can never satisfy
    return TraceReplay(name, policy, trace.with_notice(costs.notice), costs, timeline).run()


class TraceReplay:
    """The simulator's event loop.

    The clock jumps to whichever comes first: the job's next event, the trace's next change, the machine's deadline, or
    the next poll that could change anything. Other polls and the scheduled saves are skipped, so the time of a replay
    depends on the number of faults and not on the trace's length.
    """

    def __init__(self, name: str, policy: Policy, trace: Trace, costs: Costs, timeline: bool) -> None:
        self._name = name
        self._policy = policy
        self._trace = trace
        self._costs = costs
        self._machine = Machine(policy)
        self._state = MachineState()
        self._job = SimulatedJob(policy, costs, trace.slices)
        self._up = frozenset(range(trace.slices))
        self._now = 0.0
        self._decisions_left = MAX_DECISIONS
        self._changes = iter(trace.changes)
        self._next_change = next(self._changes, _END_OF_TRACE)
        self._last_poll: float | None = None
        self._quiet_until: float | None = None  # no poll before this could change anything
        self._reason = ""
        self._timeline = [TimelineSpan(0.0, State.WAITING_FOR_SLICES, 0)] if timeline else []
        self._classify = functools.cache(functools.partial(classify_pasted, rules=policy.errors))
        self._polls_need_commits = any(map(_needs_commits, policy.transitions))

    def run(self) -> GoodputResult:
        job = self._job
        end = self._trace.duration
        self._feed(events.Started(self._trace.slices))
        while not self._state.ending:
            if job.due <= self._now:
                if event := job.advance(self._now):
                    self._feed(event)
                continue
            change = self._next_change.time
            deadline = self._state.next_deadline
            poll = self._next_poll() if self._state.phase in schedule.POLLING_STATES else NEVER
            if (now := min(job.due, change, deadline, poll)) >= end:
                break
            now = max(now, self._now)
            self._now = now
            if job.due <= now:  # the job goes first, so that a save which ends just as its slice is lost counts
                continue
            if change <= now:
                self._apply_changes()
            elif deadline <= now:
                self._report_commit()
                self._feed(events.Tick(time=now))
            else:
                self._last_poll = now
                self._poll()
        return self._result()

    def _next_poll(self) -> float:
        """The time of the next scheduled poll whose answer could lead to a decision."""
        state = self._state
        after = self._last_poll
        if self._quiet_until is None:
            is_quiet = (
                state.live and not self._polls_need_commits and self._machine.ignores_poll(state, self._up, self._now)
            )
            self._quiet_until = schedule.next_change(state, self._now) if is_quiet else self._now
        if self._quiet_until == NEVER:
            return NEVER
        if self._quiet_until > (state.since if after is None else after):
            after = math.nextafter(self._quiet_until, -NEVER)
        return schedule.next_poll(self._policy, state, after)

    def _poll(self) -> None:
        if self._polls_need_commits:
            self._report_commit()
        before = self._state
        if not self._feed(events.Polled(before.budget.attempt, before.phase, self._up, time=self._now)):
            state = self._state
            # A real job times a slow slice every minute, but only a change of the others can change the verdict.
            if state.straggler and state.availability.healthy != before.availability.healthy:
                self._job.time_again(self._now)
            self._quiet_until = schedule.next_change(state, self._now)
            if self._polls_need_commits and (state.budget.retries or not state.progressed):
                self._quiet_until = min(self._quiet_until, self._job.first_commit_beyond(state.budget.best_step))

    def _apply_changes(self) -> None:
        """Applies all of the trace's changes that are due, so that an outage of many slices is one incident."""
        returned = False
        while (change := self._next_change).time <= self._now:
            self._next_change = next(self._changes, _END_OF_TRACE)
            self._decisions_left += MAX_DECISIONS_PER_CHANGE
            self._apply(change)
            returned |= change.kind is ChangeKind.UP
        self._quiet_until = self._now
        if (
            returned
            and self._costs.returns is ReturnDetection.ANNOUNCED
            and self._state.phase in schedule.POLLING_STATES
        ):
            self._poll()

    def _apply(self, change: Change) -> None:
        state = self._state
        index = change.slice
        kind = change.kind
        if kind is ChangeKind.UP and index is not None:
            self._up |= {index}
            self._job.repair(index, self._now)
            if state.availability.notices or state.numerics.quarantined or state.speed.evicted:
                self._feed(events.Replaced(frozenset({index}), time=self._now))
        elif kind is ChangeKind.NOTICE and index is not None:
            self._report_commit()
            self._feed(events.Noticed(frozenset({index}), time=self._now))
        elif kind in SILENT_FAULTS:
            self._job.add_silent_fault(change, self._now)
        else:
            if state.live and (index is None or index in state.active):
                self._report_commit()
                self._stop_job(change)
            if kind is ChangeKind.DOWN and index is not None and not state.ending:
                self._up -= {index}
                self._job.lose_slice(index)

    def _stop_job(self, change: Change) -> None:
        """Makes the job stall on this change, and later report the fault that a real job would."""
        if change.kind is ChangeKind.HANG:
            self._job.hang(self._now)
            return
        attempt = self._state.budget.attempt
        message = change.message
        if change.kind is ChangeKind.DOWN:
            kind = Trigger.SLICE_DOWN
            lost = {change.slice}
        else:
            kind = change.fault or Trigger(self._classify(message).kind)
            lost = set()

        def fault(time: float) -> events.Faulted:
            healthy = self._up - lost if lost or kind is Trigger.UNKNOWN else None
            return events.Faulted(attempt, kind, message or "from the trace", healthy=healthy, time=time)

        self._job.stall(self._now, self._costs.detect, fault)

    def _report_commit(self) -> None:
        """Tells the machine of the newest skipped save, before an event whose handling may depend on it."""
        if commit := self._job.newest_commit(self._now):
            self._feed(commit)

    def _feed(self, event: events.Event) -> bool:
        """Gives the machine one event, and the job its actions. Returns whether a decision had any effect."""
        self._state, actions = self._machine.step(self._state, event)
        self._quiet_until = None
        acted = False
        for action in actions:
            if type(action) is Decision:
                acted = self._record(action, event)
                continue
            self._job.carry_out(action, self._now)
            if type(action) is Resume and not self._up.issuperset(action.slices):  # chosen from a stale poll
                self._stop_job(Change(self._now, min(set(action.slices) - self._up), ChangeKind.DOWN))
        return acted

    def _record(self, decision: Decision, event: events.Event) -> bool:
        """Adds a decision to the timeline and counts it. Returns whether it had any effect."""
        state = self._state
        row = decision.row
        if decision.outcome:
            self._reason = narrate(self._policy, decision, event, state)
        elif row and row.to:
            self._last_poll = None
        elif row and not row.effects:
            return False
        if self._timeline:
            shown = None if state.ending and state.phase is not State.FAILED else state.phase
            self._timeline.append(TimelineSpan(self._now, shown, len(state.slices_in_use)))
        self._decisions_left -= 1
        if row and row.effects and not _EFFECTS_THAT_RECUR.isdisjoint(row.effects):
            self._decisions_left += MAX_DECISIONS_PER_CHANGE
        if self._decisions_left < 0:
            raise TraceError(
                f"{self._name} loops without end: by {format_duration(self._now)} it has taken {MAX_DECISIONS:,} more "
                f"decisions than the trace explains, the last by {row}; "
                "lint it, and compare the costs with its timeouts"
            )
        return True

    def _result(self) -> GoodputResult:
        trace = self._trace
        state = self._state
        shares, spoiled_at = self._job.finish(trace.duration)
        reasons = [self._reason] if self._reason else []
        if spoiled_at is not None:
            reasons.append(
                f"bad numbers at step {spoiled_at:,} went unseen, so all later steps count as lost work; "
                "set numerics.watch to catch them"
            )
        return GoodputResult(
            policy=self._name,
            outcome=(state.ending and state.ending.outcome) or Outcome.COMPLETED,
            slices=trace.slices,
            duration=trace.duration,
            shares=shares,
            attempts=state.budget.attempt,
            retries=state.budget.total_retries,
            ended_at=self._now if state.ending else None,
            reason="; ".join(reasons),
            timeline=self._timeline,
        )


def _needs_commits(row: Row) -> bool:
    """Whether this row may decide otherwise on a poll if the machine has not heard of the newest save."""
    if Trigger.POLLED not in row.triggers or State.RUNNING not in row.sources:
        return False
    only_saves = row.effects in ({Effect.SNAPSHOT}, {Effect.CHECKPOINT}) and not row.outcome
    return not only_saves or bool(row.guard and row.guard.variables & _GUARD_VARIABLES_SET_BY_COMMITS)
