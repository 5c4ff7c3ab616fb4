"""Accepts an agent's connections: the supervisor's, and those of other agents that want a snapshot's file."""

import contextlib
import mmap
import os
import socket
import threading
from collections.abc import Callable

from elastic_fsm.rpc import handshake
from elastic_fsm.rpc.agent_messages import Address, Attach, GetFile
from elastic_fsm.rpc.channel import Channel
from elastic_fsm.rpc.shared_file import SharedFile

_SIZE_BYTES = 8


class AgentServer:
    def __init__(
        self,
        token: str,
        timeout: float,
        on_attach: Callable[[Channel], object],
        find_file: Callable[[str], SharedFile | None],
    ) -> None:
        """Each connection has a thread, which is where both functions are called. `timeout` is for a silent peer."""
        self._token = token
        self._timeout = timeout
        self._on_attach = on_attach
        self._find_file = find_file

    def listen(self, host: str) -> int:
        """Gives the port."""
        listener = socket.create_server((host, 0), family=handshake.address_family(host), backlog=1024)
        threading.Thread(target=self._accept, args=(listener,), name="elastic-fsm server", daemon=True).start()
        return int(listener.getsockname()[1])

    def serve(self, connection: socket.socket) -> None:
        threading.Thread(target=self._serve, args=(connection,), name="elastic-fsm server", daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with contextlib.suppress(OSError):
                self.serve(listener.accept()[0])

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            handshake.shake_hands(connection, self._token, self._timeout, is_server=True)
            match Channel(connection).receive():
                case Attach():
                    self._on_attach(Channel(connection.dup()))
                case GetFile(name) if file := self._find_file(name):
                    connection.sendall(file.size.to_bytes(_SIZE_BYTES))
                    with open(file.fd, "rb", closefd=False) as source:
                        connection.sendfile(source, 0, file.size)


def fetch_file(holder: Address, name: str, token: str, timeout: float) -> SharedFile:
    """Copies a file from another agent into this host's memory. Blocks, and raises `OSError`."""
    with handshake.connect(holder.host, holder.port, token, timeout) as connection:
        Channel(connection).send(GetFile(name))
        size = int.from_bytes(handshake.receive_exactly(connection, _SIZE_BYTES))
        file = SharedFile.in_memory()
        os.ftruncate(file.fd, size)
        handshake.receive_into(connection, memoryview(mmap.mmap(file.fd, size)))
        return file
