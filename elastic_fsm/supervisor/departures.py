"""Follows the hosts that have had a notice: keeps them out of the job, and lets their agents go once that is safe."""

import asyncio
import logging
from collections.abc import Callable

from elastic_fsm.coordinator.agent_client import RemoteProcess
from elastic_fsm.coordinator.checkpoints import CheckpointCoordinator
from elastic_fsm.coordinator.registry import SnapshotRegistry
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER, format_duration
from elastic_fsm.runtime.background_tasks import BackgroundTasks
from elastic_fsm.supervisor.assembly import JoinedHost, SliceAssembly

_CHECK_SECONDS = 0.1

logger = logging.getLogger("elastic_fsm")


class Departures:
    def __init__(
        self,
        policy: Policy,
        assembly: SliceAssembly,
        snapshots: SnapshotRegistry,
        checkpoints: CheckpointCoordinator,
        tasks: BackgroundTasks,
        prober: Callable[[], RemoteProcess | None],
    ) -> None:
        """`prober` gives the worker that is kept alive between attempts, and need not be waited for."""
        self._policy = policy
        self._assembly = assembly
        self._snapshots = snapshots
        self._checkpoints = checkpoints
        self._tasks = tasks
        self._prober = prober
        self._out_until: dict[JoinedHost, float] = {}  # `NEVER` for one whose agent is waiting to exit
        self._leaving: set[JoinedHost] = set()
        self._following: asyncio.Task[None] | None = None
        self._written: str | None = None  # the name of the last snapshot that was sent to storage from here

    def on_notice(self, host: JoinedHost, at_least: float = 0.0) -> None:
        """The host may live on. It stays out until the grace period, or `at_least` seconds, have passed."""
        seconds = max(self._policy.preemption.grace, at_least)
        if not host.is_noticed:
            message = "%s has a preemption notice; it stays out for %s, unless it is replaced sooner"
            logger.warning(message, host.agent.name, format_duration(seconds))
        self._keep_out(host, asyncio.get_running_loop().time() + seconds)

    def on_leaving(self, host: JoinedHost, reason: str = "its agent was told to exit") -> None:
        """The host goes for good, once that is safe."""
        if host not in self._leaving:
            logger.warning("%s is leaving (%s); it goes once its part of the job is saved", host.agent.name, reason)
        self._leaving.add(host)
        self._keep_out(host, NEVER)

    def _keep_out(self, host: JoinedHost, until: float) -> None:
        self._out_until[host] = max(until, self._out_until.get(host, until))
        host.is_noticed = True
        self._assembly.update(host.join.slice_name)
        if self._following is None or self._following.done():
            self._following = self._tasks.spawn(self._follow())

    async def _follow(self) -> None:
        while self._out_until:
            await asyncio.sleep(_CHECK_SECONDS)
            self._forget_past_notices()
            if out := [host for host in self._out_until if not self._assembly.is_in_a_slice(host)]:
                self._let_go(out)

    def _forget_past_notices(self) -> None:
        now = asyncio.get_running_loop().time()
        for host, until in list(self._out_until.items()):
            if host.agent.lost.done() or until <= now:
                del self._out_until[host]
                self._leaving.discard(host)
                host.is_noticed = False
                self._assembly.update(host.join.slice_name)

    def _let_go(self, out: list[JoinedHost]) -> None:
        """`out` are those that the job has stopped using."""
        if self._must_write_first():
            return
        for host in filter(self._leaving.__contains__, out):
            is_busy = any(process is not self._prober() for process in host.agent.processes)
            if not is_busy and not (host.agent.files and self._snapshots.is_being_read):
                host.agent.dismiss(self._policy.exit_codes.preempted, "the job has stopped using this host")

    def _must_write_first(self) -> bool:
        """Whether the newest snapshot would be lost with the hosts under notice. If so, has it written."""
        newest = self._snapshots.find_newest()
        if newest is None or newest.step <= self._checkpoints.stored_step:
            return False
        under_notice = {host.agent.name for host in self._out_until}
        if self._snapshots.survives_loss_of(lambda file: file.host in under_notice):
            return False
        if self._written != newest.name:  # after a failure, the machine has it written again
            self._written = newest.name
            self._checkpoints.write_soon()
        return True
