"""A pool with one worker on each node. Checkpoints are written on the supervisor's own host."""

import functools
import secrets
import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib.metadata import version
from typing import Any

from elastic_fsm.launch.plan import SCRIBE, WORKER, Plan
from elastic_fsm.launch.pool import Process
from elastic_fsm.launch.remote.agent import start_agent
from elastic_fsm.launch.remote.hosts import TPU_SLICE_LABEL, Cluster
from elastic_fsm.launch.remote.node import Node, RemoteFile
from elastic_fsm.launch.remote.seats import Member, Seats, reach
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.packing import pack_policy
from elastic_fsm.runtime.background import off_loop
from elastic_fsm.runtime.errors import ElasticRuntimeError

FORWARDED = ("JAX_", "XLA_", "LIBTPU_")
"""The supervisor's variables that reach the workers. The rest of their environment is the node's own."""

_MEGASCALE_PORT = "8081"


class NodePool:
    """We cannot restart a node. So a heal only keeps workers off a slice, and is over once the slice has nodes."""

    def __init__(
        self, cluster: Cluster, label: str | None, variables: Collection[str], plan: Plan, policy: Policy
    ) -> None:
        """`variables` are forwarded too."""
        self._cluster, self._plan, self._policy = cluster, plan, policy
        environment = {
            name: text for name, text in plan.environment.items() if name.startswith(FORWARDED) or name in variables
        }
        self._order = {"version": version("elastic-fsm"), "token": secrets.token_hex(32), "policy": pack_policy(policy)}
        order = self._order | {"role": WORKER, "environment": environment}
        self._seats = Seats(cluster, policy, order, plan.slices, plan.workers_per_slice, label)
        self._suspended: set[int] = set()
        self._modules: Mapping[str, str] = {}
        self._home: tuple[subprocess.Popen[bytes], Node] | None = None

    async def open(self, on_change: Callable[[int, bool], None], on_fault: Callable[[Exception], None]) -> None:
        def warm_and_tell(index: int, present: bool) -> None:
            for member in self._members(index):
                member.node.warm_up(self._modules)
            on_change(index, present)

        order = self._order | {"role": SCRIBE, "environment": {"JAX_PLATFORMS": "cpu"}, "host": self._cluster.home}
        process, address = await off_loop(functools.partial(start_agent, order))
        self._home = process, await reach(address, str(order["token"]), self._policy)
        self._home[1].on_loss = lambda why: on_fault(ElasticRuntimeError(f"the checkpoints' writer is lost: {why}"))
        await self._seats.open(warm_and_tell)

    def absent(self) -> frozenset[int]:
        return frozenset(range(self._plan.slices)).difference(self._seats.taken)

    def health(self) -> Mapping[int, bool | None]:
        unknown = {*self.absent(), *self._suspended.copy()}
        return {index: None if index in unknown else True for index in range(self._plan.slices)}

    def suspend(self, name: int) -> None:
        self._suspended.add(name)

    def resume(self, name: int) -> None:
        self._suspended.discard(name)

    def start_workers(self, attempt: int, slices: Sequence[int]) -> Sequence[tuple[int, Process]]:
        seats = [(place, index, member) for place, index in enumerate(slices) for member in self._members(index)]
        first, workers = seats[0][2], []
        tasks = self._plan.worker_tasks(attempt, [index for _, index, _ in seats], first.host.ip, first.node.port)
        for (place, index, member), (task, output) in zip(seats, tasks, strict=True):
            multislice = TPU_SLICE_LABEL in member.host.labels and len(slices) > 1
            variables = _megascale(first.host.ip, len(slices), place) if multislice else {}
            workers.append((index, member.node.fork(task | {"host": member.host.ip, "variables": variables}, output)))
        return workers

    def start_scribe(self) -> Process:
        assert self._home
        return self._home[1].fork(*self._plan.scribe_task())

    async def hand_over(self, file: Any, index: int) -> RemoteFile:
        return (
            file if any(member.node is file.node for member in self._members(index)) else await self.copy(file, index)
        )

    async def copy(self, file: Any, index: int) -> RemoteFile:
        if not (members := self._members(index)):
            raise ConnectionError(f"slice {index} has no node")
        return await members[hash(tuple(file.node.address)) % len(members)].node.copy(file)

    def warm_up(self, modules: Mapping[str, str]) -> None:
        self._modules = modules
        for group in self._seats.taken.values():
            for member in group.members:
                member.node.warm_up(modules)

    async def aclose(self) -> None:
        await self._seats.close()
        if self._home:
            process, node = self._home
            await node.close()
            await off_loop(process.communicate)

    def _members(self, index: int) -> Sequence[Member]:
        group = self._seats.taken.get(index)
        return group.members if group else ()


def _megascale(coordinator: str, slices: int, place: int) -> dict[str, str]:
    """What joins TPU slices into one job."""
    return {
        "MEGASCALE_COORDINATOR_ADDRESS": coordinator,
        "MEGASCALE_PORT": _MEGASCALE_PORT,
        "MEGASCALE_NUM_SLICES": str(slices),
        "MEGASCALE_SLICE_ID": str(place),
    }
