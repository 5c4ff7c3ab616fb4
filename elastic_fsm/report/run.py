"""Reads a run's journal into its breakdown, its incidents, its verdicts and its trace."""

import time
from pathlib import Path

from elastic_fsm.machine import events
from elastic_fsm.machine.observation import CTRL_C
from elastic_fsm.policy.vocabulary import Outcome
from elastic_fsm.report.breakdown import RunBreakdown
from elastic_fsm.report.curves import CurveLog
from elastic_fsm.report.detection import detection_time
from elastic_fsm.report.incidents import IncidentLog
from elastic_fsm.report.trace import TraceBuilder
from elastic_fsm.report.verdicts import VerdictLog
from elastic_fsm.runtime import journal
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.lock import is_locked
from elastic_fsm.sim.results import GoodputResult, Incident


def journal_at(path: Path) -> Path:
    """The journal's path, given either that or its run directory."""
    return path / journal.FILE_NAME if path.is_dir() else path


def is_journal(path: Path) -> bool:
    """Whether a `--trace` argument is a run directory or a journal, and not a trace file."""
    if not path.is_file():
        return path.is_dir()
    with path.open("rb") as file:
        start = file.readline(4096)
    return b'"budget"' in start and b'"first_start"' in start


class RecordedRun:
    """A run as its journal records it. Call `catch_up` first, and again whenever a live run's figures are wanted."""

    def __init__(self, path: Path, curves: CurveLog | None = None) -> None:
        """`curves` is given the watched values. They take much memory, so they are kept only if it is there."""
        self.path = journal_at(path)
        self._reader = journal.JournalReader(self.path)
        may_be_journal = self.path.is_file() and (self.path.name == journal.FILE_NAME or is_journal(self.path))
        first = next(iter(journal.JournalReader(self.path)), None) if may_be_journal else None
        if first is None:
            problem = "holds no line of a journal" if self.path.exists() else "does not exist"
            raise ElasticRuntimeError(f"{self.path} {problem}; name the run_dir of a run that has started")
        self.breakdown = RunBreakdown(first)
        self.trace_builder = TraceBuilder(first)
        self.verdict_log = VerdictLog(first)
        self.incidents: list[Incident] = []  # as of the last `catch_up`
        self.detection_times: list[float] = []  # of the failures that a timeout found
        self.failed_writes = 0  # of checkpoints; not incidents, since training goes on
        self.last_write_error = ""
        self._curves = curves
        self._incident_log = IncidentLog(first)
        self._first_signal = ""  # of the newest launch; the machine also goes by the first

    @property
    def was_interrupted(self) -> bool:
        """Whether Ctrl-C ended the newest launch. The journal records that as `preempted`, like any other signal."""
        return self.breakdown.last.outcome is Outcome.PREEMPTED and self._first_signal == CTRL_C

    def catch_up(self) -> GoodputResult:
        """Reads the lines that the journal has gained, and gives the breakdown so far."""
        is_live = is_locked(self.path.parent)  # asked first, so that a run which ends meanwhile is not called crashed
        for entry in self._reader:
            self.breakdown.add(entry)
            self._incident_log.add(entry)
            verdict = self.verdict_log.add(entry)
            self.trace_builder.add(entry, verdict, self.breakdown.slow_hosts.current)
            if self._curves:
                self._curves.add(entry)
            if seconds := detection_time(entry):
                self.detection_times.append(seconds)
            match event := entry.input:
                case events.Started():
                    self._first_signal = ""
                case events.Signalled():
                    self._first_signal = self._first_signal or event.name
                case events.WriteFailed():
                    self.failed_writes += 1
                    self.last_write_error = str(event.message)
        self.incidents = self._incident_log.incidents(is_live)
        return self.breakdown.result(time.time() if is_live else None)
