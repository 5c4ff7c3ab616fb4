"""The parts of an agent, and a real agent with workers that need no JAX."""

import asyncio
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from support import wait_until

from elastic_fsm import load_policy
from elastic_fsm.agent.output import MAX_LINE_BYTES, OutputPipe
from elastic_fsm.agent.processes import kill_group_when_closed, new_pipe
from elastic_fsm.cluster.agents import spawn_agent
from elastic_fsm.coordinator.agent_client import AgentClient
from elastic_fsm.machine.blame import LostWith
from elastic_fsm.policy.loader import override
from elastic_fsm.policy.serialization import pack_policy
from elastic_fsm.rpc.agent_messages import Kill, StartWorkers, WorkerPlacement
from elastic_fsm.rpc.channel import AsyncChannel, Channel
from elastic_fsm.rpc.helper_messages import LocalAgentSpec, SupervisorConnection
from elastic_fsm.rpc.process_messages import AttemptSpec
from elastic_fsm.rpc.shared_file import SharedFile

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's F_SETSIG")


def forwarded(*pieces):
    async def feed():
        pipe = OutputPipe((heard := []).append)
        writer = pipe.take_writer()
        for piece in pieces:
            await asyncio.to_thread(os.write, writer.fd, piece)
        pipe.close()
        return heard

    return asyncio.run(feed())


def test_output_comes_in_whole_lines_and_then_the_rest():
    assert forwarded(b"a ", b"line\r", b"\nno end") == [b"a line\r\n", b"no end"]


def test_an_endless_line_comes_in_bounded_pieces():
    heard = forwarded(b"x" * 5 * MAX_LINE_BYTES)
    assert (sum(map(len, heard)), max(map(len, heard)) < 2 * MAX_LINE_BYTES) == (5 * MAX_LINE_BYTES, True)


@linux_only
def test_a_whole_process_group_dies_when_its_pipe_is_closed():
    pipe = new_pipe()
    with subprocess.Popen(["sh", "-c", "sleep 600 & wait"], pass_fds=[pipe[0].fd], process_group=0) as shell:
        [child] = wait_until(psutil.Process(shell.pid).children)
        kill_group_when_closed(shell.pid, pipe)
        del pipe
        assert shell.wait(60) == -signal.SIGKILL
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


WORKER = """
from elastic_fsm.rpc.process_messages import ReadyToExit

def main(channel, policy, spec):
    print("hello")
    channel.send(ReadyToExit())
    channel.receive()
"""


class RealAgent:
    def __init__(self, folder):
        (folder / "idle_worker.py").write_text(WORKER)
        self.policy = override(load_policy("pause_resume"), {"timeouts": {"drain": "2s"}}, "test")
        path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
        self.process, self.parent = spawn_agent(os.environ | {"PYTHONPATH": path})
        self.parent.send(LocalAgentSpec("token", pack_policy(self.policy), "127.0.0.1", False, "idle_worker"))
        self.output = []

    def connect(self):
        ours, theirs = socket.socketpair()
        self.parent.send(SupervisorConnection(SharedFile(theirs.detach())))
        ready = (channel := Channel(ours)).receive()
        self.client = AgentClient("host", AsyncChannel(channel), ready, self.policy, lambda *x: self.output.append(x))

    async def start_worker(self):
        worker, is_up = self.client.new_process("rank 0"), asyncio.Event()
        worker.on_message = lambda message: is_up.set()
        attempt = AttemptSpec(1, (), ((0, 1),), 1, 1, "127.0.0.1", 0, None, "")
        self.client.send(StartWorkers(attempt, (WorkerPlacement(worker.number, 0, ()),)))
        await is_up.wait()
        await self.client.sync()
        return worker


@pytest.fixture
def agent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    real = RealAgent(tmp_path)
    with real.process:
        yield real
        real.parent.close()


def test_an_agent_that_is_told_to_end_is_lost_before_its_worker_is(agent):
    """Otherwise the next attempt would start on it, and one loss would cost two retries."""

    async def scenario():
        agent.connect()
        worker = await agent.start_worker()
        agent.parent.close()
        return (await worker.exited).description

    assert asyncio.run(scenario()) == "was lost with its host (its agent is shutting down)"
    assert ("rank 0", b"hello\n", "stdout") in agent.output


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_fork_server_that_is_killed_or_frozen_is_replaced(agent, number):
    async def scenario():
        agent.connect()
        first = await agent.start_worker()
        fork_server = psutil.Process(first.pid).parent()
        fork_server.send_signal(number)
        if number == signal.SIGSTOP:
            wait_until(lambda: fork_server.status() == psutil.STATUS_STOPPED)
            agent.client.send(Kill((first.number,)))
        assert (await first.exited).lost_with is LostWith.FORK_SERVER
        second = await agent.start_worker()
        assert psutil.Process(second.pid).parent() != fork_server

    asyncio.run(scenario())


def test_the_private_names_of_jax_are_where_we_look_for_them():
    script = """
from elastic_fsm.training import jax_patches
assert jax_patches.cache_compilations_of_every_process()
assert jax_patches.bind_gloo_to("127.0.0.1")
assert jax_patches.find("jax._src.dispatch", "runtime_tokens").clear
jax_patches.find("jax._src.distributed", "global_state").coordinator_address
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
