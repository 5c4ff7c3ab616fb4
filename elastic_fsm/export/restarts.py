"""Which endings a scheduler restarts, and how often. The job file and the task in it both go by this."""

import signal

from elastic_fsm.policy.model import Policy

BACKSTOP = 1000
"""Restarts after a loss, where the policy has no lifetime limit."""

# Death by a signal, but for Ctrl-C, which is meant; and what Kubernetes reports after a node's reboot.
_DEATHS = {128 + number for number in range(1, 16) if number != signal.SIGINT} | {255}


def loss_codes(policy: Policy) -> list[int]:
    """These restart at the cost of a retry, `exit_codes.preempted` restarts free, and no other code does."""
    return sorted({policy.exit_codes.restart, *_DEATHS} - {policy.exit_codes.preempted})


def most_in_a_row(policy: Policy) -> int:
    return int(min(policy.retries.max, most_in_all(policy)))


def most_in_all(policy: Policy) -> int:
    """A scheduler's count is never refilled, so `retries.max` would end a long job that the policy lets go on."""
    total = policy.retries.total if policy.retries.max else 0
    return int(min(total, 2**31 - 1)) if total < float("inf") else BACKSTOP
