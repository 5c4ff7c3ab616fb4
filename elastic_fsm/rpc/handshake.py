"""Opens every connection that has to be trusted. Both ends prove that they know the run's token, without sending it.

Each function blocks, within the socket's timeout, and raises `OSError` with the reason if the peer is refused.
"""

import functools
import hmac
import secrets
import socket
from importlib.metadata import version

_FIELD_BYTES = 32  # of a nonce, a proof and a release number
_LONGEST_TIMEOUT = 1e6  # sockets refuse an infinite one


def new_token() -> str:
    return secrets.token_hex(32)


def address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def connect(host: str, port: int, token: str, timeout: float) -> socket.socket:
    with socket.create_connection((host, port), min(timeout, _LONGEST_TIMEOUT)) as connection:
        shake_hands(connection, token, timeout, is_server=False)
        return connection.dup()


def shake_hands(connection: socket.socket, token: str, timeout: float, is_server: bool) -> None:
    """Leaves the socket with this timeout."""
    connection.settimeout(min(timeout, _LONGEST_TIMEOUT))
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    ours = secrets.token_bytes(_FIELD_BYTES) + _release()
    connection.sendall(ours)
    theirs = receive_exactly(connection, len(ours))
    # Each proof names its sender's role, so that it cannot be reflected back to that sender.
    connection.sendall(_proof(token, is_server, ours, theirs))
    if not hmac.compare_digest(receive_exactly(connection, _FIELD_BYTES), _proof(token, not is_server, theirs, ours)):
        raise ConnectionError("the other end does not know this run's token")
    if (release := theirs[_FIELD_BYTES:]) != _release():
        other = release.decode(errors="replace").strip()
        raise ConnectionError(f"the other end has elastic-fsm {other}, and this one has {_version()}")


def receive_exactly(connection: socket.socket, count: int) -> bytes:
    receive_into(connection, memoryview(data := bytearray(count)))
    return bytes(data)


def receive_into(connection: socket.socket, space: memoryview) -> None:
    while space:
        if not (count := connection.recv_into(space)):
            raise ConnectionError("the other end has closed the connection")
        space = space[count:]


def _proof(token: str, is_server: bool, sender: bytes, receiver: bytes) -> bytes:
    return hmac.digest(token.encode(), bytes([is_server]) + sender + receiver, "sha256")


def _release() -> bytes:
    return _version().encode().ljust(_FIELD_BYTES)[:_FIELD_BYTES]


@functools.cache
def _version() -> str:
    return version("elastic-fsm")
