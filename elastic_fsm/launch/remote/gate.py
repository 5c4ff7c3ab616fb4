"""The only way into an agent. Both ends prove that they know the run's token, which never crosses the wire."""

import contextlib
import hmac
import mmap
import os
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

from elastic_fsm.launch.processes import family
from elastic_fsm.runtime.channel import SharedFile

CONTROL = 0
"""What the supervisor asks for. Any other number asks for that file."""

_NONCE, _NUMBER = 32, 8


class Gate:
    def __init__(
        self,
        host: str,
        token: str,
        patience: float,
        on_control: Callable[[socket.socket], object],
        find: Callable[[int], SharedFile | None],
    ) -> None:
        """Both functions are called from other threads."""
        self._listener = socket.create_server((host, 0), family=family(host), backlog=1024)
        self.address = self._listener.getsockname()[:2]
        self._token, self._patience, self._on_control, self._find = token, patience, on_control, find
        threading.Thread(target=self._accept, name="elastic-fsm gate", daemon=True).start()

    def _accept(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                connection = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(connection,), name="elastic-fsm gate", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            _prepare(connection, self._patience)
            connection.sendall(ours := secrets.token_bytes(_NONCE))
            theirs, request = _receive(connection, _NONCE), _receive(connection, _NUMBER)
            _require(connection, _proof(self._token, b"ask", ours, theirs, request))
            connection.sendall(_proof(self._token, b"answer", ours, theirs, request))
            if (number := int.from_bytes(request)) == CONTROL:
                self._on_control(connection.dup())
            elif file := self._find(number):
                connection.sendall(file.size.to_bytes(_NUMBER))
                with open(file.fd, "rb", closefd=False) as source:
                    connection.sendfile(source, 0, file.size)


def enter(address: Sequence[Any], token: str, patience: float, number: int = CONTROL) -> socket.socket:
    """Raises `OSError`, also if the other end is silent for `patience` seconds."""
    with socket.create_connection((address[0], address[1]), min(patience, 1e6)) as connection:
        _prepare(connection, patience)
        theirs, ours, request = _receive(connection, _NONCE), secrets.token_bytes(_NONCE), number.to_bytes(_NUMBER)
        connection.sendall(ours + request + _proof(token, b"ask", theirs, ours, request))
        _require(connection, _proof(token, b"answer", theirs, ours, request))
        return connection.dup()


def fetch(address: Sequence[Any], token: str, patience: float, number: int) -> SharedFile:
    with enter(address, token, patience, number) as connection:
        file, size = SharedFile.in_memory(), int.from_bytes(_receive(connection, _NUMBER))
        os.ftruncate(file.fd, size)
        _fill(connection, memoryview(mmap.mmap(file.fd, size)))
        return file


def _prepare(connection: socket.socket, patience: float) -> None:
    connection.settimeout(min(patience, 1e6))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _proof(token: str, *parts: bytes) -> bytes:
    return hmac.digest(token.encode(), b"".join(parts), "sha256")


def _require(connection: socket.socket, proof: bytes) -> None:
    if not hmac.compare_digest(_receive(connection, len(proof)), proof):
        raise ConnectionError("the other end does not know this run's token")


def _receive(connection: socket.socket, count: int) -> bytes:
    _fill(connection, memoryview(data := bytearray(count)))
    return bytes(data)


def _fill(connection: socket.socket, space: memoryview) -> None:
    while space:
        if not (count := connection.recv_into(space)):
            raise ConnectionError("the other end has closed the connection")
        space = space[count:]
