"""The supervisor without its surroundings: no socket, file, signal or process is touched here or below.

It needs only an event loop and a `Link` to each agent, so the same code runs for real and in the simulation.
"""

import asyncio
import collections
import functools
from collections.abc import Callable

from elastic_fsm.coordinator.agent_client import OutputSink
from elastic_fsm.coordinator.checkpoints import CheckpointCoordinator
from elastic_fsm.coordinator.handover import Handover, find_snapshot
from elastic_fsm.coordinator.registry import SnapshotRegistry
from elastic_fsm.machine import events, timing
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import Outcome
from elastic_fsm.rpc.channel import Link
from elastic_fsm.rpc.join_messages import Join
from elastic_fsm.rpc.storage_messages import StorageSpec
from elastic_fsm.runtime import endings
from elastic_fsm.runtime.driver import Driver
from elastic_fsm.runtime.history import History
from elastic_fsm.runtime.hosts_file import KnownHosts
from elastic_fsm.runtime.journal import Line
from elastic_fsm.supervisor.assembly import SliceAssembly
from elastic_fsm.supervisor.executor import SupervisorExecutor
from elastic_fsm.supervisor.health import SliceHealth
from elastic_fsm.supervisor.host_records import HostRecords
from elastic_fsm.supervisor.job import JobSpec
from elastic_fsm.supervisor.membership import Membership
from elastic_fsm.supervisor.state import SupervisorState


class Supervisor:
    def __init__(
        self,
        job: JobSpec,
        policy: Policy,
        *,
        history: History,
        storage: StorageSpec,
        now: Callable[[], float],
        record: Callable[[Line], None],
        output: OutputSink,
        known_hosts: KnownHosts | None = None,
        save_hosts: Callable[[KnownHosts], None] = lambda known: None,
    ) -> None:
        """`now` gives Unix time, and `record` takes the journal's lines. None of these functions may block.

        `known_hosts` is for a job whose hosts join it. Without it, the slices are on the supervisor's own host.
        """
        self.membership = Membership(policy, job.slices, output)
        snapshots = SnapshotRegistry(self.membership)
        checkpoints = CheckpointCoordinator(
            policy,
            storage,
            history,
            self.membership,
            snapshots,
            self.post,
            lambda: self.driver.state.budget.first_start,
        )
        known = known_hosts or KnownHosts()
        self.lineage = known.lineage
        self._records = HostRecords(known.records, now())
        self.state = SupervisorState(
            policy=policy,
            job=job,
            post=self.post,
            membership=self.membership,
            health=SliceHealth(policy, job.slices, self.membership, self._records if known_hosts else None, now),
            snapshots=snapshots,
            checkpoints=checkpoints,
            assembly=SliceAssembly(
                policy, self.membership, self.post, job.slices, job.workers_per_slice or 1, known.slices
            ),
            handover=Handover(self.lineage, storage, checkpoints.identity, self.membership) if known_hosts else None,
            step=history.step,
            saved_at=history.saved_at,
            has_stepped=history.step > 0,
        )
        self.executor: SupervisorExecutor = SupervisorExecutor(self.state, lambda: self.driver.state)
        self.driver: Driver = Driver(policy, self.executor.tell_listeners, record, now)
        self.driver.on_reload = self.membership.share_policy
        self._history = history
        self._events: collections.deque[tuple[events.Event, BaseException | None]] = collections.deque()
        self._wakeup = asyncio.Event()
        self._save_hosts = save_hosts
        self._hosts_save: asyncio.Handle | None = None
        self._records.on_change = self.state.assembly.on_new_index = self._save_hosts_soon
        self.state.assembly.gathering.lacks_snapshot = self._lacks_snapshot
        if known_hosts and history.checkpoint_dir == job.checkpoint_dir:
            self._expect_hosts_back()

    def admit(self, join: Join, link: Link) -> None:
        """Takes in a host whose agent has passed the handshake."""
        host = self.state.assembly.admit(join, link)
        host.agent.on_leaving = functools.partial(self.state.departures.on_leaving, host)

    def post(self, event: events.Event, cause: BaseException | None = None) -> None:
        """Queues an event for the machine. Call it on the event loop."""
        self._events.append((event, cause))
        self._wakeup.set()

    async def run(self) -> BaseException | None:
        """Drives the machine until the run has ended. Gives what the caller must raise, or None if it is complete."""
        driver, history, state = self.driver, self._history, self.state
        work_left = history.outcome is not Outcome.COMPLETED
        driver.handle(self.executor, history.started(state.job.slices, work_left, supervised=True))
        while not driver.state.closed:
            if self._events:
                driver.handle(self.executor, *self._events.popleft())
            elif (wait := driver.seconds_until_due()) <= 0:
                driver.do_what_is_due(self.executor)
            else:
                await self._sleep(wait)
                if driver.seconds_until_due() < -timing.PAUSE_SECONDS and not self._events:
                    await self._sleep(timing.PAUSE_SECONDS)
        state.tasks.cancel()
        state.checkpoints.tasks.cancel()
        error = endings.ending_error(state.policy, driver.state, driver.verdict, driver.cause)
        if error:
            endings.warn_of_unsaved_steps(self.executor.step, state.checkpoints.stored_step)
        return error

    async def wait_for_scripts(self) -> int:
        """After a complete run: waits for the rest of each script, and gives the job's exit code."""
        timeout = timing.epilogue_timeout(self.state.policy, self.driver.state.job_end, self.driver.now())
        return await self.executor.wait_for_scripts(timeout)

    def _expect_hosts_back(self) -> None:
        """The last supervisor's hosts may still hold the newest snapshot. If it died, they are sure to come."""
        agents, assembly = self.membership.agents.values(), self.state.assembly
        self.state.snapshots.find_inherited = lambda: find_snapshot(agents, self.lineage, self._history)
        if self._history.was_cut_short:
            assembly.gathering.expected = assembly.indices.keys()

    def _lacks_snapshot(self) -> bool:
        """Whether the hosts that are here hold only a part of a snapshot that is ahead of the disk."""
        snapshots = self.state.snapshots
        if newest := snapshots.find_newest():
            return newest.step > self.state.checkpoints.stored_step and snapshots.copies(newest) is None
        return any(
            record.lineage == self.lineage and record.step > self.state.checkpoints.stored_step
            for agent in self.membership.agents.values()
            for record in agent.records
        )

    def _save_hosts_soon(self) -> None:
        """Changes that come together share one write."""

        def save() -> None:
            self._hosts_save = None
            self._save_hosts(KnownHosts(self.lineage, self.state.assembly.indices, dict(self._records.by_host)))

        self._hosts_save = self._hosts_save or asyncio.get_running_loop().call_soon(save)

    async def _sleep(self, seconds: float) -> None:
        """Until an event is posted, at the latest."""
        self._wakeup.clear()
        timer = asyncio.get_running_loop().call_later(seconds, self._wakeup.set)
        await self._wakeup.wait()
        timer.cancel()
