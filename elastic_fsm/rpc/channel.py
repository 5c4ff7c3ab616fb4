"""Messages over a socket. `Channel` is for a thread that may block, and `AsyncChannel` for an event loop."""

import asyncio
import collections
import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from elastic_fsm.rpc import codec
from elastic_fsm.rpc.codec import Message, ProtocolError
from elastic_fsm.rpc.shared_file import SharedFile

MAX_MESSAGE_BYTES = 64 * 2**20

_READ_BYTES = 2**16
_FILES_PER_PACKET = 200  # Linux takes 253
_READS_PER_TURN = 16  # so that a flood on one channel cannot starve the others

_Packet = tuple[memoryview, Sequence[SharedFile]]


class Channel:
    """Any thread may send, and one receives. A signal handler must not send, since that takes a lock."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._sending = threading.Lock()
        self._unfinished = bytearray()
        self._files: collections.deque[SharedFile] = collections.deque()
        self._received: collections.deque[Message] = collections.deque()

    def send(self, message: Message) -> None:
        """A peer that has gone is no error here: whoever receives from it finds out."""
        packets = _packets(message)
        with self._sending, contextlib.suppress(OSError):
            for data, files in packets:
                if rest := data[_transmit(self.connection, data, files) :]:
                    self.connection.sendall(rest)

    @property
    def has_buffered(self) -> bool:
        """Whether `receive` has a message at hand, which `select` would not show."""
        return bool(self._received)

    def receive(self) -> Message:
        """Waits for the next message. Raises `OSError` once the peer has gone."""
        while not self._received:
            self._read()
        return self._received.popleft()

    def __iter__(self) -> Iterator[Message]:
        """The messages until the peer has gone."""
        with contextlib.suppress(OSError):
            while True:
                yield self.receive()

    def close(self) -> None:
        """Also closes the files of the messages that nobody has received."""
        self.connection.close()
        self._received.clear()
        self._files.clear()

    def _read(self) -> None:
        data, fds, _, _ = socket.recv_fds(self.connection, _READ_BYTES, _FILES_PER_PACKET)
        for fd in fds:
            os.set_inheritable(fd, False)
            self._files.append(SharedFile(fd))
        if not data:
            raise ConnectionError("the other end has closed the connection")
        self._unfinished += data
        if len(self._unfinished) > MAX_MESSAGE_BYTES:
            raise ProtocolError(f"received a message of over {MAX_MESSAGE_BYTES >> 20} MiB")
        if b"\n" in data:
            *lines, self._unfinished = self._unfinished.split(b"\n")
            self._received += [codec.decode(line, self._files.popleft) for line in lines]


class Link(Protocol):
    """What the supervisor needs of `AsyncChannel`. Its simulation puts a fake network behind this."""

    def listen(self, on_message: Callable[[Message], None], on_close: Callable[[], None]) -> None: ...
    def send(self, message: Message) -> None: ...
    def close(self) -> None: ...


class AsyncChannel:
    """Never blocks, even if the other end is frozen: what cannot be sent yet waits in memory."""

    def __init__(self, channel: Channel) -> None:
        """Takes over `channel`, with whatever it has received already."""
        channel.connection.setblocking(False)
        self.is_open = True
        self.backlog_bytes = 0
        self._connection = channel.connection
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._backlog: collections.deque[_Packet] = collections.deque()
        self._on_message: Callable[[Message], None] = lambda message: None
        self._on_close: Callable[[], None] = lambda: None

    def listen(self, on_message: Callable[[Message], None], on_close: Callable[[], None]) -> None:
        """`on_close` is called once, whichever end closes the channel."""
        self._on_message = on_message
        self._on_close = on_close
        self._loop.add_reader(self._connection, self.read_available, _READS_PER_TURN)
        if self._channel.has_buffered:
            self._loop.call_soon(self.read_available, 0)

    def send(self, message: Message) -> None:
        if self.is_open:
            was_waiting = bool(self._backlog)
            for packet in _packets(message):
                self._backlog.append(packet)
                self.backlog_bytes += len(packet[0])
            if not was_waiting and not self._write():
                self._loop.add_writer(self._connection, self._on_writable)

    def read_available(self, max_reads: float = float("inf")) -> None:
        """Handles the messages that have arrived, without waiting for the event loop."""
        while self.is_open and (max_reads > 0 or self._channel.has_buffered):
            max_reads -= not self._channel.has_buffered
            try:
                message = self._channel.receive()
            except BlockingIOError:
                return
            except ProtocolError:  # from a peer that passed the handshake, so it is a bug, and must be seen
                self.close()
                raise
            except OSError:
                self.close()
                return
            self._on_message(message)

    def flush_and_close(self, timeout: float) -> None:
        """For the end of a process: this blocks until all is sent."""
        if self.is_open:
            self._connection.settimeout(timeout)
            self._write()
            self.close()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.remove_reader(self._connection)
            self._loop.remove_writer(self._connection)
            self._connection.close()
            self._backlog.clear()
            self._on_close()

    def _on_writable(self) -> None:
        if self._write():
            self._loop.remove_writer(self._connection)

    def _write(self) -> bool:
        """Sends what the socket will take, and says whether that was everything."""
        while self._backlog:
            data, files = self._backlog[0]
            try:
                sent = _transmit(self._connection, data, files)
            except BlockingIOError:
                return False
            except OSError:  # the reader will find that the peer has gone
                self._backlog.clear()
                self.backlog_bytes = 0
                break
            self.backlog_bytes -= sent
            self._backlog.popleft()
            if sent < len(data):
                self._backlog.appendleft((data[sent:], ()))
        return True


def _packets(message: Message) -> list[_Packet]:
    """Files that do not fit beside the line go ahead of it, each batch beside a space."""
    line, files = codec.encode(message)
    batches = [files[first : first + _FILES_PER_PACKET] for first in range(0, len(files), _FILES_PER_PACKET)] or [[]]
    return [*((memoryview(b" "), batch) for batch in batches[:-1]), (memoryview(line), batches[-1])]


def _transmit(connection: socket.socket, data: memoryview, files: Sequence[SharedFile]) -> int:
    """Sends the files, and says how many of the bytes went with them."""
    return socket.send_fds(connection, [data], [file.fd for file in files]) if files else connection.send(data)
