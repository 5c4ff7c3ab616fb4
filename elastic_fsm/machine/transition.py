"""What listeners are told of a change of state."""

from dataclasses import dataclass

from elastic_fsm.policy.vocabulary import Outcome, State, Trigger


@dataclass(frozen=True)
class Transition:
    """One move of the state machine, from the state `source` to the state `to`.

    `time` is Unix time, `event` is what caused the move, and `message` explains it in words. `outcome` is set only if
    the move ends the run. Each enum is also equal to the string that a policy uses for it.
    """

    time: float
    event: Trigger
    source: State
    to: State
    step: int
    outcome: Outcome | None
    message: str
