"""The state path of a run with no supervisor. Each process is its own host, and process 0 is the coordinator too."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass

from elastic_fsm.coordinator.agent_client import AgentClient
from elastic_fsm.coordinator.embedded import EmbeddedCoordinator
from elastic_fsm.machine import timing
from elastic_fsm.policy.model import Policy
from elastic_fsm.rpc import handshake
from elastic_fsm.rpc.agent_messages import AgentReady, Attach
from elastic_fsm.rpc.channel import AsyncChannel, Channel, Link
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.file_messages import Address
from elastic_fsm.rpc.process_messages import WriterSpec
from elastic_fsm.rpc.server import Server
from elastic_fsm.rpc.snapshot_messages import DiscardWanted, FlushEnded, FlushWanted, WriteWanted
from elastic_fsm.rpc.speed_messages import TimeSteps
from elastic_fsm.rpc.storage_messages import StorageSpec
from elastic_fsm.runtime.background_tasks import report_loop_errors
from elastic_fsm.runtime.error_to_event import describe_fault
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.event_queue import EventSink
from elastic_fsm.runtime.history import History
from elastic_fsm.runtime.listeners import ListenerDispatcher
from elastic_fsm.runtime.peers import CONNECT_SECONDS
from elastic_fsm.training.embedded_agent import WORKER, EmbeddedAgent, LoopLink
from elastic_fsm.training.run_context import TimingRequests
from elastic_fsm.training.snapshot_store import SnapshotStore

_CANCEL_SECONDS = 0.2  # a writer that is not blocked on storage ends within this time


@dataclass(frozen=True)
class Peer:
    """One process of the job, as process 0 sees it."""

    slice: int
    address: Address | None = None  # None if it is the only process


class EmbeddedHost:
    """Runs the agent, and in process 0 the coordinator, on a thread of their own. It is a `CheckpointFlusher`."""

    def __init__(
        self, policy: Policy, spec: WriterSpec, has_disk: bool, listeners: ListenerDispatcher, event_queue: EventSink
    ) -> None:
        self.snapshot_store = SnapshotStore(
            policy, send=self._send, token=spec.token, has_disk=has_disk, listeners=listeners, event_queue=event_queue
        )
        self.timing_requests = TimingRequests(self._send)
        self._policy = policy
        self._spec = spec
        self._event_queue = event_queue
        self._agent = EmbeddedAgent(policy, spec, self._on_message, self._on_own_error)
        self._server = Server(spec.token, policy.slices.lease, self._agent.files.find, self._on_attach)
        self._coordinator: EmbeddedCoordinator | None = None
        self._flushed = threading.Event()
        self._closing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        report_loop_errors(self._loop, self._on_own_error)
        self._thread = threading.Thread(target=self._run, name="elastic-fsm saves", daemon=True)
        self._thread.start()

    def listen(self) -> Address:
        """Lets the other processes reach this one."""
        return self._server.listen(self._spec.host)

    def coordinate(
        self, peers: Sequence[Peer], storage: StorageSpec | None, history: History, first_start: Callable[[], float]
    ) -> None:
        """For process 0, which is the first of `peers`."""
        try:
            channels = [self._connect(peer.address) for peer in peers[1:] if peer.address]
        except OSError as error:
            raise ElasticRuntimeError(f"process 0 cannot reach the job's other processes: {error}") from error

        def start() -> None:
            agent_end, coordinator_end = LoopLink.pair()
            links: list[Link] = [coordinator_end, *map(AsyncChannel, channels)]
            hosts = [
                (self._client(f"process {number}", link, peer.address), peer.slice)
                for number, (peer, link) in enumerate(zip(peers, links, strict=True))
            ]
            post = self._event_queue.post
            self._coordinator = EmbeddedCoordinator(self._policy, storage, history, hosts, post, first_start)
            self._agent.attach(agent_end, self._on_disconnect)

        self._on_loop(start)

    def begin_write(self) -> None:
        self._send(WriteWanted())

    def write_again(self) -> None:
        self._send(WriteWanted(is_retry=True))

    def discard_after(self, step: int) -> None:
        self._send(DiscardWanted(step))

    def flush(self) -> None:
        """At the end of a run, waits until the newest snapshot is on disk. A failure is only logged."""
        if self.snapshot_store.has_disk:
            self.snapshot_store.wait_until_reported()
            self._agent.has_heard.clear()
            if self._flushed.is_set():  # process 0 has finished and left already
                return
            self._send(FlushWanted())
            # Process 0 pings the others as it begins, so if it is silent it will write nothing.
            if self._coordinator or self._agent.has_heard.wait(timing.peer_answer_timeout(self._policy)):
                self._flushed.wait()

    def close(self) -> None:
        """Cancels any running write, and frees the snapshots."""
        self._on_loop(self._closing.set)
        self._thread.join()
        self._server.close()
        self.snapshot_store.close()
        wait(self._agent.running_writers(), _CANCEL_SECONDS)

    def is_stuck(self) -> bool:
        """Whether a cancelled write is still blocked on storage, which would stop the process from exiting."""
        return bool(self._agent.running_writers())

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        await self._closing.wait()
        if self._coordinator:
            self._coordinator.close()
        self._agent.close()
        self._flushed.set()

    def _connect(self, address: Address) -> Channel:
        channel = Channel(handshake.connect(address.host, address.port, self._spec.token, CONNECT_SECONDS))
        channel.send(Attach())
        return channel

    def _client(self, name: str, link: Link, address: Address | None) -> AgentClient:
        ready = AgentReady(address.host if address else "", address.port if address else None, free_port=0, files=())
        return AgentClient(name, link, ready, self._policy, output=lambda *_: None, has_lease=False)

    def _on_attach(self, request: Message, channel: Channel) -> None:
        self._on_loop(lambda: self._agent.attach(AsyncChannel(channel), self._on_disconnect))

    def _on_disconnect(self) -> None:
        self._flushed.set()
        self._agent.has_heard.set()

    def _on_message(self, message: Message) -> None:
        if isinstance(message, FlushEnded):
            self._flushed.set()
        elif isinstance(message, TimeSteps):
            self.timing_requests.order = message
        else:
            self.snapshot_store.on_message(message)

    def _send(self, message: Message) -> None:
        self._on_loop(functools.partial(self._agent.from_process, WORKER, message))

    def _on_loop(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the run has ended, and the loop with it
            self._loop.call_soon_threadsafe(callback)

    def _on_own_error(self, error: BaseException) -> None:
        self._event_queue.post(describe_fault(self._policy, error, attempt=None), error)
