"""Puts a decision into words for the log and the journal: what happened, and what comes next."""

import shlex
from collections.abc import Iterable

from elastic_fsm.machine import events
from elastic_fsm.machine.control import ControlState
from elastic_fsm.machine.numerics import Exclusion
from elastic_fsm.machine.observation import CTRL_C
from elastic_fsm.machine.skips import merged
from elastic_fsm.machine.state import Decision, MachineState, facts
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER, format_duration
from elastic_fsm.policy.vocabulary import REQUESTS, VERDICTS, Effect, Outcome, State, Trigger

_PLAIN_REASONS = {
    Trigger.FINISHED: "the last step is done",
    Trigger.CRASHED: "the previous process ended in the middle of an attempt",
    Trigger.STRANDED: "only a new process can go on",
    Trigger.JOB_TIMEOUT: "the job limit has run out",
}
_TIMEOUTS = {
    State.RESUMING: "starting up, restoring and the hooks did not finish in time",
    State.DRAINING: "the attempt did not stop and save in time",
}
_ENDINGS = {
    Outcome.COMPLETED: "the run is complete",
    Outcome.PREEMPTED: "leaving",
    Outcome.RESTART: "only a new process can go on",
    Outcome.FAILED: "stopping",
}
_MAX_LISTED_SLICES = 8


def narrate(policy: Policy, decision: Decision, event: events.Event, state: MachineState, earlier_size: int = 0) -> str:
    """The message of a decision. `state` is the one that it led to, and `earlier_size` the last attempt's slices."""
    message = f"{_why(policy, decision, event, state)}; {_what_next(policy, decision, state, event.time)}"
    if decision.to is State.RESUMING and len(state.active) < earlier_size and not state.is_trial:
        return f"{message}, shrinking from {earlier_size} slices to {len(state.active)}"
    return message


def log_line(decision: Decision, state: MachineState, step: int, message: str) -> str:
    """The decision's message, with the step and the change of state in front."""
    if decision.outcome is Outcome.COMPLETED and state.finished:
        is_on_disk = state.budget.stored_step == step > 0
        return f"run complete at step {step}" + ("; checkpoint saved" if is_on_disk else "")
    change = decision.source if decision.source is decision.to else f"{decision.source} -> {decision.to}"
    if decision.outcome is Outcome.PREEMPTED and state.budget.stored_step == step > 0:
        message += f"; step {step} is on disk, and the next launch continues from it"
    return f"{change} at step {step}: {message}"


def name_slices(indices: Iterable[int]) -> str:
    """For messages: `slice 2`, `slices 0, 1`, or only their number if there are many."""
    ordered = sorted(indices)
    if len(ordered) > _MAX_LISTED_SLICES:
        return f"{len(ordered)} slices"
    if len(ordered) < 2:
        return f"slice {ordered[0]}" if ordered else "no slice"
    return f"slices {', '.join(map(str, ordered))}"


def describe_timing(timed: events.Timed) -> str:
    step = format_duration(timed.step_seconds)
    if (slow := timed.straggler) is None:
        return f"no worker is slow now, and a step takes {step}"
    return (
        f"rank {slow.rank} on slice {slow.slice} is slow ({slow.evidence}), "
        f"so a step takes {step} in place of about {format_duration(slow.expected_seconds)}"
    )


def describe_control(control: ControlState) -> str:
    """What an earlier launch was asked, and is still in force."""
    paused = ["the run is paused until `elastic-fsm ctl RUN_DIR resume`"] * control.paused
    drained = [f"drained until `elastic-fsm ctl RUN_DIR undrain SLICE`: {name_slices(control.drained)}"]
    return "; ".join(paused + drained * bool(control.drained))


def describe_new_nan(stored: events.Stored, run_dir: str) -> str:
    """For a checkpoint in which NaN has newly appeared, with the command that goes back."""
    found = f"NaN has appeared in {stored.new_nan}, in the checkpoint of step {stored.step}"
    if not (step := stored.step_without_nan):
        return f"{found}, and no checkpoint is without it; to start again, choose another run directory"
    command = f"elastic-fsm checkpoints rewind {shlex.quote(run_dir)} {step}"
    return f"{found}; step {step} is the newest without it, and is kept. To go back, stop the run, then: {command}"


def _trial_result(event: events.Event) -> str:
    if isinstance(event, events.NumbersBad):
        return f"has the fault too ({event.fault.message})"
    return f"cannot run on so few ({event.message})" if isinstance(event, events.Faulted) else "does not have the fault"


def _why(policy: Policy, decision: Decision, event: events.Event, state: MachineState) -> str:
    health = f"{len(state.availability.healthy)} of {state.total_slices} slices are healthy"
    health = health if state.availability.polled else "the probe has never answered"
    if quarantined := [each.slice for each in state.numerics.quarantined]:
        health += f", with {name_slices(quarantined)} quarantined"
    if state.control.drained:
        health += f", with {name_slices(state.control.drained)} drained"
    if decision.trigger is Trigger.TRIAL_ENDED:
        return f"the trial on {name_slices(state.active)} {_trial_result(event)}"
    match event:
        case events.Polled() if decision.trigger is Trigger.SLICE_DOWN:
            return f"the probe finds {name_slices(state.lost)} down"
        case events.Polled():
            return health
        case events.NumbersBad():
            return f"{event.fault.message}{', again' * state.numerics.has_repeated}"
        case events.Timed() if decision.trigger is Trigger.STILL_SLOW:
            return f"a step still takes {format_duration(event.step_seconds)}, so the eviction has not helped"
        case events.Timed():
            return describe_timing(event)
        case events.Faulted():
            probed = f", with {name_slices(state.lost)} down" if event.healthy is not None else ""
            return f"{event.kind} ({event.message}){probed}"
        case events.WriteFailed():
            in_a_row = f" {state.failed_writes} times in a row" if state.failed_writes > 1 else ""
            return f"writing a checkpoint failed{in_a_row} ({event.message})"
        case events.DataEnded():
            return f"the data ran out in step {event.step}"
        case events.ProgramStale():
            return (
                f"the kept program cannot be trusted ({event.message})"
                if event.message
                else "the kept program is stale"
            )
        case events.Measured():
            return f"the state cannot be divided over {len(state.active)} slices"
        case events.Resumed():
            return "the state is in place"
        case events.Drained():
            return "the attempt has stopped" if event.saved else "cleaned up"
        case events.Noticed():
            return f"a preemption notice for {name_slices(event.slices)}"
        case events.Requested():
            words = [event.kind.removeprefix("ctl_"), *([] if event.slice is None else [str(event.slice)])]
            return f"asked to {' slice '.join(words)}"
        case events.Signalled():
            return f"received {event.name}"
    if decision.trigger is Trigger.TIMEOUT and _second_ctrl_c(state):
        return "a second Ctrl-C cut the save short"
    if decision.trigger is Trigger.TIMEOUT:
        needed = policy.bounds(state.total_slices)[0]
        return _TIMEOUTS.get(decision.source, f"the wait timed out: {health}, and {needed} must be usable")
    return _PLAIN_REASONS[decision.trigger]


def _what_next(policy: Policy, decision: Decision, state: MachineState, now: float) -> str:
    row = decision.row
    if row is None:
        return f"stopping, as no row of {policy.position.label} answers `{decision.trigger}` in {decision.source}"
    if decision.outcome is Outcome.FAILED and row.to is State.RESUMING:
        return f"stopping, as {row} resumes with no usable slice"
    if decision.outcome is Outcome.COMPLETED:
        return _ENDINGS[decision.outcome]
    if decision.outcome:
        limits = "".join(f" ({policy.cite(name)})" for name in decision.limits if not _second_ctrl_c(state))
        history = _numerics_history(state) if decision.trigger in VERDICTS else ""
        return f"{_ENDINGS[decision.outcome]}{history}, by {row}{limits}"
    if decision.trigger in VERDICTS:
        plan = _remedy(policy, state, row.effects, now)
    elif Effect.READMIT in row.effects:
        plan = "taking the slice back"
    elif Effect.EVICT in row.effects and state.straggler:
        time = _how_long(state.speed.evicted[-1], now)
        plan = f"evicting slice {state.straggler.slice} {time}, and {_plan(policy, decision, state, now)}"
    elif row.to:
        plan = _plan(policy, decision, state, now)
    elif decision.trigger is Trigger.WRITE_FAILED:
        plan = f"writing it again in {format_duration(state.write_again_at - now)}"
    else:
        plan = "accepted" if decision.trigger in REQUESTS else "going on"
    if Effect.CHARGE not in row.effects:
        return plan
    limit = "" if policy.retries.max == NEVER else f" of {policy.retries.max}"
    return f"{plan} (retry {state.budget.retries}{limit})"


def _how_long(excluded: Exclusion, now: float) -> str:
    return "until it is replaced" if excluded.until is None else f"for {format_duration(excluded.until - now)}"


def _good_save(state: MachineState) -> str:
    step = state.numerics.good_step
    return "the last save" if step is None else f"the good save of step {step}" if step else "step 0"


def _remedy(policy: Policy, state: MachineState, effects: frozenset[Effect], now: float) -> str:
    """What a row does about bad numbers."""
    rules, known, verdict = policy.numerics, state.numerics, state.verdict
    going_back = f"going back to {_good_save(state)}"
    if known.is_bisecting:
        return f"{going_back}, to try other slices (trial {known.trials} of at most {rules.max_trials})"
    if Effect.QUARANTINE in effects and verdict.blamed:
        time = _how_long(known.quarantined[-1], now)
        remedy = f"quarantining {name_slices(verdict.blamed)} {time} for corrupting results, and {going_back}"
    elif Effect.SKIP in effects and verdict.skip:
        remedy = f"{going_back}, and skipping data steps {verdict.skip.start} to {verdict.skip.stop - 1}"
    else:
        remedy = f"{going_back}, to replay"
    limit = "" if rules.max_rollbacks == NEVER else f" of {rules.max_rollbacks}"
    return f"{remedy} (rollback {known.rollbacks}{limit})" if Effect.ROLLBACK in effects else remedy


def _numerics_history(state: MachineState) -> str:
    """What has been tried, for the message of an ending."""
    known = state.numerics
    tried = f"rollbacks: {known.rollbacks}, trials: {known.trials}"
    if known.unproven_skips:
        ranges = ", ".join(f"{each.start} to {each.stop - 1}" for each in merged(known.skips[-known.unproven_skips :]))
        tried += f", data steps skipped in vain: {ranges}, which a job heeds only through ctx.data_step or data="
    return f" with {_good_save(state)} kept ({tried})"


def _plan(policy: Policy, decision: Decision, state: MachineState, now: float) -> str:
    assert decision.row
    known = facts(policy, state, now)
    within = "" if state.timeout.time == NEVER else f" (up to {format_duration(state.timeout.time - now)})"
    match state.phase:
        case State.WAITING_FOR_SLICES if state.control.paused:
            return "paused until `elastic-fsm ctl RUN_DIR resume`"
        case State.WAITING_FOR_SLICES:
            pause = f"backing off {format_duration(state.backoff_until - now)}, then " if known.backing_off else ""
            at_least = "at least " if known.min_slices < known.total_slices else ""
            return f"{pause}waiting for {at_least}{known.min_slices} of {known.total_slices} slices{within}"
        case State.RESUMING:
            return (
                f"starting attempt {state.budget.attempt}{', a trial,' * state.is_trial} on {name_slices(state.active)}"
            )
        case State.RUNNING:
            return "stepping"
    if decision.trigger is Trigger.DATA_ENDED:
        return "going back to the last save, to repeat the steps before that one and save them"
    if decision.trigger is Trigger.STALE_PROGRAM:
        return "going back to the last save, to trace and compile first"
    if not state.live:
        return "cleaning up"
    saving = f"saving {'a checkpoint' if Effect.CHECKPOINT in decision.row.effects else 'a snapshot'}{within}"
    if decision.trigger is Trigger.POLLED and known.usable_slices > known.active_slices:
        return f"{saving}, then growing from {known.active_slices} to {known.usable_slices} slices"
    return saving


def _second_ctrl_c(state: MachineState) -> bool:
    return state.signal == CTRL_C and state.leave_by <= state.since
