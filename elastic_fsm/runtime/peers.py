"""Channels between the processes of a job that another launcher started. One that breaks tells of a death at once."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from elastic_fsm.rpc import handshake
from elastic_fsm.rpc.channel import Channel
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.peer_messages import PeerLost
from elastic_fsm.runtime.errors import ElasticRuntimeError

CONNECT_SECONDS = 120
_HANDSHAKE_SECONDS = 5


class PeerChannels:
    """Every process has a channel to process 0. So has process 0 itself, which lets it treat all alike."""

    def __init__(self, index: int, count: int, coordinator_host: str, share: Callable[[Any], Any]) -> None:
        """`share` gives every process what process 0 passed to it."""
        self._followers: list[Channel] = []
        try:
            if index:
                host, port, token = share(None)
                self.to_leader = _blocking_channel(handshake.connect(host, port, token, CONNECT_SECONDS))
                return
            host = own_address(coordinator_host)
            with socket.create_server((host, 0), family=handshake.address_family(host), backlog=count) as server:
                _, _, token = share([*server.getsockname()[:2], handshake.new_token()])
                self.to_leader, own = map(Channel, socket.socketpair())
                self._followers = [own, *_accept(server, count - 1, token)]
        except OSError as error:
            raise ElasticRuntimeError(f"the job's processes cannot reach process 0: {error}") from error

    def listen(self, at_leader: Callable[[Message], None], at_follower: Callable[[Message], None]) -> None:
        """Calls `at_leader` in process 0, one message at a time, and `at_follower` in every process."""
        turn = threading.Lock()

        def in_turn(message: Message) -> None:
            with turn:
                at_leader(message)

        self._readers = [_start_reader(channel, in_turn) for channel in self._followers]
        _start_reader(self.to_leader, at_follower)

    def broadcast(self, message: Message) -> None:
        for channel in self._followers:
            channel.send(message)

    def wait_for_others_to_exit(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for reader in self._readers[1:]:
            reader.join(max(0.0, deadline - time.monotonic()))

    def close(self) -> None:
        for channel in (self.to_leader, *self._followers):
            with contextlib.suppress(OSError):
                channel.connection.shutdown(socket.SHUT_RDWR)


def own_address(coordinator_host: str) -> str:
    """This host's address on the coordinator's network. On a TPU, process 0 need not be the coordinator."""
    family, *_, address = socket.getaddrinfo(coordinator_host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(address)  # sends nothing; it only picks the route
        return str(route.getsockname()[0])


def _accept(server: socket.socket, count: int, token: str) -> list[Channel]:
    channels: list[Channel] = []
    deadline = time.monotonic() + CONNECT_SECONDS
    while len(channels) < count:
        server.settimeout(max(0.001, deadline - time.monotonic()))
        connection, _ = server.accept()
        try:
            handshake.shake_hands(connection, token, _HANDSHAKE_SECONDS, is_server=True)
            channels.append(_blocking_channel(connection))
        except OSError:  # a stranger
            connection.close()
    return channels


def _blocking_channel(connection: socket.socket) -> Channel:
    connection.settimeout(None)
    return Channel(connection)


def _start_reader(channel: Channel, on_message: Callable[[Message], None]) -> threading.Thread:
    def read() -> None:
        with channel.connection:
            for message in channel:
                on_message(message)
        on_message(PeerLost(has_disconnected=True))

    thread = threading.Thread(target=read, name="elastic-fsm peer", daemon=True)
    thread.start()
    return thread
