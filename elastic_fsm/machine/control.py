"""What an operator's requests change. The table says whether one is accepted, and how the attempt is left for it."""

from collections.abc import Collection

from elastic_fsm.machine.frozen_dataclass import replace, value
from elastic_fsm.policy.vocabulary import Trigger

STOP = "ctl stop"
"""Stands in for the name of a signal, in a run that was told to stop."""


@value
class ControlState:
    """It outlives a process: the journal carries it to the next."""

    paused: bool = False
    drained: tuple[int, ...] = ()

    @property
    def suspends_waiting(self) -> bool:
        """The operator knows why the job is short of slices, so `timeouts.wait` must not end it."""
        return self.paused or bool(self.drained)


def interrupts(request: Trigger, index: int | None, active: Collection[int], needs_new_attempt: bool) -> bool:
    """Whether the request cannot take effect while the attempt on these slices goes on."""
    if request is Trigger.CTL_DRAIN:
        return index in active
    return request in (Trigger.CTL_PAUSE, Trigger.CTL_RESTART) or needs_new_attempt


def after_request(state: ControlState, request: Trigger, index: int | None) -> ControlState:
    match request:
        case Trigger.CTL_PAUSE:
            return replace(state, paused=True)
        case Trigger.CTL_RESUME | Trigger.CTL_STOP:  # whoever launches a stopped run wants it to run
            return replace(state, paused=False)
        case Trigger.CTL_DRAIN if index is not None:
            return replace(state, drained=tuple(sorted({*state.drained, index})))
        case Trigger.CTL_UNDRAIN:
            return replace(state, drained=tuple(each for each in state.drained if each != index))
    return state
