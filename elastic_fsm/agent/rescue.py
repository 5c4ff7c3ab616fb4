"""Gets the newest snapshot into storage when its supervisor has gone, and no other has come.

The supervisor named a few agents as rescuers. An agent that is about to exit asks them in order, and the first that
can takes the coordinator's place for one checkpoint.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable
from pathlib import Path

from elastic_fsm.agent.core import Agent
from elastic_fsm.agent.dialing import sees_run_dir
from elastic_fsm.coordinator.agent_client import AgentClient
from elastic_fsm.coordinator.checkpoint_write import CheckpointWrite
from elastic_fsm.coordinator.handover import find_snapshot
from elastic_fsm.coordinator.registry import SnapshotRegistry
from elastic_fsm.machine import timing
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.rpc import handshake
from elastic_fsm.rpc.agent_messages import AgentReady, Attach
from elastic_fsm.rpc.channel import AsyncChannel, Channel
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.file_messages import Address
from elastic_fsm.rpc.handover_messages import RescueEnded, RescuePlan, RescueWanted
from elastic_fsm.rpc.storage_messages import BeginCheckpoint, StorageSpec
from elastic_fsm.runtime import journal
from elastic_fsm.runtime.background import off_loop
from elastic_fsm.runtime.background_tasks import BackgroundTasks
from elastic_fsm.runtime.error_to_event import summarize
from elastic_fsm.runtime.history import History, read_history
from elastic_fsm.runtime.lock import is_locked, lock_run_dir

_SUPERVISED = RescueEnded(True, "nothing is saved from here, since the run still has a supervisor")

logger = logging.getLogger("elastic_fsm")


class Rescue:
    """One agent's part in it: it asks for a rescue, lends its files to a rescuer, and may be one."""

    def __init__(self, agent: Callable[[], Agent | None], tasks: BackgroundTasks) -> None:
        self.plan: RescuePlan | None = None
        self.is_unsupervised = asyncio.Event()
        self.is_unsupervised.set()
        self._agent = agent
        self._tasks = tasks
        self._writing: asyncio.Task[RescueEnded] | None = None

    async def ask(self) -> None:
        """Returns once this host's files are no longer needed, or nobody can save them."""
        agent, outcome = self._agent(), "the newest snapshot is not saved, since no rescuer could be reached"
        if not (agent and self.plan and agent.files.records):
            return
        timeout = timing.rescue_timeout(agent.settings.policy)
        for rescuer in self.plan.rescuers:
            with contextlib.suppress(OSError):
                channel, answer = await off_loop(functools.partial(_request, agent, rescuer, RescueWanted(), timeout))
                channel.close()
                assert isinstance(answer, RescueEnded)
                outcome = answer.outcome
                if answer.is_settled:
                    break
            if not agent.files.records:  # a rescuer has saved them, and released them
                outcome = "the newest snapshot is in storage"
                break
        logger.warning("%s", outcome)
        if self._writing:  # for another agent
            await asyncio.wait([self._writing])

    def on_request(self, request: Message, channel: Channel) -> None:
        """For what other agents send to this one's port."""
        self._tasks.spawn(self._answer(request, AsyncChannel(channel)))

    async def _answer(self, request: Message, link: AsyncChannel) -> None:
        agent = self._agent()
        assert agent
        with contextlib.suppress(TimeoutError):  # the asker may only have noticed the loss first
            await asyncio.wait_for(self.is_unsupervised.wait(), timing.rescue_answer_delay(agent.settings.policy))
        if not self.is_unsupervised.is_set():
            link.send(_SUPERVISED)
        elif isinstance(request, Attach):
            agent.attach(link, on_message=lambda message: None, on_close=lambda: None)
            agent.send(agent.describe())
            return
        elif self.plan and self.plan.holders:
            if self._writing is None or self._writing.done():
                self._writing = self._tasks.spawn(_Rescuer(agent, self.plan).run())
            link.send(await asyncio.shield(self._writing))
        link.close()


class _Rescuer:
    """It is the `Hosts` of its one write."""

    def __init__(self, agent: Agent, plan: RescuePlan) -> None:
        self.agents: dict[str, AgentClient] = {}
        self._agent = agent
        self._policy = agent.settings.policy
        self._plan = plan
        self._own: AgentClient | None = None

    async def storage_agent(self) -> AgentClient:
        assert self._own
        return self._own

    async def run(self) -> RescueEnded:
        seconds = self._policy.timeouts.save
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(self._disconnect)
                async with asyncio.timeout(None if seconds == NEVER else seconds):
                    return await self._write(stack)
        except Exception as error:
            return RescueEnded(False, f"the newest snapshot could not be saved: {summarize(error)}")

    async def _write(self, stack: contextlib.ExitStack) -> RescueEnded:
        plan = self._plan
        run_dir, history = Path(plan.run_dir), History()
        if has_run_dir := await off_loop(functools.partial(sees_run_dir, plan.run_dir, plan.lineage)):
            history = await off_loop(functools.partial(read_history, run_dir / journal.FILE_NAME))
            if not await off_loop(functools.partial(is_locked, run_dir)):
                await off_loop(lambda: stack.enter_context(lock_run_dir(run_dir, is_rescue=True)))
            elif history.launch_has_attempt:  # otherwise it is a new supervisor, which the hosts have not reached
                return _SUPERVISED
        elif plan.location is None or await off_loop((run_dir / journal.FILE_NAME).exists):
            reason = f"{run_dir} cannot be seen from this host, or its run has been rewound or replaced"
            return RescueEnded(False, f"the newest snapshot is not saved: {reason}")
        if any(await asyncio.gather(*map(self._connect, plan.holders))):
            return _SUPERVISED
        # With no lock to go by, a minority may only be cut off from a run that goes on.
        if not has_run_dir and 2 * len(self.agents) < len(plan.holders):
            return RescueEnded(False, "the newest snapshot is not saved: most of its hosts cannot be reached")
        if (snapshot := find_snapshot(self.agents.values(), plan.lineage, history)) is None:
            return RescueEnded(False, "no snapshot is saved: the hosts that are left do not hold all of the newest")
        storage, newest_step = await off_loop(functools.partial(_look_at_storage, plan))
        outcome = f"the snapshot of step {snapshot.step} is not needed, since step {newest_step} is in storage"
        if snapshot.step > newest_step:
            write = CheckpointWrite(snapshot, self, SnapshotRegistry(self), without_access=set())
            published = await write.run(BeginCheckpoint(storage, plan.run, snapshot.step, snapshot.name))
            outcome = f"the agents have saved the snapshot of step {snapshot.step} as {published.path}"
        for agent in self.agents.values():
            agent.release(set(agent.files))
        await asyncio.wait([agent.sync() for agent in self.agents.values()])
        return RescueEnded(True, outcome)

    async def _connect(self, holder: Address) -> bool:
        """Says whether that host still hears from a supervisor."""
        timeout = 2 * timing.rescue_answer_delay(self._policy) + self._policy.slices.lease
        try:
            channel, ready = await off_loop(functools.partial(_request, self._agent, holder, Attach(), timeout))
        except OSError:
            return False
        if not isinstance(ready, AgentReady):
            channel.close()
            return True
        client = AgentClient(str(holder), AsyncChannel(channel), ready, self._policy, output=lambda *_: None)
        client.on_loss = functools.partial(self.agents.__delitem__, client.name)
        self.agents[client.name] = client
        if holder == self._agent.address:
            self._own = client
        return False

    def _disconnect(self) -> None:
        for agent in list(self.agents.values()):
            agent.disconnect("the rescue is over")


def _request(agent: Agent, address: Address, request: Message, timeout: float) -> tuple[Channel, Message]:
    settings = agent.settings
    channel = Channel(
        handshake.connect(address.host, address.port, settings.token, timeout, settings.policy.slices.lease)
    )
    try:
        channel.send(request)
        return channel, channel.receive()
    except OSError:
        channel.close()
        raise


def _look_at_storage(plan: RescuePlan) -> tuple[StorageSpec, int]:
    """The storage as this host sees it, and its newest step."""
    from elastic_fsm.checkpoint.storage import Storage, storage_spec  # an agent has no other use for its imports

    return storage_spec(Path(plan.run_dir), plan.location), max(Storage(plan.run_dir, plan.location).steps(), default=0)
