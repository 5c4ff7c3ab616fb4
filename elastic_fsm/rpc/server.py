"""Serves parts of a host's files to other hosts, and reads theirs."""

import contextlib
import os
import socket
from collections.abc import Callable

from elastic_fsm.rpc import handshake
from elastic_fsm.rpc.acceptor import Acceptor
from elastic_fsm.rpc.channel import Channel
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.file_messages import Address, ReadRange
from elastic_fsm.rpc.shared_file import SharedFile

_LENGTH_BYTES = 8  # an answer begins with its length, which is negative if the text of an error follows
_WINDOW_BYTES = 2**20
_IDLE_SECONDS = 3600


class RemoteReadError(OSError):
    """The other host answered, but could not read what was asked for."""


class Server(Acceptor):
    def __init__(
        self,
        token: str,
        timeout: float,
        find: Callable[[str], SharedFile | bytes],
        on_request: Callable[[Message, Channel], object] = lambda request, channel: None,
    ) -> None:
        """`on_request` takes over a connection that asks for anything but a read. `timeout` is for the handshake."""
        super().__init__(token, timeout, self._serve_reads)
        self._find = find
        self._on_request = on_request

    def _serve_reads(self, connection: socket.socket) -> None:
        connection.settimeout(_IDLE_SECONDS)
        for message in Channel(connection):
            if not isinstance(message, ReadRange):
                self._on_request(message, Channel(connection.dup()))
                return
            self._answer(connection, message)

    def _answer(self, connection: socket.socket, request: ReadRange) -> None:
        try:
            found = self._find(request.name)
        except Exception as error:
            text = f"{type(error).__name__}: {error}".encode(errors="replace")
            connection.sendall(_length(-len(text)) + text)
            return
        available = max(0, (len(found) if isinstance(found, bytes) else found.size) - request.offset)
        size = available if request.size is None else min(request.size, available)
        connection.sendall(_length(size))
        if isinstance(found, bytes):
            connection.sendall(memoryview(found)[request.offset : request.offset + size])
        elif size:
            with open(found.fd, "rb", closefd=False) as file:
                connection.sendfile(file, request.offset, size)


class RangeClient:
    """Reads from other hosts' `Server`s. Several threads may use it at once. Each method raises `OSError`."""

    def __init__(self, token: str, timeout: float) -> None:
        """`timeout` is for a host that has fallen silent."""
        self._token = token
        self._timeout = timeout
        self._idle: dict[tuple[str, int], list[socket.socket]] = {}
        self._unreachable: dict[tuple[str, int], OSError] = {}  # so that a silent host is waited for only once

    def read(self, holder: Address, request: ReadRange) -> bytearray:
        data = bytearray()

        def receive(connection: socket.socket, size: int) -> None:
            nonlocal data
            handshake.receive_into(connection, memoryview(data := bytearray(size)))

        self._ask(holder, request, receive)
        return data

    def copy_file(self, holder: Address, name: str) -> SharedFile:
        """Copies a whole file into this host's memory, through a small window."""
        file = SharedFile.in_memory()

        def receive(connection: socket.socket, size: int) -> None:
            window = memoryview(bytearray(min(size, _WINDOW_BYTES)))
            for offset in range(0, size, _WINDOW_BYTES):
                handshake.receive_into(connection, part := window[: size - offset])
                os.pwrite(file.fd, part, offset)

        self._ask(holder, ReadRange(name), receive)
        return file

    def close(self) -> None:
        for connections in list(self._idle.values()):
            while connections:
                connections.pop().close()

    def _ask(self, holder: Address, request: ReadRange, receive: Callable[[socket.socket, int], None]) -> None:
        key = holder.host, holder.port
        if error := self._unreachable.get(key):
            raise ConnectionError(f"cannot read from {holder.host}: {error}")
        idle = self._idle.setdefault(key, [])
        connection = None
        try:
            with contextlib.suppress(IndexError):
                connection = idle.pop()
            connection = connection or handshake.connect(*key, self._token, self._timeout)
            Channel(connection).send(request)
            size = int.from_bytes(handshake.receive_exactly(connection, _LENGTH_BYTES), signed=True)
            refusal = handshake.receive_exactly(connection, max(0, -size))
            if not refusal:
                receive(connection, size)
        except OSError as error:
            if connection:
                connection.close()
            self._unreachable[key] = error
            raise ConnectionError(f"cannot read from {holder.host}: {error}") from error
        idle.append(connection)
        if refusal:
            raise RemoteReadError(f"on {holder.host}: {refusal.decode(errors='replace')}")


def _length(count: int) -> bytes:
    return count.to_bytes(_LENGTH_BYTES, signed=True)
