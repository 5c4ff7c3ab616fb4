"""The supervisor's end of a channel. It never blocks, however frozen the other end is."""

import asyncio
import collections
import socket
from collections.abc import Callable, Sequence
from typing import Any

from elastic_fsm.runtime import channel
from elastic_fsm.runtime.channel import MAX_FILES, Channel, Message, SharedFile


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.is_open = True
        self._connection = connection
        self._channel = Channel(connection)
        self._loop = asyncio.get_running_loop()
        self._outbox: collections.deque[tuple[bytes, Sequence[SharedFile]]] = collections.deque()
        self._hear: Callable[[Message], None] = lambda message: None

    def listen(self, hear: Callable[[Message], None]) -> None:
        """The last message is `gone`."""
        self._hear = hear
        self._loop.add_reader(self._connection, self.drain)

    def send(self, kind: str, /, files: Sequence[SharedFile] = (), **fields: Any) -> None:
        if self.is_open:
            self._outbox.append((channel.encode(kind, fields, files), files))
            self._flush()

    def send_files(self, files: Sequence[SharedFile]) -> None:
        for first in range(0, len(files), MAX_FILES):
            self.send("files", files[first : first + MAX_FILES])

    def drain(self) -> None:
        """Hears all that has arrived."""
        while self.is_open:
            try:
                messages = self._channel.receive()
            except BlockingIOError:
                return
            if messages is None:
                self.close()
            for message in messages or ():
                self._hear(message)

    def finish(self, patience: float) -> None:
        """Blocks until all is sent, and closes."""
        if self.is_open:
            self._connection.settimeout(min(patience, 1e6))
            self._flush()
            self.close()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.remove_reader(self._connection)
            self._loop.remove_writer(self._connection)
            self._connection.close()
            self._outbox.clear()
            hear, self._hear = self._hear, lambda message: None
            hear({"kind": "gone"})

    def _flush(self) -> None:
        while self._outbox:
            data, files = self._outbox[0]
            try:
                sent = channel.transmit(self._connection, data, files)
            except BlockingIOError:
                self._loop.add_writer(self._connection, self._flush)
                return
            except OSError:  # the reader will find that the peer has gone
                self._outbox.clear()
                break
            self._outbox.popleft()
            if sent < len(data):
                self._outbox.appendleft((data[sent:], ()))
        self._loop.remove_writer(self._connection)
