"""Shows the job's output on the terminal, and keeps it in `RUN_DIR/logs`. Neither can hold up the supervisor."""

import contextlib
import functools
import logging
import sys
from pathlib import Path

from elastic_fsm.runtime.background import BackgroundWriter
from elastic_fsm.runtime.logs import FORMATTER


class JobLogs:
    """The terminal and the files each have a thread, so one that stalls does not stop the other."""

    def __init__(self, run_dir: Path, terminal: BackgroundWriter) -> None:
        self._folder = run_dir / "logs"
        self._folder.mkdir(exist_ok=True)
        self._terminal = terminal
        self._files = BackgroundWriter("the log files")

    def write(self, name: str, data: bytes, stream: str | None) -> None:
        """Takes whole lines of the process `name`, such as "rank 1". With no `stream` they are only kept."""
        if lines := data.splitlines():
            self._files.submit(functools.partial(self._append, name, lines), len(data))
            if stream:
                self._terminal.submit(functools.partial(_show, name, lines, stream), len(data))

    def keep_record(self, record: logging.LogRecord) -> None:
        """Adds one of the supervisor's own log records to its log file."""
        self.write("supervisor", FORMATTER.format(record).encode(errors="replace"), None)

    def close(self) -> None:
        self._files.close()

    def _append(self, name: str, lines: list[bytes]) -> None:
        path = self._folder / f"{name.replace(' ', '-')}.log"
        with contextlib.suppress(OSError), path.open("ab") as log:  # a full disk is no reason to stop training
            log.write(b"".join(line + b"\n" for line in lines))


def _show(name: str, lines: list[bytes], stream: str) -> None:
    if target := getattr(sys, stream):  # looked up each time, because the progress bar replaces it
        with contextlib.suppress(OSError, ValueError):  # a closed terminal is no reason to stop training
            target.write("".join(f"[{name}] {line.decode(errors='replace')}\n" for line in lines))
            target.flush()
