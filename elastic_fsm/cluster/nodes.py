"""Keeps agents running on enough of a cluster's nodes to fill the job's slices, as nodes come and go."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from elastic_fsm.cluster import hosts as grouping
from elastic_fsm.cluster.hosts import Host, NodeProvider
from elastic_fsm.cluster.joins import JoinedCluster
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.rpc import handshake
from elastic_fsm.rpc.file_messages import Address
from elastic_fsm.rpc.helper_messages import JoinSpec
from elastic_fsm.runtime.background import in_background, off_loop
from elastic_fsm.runtime.background_tasks import BackgroundTasks
from elastic_fsm.runtime.error_to_event import summarize
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.supervisor.assembly import JoinedHost
from elastic_fsm.supervisor.core import Supervisor
from elastic_fsm.supervisor.job import JobSpec

FORWARDED_PREFIXES = ("JAX_", "XLA_", "LIBTPU_")
"""The supervisor's variables that reach the workers. The rest of their environment is the node's own."""

LONGEST_SCAN_INTERVAL = 1.0
PROVIDER_SILENCE_SECONDS = 15.0

_NOTICE_SECONDS = 3 * LONGEST_SCAN_INTERVAL  # it is renewed for as long as its cause lasts
_JOIN_CHECK_SECONDS = 0.05

logger = logging.getLogger("elastic_fsm")


@dataclass
class _Node:
    slice_name: str
    joined: JoinedHost | None = None  # None while its agent starts


class NodeCluster(JoinedCluster):
    """One agent and one worker on each node. The agents join as any others do, with a token of this launch's own."""

    def __init__(
        self, provider: NodeProvider, job: JobSpec, policy: Policy, label: str | None, variables: Collection[str]
    ) -> None:
        """`label` names each node's slice, and is learnt from the nodes if it is None. `variables` are forwarded."""
        super().__init__(job, policy, handshake.new_token(), Address(provider.own_address, 0))
        self._provider = provider
        self._label = label
        self._width = job.workers_per_slice or 0  # learnt from the nodes if it is not given
        self._environment = {
            name: text
            for name, text in job.environment.items()
            if name.startswith(FORWARDED_PREFIXES) or name in variables
        }
        self._nodes: dict[str, _Node] = {}  # by the id of their host
        self._releases: dict[str, Callable[[], None]] = {}  # each gives a node back to the provider, and may block
        self._failed_at: dict[str, float] = {}  # by host, since the provider is slow to learn that one has died
        self._hosts: Sequence[Host] = ()
        self._listed_at = time.monotonic()
        self._last_error: Exception | None = None
        self._tasks = BackgroundTasks(lambda error: logger.error("could not place a node: %s", summarize(error)))

    async def start(self, supervisor: Supervisor) -> None:
        """Waits for the nodes that are there already, so that the job does not start on the quickest alone."""
        await super().start(supervisor)
        self._assembly = supervisor.state.assembly
        await self._start_agents_and_wait()
        if self._failed_at:  # a provider lists a dead node for a while, and a free one may take its place
            await self._start_agents_and_wait()
        self._assembly.gathering.end()
        count = len(supervisor.membership.slices)
        if self._last_error and not count and not isinstance(self._last_error, TimeoutError):
            raise ElasticRuntimeError(f"no node could start a worker: {self._last_error}")
        if count < self._job.slices:
            rule = grouping.explain_grouping(self._hosts, self._label, self._width)
            message = "the cluster has %d of the job's %d slices so far (%s); watching for more nodes"
            logger.warning(message, count, self._job.slices, rule)
        self._tasks.spawn(self._keep_scanning())
        self._tasks.spawn(self._watch_provider())

    def stop_starting(self) -> None:
        self._tasks.cancel()
        super().stop_starting()

    async def release(self) -> None:
        await super().release()
        await asyncio.wait([asyncio.wrap_future(in_background(self._release_all))], timeout=self._policy.slices.lease)

    async def _start_agents_and_wait(self) -> None:
        await self._scan()
        while any(not node.joined and host not in self._failed_at for host, node in self._nodes.items()):
            await asyncio.sleep(_JOIN_CHECK_SECONDS)

    def _release_all(self) -> None:
        for release in self._releases.values():
            release()

    async def _keep_scanning(self) -> None:
        while True:
            await asyncio.sleep(min(LONGEST_SCAN_INTERVAL, self._policy.slices.poll_interval))
            with contextlib.suppress(ConnectionError):
                await self._scan()

    async def _watch_provider(self) -> None:
        """Ray ends every node about a minute after its head has gone, so the head's silence is a notice for all."""
        silent_checks = 0  # counted, and not timed, so that a pause of the supervisor is not taken for it
        while True:
            listed_at = self._listed_at
            await asyncio.sleep(LONGEST_SCAN_INTERVAL)
            silent_checks = silent_checks + 1 if self._listed_at == listed_at else 0
            if silent_checks * LONGEST_SCAN_INTERVAL >= PROVIDER_SILENCE_SECONDS:
                hosts = list(self._assembly.hosts.values())
                if not all(host.is_noticed for host in hosts):
                    logger.warning("the cluster's head does not answer; saving, in case it ends every node")
                for host in hosts:
                    self._supervisor.state.departures.on_notice(host, _NOTICE_SECONDS)

    async def _scan(self) -> None:
        joined = {host_id: node.joined for host_id, node in self._nodes.items() if node.joined}
        self._hosts = await off_loop(self._provider.hosts)
        self._listed_at = time.monotonic()
        alive = {host.id: host for host in self._hosts}
        for host_id, host in joined.items():
            if host_id not in alive:
                host.agent.disconnect("the cluster reports it dead")
            elif alive[host_id].is_draining and not host.agent.lost.done():
                self._supervisor.state.departures.on_leaving(host, "the cluster is draining it")
        self._label = self._label or grouping.choose_label(self._hosts)
        candidates = grouping.group_hosts(list(filter(self._is_usable, self._hosts)), self._label)
        self._learn_width(candidates)
        wanted = self._choose(candidates)
        for host_id, name in wanted.items():
            if host_id not in self._nodes:
                self._nodes[host_id] = _Node(name)
                self._tasks.spawn(self._run_agent(alive[host_id], name))
        self._dismiss_unless_needed(node.joined for host_id, node in self._nodes.items() if host_id not in wanted)

    def _dismiss_unless_needed(self, unwanted: Iterable[JoinedHost | None]) -> None:
        """A node that holds a part of a snapshot is kept for that, and one under notice in case it lives on."""
        for host in filter(None, unwanted):
            if not (
                host.agent.files or host.is_noticed or host.agent.lost.done() or self._assembly.is_in_a_slice(host)
            ):
                host.agent.dismiss(0, "its slice is no longer whole")

    def _is_usable(self, host: Host) -> bool:
        if host.is_draining:
            return False
        if node := self._nodes.get(host.id):
            return not (node.joined and (node.joined.is_noticed or node.joined.agent.lost.done()))
        return time.monotonic() >= self._failed_at.get(host.id, -NEVER) + self._policy.slices.poll_interval

    def _learn_width(self, candidates: Mapping[str, list[Host]]) -> None:
        """A slice's nodes may appear one by one, so it widens once that leaves the job as many slices as it has."""
        if self._job.workers_per_slice:
            return
        sizes = sorted(
            (sum(host.id not in self._failed_at for host in hosts) for hosts in candidates.values()), reverse=True
        )
        enough = max(1, len(self._supervisor.membership.slices))
        if len(sizes) >= enough and (width := sizes[enough - 1]) > self._width:
            if self._width:
                logger.info("more nodes have appeared; each slice now has %d", width)
            self._width = width
            self._assembly.set_width(width)

    def _choose(self, candidates: Mapping[str, list[Host]]) -> dict[str, str]:
        """The nodes that should have an agent, each with its slice's name."""
        wanted: dict[str, str] = {}
        missing = self._job.slices
        in_use = {
            node.slice_name
            for node in self._nodes.values()
            if node.joined and self._assembly.is_in_a_slice(node.joined)
        }
        started = {node.slice_name for node in self._nodes.values()}
        for name in sorted(candidates, key=lambda name: (name not in in_use, name not in started)):
            hosts = sorted(candidates[name], key=lambda host: (host.id not in self._nodes, host.id in self._failed_at))
            if missing and len(chosen := hosts[: self._width]) == self._width > 0:
                wanted |= {host.id: name for host in chosen}
                # A group with a node that has failed before is tried too, but no slice is kept waiting for it.
                missing -= not any(host.id in self._failed_at for host in chosen)
        return wanted

    async def _run_agent(self, host: Host, name: str) -> None:
        """Returns once the node has been given back."""
        spec = JoinSpec(
            self.address,
            self._token,
            name,
            str(host),
            host.place,
            host.ip,
            rejoins=False,
            environment=self._environment,
        )
        timeout = self._policy.slices.probe_timeout
        try:
            self._releases[host.id] = await off_loop(lambda: self._provider.start_agent(host, spec, timeout))
            joined = self._nodes[host.id].joined = await self._wait_for_join(spec, timeout)
        except (OSError, ElasticRuntimeError) as error:
            if host.id not in self._failed_at:
                logger.warning("cannot use %s (%s); trying it again later", host, error)
            self._last_error = error
        else:
            self._failed_at.pop(host.id, None)
            await asyncio.shield(joined.agent.closed)
        self._failed_at[host.id] = time.monotonic()
        del self._nodes[host.id]
        if release := self._releases.pop(host.id, None):
            in_background(release)

    async def _wait_for_join(self, spec: JoinSpec, timeout: float) -> JoinedHost:
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            for host in self._assembly.groups.get(spec.slice_name, ()):
                if host.join.name == spec.name:
                    return host
            await asyncio.sleep(_JOIN_CHECK_SECONDS)
        raise ElasticRuntimeError(
            f"its agent did not reach {self.address} ({self._policy.cite('slices.probe_timeout')})"
        )
