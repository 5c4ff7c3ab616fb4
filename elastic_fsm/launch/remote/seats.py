"""Keeps each of the job's slices filled with a group of nodes, as the cluster's nodes come and go."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from elastic_fsm.launch.remote import gate
from elastic_fsm.launch.remote.hosts import Cluster, Host, choose_label, explain_grouping, group_hosts, place_in_slice
from elastic_fsm.launch.remote.node import Node
from elastic_fsm.launch.tasks import Tasks
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime.background import in_background, off_loop
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.faults import summarize

LONGEST_SCAN_INTERVAL = 1.0

logger = logging.getLogger("elastic_fsm")


@dataclass(frozen=True)
class Member:
    host: Host
    node: Node
    let_go: Callable[[], None]


@dataclass(frozen=True)
class Group:
    name: str
    members: Sequence[Member]


async def reach(address: Sequence[Any], token: str, policy: Policy) -> Node:
    node = Node(await off_loop(functools.partial(gate.enter, address, token, policy.slices.lease)), address, policy)
    await node.answered.wait()
    return node


class Seats:
    def __init__(
        self,
        cluster: Cluster,
        policy: Policy,
        order: Mapping[str, Any],
        count: int,
        width: int | None,
        label: str | None,
    ) -> None:
        """`width` is the nodes in a slice. It and `label` are learnt from the cluster if they are None."""
        self.taken: dict[int, Group] = {}
        self._cluster, self._policy, self._order = cluster, policy, order
        self._count, self._width, self._label = count, width, label
        self._on_change: Callable[[int, bool], None] = lambda index, present: None
        self._claims: dict[tuple[str, ...], int | None] = {}  # by their hosts, each with the seat that it hopes for
        self._failed_at: dict[str, float] = {}  # by host. The cluster takes a while to find that one has died.
        self._hosts: Sequence[Host] = ()
        self._error: Exception | None = None
        self._tasks = Tasks(lambda error: logger.error("while placing nodes: %s", summarize(error)))

    async def open(self, on_change: Callable[[int, bool], None]) -> None:
        """Waits for the nodes that are there already, so that the job does not start on the quickest alone."""
        await self._scan()
        while any(seat is not None for seat in self._claims.values()):
            await self._tasks.wait_for_one()
            await self._scan()
        if self._error and not self.taken and not isinstance(self._error, TimeoutError):
            raise ElasticRuntimeError(f"no node could start a worker: {self._error}")
        if len(self.taken) < self._count:
            rule = explain_grouping(self._hosts, self._label, self._width)
            logger.warning("the cluster has %d of the job's %d slices so far (%s)", len(self.taken), self._count, rule)
        self._on_change = on_change
        self._tasks.spawn(self._keep_scanning())

    async def close(self) -> None:
        self._tasks.cancel()
        members = [member for group in self.taken.values() for member in group.members]
        await asyncio.gather(*(member.node.close() for member in members))
        for member in members:
            member.let_go()

    async def _keep_scanning(self) -> None:
        while True:
            await asyncio.sleep(min(LONGEST_SCAN_INTERVAL, self._policy.slices.poll_interval))
            with contextlib.suppress(ConnectionError):  # the nodes that we have do not need the cluster's head
                await self._scan()

    async def _scan(self) -> None:
        members = [member for group in self.taken.values() for member in group.members]
        hosts = self._hosts = await off_loop(self._cluster.hosts)
        alive = {host.id for host in hosts}
        for member in members:
            if member.host.id not in alive:
                member.node.lose("the cluster takes it for dead")
        self._label = self._label or choose_label(hosts)
        groups = group_hosts(hosts, self._label)
        self._width = self._width or max(map(len, groups.values()), default=None)
        self._claim_among(groups)

    def _claim_among(self, groups: Mapping[str, list[Host]]) -> None:
        seated, claimed = {group.name for group in self.taken.values()}, {id_ for ids in self._claims for id_ in ids}
        free = sorted(set(range(self._count)) - self.taken.keys() - set(self._claims.values()), reverse=True)
        rested = time.monotonic() - self._policy.slices.poll_interval
        for name, hosts in groups.items():
            idle = [host for host in hosts if host.id not in claimed and self._failed_at.get(host.id, rested) <= rested]
            chosen = sorted(idle, key=lambda host: host.id in self._failed_at)[: self._width]
            if free and name not in seated and len(chosen) == self._width:
                # A doubtful group is tried too, but no seat is kept for it.
                seat = None if chosen[-1].id in self._failed_at else free.pop()
                self._claims[ids := tuple(host.id for host in chosen)] = seat
                self._tasks.spawn(self._claim(name, sorted(chosen, key=place_in_slice), ids))

    async def _claim(self, name: str, hosts: list[Host], ids: tuple[str, ...]) -> None:
        members = [member for member in await asyncio.gather(*map(self._join, hosts)) if member]
        hoped_for, free = self._claims.pop(ids), set(range(self._count)) - self.taken.keys()
        whole = len(members) == len(hosts) and not any(member.node.lost.done() for member in members)
        if not (whole and free) or any(group.name == name for group in self.taken.values()):
            _dismiss(members)
            return
        index = hoped_for if hoped_for is not None and hoped_for in free else min(free)
        self.taken[index] = Group(name, members)
        for member in members:
            member.node.on_loss = functools.partial(self._on_loss, index, member.host)
        logger.info("slice %d is %s", index, f"{name}, of {len(hosts)} nodes" if len(hosts) > 1 else hosts[0])
        self._on_change(index, True)

    async def _join(self, host: Host) -> Member | None:
        order, let_go = {**self._order, "host": host.ip}, None
        try:
            place = functools.partial(self._cluster.place, host, order, self._policy.slices.probe_timeout)
            address, let_go = await off_loop(place)
            member = Member(host, await reach(address, order["token"], self._policy), let_go)
        except (OSError, ElasticRuntimeError) as error:
            if host.id not in self._failed_at:
                logger.warning("cannot use %s: %s", host, error)
            self._failed_at[host.id], self._error = time.monotonic(), error
            if let_go:
                in_background(let_go)
            return None
        self._failed_at.pop(host.id, None)
        return member

    def _on_loss(self, index: int, host: Host, reason: str) -> None:
        logger.warning("slice %d has lost %s: %s", index, host, reason)
        self._failed_at[host.id] = time.monotonic()
        group = self.taken.pop(index)
        self._on_change(index, False)
        _dismiss(group.members)


def _dismiss(members: Sequence[Member]) -> None:
    for member in members:
        member.node.on_loss = lambda reason: None
        if not member.node.lost.done():
            member.node.lose("its slice is no longer whole")
        in_background(member.let_go)
