"""Starts an agent's process, and opens the supervisor's channel to an agent."""

import socket
import subprocess
from collections.abc import Mapping, Sequence

from elastic_fsm.agent.processes import python_command
from elastic_fsm.rpc.agent_messages import AgentReady, Attach
from elastic_fsm.rpc.channel import Channel


def spawn_agent(
    environment: Mapping[str, str] | None = None, pass_fds: Sequence[int] = ()
) -> tuple["subprocess.Popen[bytes]", Channel]:
    """The process, and the channel on which it expects its `AgentSpec`. It exits once that channel is closed."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            python_command("elastic_fsm.agent.main"),
            env=environment,
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            pass_fds=pass_fds,
            start_new_session=True,  # Ctrl-C is for the supervisor alone
        )
    return process, Channel(ours)


def attach(connection: socket.socket) -> tuple[Channel, AgentReady]:
    """Makes a connection that has passed the handshake the agent's channel. Blocks, and raises `OSError`."""
    channel = Channel(connection)
    channel.send(Attach())
    ready = channel.receive()
    assert isinstance(ready, AgentReady)
    return channel, ready
