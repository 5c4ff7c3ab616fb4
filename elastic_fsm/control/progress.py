"""Follows one accepted or refused request, and says when it has been carried out."""

from collections.abc import Sequence

from elastic_fsm.control.files import ControlAnswer
from elastic_fsm.machine import events
from elastic_fsm.machine.narration import name_slices
from elastic_fsm.machine.state import MachineState, usable_size
from elastic_fsm.policy.vocabulary import State, Trigger
from elastic_fsm.runtime import journal
from elastic_fsm.runtime.driver import Driver


class RequestProgress:
    """`on_line` is called on the driver's thread, and `answer` on another."""

    def __init__(self, request: events.Requested, driver: Driver, remarks: Sequence[str]) -> None:
        self.request = request
        self._driver = driver
        self._remarks = remarks
        self._is_accepted = False
        self._failure: str | None = None
        self._attempt = 0  # as of the acceptance, as are the next two
        self._was_stepping = False
        self._step_to_save = 0
        self._has_stepped_since = False  # in a later attempt
        self._is_reloaded = False

    def on_line(self, line: journal.Line, newest_save: int) -> None:
        event, state = line["input"], self._driver.state
        if event["type"] == "requested" and event["name"] == self.request.name:
            self._on_decision(line, newest_save)
        elif self._is_accepted:
            is_later = state.budget.attempt > self._attempt
            self._has_stepped_since |= is_later and event["type"] in ("stepped", "committed", "finished")
            self._is_reloaded |= event["type"] == "reloaded"
            if self.request.kind is Trigger.CTL_CHECKPOINT and state.budget.stored_step < self._step_to_save:
                if event["type"] == "writefailed":
                    self._failure = f"{event['message']}; the run will try again"
                elif self._was_stepping and not state.live and newest_save < self._step_to_save:
                    self._failure = f"the attempt ended before it could save ({line.get('message')})"

    def answer(self, has_freed_devices: bool, has_ended: bool) -> ControlAnswer | None:
        """None while it is still being carried out."""
        if self._failure:
            return ControlAnswer(False, self._failure)
        state = self._driver.state
        if self._is_accepted and (result := self._result(state, has_freed_devices, has_ended)):
            return ControlAnswer(True, "\n".join([*self._remarks, result]))
        if not has_ended:
            return None
        if self._is_accepted and self.request.kind is Trigger.CTL_STOP:
            return ControlAnswer(False, f"the run has stopped, but only step {state.budget.stored_step} is on disk")
        return ControlAnswer(False, f"the run ended first, {self._driver.verdict or 'on an error of its own'}")

    def _on_decision(self, line: journal.Line, newest_save: int) -> None:
        state = self._driver.state
        if "row" not in line:
            why = "the run is ending" if state.signal or state.finished else f"no row answers it in {state.phase}"
            self._failure = f"the policy {self._driver.policy.position.label} refuses `{self.request.kind}`: {why}"
            return
        self._attempt = state.budget.attempt
        self._was_stepping = line.get("from", state.phase) == State.RUNNING and not state.is_trial
        self._step_to_save = line["step"] if self._was_stepping else newest_save
        if self._was_stepping and self.request.kind is Trigger.CTL_CHECKPOINT:
            self._step_to_save = max(1, self._step_to_save)  # it waits for the first step
        self._is_accepted = True

    def _result(self, state: MachineState, has_freed_devices: bool, has_ended: bool) -> str | None:
        stored = state.budget.stored_step
        on_disk = f"step {stored} is on disk" if stored else "no step is on disk"
        is_idle = state.phase is State.WAITING_FOR_SLICES and has_freed_devices and not state.ending
        is_running = state.phase is State.RUNNING and not state.ending
        match self.request.kind:
            case Trigger.CTL_CHECKPOINT if stored >= self._step_to_save:
                return on_disk
            case Trigger.CTL_PAUSE if not state.control.paused and not state.signal:
                return "a later request has resumed the run"
            case Trigger.CTL_PAUSE if is_idle:
                return f"paused; {on_disk}"
            case Trigger.CTL_DRAIN if is_idle or (is_running and self.request.slice not in state.active):
                return f"slice {self.request.slice} is drained; {self._describe_run(state)}"
            case Trigger.CTL_DRAIN | Trigger.CTL_UNDRAIN if self.request.slice not in state.control.drained:
                return f"slice {self.request.slice} may be used again"
            case Trigger.CTL_RESUME if is_running or (is_idle and self._cannot_start(state)):
                return self._describe_run(state)
            case Trigger.CTL_RESTART if self._has_stepped_since:
                return f"attempt {state.budget.attempt} is stepping, in new workers"
            case Trigger.CTL_RESTART if is_idle and self._cannot_start(state):
                return f"the next workers will run the edited script; {self._describe_run(state)}"
            case Trigger.CTL_RELOAD if self._is_reloaded and (is_running or (is_idle and self._cannot_start(state))):
                return f"the run now follows {self._driver.policy.position.label}"
            case Trigger.CTL_STOP if has_ended and stored >= self._step_to_save:
                return f"stopped; {on_disk}"
        return None

    def _cannot_start(self, state: MachineState) -> bool:
        policy = self._driver.policy
        usable = usable_size(policy, state, len(state.availability.healthy))
        return state.control.paused or usable < policy.bounds(state.total_slices)[0]

    def _describe_run(self, state: MachineState) -> str:
        if state.live:
            return f"the run is on {name_slices(state.active)}"
        if state.control.paused:
            return "the run is paused"
        return "the run is waiting for slices" if self._cannot_start(state) else "the run is starting again"
