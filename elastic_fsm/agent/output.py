"""Reads what a process prints, in whole lines."""

import asyncio
import os
from collections.abc import Callable

from elastic_fsm.agent.processes import new_pipe
from elastic_fsm.rpc.shared_file import SharedFile

MAX_LINE_BYTES = 2**16
_LAST_READS = 64  # enough for a pipe of the largest size; a process that left its group may write for ever


class OutputPipe:
    """Forwards whole lines as they come. A longer line than `MAX_LINE_BYTES` goes in pieces."""

    def __init__(self, forward: Callable[[bytes], None]) -> None:
        reader, writer = new_pipe()
        os.set_blocking(reader.fd, False)
        self._reader: SharedFile | None = reader
        self._writer = [writer]
        self._forward = forward
        self._unfinished = bytearray()
        asyncio.get_running_loop().add_reader(reader.fd, self._read)

    def take_writer(self) -> SharedFile:
        """The end for the process to write to. It can be taken once."""
        return self._writer.pop()

    def close(self) -> None:
        """Forwards what is still in the pipe, even without a line's end."""
        for _ in range(_LAST_READS):
            if not self._read():
                break
        self._finish()

    def _read(self) -> bool:
        """Says whether there was anything to read."""
        if self._reader is None:
            return False
        try:
            data = os.read(self._reader.fd, MAX_LINE_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self._finish()
            return False
        text = self._unfinished
        text += data
        # A final "\r" waits, since "\n" may follow it.
        end = len(text) if len(text) >= MAX_LINE_BYTES else 1 + max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1))
        if end:
            self._forward(bytes(text[:end]))
            del text[:end]
        return True

    def _finish(self) -> None:
        if self._reader:
            asyncio.get_running_loop().remove_reader(self._reader.fd)
            self._reader = None
            if self._unfinished:
                self._forward(bytes(self._unfinished))
