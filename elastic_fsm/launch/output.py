"""Shows a process's output under a prefix, and keeps it in the run folder."""

import contextlib
import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from pathlib import Path

from elastic_fsm.runtime.channel import SharedFile

MAX_LINE_BYTES = 2**16


class Pipes(ABC):
    """Reads a process's output, in whole lines."""

    def __init__(self) -> None:
        self._pumps: list[threading.Thread] = []

    @abstractmethod
    def write(self, data: bytes, stream: str | None) -> None: ...

    def pipe(self, stream: str) -> SharedFile:
        """The end to write to. `stream` is `stdout` or `stderr`."""
        reader, writer = os.pipe()
        pump = threading.Thread(target=self._pump, args=(reader, stream), name="elastic-fsm output", daemon=True)
        pump.start()
        self._pumps.append(pump)
        return SharedFile(writer)

    def wait(self, deadline: float) -> None:
        for pump in self._pumps:
            pump.join(max(0.0, deadline - time.monotonic()))

    def _pump(self, reader: int, stream: str) -> None:
        rest = b""
        while data := os.read(reader, MAX_LINE_BYTES):
            rest += data
            whole = len(rest) if len(rest) >= MAX_LINE_BYTES else 1 + max(rest.rfind(b"\n"), rest.rfind(b"\r", 0, -1))
            self.write(rest[:whole], stream)
            rest = rest[whole:]
        self.write(rest, stream)
        os.close(reader)


class Output(Pipes):
    _turn = threading.Lock()

    def __init__(self, prefix: str, log: Path) -> None:
        super().__init__()
        self._prefix = prefix
        self._log = log

    def write(self, data: bytes, stream: str | None) -> None:
        """Neither a full disk nor a closed terminal is a reason to stop training."""
        lines = data.splitlines()
        with contextlib.suppress(OSError), self._log.open("ab") as log:
            log.write(b"".join(line + b"\n" for line in lines))
        if stream:
            with self._turn, contextlib.suppress(OSError, ValueError):
                target = getattr(sys, stream)  # the progress bar replaces these
                target.write("".join(f"{self._prefix}{line.decode(errors='replace')}\n" for line in lines))
                target.flush()
