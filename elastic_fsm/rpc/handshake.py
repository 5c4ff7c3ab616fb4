"""Opens every connection that has to be trusted. Both ends prove that they know the run's token, without sending it.

Each function blocks, within the socket's timeout, and raises `OSError` with the reason if the peer is refused.
"""

import functools
import hmac
import secrets
import socket
from importlib.metadata import version

TOKEN_VARIABLE = "ELASTIC_FSM_TOKEN"
HANDSHAKE_SECONDS = 10.0
"""For a caller at a port that others can reach."""

_GREETING = b"elastic-fsm\n"
_FIELD_BYTES = 32  # of a nonce, a proof and a release number
LONGEST_TIMEOUT = 1e6  # sockets refuse an infinite one


class Refusal(ConnectionError):
    """The other end is a stranger, has another token or runs another release. Trying again will not help."""


def new_token() -> str:
    return secrets.token_hex(32)


def address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def connect(host: str, port: int, token: str, timeout: float, connect_timeout: float | None = None) -> socket.socket:
    with socket.create_connection((host, port), min(connect_timeout or timeout, LONGEST_TIMEOUT)) as connection:
        if connection.getsockname() == connection.getpeername():  # as can happen with a free local port
            raise ConnectionRefusedError("nothing listens there")
        shake_hands(connection, token, timeout, is_server=False)
        return connection.dup()


def shake_hands(connection: socket.socket, token: str, timeout: float, is_server: bool) -> None:
    """Leaves the socket with this timeout."""
    connection.settimeout(min(timeout, LONGEST_TIMEOUT))
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    ours = secrets.token_bytes(_FIELD_BYTES) + _release()
    connection.sendall(_GREETING + ours)
    if receive_exactly(connection, len(_GREETING)) != _GREETING:
        raise Refusal("the other end does not speak elastic-fsm's protocol")
    theirs = receive_exactly(connection, len(ours))
    # Each proof names its sender's role, so that it cannot be reflected back to that sender.
    proof = _proof(token, is_server, ours, theirs)
    if not is_server:
        connection.sendall(proof)
    is_proven = hmac.compare_digest(
        receive_exactly(connection, _FIELD_BYTES), _proof(token, not is_server, theirs, ours)
    )
    if is_server:  # a stranger gets no proof, against which it could try out tokens at leisure
        connection.sendall(proof if is_proven else bytes(_FIELD_BYTES))
    if not is_proven:
        raise Refusal("the other end has another token")
    if (release := theirs[_FIELD_BYTES:]) != _release():
        other = release.decode(errors="replace").strip()
        raise Refusal(f"the other end has elastic-fsm {other}, and this one has {_version()}")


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
