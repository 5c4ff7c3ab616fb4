"""Accepts a host's connections: the coordinator's, and those of other hosts that read parts of its files."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable

from elastic_fsm.rpc import handshake
from elastic_fsm.rpc.agent_messages import Attach
from elastic_fsm.rpc.channel import Channel
from elastic_fsm.rpc.file_messages import Address, ReadRange
from elastic_fsm.rpc.shared_file import SharedFile

_LENGTH_BYTES = 8  # an answer begins with its length, which is negative if the text of an error follows
_WINDOW_BYTES = 2**20
_IDLE_SECONDS = 3600


class RemoteReadError(OSError):
    """The other host answered, but could not read what was asked for."""


class Server:
    def __init__(
        self,
        token: str,
        timeout: float,
        find: Callable[[str], SharedFile | bytes],
        on_attach: Callable[[Channel], object] = lambda channel: None,
    ) -> None:
        """Each connection has a thread, which is where both functions are called. `timeout` is for the handshake."""
        self._token = token
        self._timeout = timeout
        self._find = find
        self._on_attach = on_attach
        self._listener: socket.socket | None = None

    def listen(self, host: str) -> Address:
        self._listener = socket.create_server((host, 0), family=handshake.address_family(host), backlog=1024)
        threading.Thread(target=self._accept, args=(self._listener,), name="elastic-fsm server", daemon=True).start()
        return Address(host, self._listener.getsockname()[1])

    def serve(self, connection: socket.socket) -> None:
        threading.Thread(target=self._serve, args=(connection,), name="elastic-fsm server", daemon=True).start()

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            while self._listener:
                with contextlib.suppress(OSError):
                    self.serve(listener.accept()[0])

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            handshake.shake_hands(connection, self._token, self._timeout, is_server=True)
            connection.settimeout(_IDLE_SECONDS)
            for message in Channel(connection):
                if isinstance(message, ReadRange):
                    self._answer(connection, message)
                    continue
                if isinstance(message, Attach):
                    self._on_attach(Channel(connection.dup()))
                return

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
