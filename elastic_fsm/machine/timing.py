"""How long to wait for processes: to show that they are alive, to stop, and to exit once they are killed.

Each wait is a share of the time that the machine has left for the action, so the answer always arrives in time.
"""

from elastic_fsm.machine.actions import Close
from elastic_fsm.machine.frozen_dataclass import value
from elastic_fsm.machine.state import Decision
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import Outcome, State, Trigger

EVIDENCE_SECONDS = 0.1
"""How long a worker's error waits for the report of a death that would explain it."""

EXIT_CODE_SECONDS = 2.0
"""How long the diagnosis waits for the exit code of a worker whose connection has closed."""

GRACE_SECONDS = 2.0
"""How long a worker has for its listeners and its script's `finally` blocks, or to dump its stacks."""

STEP_GRACE_SECONDS = 1.0
"""How long a step in this process may take to end by itself before an exception is raised in it."""

INTERRUPTIBLE_WAIT_SECONDS = 0.05
"""The training thread waits in pieces this long: off the main thread only a wait that ends can be interrupted."""
PAUSE_SECONDS = 1.0
"""A supervisor that wakes this much too late was paused. It reads its messages for as long before any timeout fires."""

_HEARTBEATS_A_SECOND = 400  # of all workers together
_LONG_SILENCE = 5.0
_CHECKS_PER_LIMIT = 10
_LEASES_FOR_A_SILENT_SUPERVISOR = 60
_LEASES_FOR_A_SNAPSHOT_HOLDER = 4
SAVES_WAITED_FOR = 4
"""A wait for a free buffer may outlast a commit and two writes, each of which has `timeouts.save` to itself."""


def heartbeat_interval(policy: Policy, workers: int) -> float:
    """Longer in a large job, whose supervisor would otherwise do little but read heartbeats."""
    return min(max(0.25, workers / _HEARTBEATS_A_SECOND), policy.timeouts.step / 10)


def silence_limit(policy: Policy, workers: int, passed_limit: float) -> float:
    """Once a time limit has passed, a worker that was not heard from for this long counts as frozen."""
    return max(4 * heartbeat_interval(policy, workers), min(_LONG_SILENCE, passed_limit / 2))


def hang_check_interval(limit: float) -> float:
    return min(limit / _CHECKS_PER_LIMIT, 1.0)


def fencing_delay(policy: Policy) -> float:
    """How long an agent lets its processes run without word from the supervisor, who gives it up after a lease."""
    return 0.8 * policy.slices.lease


def supervisor_silence_limit(policy: Policy) -> float:
    """How long an agent keeps its workers and snapshots for a supervisor that is paused or cut off."""
    return _LEASES_FOR_A_SILENT_SUPERVISOR * policy.slices.lease


def new_supervisor_wait(policy: Policy) -> float:
    """How long an agent keeps its snapshots for a new supervisor, once the last one has gone."""
    return min(supervisor_silence_limit(policy), max(policy.timeouts.wait, policy.slices.lease))


def snapshot_holder_wait(policy: Policy) -> float:
    """How much longer a new supervisor waits for hosts without which it must go back to the disk.

    They may have its old address in a DNS cache, which Kubernetes keeps for 30 s.
    """
    return min(_LEASES_FOR_A_SNAPSHOT_HOLDER * policy.slices.lease, policy.timeouts.wait / 4)


def rescue_answer_delay(policy: Policy) -> float:
    """How long an agent waits to lose its supervisor too, when another says that it has gone."""
    return policy.slices.lease / 4


def rescue_timeout(policy: Policy) -> float:
    """How long an agent waits for a rescuer, who must reach the other hosts and then write."""
    return policy.timeouts.save + policy.slices.lease


def leaving_timeout(policy: Policy) -> float:
    """How long an agent that was told to exit waits for its slice to save."""
    return max(policy.preemption.grace, policy.timeouts.drain + GRACE_SECONDS)


def kill_timeout(policy: Policy, time_left: float) -> float:
    """How long a killed process may take to exit before the job goes on without it."""
    return min(policy.timeouts.kill, time_left / 2)


def fork_server_kill_timeout(policy: Policy) -> float:
    """Only the fork server can report an exit. A frozen one is replaced before its workers would be given up on."""
    return kill_timeout(policy, policy.timeouts.drain) / 2


def fallback_write_delay(time_left: float) -> float:
    """How long a drain may wait for its step to end. After that, an older snapshot on disk beats none."""
    return time_left / 2


def interrupt_delay(has_hung: bool, time_left: float) -> float:
    """How long a step in this process may go on, once its attempt must stop, before it is interrupted."""
    return 0.0 if has_hung else min(STEP_GRACE_SECONDS, time_left / 2)


def salvage_interrupt_delay(step_seconds: float, timeout: float) -> float:
    """As `interrupt_delay`, for an ending that wants a snapshot of that step."""
    return min(max(STEP_GRACE_SECONDS, 3 * step_seconds), timeout / 2)


def peer_answer_timeout(policy: Policy) -> float:
    """With no supervisor: how long an ending waits for a peer to answer, before it writes without that peer."""
    return min(policy.slices.lease, policy.timeouts.drain / 4)


def salvage_timeout(close: Close, time_left: float) -> float:
    """How long an ending waits for one more snapshot. The other half of the time is for writing it."""
    return min(close.timeout, time_left / 2)


@value
class Teardown:
    """How an attempt's workers are ended. Each field is the timeout of one stage; None skips the stage."""

    grace: float | None  # tell them that the attempt is over, and let their listeners and scripts finish
    stack_dump: float | None
    kill: float | None


def plan_teardown(
    policy: Policy, decision: Decision, outcome: Outcome | None, are_idle: bool, time_left: float
) -> Teardown:
    """`decision` ended the attempt. `outcome` is what the scripts are told, if the run ends with it."""
    if outcome is Outcome.COMPLETED:  # the scripts go on after their call
        return Teardown(grace=0.0, stack_dump=None, kill=None)
    short = min(GRACE_SECONDS, time_left / 4)
    return Teardown(
        grace=short if outcome or are_idle else None,
        stack_dump=short if is_stall(decision) else None,
        kill=kill_timeout(policy, time_left),
    )


def is_stall(decision: Decision) -> bool:
    """Whether the decision was taken because the workers made no progress."""
    return decision.trigger in (Trigger.HANG, Trigger.TIMEOUT) and decision.source is not State.WAITING_FOR_SLICES


def epilogue_timeout(policy: Policy, job_end: float, now: float) -> float:
    """How long the scripts may go on after the run is complete."""
    return max(job_end - now, policy.timeouts.drain)
