"""The agent on the supervisor's own host. It publishes the checkpoints and, on a single machine, runs every worker."""

import asyncio
import functools
import logging
import socket
import subprocess
from collections.abc import Mapping, Sequence

from elastic_fsm.agent.processes import kill_and_reap, kill_group_when_closed, new_pipe
from elastic_fsm.cluster.agents import spawn_agent
from elastic_fsm.cluster.compile_cache import prepare_compile_cache
from elastic_fsm.cluster.gpus import count_gpus, share_out_gpus
from elastic_fsm.coordinator.agent_client import AgentClient
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.serialization import pack_policy
from elastic_fsm.rpc import handshake
from elastic_fsm.rpc.agent_messages import AgentReady
from elastic_fsm.rpc.channel import AsyncChannel, Channel
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.helper_messages import WORKER_MODULE, FileKept, FilesReleased, LocalAgentSpec, SupervisorConnection
from elastic_fsm.rpc.shared_file import SharedFile
from elastic_fsm.runtime.background import off_loop
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.supervisor.core import Supervisor
from elastic_fsm.supervisor.job import JobSpec
from elastic_fsm.supervisor.membership import Membership, WorkerSlot

_HOST_NAME = "this host"
_LOOPBACK = "127.0.0.1"

logger = logging.getLogger("elastic_fsm")


class LocalAgent:
    """Keeps one agent running here, and holds its files open too, so that its death loses no snapshot."""

    def __init__(
        self,
        spec: LocalAgentSpec,
        policy: Policy,
        environment: Mapping[str, str],
        gpus_by_slice: Sequence[Sequence[tuple[int, ...]]] = (),
    ) -> None:
        """`gpus_by_slice` has an entry for each worker of each slice that runs here."""
        self._spec = spec
        self._policy = policy
        self._environment = environment
        self._gpus_by_slice = gpus_by_slice
        self._files: dict[str, SharedFile] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._task: asyncio.Task[None] | None = None

    async def start(self, supervisor: Supervisor) -> None:
        membership = supervisor.membership
        agent = await self._start_agent(membership)
        if agent is None and self._process and (code := await off_loop(self._process.wait)) > 0:
            raise ElasticRuntimeError(f"this host's agent exited with code {code} as it started")
        self._task = asyncio.create_task(self._keep_running(membership, agent))

    def stop_starting(self) -> None:
        if self._task:
            self._task.cancel()

    async def release(self) -> None:
        self._kill_agent()
        self._files.clear()

    async def _keep_running(self, membership: Membership, agent: AgentClient | None) -> None:
        """The machine bounds this: each loss of workers costs a retry, and `timeouts.wait` runs meanwhile."""
        while True:
            if agent:
                await asyncio.shield(agent.lost)
            if (agent := await self._start_agent(membership)) is None:
                await asyncio.sleep(self._policy.slices.poll_interval)

    async def _start_agent(self, membership: Membership) -> AgentClient | None:
        self._kill_agent()
        kill_on_close_pipe = new_pipe()
        self._process, parent = spawn_agent(self._environment, pass_fds=[kill_on_close_pipe[0].fd])
        kill_group_when_closed(self._process.pid, kill_on_close_pipe)
        self._kill_on_close_pipe = kill_on_close_pipe[1]  # only held open: closing it kills the agent
        del kill_on_close_pipe
        ours, theirs = socket.socketpair()
        self._channel = AsyncChannel(parent)
        self._channel.listen(self._on_message, lambda: None)
        self._channel.send(self._spec)
        for name, file in self._files.items():
            self._channel.send(FileKept(name, file))
        self._channel.send(SupervisorConnection(SharedFile(theirs.detach())))
        try:
            channel, ready = await off_loop(functools.partial(self._await_agent, ours))
        except OSError as error:
            logger.warning("this host's agent did not start (%s); starting another", error)
            self._kill_agent()
            return None
        agent = membership.add_agent(_HOST_NAME, AsyncChannel(channel), ready, has_storage=True)
        for index, workers in enumerate(self._gpus_by_slice):
            membership.add_slice(index, [WorkerSlot(agent, gpus) for gpus in workers])
        return agent

    def _await_agent(self, connection: socket.socket) -> tuple[Channel, AgentReady]:
        with connection:
            channel = Channel(connection.dup())
        channel.connection.settimeout(min(self._policy.timeouts.resume, handshake.LONGEST_TIMEOUT))
        ready = channel.receive()
        assert isinstance(ready, AgentReady)
        return channel, ready

    def _kill_agent(self) -> None:
        if self._process:
            kill_and_reap(self._process)
            self._channel.read_available()  # the last files that it kept
            self._channel.close()

    def _on_message(self, message: Message) -> None:
        match message:
            case FileKept():
                self._files[message.name] = message.file
            case FilesReleased():
                for name in message.names:
                    self._files.pop(name, None)


class LocalCluster(LocalAgent):
    """Every slice is on this machine. Nothing listens on a port but JAX itself, on loopback."""

    has_other_hosts = False

    def __init__(self, job: JobSpec, policy: Policy) -> None:
        gpus, each = share_out_gpus(job, count_gpus(job.environment)), job.workers_per_slice or 1
        self._has_gpus = any(gpus)
        spec = LocalAgentSpec(
            handshake.new_token(), pack_policy(policy), _LOOPBACK, listens=False, worker_module=WORKER_MODULE
        )
        by_slice = [gpus[first : first + each] for first in range(0, len(gpus), each)]
        super().__init__(spec, policy, job.environment, by_slice)

    async def start(self, supervisor: Supervisor) -> None:
        prepare_compile_cache(supervisor.state.job, self._has_gpus)
        await super().start(supervisor)
