"""What one submission's tasks tell each other and their successors, as empty files in `RUN_DIR/starts/JOB`.

    failed                  no restart may follow
    RESTART/journal-BYTES   how long the journal was at that start
    RESTART/exit-RANK-CODE  how each task ended

Folders are listed and files are opened, because NFS may answer a mere `stat` from its cache.
"""

import contextlib
import os
from pathlib import Path

from elastic_fsm.export.restarts import most_in_a_row
from elastic_fsm.runtime import journal
from elastic_fsm.task.arguments import Task

MAX_IDLE_STARTS = 100
"""Even preemptions end the job if this many in a row come before the run begins, as under too short a time limit."""


class Ledger:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._folder = task.run_dir / "starts" / task.job
        self._start = self._folder / str(task.restarts)

    def record_start(self) -> None:
        self._start.mkdir(parents=True, exist_ok=True)
        (self._start / self._journal_mark()).touch()

    def record_exit(self, code: int) -> None:
        with contextlib.suppress(OSError):  # the exit code still tells
            (self._start / f"exit-{self._task.rank}-{code}").touch()

    def record_failure(self) -> None:
        with contextlib.suppress(OSError):
            (self._folder / "failed").touch()

    def has_failed(self) -> bool:
        return "failed" in _names(self._folder)

    def all_have_exited(self) -> bool:
        return len(_codes(_names(self._start))) >= self._task.workers

    def is_spent(self, starts: int) -> bool:
        """Whether too many of the first `starts` ended, in a row, with nothing in the journal to charge them to."""
        task, mark, idle, losses = self._task, self._journal_mark(), 0, 0
        for start in reversed(range(starts)):
            names = _names(self._folder / str(start))
            if not names:  # no task began; the scheduler counts these
                continue
            if mark not in names:
                break
            idle += 1
            losses += set(_codes(names)) != {task.policy.exit_codes.preempted}
        return losses > most_in_a_row(task.policy) or idle >= MAX_IDLE_STARTS

    def _journal_mark(self) -> str:
        try:
            with (self._task.run_dir / journal.FILE_NAME).open("rb") as file:
                return f"journal-{file.seek(0, os.SEEK_END)}"
        except OSError:
            return "journal-0"


def _names(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir()]
    except OSError:
        return []


def _codes(names: list[str]) -> list[int]:
    return [int(name.rpartition("-")[2]) for name in names if name.startswith("exit-")]
