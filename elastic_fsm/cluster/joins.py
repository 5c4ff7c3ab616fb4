"""The supervisor's port, at which agents join. Whoever starts them, a scheduler or ssh, is no concern of ours."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from elastic_fsm.cluster.compile_cache import prepare_compile_cache
from elastic_fsm.cluster.local import LocalAgent
from elastic_fsm.policy.findings import suggest
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.serialization import pack_policy
from elastic_fsm.rpc.acceptor import Acceptor
from elastic_fsm.rpc.agent_messages import Shutdown
from elastic_fsm.rpc.channel import AsyncChannel, Channel
from elastic_fsm.rpc.codec import Message, ProtocolError
from elastic_fsm.rpc.file_messages import Address
from elastic_fsm.rpc.handshake import HANDSHAKE_SECONDS, Refusal
from elastic_fsm.rpc.helper_messages import LocalAgentSpec
from elastic_fsm.rpc.join_messages import Answer, GiveNotice, Join, StillJoined, Welcome
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.supervisor.core import Supervisor
from elastic_fsm.supervisor.job import MAX_HOSTS, JobSpec

REFUSALS_LOGGED_A_MINUTE = 10

_OUT_OF_REACH = "other hosts cannot reach its loopback address; give it --address, or the --join that they have"
_JOIN_SECONDS = 120.0  # for an agent that has proved itself, to look at the run directory and offer its host

logger = logging.getLogger("elastic_fsm")


class JoinedCluster:
    has_other_hosts = True

    def __init__(self, job: JobSpec, policy: Policy, token: str, address: Address) -> None:
        self.address = address  # with the real port, once it listens
        self._job = job
        self._policy = policy
        self._token = token
        self._acceptor = Acceptor(token, HANDSHAKE_SECONDS, self._serve, self._log_refusal)
        self._storage_agent: LocalAgent | None = None
        self._is_open = True
        self._first_join = threading.Lock()
        self._has_compile_cache = False
        self._refusals = 0.0, 0  # when the present minute began, and how many it has had
        self._has_remote_host = False

    async def start(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._loop = asyncio.get_running_loop()
        self._welcome = Welcome(pack_policy(self._policy), str(self._job.run_dir), supervisor.lineage)
        try:
            self.address = self._acceptor.listen(self.address.host, self.address.port)
        except OSError as error:
            raise ElasticRuntimeError(f"cannot listen on {self.address}: {error}") from None
        logger.info("listening for agents on %s", self.address)
        self._loop.call_later(self._policy.slices.lease, self._warn_if_alone)

    def stop_starting(self) -> None:
        self._is_open = False
        self._acceptor.close()
        if self._storage_agent:
            self._storage_agent.stop_starting()

    async def release(self) -> None:
        if self._storage_agent:
            await self._storage_agent.release()

    # On a connection's own thread.

    def _serve(self, connection: socket.socket) -> None:
        connection.settimeout(_JOIN_SECONDS)
        channel = Channel(connection)
        # An agent that comes back keeps its fork servers only if it is greeted with the policy that it has.
        reloaded = self._supervisor.membership.reloaded
        channel.send(replace(self._welcome, policy=reloaded.policy) if reloaded else self._welcome)
        match request := channel.receive():
            case Join():
                with self._first_join:  # only a host can say whether the job has accelerators
                    if not self._has_compile_cache:
                        prepare_compile_cache(self._job, request.has_accelerators)
                        self._has_compile_cache = True
                channel.connection = connection.dup()  # the same channel, since more may have arrived with the request
                self._on_loop(lambda: self._admit(request, channel))
            case StillJoined() | GiveNotice():
                answer: Future[Answer] = Future()
                self._on_loop(lambda: answer.set_result(self._answer(request)))
                channel.send(answer.result(_JOIN_SECONDS))
            case _:
                raise ProtocolError(f"it sent {type(request).__name__}, which is not a request")

    def _on_loop(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the run has ended, and the loop with it
            self._loop.call_soon_threadsafe(callback)

    def _log_refusal(self, peer: str, error: OSError) -> None:
        if not isinstance(error, Refusal | ProtocolError | TimeoutError):  # it hung up, as a health check does
            return
        began, count = self._refusals if time.monotonic() < self._refusals[0] + 60 else (time.monotonic(), 0)
        self._refusals = began, count + 1
        if count < REFUSALS_LOGGED_A_MINUTE:
            more = "; no more refusals are logged this minute" * (count + 1 == REFUSALS_LOGGED_A_MINUTE)
            logger.warning("refused a connection from %s: %s%s", peer, error, more)

    # On the event loop.

    def _warn_if_alone(self) -> None:
        if self._storage_agent is None and self._is_open:
            logger.warning("no agent has joined at %s yet; each host needs `elastic-fsm agent --join`", self.address)

    def _admit(self, join: Join, channel: Channel) -> None:
        own_address, link = channel.connection.getsockname()[0], AsyncChannel(channel)
        if refusal := self._check(join):
            logger.warning("refused %s: %s", join.name, refusal)
            link.send(Shutdown(os.EX_NOPERM, f"refused: {refusal}"))
        elif self._is_open:
            self._supervisor.admit(join, link)
            self._storage_agent = self._storage_agent or self._start_storage_agent(own_address)
            return
        link.close()

    def _start_storage_agent(self, own_address: str) -> LocalAgent:
        """It waits for the first host, whose connection shows the address at which the hosts reach this one."""
        spec = LocalAgentSpec(self._token, self._welcome.policy, own_address, listens=True, worker_module=None)
        agent = LocalAgent(spec, self._policy, self._job.environment)
        self._supervisor.state.tasks.spawn(agent.start(self._supervisor))
        return agent

    def _check(self, join: Join) -> str | None:
        """Why the host cannot be used, if so. The first that is not on loopback sends away those that are."""
        hosts = self._supervisor.state.assembly.hosts
        if len(hosts) >= MAX_HOSTS:
            return f"the supervisor has {MAX_HOSTS} hosts, which is its limit"
        if _is_on_loopback(join):
            return _OUT_OF_REACH if self._has_remote_host else None
        if not self._has_remote_host:
            self._has_remote_host = True
            for host in list(hosts.values()):
                logger.warning("refused %s: %s", host.agent.name, _OUT_OF_REACH)
                host.agent.dismiss(os.EX_NOPERM, f"refused: {_OUT_OF_REACH}")
        return None

    def _answer(self, request: Message) -> Answer:
        state = self._supervisor.state
        if isinstance(request, StillJoined):
            return Answer(None if request.instance in state.assembly.hosts else "this host has been given up")
        assert isinstance(request, GiveNotice)
        if request.slice_name not in state.assembly.groups:
            names = sorted(state.assembly.groups)
            advice = f"; {suggest(request.slice_name, names)}" if names else ""
            return Answer(f"no host has joined with the slice name {request.slice_name!r}{advice}")
        for host in list(state.assembly.groups[request.slice_name]):
            state.departures.on_notice(host)
        return Answer()


def _is_on_loopback(join: Join) -> bool:
    try:
        return ipaddress.ip_address(join.ready.host).is_loopback
    except ValueError:  # --address may be a name
        return join.ready.host == "localhost"
