"""Reads the output of many processes in one thread. With a thread for each, they fight for the GIL when a job ends."""

import os
import selectors
import threading
from collections.abc import Callable

from elastic_fsm.runtime.channel import SharedFile

MAX_LINE_BYTES = 2**16


class Pump:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._lifeline = self.pipe(lambda lines: None)  # keeps the thread going while no process runs
        self._thread = threading.Thread(target=self._run, name="elastic-fsm output", daemon=True)
        self._thread.start()

    def pipe(self, write: Callable[[bytes], None]) -> SharedFile:
        """The end to write to. `write` is given whole lines, and at the end what is left."""
        reader, writer = os.pipe()
        self._selector.register(reader, selectors.EVENT_READ, (write, bytearray()))
        return SharedFile(writer)

    def close(self, patience: float) -> None:
        """Waits for the end of every pipe, though a daemon that a script left behind may hold one for good."""
        del self._lifeline
        self._thread.join(patience)

    def _run(self) -> None:
        with self._selector:
            while self._selector.get_map():
                for key, _ in self._selector.select():
                    self._read(key.fd, *key.data)

    def _read(self, reader: int, write: Callable[[bytes], None], rest: bytearray) -> None:
        rest += (data := os.read(reader, MAX_LINE_BYTES))
        whole = len(rest)
        if data and whole < MAX_LINE_BYTES:
            whole = 1 + max(rest.rfind(b"\n"), rest.rfind(b"\r", 0, -1))
        if whole or not data:
            write(bytes(rest[:whole]))
            del rest[:whole]
        if not data:
            self._selector.unregister(reader)
            os.close(reader)
