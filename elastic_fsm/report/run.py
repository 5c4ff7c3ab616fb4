"""All that a journal tells of its run, kept up to date as the journal grows."""

import time
from pathlib import Path

from elastic_fsm.report.account import Account
from elastic_fsm.report.incidents import Incidents
from elastic_fsm.report.outages import Outages
from elastic_fsm.runtime import journal
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.lock import is_locked
from elastic_fsm.sim.results import Result

_MARK = b'"budget"'


def journal_at(path: Path) -> Path:
    """A run folder stands for its journal."""
    return path / journal.FILE_NAME if path.is_dir() else path


def is_journal(path: Path) -> bool:
    if not path.is_file():
        return path.is_dir()
    with path.open("rb") as file:
        start = file.readline(4096)
    return _MARK in start and b'"first_start"' in start


class RecordedRun:
    def __init__(self, path: Path) -> None:
        self.path = journal_at(path)
        self._reader = journal.JournalReader(self.path)
        likely = self.path.is_file() and (self.path.name == journal.FILE_NAME or is_journal(self.path))
        first = next(iter(journal.JournalReader(self.path)), None) if likely else None
        if first is None:
            fault = "holds no line of a journal" if self.path.exists() else "does not exist"
            raise ElasticRuntimeError(f"{self.path} {fault}; name the run_dir of a run that has started")
        self.account, self.incidents, self.outages = Account(first), Incidents(first.input.time), Outages(first)

    def catch_up(self) -> Result:
        live = is_locked(self.path.parent)  # asked first: a run that ends meanwhile has not crashed
        for entry in self._reader:
            self.account.add(entry)
            self.incidents.add(entry)
            self.outages.add(entry)
        return self.account.result(time.time() if live else None)
