"""Starts an agent's process."""

import socket
import subprocess
from collections.abc import Mapping, Sequence

from elastic_fsm.agent.processes import python_command
from elastic_fsm.rpc.channel import Channel


def spawn_agent(
    environment: Mapping[str, str] | None = None, pass_fds: Sequence[int] = ()
) -> tuple["subprocess.Popen[bytes]", Channel]:
    """The process, and the channel on which it expects its first message. It exits once that channel is closed."""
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
