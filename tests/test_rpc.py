import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from elastic_fsm.machine import events
from elastic_fsm.machine.transition import Transition
from elastic_fsm.policy.vocabulary import Outcome, State, Trigger
from elastic_fsm.rpc import agent_messages as agent
from elastic_fsm.rpc import channel, codec, handshake
from elastic_fsm.rpc import process_messages as process
from elastic_fsm.rpc.channel import AsyncChannel, Channel
from elastic_fsm.rpc.file_messages import Address, ReadRange, WithFiles
from elastic_fsm.rpc.server import RangeClient, RemoteReadError, Server
from elastic_fsm.rpc.shared_file import SharedFile
from elastic_fsm.runtime.background import in_background


def holding(data):
    file = SharedFile.in_memory()
    os.write(file.fd, data)
    return file


def through_the_codec(message):
    return codec.decode(codec.encode(message)[0], next_file=None)


@pytest.mark.parametrize(
    "message",
    [
        agent.ProcessOutput(None, "stdout", bytes(range(256))),
        agent.FromProcess(3, process.EventPosted(events.Noticed(frozenset({2})), progress=(7, 1)), ("name",)),
        agent.Deliver((1,), ("a",), agent.Fetch("a", Address("::1", 5))),
        process.TimeLimitSet(float("inf"), "never"),
    ],
)
def test_a_message_arrives_equal(message):
    assert through_the_codec(message) == message


def test_a_transition_arrives_with_its_enums():
    sent = Transition(1.5, Trigger.FATAL, State.RUNNING, State.FAILED, 7, Outcome.FAILED, "why")
    received = through_the_codec(process.TransitionTaken(sent)).transition
    assert [*map(type, vars(received).values())] == [float, Trigger, State, State, int, Outcome, str]


def test_every_message_class_has_fields_that_the_codec_can_read():
    classes = [codec.Message]
    for kind in classes:
        classes += kind.__subclasses__()
        assert codec._find_class(codec.Message, kind.__name__)[0] is kind
    assert len(classes) > 50


@pytest.mark.parametrize("line", [b"{", b"[]", b'{"type": "Popen"}', b'{"type": "Ping"}', b"[" * 100_000])
def test_anything_else_is_a_protocol_error(line):
    with pytest.raises(codec.ProtocolError):
        codec.decode(line, next_file=None)


def test_a_message_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(channel, "MAX_MESSAGE_BYTES", 100)
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(codec.ProtocolError, match="over"):
        theirs.sendall(b"x" * 101)
        Channel(ours).receive()


def test_more_files_than_one_packet_holds_arrive_in_order():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        Channel(theirs).send(WithFiles((), tuple(holding(b"%d" % n) for n in range(300)), process.RunProbe()))
        assert [int(os.pread(file.fd, 9, 0)) for file in Channel(ours).receive().files] == [*range(300)]


def test_an_async_channel_never_blocks_on_a_frozen_peer_and_keeps_files_with_their_messages():
    async def exchange():
        ours, theirs = socket.socketpair()
        sender = AsyncChannel(Channel(ours))
        for number in range(5):
            sender.send(WithFiles((), (holding(b"%d" % number),), agent.WorkingCopyKept("x" * 500_000)))
        assert sender.backlog_bytes > 2_000_000
        receive = Channel(theirs).receive
        found = [await asyncio.to_thread(receive) for _ in range(5)]
        assert sender.backlog_bytes == 0
        sender.close()
        theirs.close()
        return [(len(each.message.path), os.pread(each.files[0].fd, 9, 0)) for each in found]

    assert asyncio.run(exchange()) == [(500_000, b"%d" % number) for number in range(5)]


def shake(server_token, client_token):
    """The errors of both ends."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        server = in_background(lambda: handshake.shake_hands(ours, server_token, 60, is_server=True))
        client = in_background(lambda: handshake.shake_hands(theirs, client_token, 60, is_server=False))
        return [str(end.exception() or "") for end in (server, client)]


def test_two_ends_with_one_token_accept_each_other():
    assert shake("token", "token") == ["", ""]


def test_both_ends_refuse_another_token():
    assert shake("token", "another") == ["the other end has another token"] * 2


def test_both_ends_refuse_another_release(monkeypatch):
    releases, own = iter(["0.1", "0.2"]), threading.local()
    monkeypatch.setattr(
        handshake, "_version", lambda: vars(own).get("it") or vars(own).setdefault("it", next(releases))
    )
    assert sorted(shake("token", "token")) == [
        "the other end has elastic-fsm 0.1, and this one has 0.2",
        "the other end has elastic-fsm 0.2, and this one has 0.1",
    ]


def test_a_peer_that_only_echoes_is_refused():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        server = in_background(lambda: handshake.shake_hands(ours, "token", 60, is_server=True))
        theirs.sendall(handshake.receive_exactly(theirs, 76) + os.urandom(32))
        assert "another token" in str(server.exception())
        assert handshake.receive_exactly(theirs, 32) == bytes(32)  # no proof, to try out tokens against


@pytest.fixture(scope="module")
def served():
    data = os.urandom(3_000_000)
    with contextlib.closing(Server("token", 60, {"shards": holding(data)}.__getitem__)) as server:
        yield server.listen("127.0.0.1"), data


def test_a_file_or_a_range_of_it_is_given_to_whoever_knows_the_token(served):
    address, data = served
    with contextlib.closing(RangeClient("token", 60)) as client:
        file = client.copy_file(address, "shards")
        assert os.pread(file.fd, 2 * len(data), 0) == data
        assert client.read(address, ReadRange("shards", 70, 9)) == data[70:79]


def test_a_file_that_is_not_there_is_an_error_that_leaves_the_host_usable(served):
    with contextlib.closing(RangeClient("token", 60)) as client:
        with pytest.raises(RemoteReadError, match="other"):
            client.copy_file(served[0], "other")
        assert client.read(served[0], ReadRange("shards")) == served[1]


def test_a_wrong_token_gets_no_file(served):
    with pytest.raises(ConnectionError, match="token"):
        RangeClient("another run's", 60).copy_file(served[0], "shards")


def test_a_silent_holder_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(ConnectionError, match="timed out"):
        RangeClient("token", 0.05).copy_file(Address(*server.getsockname()), "shards")


def test_an_agent_knows_every_message_that_it_may_have_to_relay():
    script = "import sys, elastic_fsm.rpc; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    modules = {f"elastic_fsm.rpc.{path.stem}" for path in Path(codec.__file__).parent.glob("*_messages.py")}
    assert modules - set(imported) == set()
