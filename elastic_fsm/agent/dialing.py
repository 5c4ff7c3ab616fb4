"""Opens connections to a supervisor's port. Each function blocks, and raises `OSError`."""

import os
from pathlib import Path

from elastic_fsm.rpc import handshake
from elastic_fsm.rpc.channel import Channel
from elastic_fsm.rpc.codec import Message, ProtocolError
from elastic_fsm.rpc.file_messages import Address
from elastic_fsm.rpc.join_messages import Answer, Welcome
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.hosts_file import read_hosts

_CONNECT_SECONDS = 2.0  # after that, TCP tries less often than a new connection would
_ANSWER_SECONDS = 30.0


def dial(supervisor: Address, token: str) -> tuple[Channel, Welcome]:
    connection = handshake.connect(supervisor.host, supervisor.port, token, _ANSWER_SECONDS, _CONNECT_SECONDS)
    channel = Channel(connection)
    try:
        if isinstance(welcome := channel.receive(), Welcome):
            return channel, welcome
        raise ProtocolError("what listens there is not a supervisor")
    except OSError:
        channel.close()
        raise


def ask(supervisor: Address, token: str, request: Message) -> Answer:
    channel, _ = dial(supervisor, token)
    with channel.connection:
        channel.send(request)
        answer = channel.receive()
    assert isinstance(answer, Answer)
    return answer


def sees_run_dir(run_dir: str, lineage: str) -> bool:
    """Whether this host has the supervisor's run directory, and not just another at the same path."""
    try:
        known = read_hosts(Path(run_dir))
    except ElasticRuntimeError:
        return False
    return known is not None and known.lineage == lineage and os.access(run_dir, os.W_OK)
