"""When the next poll or save falls due. Neither changes the machine's state, so quiet time can be skipped."""

import math
from dataclasses import dataclass

from elastic_fsm.machine.actions import Poll
from elastic_fsm.machine.state import MachineState
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER, Interval
from elastic_fsm.policy.vocabulary import State

POLLING_STATES = (State.WAITING_FOR_SLICES, State.RUNNING)
SMALL_STATE_BYTES = 16 * 2**20
"""Up to this size, the steps wait for each commit and no snapshot is put off, since that costs next to nothing."""


def next_poll(policy: Policy, state: MachineState, last_poll: float | None) -> float:
    """The time of the first poll after `last_poll`, which is None until this phase has had one."""
    if state.ending or state.phase not in POLLING_STATES:
        return NEVER
    if last_poll is None and state.phase is State.WAITING_FOR_SLICES:
        return state.since
    after = state.since if last_poll is None else last_poll
    interval = policy.slices.poll_interval
    count = math.floor((after - state.since) / interval)
    while (regular := state.since + interval * count) <= after:  # more than once only by rounding
        count += 1
    return min(regular, next_change(state, after))  # a wait ends when it is over, not at the next regular poll


def next_change(state: MachineState, after: float) -> float:
    """When a backoff, a notice, an exclusion or `stable_for` next ends, so that a poll could lead elsewhere."""
    soonest = state.backoff_until if state.backoff_until > after else NEVER
    for _, time in state.availability.stabilizing + state.availability.notices:
        if after < time < soonest:
            soonest = time
    for excluded in state.numerics.quarantined + state.speed.evicted:
        if excluded.until is not None and after < excluded.until < soonest:
            soonest = excluded.until
    return soonest


def poll(state: MachineState) -> Poll:
    """The request for a poll in this state. Its answer is ignored if the attempt or the phase changes first."""
    return Poll(state.budget.attempt, state.phase, busy=state.slices_in_use)


@dataclass(frozen=True)
class Progress:
    """A point in the run: steps completed, and the stepping time that they took."""

    step: int = 0
    seconds: float = 0.0


def next_save(every: Interval, last: Progress) -> tuple[float, float]:
    """The step and the stepping time at which a save is due, whichever is reached first."""
    # Counted saves fall on multiples, so that a recovery does not shift the checkpoints' numbers.
    step = NEVER if every.steps == NEVER else (last.step // every.steps + 1) * every.steps
    return step, last.seconds + every.seconds


def snapshot_generations(policy: Policy, state_bytes: int) -> int:
    """How many snapshots may be in memory.

    They are the newest and the next; of a small state, one that is being written; and under `numerics.watch`, the
    last good one.
    """
    return 2 + (state_bytes <= SMALL_STATE_BYTES) + bool(policy.numerics.watch)
