"""The entry point of an agent that the supervisor or a Ray actor starts. It exits once that parent has gone."""

import asyncio
import functools
import os
import signal
import socket
import sys
import traceback

from elastic_fsm.agent.core import Agent, AgentSettings
from elastic_fsm.agent.joining import JoiningAgent
from elastic_fsm.agent.processes import preemption_signals_blocked
from elastic_fsm.agent.workspace import Workspace
from elastic_fsm.checkpoint.host_files import HostFiles
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.serialization import unpack_policy
from elastic_fsm.rpc.agent_messages import Shutdown
from elastic_fsm.rpc.channel import AsyncChannel, Channel
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.helper_messages import FileKept, JoinSpec, LocalAgentSpec, SupervisorConnection
from elastic_fsm.rpc.server import Server
from elastic_fsm.runtime.background import in_background
from elastic_fsm.runtime.background_tasks import report_loop_errors


def main() -> None:
    """Standard input is a socket to the parent."""
    parent = Channel(socket.socket(fileno=os.dup(0)))
    spec = parent.receive()
    if isinstance(spec, LocalAgentSpec):
        with preemption_signals_blocked(policy := unpack_policy(spec.policy)):
            asyncio.run(_serve_own_host(spec, policy, parent))
        return
    assert isinstance(spec, JoinSpec)
    # Ray kills the children of an ending actor outright, and the agent has a snapshot to save and a copy to delete.
    if child := os.fork():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    sys.exit(asyncio.run(_join(spec, parent)))


async def _join(spec: JoinSpec, parent: Channel) -> int:
    agent = JoiningAgent(spec, Workspace())
    AsyncChannel(parent).listen(lambda message: None, agent.stop_waiting)
    return (await agent.run()).exit_code


async def _serve_own_host(spec: LocalAgentSpec, policy: Policy, parent_channel: Channel) -> None:
    parent, stopping = AsyncChannel(parent_channel), asyncio.Event()

    def on_own_error(error: BaseException) -> None:
        """The agent exits, and is started again like one that was killed."""
        stopping.set()
        in_background(functools.partial(traceback.print_exception, error))  # standard error may be a full pipe

    def on_order(order: Message) -> None:
        if isinstance(order, Shutdown):
            stopping.set()

    def on_parent_message(message: Message) -> None:
        match message:
            case FileKept():
                agent.files.by_name[message.name] = message.file
            case SupervisorConnection():
                link = AsyncChannel(Channel(socket.socket(fileno=os.dup(message.connection.fd))))
                agent.attach(link, on_order, stopping.set)
                agent.send(agent.describe())

    report_loop_errors(asyncio.get_running_loop(), on_own_error)
    files = HostFiles(spec.token, policy.slices.lease, on_change=parent.send)
    port = Server(spec.token, policy.slices.lease, files.find).listen(spec.host).port if spec.listens else None
    agent = Agent(AgentSettings(policy, spec.token, spec.host, port, spec.worker_module), files, on_own_error)
    parent.listen(on_parent_message, stopping.set)
    await stopping.wait()
    await agent.close()
