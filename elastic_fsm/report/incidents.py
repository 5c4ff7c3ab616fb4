"""Lists what interrupted a real run, how long each recovery took, and how many steps it lost."""

from dataclasses import replace

from elastic_fsm.machine import events
from elastic_fsm.policy.vocabulary import LOSSES, VERDICTS, State, Trigger
from elastic_fsm.report.verdicts import is_in_trial, newest_usable_step
from elastic_fsm.runtime.journal import Entry
from elastic_fsm.sim.results import Incident

_ROUTINE = (Trigger.RESUMED, Trigger.FINISHED, Trigger.DRAINED)
_UNPLANNED = (
    *LOSSES,
    *VERDICTS,
    Trigger.TIMEOUT,
    Trigger.CRASHED,
    Trigger.FATAL,
    Trigger.OUT_OF_MEMORY,
    Trigger.DATA_ENDED,
    Trigger.STALE_PROGRAM,
)


class IncidentLog:
    """Reads a journal's lines in order, and keeps an `Incident` for each decision that interrupted the run."""

    def __init__(self, first: Entry) -> None:
        self._origin = first.input.time
        self._previous: Entry | None = None
        self._incidents: list[Incident] = []
        self._recovered = 0  # how many incidents a finished step has followed
        self._resumed = 0  # how many incidents a resume has followed
        self._resumed_at = 0.0
        self._furthest_step = 0  # since the newest resume
        self._newest_save = 0
        self._signalled = False  # in this call

    def add(self, entry: Entry) -> None:
        event = entry.input
        now = event.time - self._origin
        if incident := self._incident_of(entry):
            self._incidents.append(incident)
        match event:
            case events.Started():
                self._signalled = False
                self._newest_save = entry.budget.stored_step
            case events.Signalled():
                self._signalled = True
            case events.Resumed():
                self._charge_lost_steps(self._incidents, kept_step=event.step)
                self._resumed = len(self._incidents)
                self._resumed_at = now
                self._furthest_step = event.step
                self._newest_save = event.step
            case events.Stepped() if not is_in_trial(entry):
                self._mark_recovered(now)
            case events.Committed():
                self._newest_save = event.step
                self._mark_recovered(self._resumed_at)  # a journal with no `stepped` lines has only the resume to go by
        self._furthest_step = max(self._furthest_step, entry.step)
        self._previous = entry

    def incidents(self, is_live: bool) -> list[Incident]:
        """All incidents so far. For those that no resume has followed, the lost steps are those that no save holds."""
        incidents = list(self._incidents)
        last = self._previous
        if last is None:
            return incidents
        if not is_live or isinstance(last.input, events.Closed):
            self._charge_lost_steps(incidents, kept_step=newest_usable_step(last, last.budget.stored_step))
        elif not _may_still_save(last):
            self._charge_lost_steps(incidents, kept_step=newest_usable_step(last, self._newest_save))
        return incidents

    def _incident_of(self, entry: Entry) -> Incident | None:
        line = entry.line
        previous = self._previous
        trigger = line.get("event")
        retries = max(0, entry.budget.total_retries - (previous.budget.total_retries if previous else 0))
        if "message" not in line or trigger in _ROUTINE:
            return None
        if not retries:
            was_in_attempt = previous and previous.slices
            changes_course = "to" in line or isinstance(entry.input, events.Signalled)
            is_repeat = trigger == Trigger.TERMINATE and self._signalled  # a scheduler's signal may come by two routes
            if is_repeat or not changes_course or not (was_in_attempt or entry.outcome):
                return None
        # A crash leaves no line of its own, so it is dated from the last line before it.
        dated = previous if previous and isinstance(entry.input, events.Started) else entry
        return Incident(
            time=dated.input.time - self._origin,
            step=max(entry.step, dated.step),
            event=str(line.get("row", trigger) if trigger == Trigger.POLLED else trigger),
            cause=str(line["message"]).rpartition("; ")[0],
            recovery=None,
            lost_steps=0,
            retries=retries,
        )

    def _charge_lost_steps(self, incidents: list[Incident], kept_step: int) -> None:
        """Puts the steps beyond `kept_step` on one of the incidents since the newest resume.

        That is the first unplanned one, since a growth, a notice or a signal before it would have saved the steps.
        """
        if pending := range(self._resumed, len(incidents)):
            index = next((index for index in pending if incidents[index].event in _UNPLANNED), pending[0])
            incidents[index] = replace(incidents[index], lost_steps=max(0, self._furthest_step - kept_step))

    def _mark_recovered(self, time: float) -> None:
        for index in range(self._recovered, self._resumed):
            incident = self._incidents[index]
            self._incidents[index] = replace(incident, recovery=time - incident.time)
        self._recovered = self._resumed


def _may_still_save(entry: Entry) -> bool:
    return bool(entry.outcome or (entry.slices and entry.state is not State.RESUMING))
