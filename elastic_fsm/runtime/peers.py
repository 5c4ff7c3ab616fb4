"""Links between the processes of a job that another launcher started. A link that breaks tells of a death at once."""

import contextlib
import hmac
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from elastic_fsm.runtime.channel import Channel, Message
from elastic_fsm.runtime.errors import ElasticRuntimeError

CONNECT_SECONDS = 120
_GREETING_SECONDS = 5
_TOKEN_BYTES = 32


class Links:
    """A star around process 0. Its own messages to itself pass through a link too, so all are heard alike."""

    def __init__(self, rank: int, count: int, host: str, share: Callable[[Any], Any]) -> None:
        """`share` gives every process what process 0 passed to it."""
        self.spokes: list[Channel] = []
        try:
            if rank:
                host, port, token = share(None)
                self.hub = Channel(_connect(host, port, token))
                return
            family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
            with socket.create_server((host, 0), family=family, backlog=count) as server:
                _, _, token = share([*server.getsockname()[:2], secrets.token_hex(_TOKEN_BYTES // 2)])
                self.hub, own = map(Channel, socket.socketpair())
                self.spokes = [own, *_accept(server, count - 1, token)]
        except OSError as error:
            raise ElasticRuntimeError(f"the job's processes cannot reach process 0 at {host}: {error}") from error

    def listen(self, at_hub: Callable[[Message], None], at_spoke: Callable[[Message], None]) -> None:
        """Calls `at_hub` in process 0, one message at a time. A broken link is heard as `gone`."""
        turn = threading.Lock()

        def in_turn(message: Message) -> None:
            with turn:
                at_hub(message)

        self._readers = [_read(spoke, in_turn) for spoke in self.spokes]
        _read(self.hub, at_spoke)

    def broadcast(self, kind: str, /, **fields: Any) -> None:
        for spoke in self.spokes:
            spoke.send(kind, **fields)

    def outlast_peers(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for reader in self._readers[1:]:
            reader.join(max(0.0, deadline - time.monotonic()))

    def close(self) -> None:
        for channel in (self.hub, *self.spokes):
            with contextlib.suppress(OSError):
                channel.connection.shutdown(socket.SHUT_RDWR)


def _connect(host: str, port: int, token: str) -> socket.socket:
    connection = socket.create_connection((host, port), CONNECT_SECONDS)
    connection.sendall(token.encode())
    return _prepared(connection)


def _accept(server: socket.socket, count: int, token: str) -> list[Channel]:
    channels: list[Channel] = []
    deadline = time.monotonic() + CONNECT_SECONDS
    while len(channels) < count:
        server.settimeout(max(0.001, deadline - time.monotonic()))
        connection, _ = server.accept()
        connection.settimeout(_GREETING_SECONDS)
        with contextlib.suppress(OSError):
            if hmac.compare_digest(connection.recv(_TOKEN_BYTES, socket.MSG_WAITALL), token.encode()):
                channels.append(Channel(_prepared(connection)))
                continue
        connection.close()
    return channels


def _prepared(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _read(channel: Channel, hear: Callable[[Message], None]) -> threading.Thread:
    def read() -> None:
        with channel.connection, contextlib.suppress(OSError):
            for message in channel:
                hear(message)
        hear({"kind": "gone"})

    thread = threading.Thread(target=read, name="elastic-fsm link", daemon=True)
    thread.start()
    return thread
