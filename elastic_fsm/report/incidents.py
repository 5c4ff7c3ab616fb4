"""What took a real run out of its attempts, and how long each recovery took."""

from dataclasses import replace

from elastic_fsm.machine import events
from elastic_fsm.policy.vocabulary import LOSSES, Trigger
from elastic_fsm.runtime.journal import Entry
from elastic_fsm.sim.results import Incident

_ROUTINE = (Trigger.RESUMED, Trigger.FINISHED, Trigger.DRAINED)
_UNPLANNED = (*LOSSES, Trigger.TIMEOUT, Trigger.CRASHED, Trigger.FATAL, Trigger.OUT_OF_MEMORY)


class Incidents:
    def __init__(self, origin: float) -> None:
        self.all: list[Incident] = []
        self._origin = origin
        self._open = 0  # the first that no step has followed
        self._resumed = 0, 0.0  # how many came before the newest resume, and its time
        self._live, self._retries, self._heard = False, 0, 0.0
        self._leaving = False

    def add(self, entry: Entry) -> None:
        event, line, now = entry.input, entry.line, entry.input.time - self._origin
        spent = max(0, entry.budget.total_retries - self._retries)
        if "message" in line and line.get("event") not in _ROUTINE and (self._live or spent or entry.outcome):
            cause = str(line["message"]).rpartition("; ")[0]
            name = line.get("row", "polled") if line.get("event") == Trigger.POLLED else line.get("event")
            began = self._heard if isinstance(event, events.Started) else now  # a crash leaves no line of its own
            # A scheduler's signal may reach a process by several ways.
            if spent or not (name == Trigger.TERMINATE and self._leaving):
                self.all.append(Incident(began, entry.step, str(name), cause, None, 0, spent))
        elif isinstance(event, events.Resumed) and self._resumed[0] < len(self.all):
            self._charge_lost_steps(range(self._resumed[0], len(self.all)), event.step)
        self._leaving = isinstance(event, events.Signalled) or (self._leaving and not isinstance(event, events.Started))
        if isinstance(event, events.Resumed):
            self._resumed = len(self.all), now
        elif isinstance(event, events.Stepped):
            self._recover(now)
        elif isinstance(event, events.Committed):  # a journal that does not time first steps has only the resume
            self._recover(self._resumed[1])
        self._live, self._retries, self._heard = bool(entry.slices), entry.budget.total_retries, now

    def _charge_lost_steps(self, since_the_resume: range, restored: int) -> None:
        """To the first loss: growth, a notice or a signal that came before it would have saved them."""
        losses = (index for index in since_the_resume if self.all[index].event in _UNPLANNED)
        culprit = next(losses, since_the_resume[0])
        reached = max(self.all[index].step for index in since_the_resume)
        self.all[culprit] = replace(self.all[culprit], lost_steps=max(0, reached - restored))

    def _recover(self, time: float) -> None:
        for index in range(self._open, self._resumed[0]):
            self.all[index] = replace(self.all[index], recovery=time - self.all[index].time)
        self._open = self._resumed[0]
