"""Picks a run's incidents out of its journal lines, and puts them and its ending into words for the hooks."""

import contextlib
from pathlib import Path
from typing import Any

from elastic_fsm.machine import events
from elastic_fsm.machine.narration import describe_new_nan, describe_timing, name_slices
from elastic_fsm.policy.vocabulary import LOSSES, REQUESTS, VERDICTS, Outcome, Trigger
from elastic_fsm.runtime import journal
from elastic_fsm.runtime.driver import Driver
from elastic_fsm.runtime.errors import ElasticRuntimeError, Preempted
from elastic_fsm.runtime.history import read_history

HookEvent = dict[str, Any]
"""What a hook is given: `event`, `step`, `message` and, at an ending only, `outcome`."""

_INCIDENTS = VERDICTS | {
    *LOSSES,
    Trigger.CRASHED,
    Trigger.FATAL,
    Trigger.NOTICE,
    Trigger.OUT_OF_MEMORY,
    Trigger.STILL_SLOW,
    Trigger.STRANDED,
    Trigger.TIMEOUT,
    Trigger.WRITE_FAILED,
}
_SIGNALS = (Trigger.TERMINATE, Trigger.INTERRUPT)


class HookEvents:
    def __init__(self, driver: Driver, run_dir: Path | None) -> None:
        self._driver = driver
        self._run_dir = run_dir
        self._step: int | None = None
        self._slow_slice: int | None = None
        self._told_to_leave: journal.Line | None = None
        self._last_decision: journal.Line | None = None  # the one that ended the run

    def incident(self, line: journal.Line) -> HookEvent | None:
        """Call it with every line, in order. A fault that ends the run is no incident, since the ending names it."""
        self._step = line["step"]
        if line["event"] == Trigger.CTL_STOP or (line["event"] in _SIGNALS and not self._told_to_leave):
            self._told_to_leave = line  # as in the machine, a stop wins over a signal
        if "outcome" in line and not self._last_decision:
            self._last_decision = line
            return None
        found = self._describe(line)
        straggler = self._driver.state.straggler
        self._slow_slice = straggler.slice if straggler else None
        return {"event": str(found[0]), "step": line["step"], "message": found[1]} if found else None

    def ending(self, error: BaseException | None) -> HookEvent:
        """`error` is what the run exits with. It counts only if the machine has not already ended the run badly."""
        if self._step is None:  # this launch has written no line
            step, on_disk = self._earlier_progress()
        else:
            step, on_disk = self._step, self._driver.state.budget.stored_step
        event, outcome, reason = self._why_it_ended(error)
        disk = f"the checkpoint of step {on_disk} is on disk" if on_disk else "no checkpoint of this run is on disk"
        return {"event": str(event), "step": step, "message": f"{reason}; {disk}", "outcome": str(outcome)}

    def _describe(self, line: journal.Line) -> tuple[str, str] | None:
        """The incident's name and its message."""
        name, given = line["event"], line["input"]
        if name in _INCIDENTS or name in REQUESTS:
            return name, line.get("message") or name
        # The rest have no message, unless a row was taken for them.
        if given["type"] not in ("noticed", "writefailed", "stored", "timed"):
            return None
        match event := journal.recorded_event(line):
            case events.Noticed():
                return Trigger.NOTICE, f"a preemption notice for {name_slices(event.slices)}"
            case events.WriteFailed():
                return Trigger.WRITE_FAILED, f"writing a checkpoint failed ({event.message})"
            case events.Stored() if event.new_nan:
                return "new_nan", describe_new_nan(event, str(self._run_dir))
            case events.Timed() if event.straggler and ("to" in line or event.straggler.slice != self._slow_slice):
                return Trigger.SLOW_SLICE, line.get("message") or describe_timing(event)
        return None

    def _why_it_ended(self, error: BaseException | None) -> tuple[str, Outcome, str]:
        line, request = self._last_decision, self._told_to_leave
        if line is None:
            if error is not None:
                return _describe_error(error)
            if self._step is None:
                return Trigger.TERMINATE, Outcome.PREEMPTED, "the run was told to stop before it began"
            return "error", Outcome.FAILED, "the process had to exit before the run had ended"
        outcome, message = line["outcome"], line["message"]
        if outcome is Outcome.PREEMPTED and request:
            cause = request["message"].partition("; ")[0]  # the rest was a plan, which may not have worked
            trouble = "" if line["event"] in (Trigger.DRAINED, request["event"]) else f", then {message}"
            return request["event"], outcome, cause + trouble
        if outcome is not Outcome.COMPLETED:
            return line["event"], outcome, message
        if not self._driver.state.finished:
            return line["event"], Outcome.FAILED, f"{message}, says {line['row_at']}, but steps remain"
        if error is None:
            return Trigger.FINISHED, outcome, "the run is complete"
        event, outcome, reason = _describe_error(error)
        return event, outcome, f"the last step is done, but then {reason}"

    def _earlier_progress(self) -> tuple[int, int]:
        """The last step of the earlier launches, and that of their newest checkpoint."""
        if self._run_dir:
            with contextlib.suppress(OSError, ElasticRuntimeError):
                history = read_history(self._run_dir / journal.FILE_NAME)
                return history.step, history.stored_step
        return 0, 0


def _describe_error(error: BaseException) -> tuple[str, Outcome, str]:
    if isinstance(error, KeyboardInterrupt):
        return Trigger.INTERRUPT, Outcome.PREEMPTED, "the run was interrupted"
    if isinstance(error, Preempted):
        return Trigger.TERMINATE, Outcome.PREEMPTED, "the run was told to stop"
    if isinstance(error, SystemExit):
        return "error", Outcome.FAILED, f"the script exited with code {error.code}"
    return "error", Outcome.FAILED, f"the run failed ({type(error).__name__}: {error})"
