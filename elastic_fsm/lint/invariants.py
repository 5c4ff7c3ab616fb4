"""The properties that the linter proves: what must hold after every move, and which cycles are forbidden."""

from collections.abc import Iterator, Sequence

from elastic_fsm.lint.shrink import ShrunkenPolicy
from elastic_fsm.lint.state_space import Edge
from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Close, Discard, Resume, Run, Save
from elastic_fsm.machine.control import interrupts
from elastic_fsm.machine.numerics import NumericsState
from elastic_fsm.machine.skips import total_steps
from elastic_fsm.machine.state import Decision, facts
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import REQUESTS, VERDICTS, Effect, Outcome, State, Trigger

_NO_FAULTS = (
    Trigger.POLLED,
    Trigger.RESUMED,
    Trigger.MISFIT,
    Trigger.FINISHED,
    Trigger.DRAINED,
    Trigger.NOTICE,
    Trigger.DATA_ENDED,
    Trigger.STALE_PROGRAM,
    Trigger.SLOW_SLICE,
    Trigger.STILL_SLOW,
    *REQUESTS,
)
_WHILE_HEALTHY = (Trigger.POLLED, Trigger.SLOW_SLICE, Trigger.STILL_SLOW, *REQUESTS)
_WORTH_A_RETRY = (Trigger.SLICE_DOWN, Trigger.PREEMPTED, Trigger.CRASHED)

Violation = tuple[str, str]
"""The name of the lint rule that is broken, and the message of its finding."""


def violations(model: ShrunkenPolicy, edge: Edge) -> Iterator[Violation]:
    """The invariants that this one move breaks."""
    before, state, decision, policy = edge.before, edge.reached, edge.decision, model.policy
    outcome = state.ending.outcome if state.ending else None
    starts = any(isinstance(action, Resume) for action in edge.actions)
    if decision and decision.row is None:
        advice = f"add a row such as `{{from: {decision.source}, on: {decision.trigger}, to: FAILED}}`, with no guard"
        yield "unhandled-event", f"no row answers `{decision.trigger}` in {decision.source}; {advice}"
        return
    if decision and decision.row and decision.row.to is State.RESUMING:
        if len(state.active) * starts < policy.bounds(model.total_slices)[0]:
            yield "below-minimum", "an attempt starts on too few slices; guard it with `usable_slices >= min_slices`"
        if starts and before.backoff_until:
            yield "skipped-backoff", "an attempt starts in the middle of a backoff; guard it with `not backing_off`"
    if (
        decision
        and decision.trigger is Trigger.FATAL
        and outcome is not Outcome.FAILED
        and not (outcome and state.signal)
    ):
        yield (
            "retried-bug",
            "a fatal error is retried, here or by a scheduler, and would fail again; write `to: FAILED`",
        )
    if isinstance(edge.move.event, events.Noticed) and before.phase is State.RUNNING and not _saves(edge):
        advice = "write `{from: RUNNING, on: notice, to: DRAINING, do: checkpoint}`"
        yield "ignored-notice", f"a notice starts no save, so the work since the last one is thrown away; {advice}"
    if decision and decision.trigger in VERDICTS and (message := _good_save_violation(edge)):
        yield "lost-good-save", message
    if decision and isinstance(edge.move.event, events.Requested) and _is_left_undone(edge, edge.move.event):
        advice = "write `to: DRAINING` and a save, or guard the row with `not interrupts`"
        yield "ignored-request", f"`{decision.trigger}` is accepted, but the attempt goes on as it was; {advice}"
    if decision and not state.signal:
        yield from _needless_losses(model, edge, decision)
    if isinstance(edge.move.event, events.Polled) and before.live and not decision:
        known = facts(policy, state, 0.0)
        if known.active_slices < known.usable_slices == known.max_slices:
            advice = "add a row on `polled` with the guard `usable_slices > active_slices`, as `grow` in pause_resume"
            yield "never-grows", f"the job stays small with every slice back; {advice}"
    if state.job_end_seen and not outcome and state.phase in (State.RUNNING, State.WAITING_FOR_SLICES):
        yield "ignored-job-limit", f"nothing comes of timeouts.job in {state.phase}; write `to: FAILED`"
    if outcome is Outcome.COMPLETED and not state.finished:
        yield "false-completion", "the run completes with steps left; guard that with `finished`"
    if state.signal and (message := _signal_violation(edge, outcome)):
        yield "ignored-signal", message
    for what, name, spent, limit in _budgets(model, edge):
        if spent > limit and not outcome:
            yield "over-budget", f"a {what} is spent past {name}; guard it, or put the row that fails first"
    setting = state.timeout.setting.removeprefix("timeouts.")
    if not outcome and setting and state.timeout.time == NEVER != getattr(policy.timeouts, setting):
        yield "endless-wait", f"nothing comes of timeouts.{setting}, so {state.phase} may never end; add a `to`"


def may_be_in_cycle(model: ShrunkenPolicy, edge: Edge) -> bool:
    """Whether a cycle through this move is acceptable.

    It is if the move makes progress, is a new event from outside (a notice, a signal, a request, a slow or a
    returning slice), cannot recur for ever, or spends a retry under a policy that sets no limit.
    """
    event, row = edge.move.event, edge.decision and edge.decision.row
    if isinstance(
        event, events.Committed | events.Checked | events.Noticed | events.Signalled | events.Measured | events.Timed
    ):
        return True
    if isinstance(event, events.Requested):
        return True
    if isinstance(event, events.Polled) and edge.before.live:  # a slice has come back
        return facts(model.policy, edge.reached, 0.0).usable_slices > len(edge.before.active)
    if isinstance(event, events.DataEnded):  # the machine accepts it again only at a lower step
        return True
    if isinstance(event, events.ProgramStale):  # the next attempt runs no kept program
        return True
    if isinstance(event, events.WriteFailed) and _failed_writes_are_bounded(model, edge):
        return True
    if (known := _numerics_before(edge)) and _spends_a_numerics_budget(model, edge, known):
        return True
    retries = model.policy.retries
    return bool(row and Effect.CHARGE in row.effects and retries.max == retries.total == NEVER)


def _is_left_undone(edge: Edge, request: events.Requested) -> bool:
    goes_on = edge.reached.phase is not State.DRAINING and edge.reached.live and not edge.actions[1:]
    return goes_on and interrupts(request.kind, request.slice, edge.before.active, request.needs_new_attempt)


def _numerics_before(edge: Edge) -> NumericsState | None:
    """What a move about bad numbers has set up. It is None for any other move."""
    return dict(edge.move.changes).get("numerics")


def _spends_a_numerics_budget(model: ShrunkenPolicy, edge: Edge, before: NumericsState) -> bool:
    """The machine itself limits the trials. Rollbacks end if a row stops them, or the policy asks for no limit."""
    after, is_unlimited = edge.reached.numerics, model.policy.numerics.max_rollbacks == NEVER
    return after.trials > before.trials or (
        after.rollbacks > before.rollbacks and (is_unlimited or not edge.move.can_recur)
    )


def _good_save_violation(edge: Edge) -> str | None:
    """The message of a finding, if a state that is known to be bad could take the place of the good save."""
    state = edge.reached
    if _saves(edge):
        return "a state with bad numbers is saved on the way out; leave out `do: snapshot`"
    if state.ending and state.ending.outcome is Outcome.COMPLETED:
        return "the run completes with bad numbers as its result; write `to: FAILED`, or go back with `do: abort`"
    if state.numerics.must_discard and Discard(state.numerics.good_step or 0) not in edge.actions[:2]:
        return "saves that are in doubt stay in place, and may be restored; this is a bug in elastic-fsm"
    return None


def _failed_writes_are_bounded(model: ShrunkenPolicy, edge: Edge) -> bool:
    """Whether something stops this failed write from recurring for ever, or the policy asks for no limit."""
    if edge.reached.ending:  # a new process counts from zero again
        return False
    if not edge.move.can_recur:
        return True
    only_writes_again = not (edge.decision and edge.decision.row and edge.decision.row.to)
    # A run that is leaving stays in DRAINING, whose timeout ends it.
    return only_writes_again and (edge.before.signal is not None or model.policy.retries.max == NEVER)


def is_more_than_a_poll(edge: Edge) -> bool:
    """Whether the move takes a row, other than for a poll that changes nothing. Such polls may repeat for ever."""
    decision = edge.decision
    return bool(decision and decision.row and (decision.row.to or decision.trigger is not Trigger.POLLED))


def cycle_violation(cycle: Sequence[Edge]) -> Violation:
    """The rule that a forbidden cycle breaks, with advice that fits the moves in it."""
    if any(isinstance(edge.move.event, events.WriteFailed) for edge in cycle):
        advice = "guard the row with `failed_writes <= max_retries`, and end the run as FAILED after that"
        return "endless-retry", f"checkpoint writes can fail for ever, and the run never ends; {advice}"
    if any(map(_numerics_before, cycle)):
        advice = "spend a `rollback` on the way, and end the run once `rollbacks >= max_rollbacks`"
        return "endless-rollback", f"the run can go back for ever with no checked progress; {advice}"
    if any(isinstance(action, Resume) for edge in cycle for action in edge.actions):
        advice = "`charge` a retry on the way, and guard that with `retries < max_retries`"
        if all(edge.decision.trigger in _NO_FAULTS for edge in cycle if edge.decision):
            advice = "nothing has failed, so tighten the guard of the row that leaves the attempt"
        return "endless-retry", f"attempts can go round for ever with no progress; {advice}"
    if any(edge.decision and edge.decision.row and edge.decision.row.to for edge in cycle):
        return "endless-wait", "the timeout starts afresh each time round, for ever; end the run, or leave out the `to`"
    return "endless-wait", "nothing comes of this event, however often it recurs; add a `to`"


def _needless_losses(model: ShrunkenPolicy, edge: Edge, decision: Decision) -> Iterator[Violation]:
    """Decisions that end a run, drop its work or restart it when they should not."""
    before, trigger, limits = edge.before, decision.trigger, model.policy.retries
    has_retries = before.budget.retries < limits.max and before.budget.total_retries < limits.total
    if decision.outcome is Outcome.FAILED and trigger in _NO_FAULTS:
        yield "needless-stop", f"the run fails on `{trigger}`, which is no fault; let it go on"
    if decision.outcome is Outcome.FAILED and trigger in _WORTH_A_RETRY and has_retries:
        yield (
            "needless-stop",
            f"the run fails on `{trigger}` with retries left; guard it, or write `retries: {{max: 0}}`",
        )
    if before.phase is State.RUNNING and trigger in _WHILE_HEALTHY and not (edge.reached.live or _saves(edge)):
        yield "discarded-work", "a healthy attempt is left with no save; write `to: DRAINING` and `do: snapshot`"
    cannot_stop = before.phase is State.DRAINING and not before.live and trigger in (Trigger.TIMEOUT, Trigger.STRANDED)
    if cannot_stop and decision.to in (State.WAITING_FOR_SLICES, State.RESUMING):
        yield (
            "unclean-restart",
            "the attempt before still holds the devices; write `to: DRAINING` and `outcome: restart`",
        )


def _saves(edge: Edge) -> bool:
    return any(isinstance(action, Save) or (isinstance(action, Close) and action.salvage) for action in edge.actions)


def _signal_violation(edge: Edge, outcome: Outcome | None) -> str | None:
    """The message of a finding, if a run that was told to leave does anything but save and exit."""
    if outcome not in (None, Outcome.PREEMPTED, Outcome.COMPLETED):
        return f"a run that is `leaving` ends as {outcome}; put a row for that first, with `outcome: preempted`"
    if not outcome and (
        edge.reached.phase is not State.DRAINING or any(isinstance(a, Resume | Run) for a in edge.actions)
    ):
        return "the run goes on after it was told to leave; write `to: DRAINING`, with a save or `outcome: preempted`"
    is_told = isinstance(edge.move.event, events.Signalled) or not edge.before.signal  # the latter by `ctl stop`
    if edge.before.phase is State.RUNNING and is_told and not _saves(edge):
        return "the run leaves without a save, so the work since the last one is thrown away; write `do: checkpoint`"
    if edge.before.live and edge.before.phase is State.DRAINING and is_told:
        return None if edge.reached.live or _saves(edge) else "a signal cuts a save short; let it pass while `saving`"
    return None


def _budgets(model: ShrunkenPolicy, edge: Edge) -> Iterator[tuple[str, str, int, float]]:
    """If the move spends a retry or a rollback: which, and the name, the count and the limit of each setting."""
    limits, budget = model.policy.retries, edge.reached.budget
    if budget.total_retries > edge.before.budget.total_retries:
        yield "retry", "retries.max", budget.retries, limits.max
        yield "retry", "retries.total", budget.total_retries, limits.total
        yield "retry", "retries.unexplained", budget.unexplained_retries, limits.unexplained
    if (before := _numerics_before(edge)) is not None:
        rules, after = model.policy.numerics, edge.reached.numerics
        if after.rollbacks > before.rollbacks:
            yield "rollback", "numerics.max_rollbacks", after.rollbacks, rules.max_rollbacks
        if after.skips != before.skips:
            yield "skip", "numerics.skip.total", total_steps(after.skips), rules.skip.total
