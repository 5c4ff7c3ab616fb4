"""Listens on a port, and passes on the connections that complete the handshake. Strangers cannot crowd others out."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable

from elastic_fsm.rpc import handshake
from elastic_fsm.rpc.file_messages import Address

MAX_HANDSHAKES = 512
"""Connections that have yet to prove themselves. One more closes the oldest, so idle ones cannot keep a host out."""

_BACKLOG = 4096


class Acceptor:
    def __init__(
        self,
        token: str,
        timeout: float,
        serve: Callable[[socket.socket], None],
        on_refusal: Callable[[str, OSError], None] = lambda peer, error: None,
    ) -> None:
        """Each connection has a thread, on which both functions are called. It is closed when `serve` returns."""
        self._token = token
        self._timeout = timeout
        self._serve = serve
        self._on_refusal = on_refusal
        self._listener: socket.socket | None = None
        self._unproven: dict[socket.socket, None] = {}  # oldest first
        self._guard = threading.Lock()

    def listen(self, host: str, port: int = 0) -> Address:
        self._listener = socket.create_server((host, port), family=handshake.address_family(host), backlog=_BACKLOG)
        threading.Thread(target=self._accept, args=(self._listener,), name="elastic-fsm server", daemon=True).start()
        return Address(*self._listener.getsockname()[:2])

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            _shut_down(listener)

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            while self._listener:
                try:
                    connection, (peer, *_) = listener.accept()
                    self._make_room_for(connection)
                    arguments = connection, peer
                    threading.Thread(target=self._run, args=arguments, name="elastic-fsm server", daemon=True).start()
                except OSError:  # with no file handle left, `accept` fails at once
                    time.sleep(0.01)

    def _make_room_for(self, connection: socket.socket) -> None:
        with self._guard:
            if len(self._unproven) >= MAX_HANDSHAKES:
                _shut_down(oldest := next(iter(self._unproven)))
                del self._unproven[oldest]
            self._unproven[connection] = None

    def _run(self, connection: socket.socket, peer: str) -> None:
        with connection:
            try:
                self._shake_hands(connection)
                self._serve(connection)
            except OSError as error:
                self._on_refusal(peer, error)

    def _shake_hands(self, connection: socket.socket) -> None:
        try:
            handshake.shake_hands(connection, self._token, self._timeout, is_server=True)
        finally:
            with self._guard:
                self._unproven.pop(connection, None)


def _shut_down(connection: socket.socket) -> None:
    """Wakes the thread that is blocked on it, which then closes it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
