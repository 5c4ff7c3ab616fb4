"""Which exit codes make a scheduler restart a job, and how many times.

The job file and `elastic_fsm.task`, which runs inside the job, both use these rules, so that they always agree.
"""

import signal

from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER

DEFAULT_MAX_RESTARTS = 1000
"""The limit given to a scheduler when `retries.total` is `never`."""

_INT32_MAX = 2**31 - 1  # Kubernetes stores the limit in 32 bits

# A process killed by signal N is reported as 128 + N. SIGINT is left out, because Ctrl-C is deliberate.
# Kubernetes reports 255 for a container whose node rebooted.
_KILLED_EXIT_CODES = {128 + number for number in range(1, 16) if number != signal.SIGINT} | {255}


def loss_codes(policy: Policy) -> list[int]:
    """Returns the exit codes that mean a lost process or node. Each restarts the job and costs a retry.

    `exit_codes.preempted` restarts the job without costing a retry. Any other code ends the job.
    """
    return sorted({policy.exit_codes.restart, *_KILLED_EXIT_CODES} - {policy.exit_codes.preempted})


def most_in_a_row(policy: Policy) -> int:
    """Returns how many times in a row the job may restart after a loss without making progress."""
    return int(min(policy.retries.max, max_total_restarts(policy)))


def max_total_restarts(policy: Policy) -> int:
    """Returns how many times the job may restart after a loss in its whole life.

    This follows `retries.total` and not `retries.max`. A scheduler does not reset its count when the job makes
    progress, so `retries.max` would end a long job that the policy allows to continue.
    """
    if policy.retries.max == 0:
        return 0
    if policy.retries.total == NEVER:
        return DEFAULT_MAX_RESTARTS
    return int(min(policy.retries.total, _INT32_MAX))
