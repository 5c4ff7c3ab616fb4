"""Messages between our own processes: a JSON object a line, with open files beside it. Nothing is pickled."""

import collections
import contextlib
import json
import os
import socket
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any

MAX_FILES = 200  # a message; Linux takes 253

Message = dict[str, Any]


class SharedFile:
    """An open file with no name, so that it cannot outlive its last holder, and nobody else can open it."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    @classmethod
    def in_memory(cls) -> "SharedFile":
        if hasattr(os, "memfd_create"):
            file = cls(os.memfd_create("elastic-fsm"))
            os.fchmod(file.fd, 0o600)
            return file
        with tempfile.TemporaryFile() as unlinked:
            return cls(os.dup(unlinked.fileno()))

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def __del__(self, close: Any = os.close) -> None:
        close(self.fd)


def encode(kind: str, fields: Message, files: Sequence[SharedFile]) -> bytes:
    return json.dumps({"kind": kind, **fields, "files": len(files)}, default=sorted).encode() + b"\n"


def transmit(connection: socket.socket, data: bytes, files: Sequence[SharedFile]) -> int:
    """Sends the files, and says how many of the bytes went with them."""
    return socket.send_fds(connection, [data], [file.fd for file in files]) if files else connection.send(data)


class Channel:
    """Any thread may send; one receives. A message's `files` are `SharedFile`s."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._sending = threading.RLock()  # a signal handler may send
        self._unfinished = bytearray()
        self._files: collections.deque[SharedFile] = collections.deque()

    def send(self, kind: str, /, files: Sequence[SharedFile] = (), **fields: Any) -> None:
        """A peer that is gone is no error here: whoever receives from it finds out."""
        data = encode(kind, fields, files)
        with self._sending, contextlib.suppress(OSError):
            self.connection.sendall(data[transmit(self.connection, data, files) :])

    def receive(self) -> list[Message] | None:
        """The messages that one read completes, or None once the peer has gone."""
        try:
            data, fds, _, _ = socket.recv_fds(self.connection, 2**16, MAX_FILES)
        except BlockingIOError:
            raise
        except OSError:
            return None
        for fd in fds:
            os.set_inheritable(fd, False)
            self._files.append(SharedFile(fd))
        self._unfinished += data
        if b"\n" not in data:
            return [] if data else None
        *lines, self._unfinished = self._unfinished.split(b"\n")
        messages = [json.loads(line) for line in lines]
        for message in messages:
            message["files"] = [self._files.popleft() for _ in range(message["files"])]
        return messages

    def __iter__(self) -> Iterator[Message]:
        while (messages := self.receive()) is not None:
            while messages:
                yield messages.pop(0)  # keeps no hold on its files
