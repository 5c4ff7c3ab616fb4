"""Keeps an agent joined to a supervisor on another host, through silences, and from one supervisor to the next.

When the connection is silent, the agent stops its processes until the supervisor confirms that the host still counts.
When it ends, the agent kills them, keeps the snapshots, and dials again. If nobody answers in time, the agents write
their newest snapshot to storage, and exit.
"""

import asyncio
import functools
import logging
import os
import secrets
import shutil
import signal
import tempfile
from collections.abc import Coroutine, Iterable
from pathlib import Path
from typing import Any, TypeVar

from elastic_fsm.agent import dialing
from elastic_fsm.agent.core import Agent, AgentSettings
from elastic_fsm.agent.processes import has_accelerators
from elastic_fsm.agent.rescue import Rescue
from elastic_fsm.agent.workspace import Workspace
from elastic_fsm.checkpoint.host_files import HostFiles
from elastic_fsm.machine import timing
from elastic_fsm.machine.observation import CTRL_C
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER, format_duration
from elastic_fsm.policy.serialization import unpack_policy
from elastic_fsm.rpc.agent_messages import Leaving, Shutdown, WorkingCopyKept
from elastic_fsm.rpc.channel import AsyncChannel, Channel
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.handover_messages import KeepRecord
from elastic_fsm.rpc.handshake import HANDSHAKE_SECONDS, Refusal
from elastic_fsm.rpc.helper_messages import WORKER_MODULE, JoinSpec
from elastic_fsm.rpc.join_messages import Join, StillJoined, Welcome
from elastic_fsm.rpc.lease import Lease
from elastic_fsm.rpc.server import Server
from elastic_fsm.runtime import signals
from elastic_fsm.runtime.background import off_loop
from elastic_fsm.runtime.background_tasks import BackgroundTasks, report_loop_errors
from elastic_fsm.runtime.limits import allow_many_open_files

FIRST_WAIT_SECONDS = 600.0
"""For the first supervisor, since only that can tell the agent the policy."""

_REDIAL_SECONDS = 0.25

_Result = TypeVar("_Result")

logger = logging.getLogger("elastic_fsm")


class JoiningAgent:
    def __init__(self, spec: JoinSpec, workspace: Workspace | None = None) -> None:
        self._spec = spec
        self._workspace = workspace
        self._instance = secrets.token_hex(8)
        self._loop = asyncio.get_running_loop()
        self._tasks = BackgroundTasks(self._on_own_error)
        self._compile_cache = Path(tempfile.gettempdir(), f"elastic-fsm-{secrets.token_hex(8)}")  # made when needed
        self._agent: Agent | None = None  # until a supervisor has told it the policy
        self._rescue = Rescue(lambda: self._agent, self._tasks)
        self._lease: Lease | None = None
        self._inquiry: asyncio.Task[None] | None = None
        self._is_leaving = False
        self._gives_up = asyncio.Event()  # there is no more time to wait for a supervisor
        self._ending: asyncio.Future[Shutdown] = self._loop.create_future()

    async def run(self) -> Shutdown:
        """Gives the supervisor's order to exit, or one whose exit code says why there was none."""
        allow_many_open_files()
        report_loop_errors(self._loop, self._on_own_error)
        self._heed_signals(("SIGTERM", CTRL_C, *signals.hang_up()))
        self._tasks.spawn(self._serve_supervisors())
        ending = await self._ending
        self._tasks.cancel()
        if self._agent:
            await self._agent.close(self._leave_workspace)
        else:
            self._leave_workspace()
        shutil.rmtree(self._compile_cache, ignore_errors=True)
        return ending

    def stop_waiting(self) -> None:
        """Exits without waiting for the slice to save, or for a supervisor."""
        self._gives_up.set()

    async def _serve_supervisors(self) -> None:
        wait = self._wait_or(FIRST_WAIT_SECONDS)
        while found := await self._unless_given_up(self._find_supervisor(wait)):
            channel, welcome = found
            if self._holds_another_run(welcome):
                logger.warning("this supervisor runs %s; saving the last run's snapshot first", welcome.run_dir)
                channel.close()
                await self._rescue.ask()
                self._rescue.plan = None
                continue
            agent = await self._join(channel, welcome)
            if self._is_leaving or self._gives_up.is_set() or not self._spec.rejoins:
                break
            wait = self._wait_or(timing.new_supervisor_wait(agent.settings.policy))
            logger.warning("the connection to the supervisor has ended; killed the workers, and kept the snapshots")
            await agent.wait_for_processes(agent.settings.policy.timeouts.kill)  # the next ones need their devices
        if self._rescue.is_unsupervised.is_set():
            await self._rescue.ask()
        preempted = self._agent.settings.policy.exit_codes.preempted if self._agent else 128 + signal.SIGTERM
        self._end(Shutdown(preempted if self._is_leaving else os.EX_UNAVAILABLE))

    def _holds_another_run(self, welcome: Welcome) -> bool:
        """A new lineage in the same directory is a rewind or a fresh start, which must not be undone."""
        plan = self._rescue.plan
        return plan is not None and plan.lineage != welcome.lineage and plan.run_dir != welcome.run_dir

    async def _find_supervisor(self, wait: float) -> tuple[Channel, Welcome] | None:
        address, deadline, reason = self._spec.supervisor, self._loop.time() + wait, ""
        while True:
            try:
                return await off_loop(functools.partial(dialing.dial, address, self._spec.token))
            except OSError as error:
                if isinstance(error, Refusal) and self._agent is None:  # later, there may be a snapshot to save
                    logger.error("cannot join %s: %s", address, error)
                    self._end(Shutdown(os.EX_NOPERM))
                    return None
                if not reason or (isinstance(error, Refusal) and str(error) != reason):
                    logger.info("no supervisor at %s (%s); trying for %s", address, error, format_duration(wait))
                reason = str(error)
            if self._loop.time() >= deadline:
                logger.error("no supervisor at %s within %s (%s); giving up", address, format_duration(wait), reason)
                return None
            await asyncio.sleep(_REDIAL_SECONDS)

    async def _join(self, channel: Channel, welcome: Welcome) -> Agent:
        """Returns once the connection has ended, or the agent has given up."""
        spec, closed = self._spec, asyncio.Event()
        agent = await self._prepare(unpack_policy(welcome.policy), spec.address or channel.connection.getsockname()[0])
        sees_run_dir = await off_loop(functools.partial(dialing.sees_run_dir, welcome.run_dir, welcome.lineage))
        agent.attach(AsyncChannel(channel), self._on_order, closed.set)
        ready = agent.describe()
        agent.send(
            Join(self._instance, spec.name, spec.slice_name, spec.place, ready, sees_run_dir, has_accelerators())
        )
        logger.info("joined the supervisor at %s, as %s", spec.supervisor, spec.name)
        self._expect_pings(agent)
        await self._unless_given_up(closed.wait())
        if self._lease:
            self._lease.cancel()
        if self._inquiry:
            self._inquiry.cancel()
        if closed.is_set():
            self._rescue.is_unsupervised.set()
        return agent

    async def _prepare(self, policy: Policy, host: str) -> Agent:
        """Keeps the fork servers, with all that they have imported, unless the policy has changed."""
        for entry in self._compile_cache.glob("*"):  # on CPU, entries from two versions of a script can deadlock
            entry.unlink()
        earlier, spec = self._agent, self._spec
        if earlier and (earlier.settings.policy, earlier.settings.host) == (policy, host):
            return earlier
        files = earlier.files if earlier else HostFiles(spec.token, policy.slices.lease)
        port = earlier.settings.port if earlier and earlier.settings.host == host else self._listen(host, files)
        if earlier:
            await earlier.close()
        settings = AgentSettings(
            policy, spec.token, host, port, WORKER_MODULE, spec.environment, str(self._compile_cache)
        )
        self._heed_signals(policy.preemption.signals)
        self._agent = Agent(settings, files, self._on_own_error)
        return self._agent

    def _listen(self, host: str, files: HostFiles) -> int:
        def on_request(request: Message, channel: Channel) -> None:
            self._loop.call_soon_threadsafe(self._rescue.on_request, request, channel)

        return Server(self._spec.token, HANDSHAKE_SECONDS, files.find, on_request).listen(host).port

    def _on_order(self, order: Message) -> None:
        if self._lease:
            self._lease.renew()
        if isinstance(order, KeepRecord):
            self._rescue.plan = order.plan
        elif isinstance(order, Shutdown) and order.continues and self._spec.outlasts_launches and not self._is_leaving:
            logger.info("%s; waiting for that", order.reason)
            assert self._agent
            self._agent.detach()
        elif isinstance(order, Shutdown):
            logger.info("%s; exiting", order.reason)
            self._end(order)

    # A silent supervisor.

    def _expect_pings(self, agent: Agent) -> None:
        self._rescue.is_unsupervised.clear()
        self._lease = Lease(timing.fencing_delay(agent.settings.policy), functools.partial(self._on_silence, agent))

    def _on_silence(self, agent: Agent) -> None:
        """The supervisor may be about to give this host up, after which nothing here must step or write."""
        agent.suspend()
        self._rescue.is_unsupervised.set()
        logger.warning("the supervisor is silent; stopped this host's processes until it answers")
        self._inquiry = self._tasks.spawn(self._ask_if_still_joined(agent))

    async def _ask_if_still_joined(self, agent: Agent) -> None:
        """On a new connection, since whatever arrives on the old one may have been sent long ago."""
        spec = self._spec
        deadline = self._loop.time() + self._wait_or(timing.supervisor_silence_limit(agent.settings.policy))
        ask = functools.partial(dialing.ask, spec.supervisor, spec.token, StillJoined(self._instance))
        while self._loop.time() < deadline and not self._is_leaving:
            try:
                is_joined = (await off_loop(ask)).refusal is None
            except (Refusal, ConnectionRefusedError):  # it has gone
                is_joined = False
            except OSError:
                await asyncio.sleep(_REDIAL_SECONDS)
                continue
            if is_joined:
                logger.info("the supervisor answers again; continuing this host's processes")
                self._expect_pings(agent)
                agent.resume()
            else:
                logger.warning("the supervisor has given this host up, or has gone")
                agent.detach()
            return
        logger.error("the supervisor at %s does not answer; giving up", spec.supervisor)
        self._gives_up.set()

    # Leaving.

    def _heed_signals(self, names: Iterable[str]) -> None:
        for name in names:
            self._loop.add_signal_handler(signal.Signals[name], self._on_signal, name)

    def _on_signal(self, name: str) -> None:
        if self._is_leaving:  # a scheduler's signal may come by several routes, so only Ctrl-C counts twice
            if name == CTRL_C:
                self._end(Shutdown(128 + signal.SIGINT))
            return
        self._is_leaving = True
        if self._agent is None or self._rescue.is_unsupervised.is_set():
            logger.warning("received %s, with no supervisor to tell; exiting", name)
            self._gives_up.set()
            return
        timeout = timing.leaving_timeout(self._agent.settings.policy)
        logger.warning("received %s; exiting once the slice has saved, or in %s", name, format_duration(timeout))
        self._agent.send(Leaving())
        if timeout != NEVER:
            self._loop.call_later(timeout, self._gives_up.set)

    def _leave_workspace(self) -> Message | None:
        kept = self._workspace and self._workspace.delete_unless_written()
        return WorkingCopyKept(str(kept)) if kept else None

    def _on_own_error(self, error: BaseException) -> None:
        logger.error("the agent has failed", exc_info=error)
        self._end(Shutdown(os.EX_SOFTWARE))

    def _end(self, ending: Shutdown) -> None:
        if not self._ending.done():
            self._ending.set_result(ending)

    def _wait_or(self, default: float) -> float:
        return default if self._spec.wait is None else self._spec.wait

    async def _unless_given_up(self, work: Coroutine[Any, Any, _Result]) -> _Result | None:
        task, given_up = asyncio.create_task(work), asyncio.create_task(self._gives_up.wait())
        try:
            await asyncio.wait([task, given_up], return_when=asyncio.FIRST_COMPLETED)
            return task.result() if task.done() else None
        finally:
            task.cancel()
            given_up.cancel()
