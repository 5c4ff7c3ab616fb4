"""Turns an exception into an event for the state machine."""

import traceback

from elastic_fsm.machine.classification import classify
from elastic_fsm.machine.events import Faulted
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.runtime.errors import StorageError

MAX_SUMMARY = 300


def describe_fault(policy: Policy, error: BaseException, attempt: int | None) -> Faulted:
    """Classifies the error by the policy's rules. `attempt` is None for an error that belongs to no attempt."""
    if isinstance(error, StorageError):
        return Faulted(attempt, error.failure.kind, one_line(str(error)), error.failure.rule)
    found = classify(error, policy.errors)
    return Faulted(attempt, Trigger(found.kind), summarize(error), found.rule)


def summarize(error: BaseException) -> str:
    """Returns the error's type and message, as `one_line` does."""
    return one_line("".join(traceback.format_exception_only(error)))


def one_line(text: str) -> str:
    """Returns the text on one short line, with no terminal control characters."""
    text = " ".join(text[: 4 * MAX_SUMMARY].split())
    text = "".join(character if character.isprintable() else "?" for character in text)
    return text if len(text) <= MAX_SUMMARY else f"{text[:MAX_SUMMARY]}..."
