"""Shows a process's output under a prefix, and keeps it in the run folder."""

import contextlib
import sys
import threading
from pathlib import Path
from typing import Protocol


class Sink(Protocol):
    def write(self, data: bytes, stream: str | None) -> None:
        """`stream` is `stdout` or `stderr`, or `None` for what is kept and not shown."""


class Output:
    _turn = threading.Lock()

    def __init__(self, prefix: str, log: Path) -> None:
        self._prefix = prefix
        self._log = log

    def write(self, data: bytes, stream: str | None) -> None:
        """Neither a full disk nor a closed terminal is a reason to stop training."""
        lines = data.splitlines()
        with contextlib.suppress(OSError), self._log.open("ab") as log:
            log.write(b"".join(line + b"\n" for line in lines))
        if stream and (target := getattr(sys, stream)):  # the progress bar replaces these
            with self._turn, contextlib.suppress(OSError, ValueError):
                target.write("".join(f"{self._prefix}{line.decode(errors='replace')}\n" for line in lines))
                target.flush()
