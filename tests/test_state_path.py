"""The real snapshot files, replication, writers and readers, for hosts that share this process and its 8 devices."""

import asyncio
import contextlib
import functools
import math
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import bits, quick

from elastic_fsm import load_checkpoint
from elastic_fsm.checkpoint import chunks, snapshot, sources
from elastic_fsm.checkpoint.chunks import DamageError
from elastic_fsm.checkpoint.layout import ActiveMesh, Layout
from elastic_fsm.checkpoint.local_shards import LocalShards
from elastic_fsm.checkpoint.snapshot_buffers import SnapshotBuffers
from elastic_fsm.checkpoint.snapshot_files import SnapshotReader
from elastic_fsm.coordinator.agent_client import AgentClient
from elastic_fsm.coordinator.checkpoints import CheckpointCoordinator
from elastic_fsm.coordinator.directory import Directory
from elastic_fsm.coordinator.hosts import Participant
from elastic_fsm.coordinator.registry import SnapshotRegistry
from elastic_fsm.coordinator.saves import AttemptSaves, Coordinator
from elastic_fsm.machine.actions import StepPlan
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.rpc.agent_messages import AgentReady
from elastic_fsm.rpc.file_messages import KeepFiles
from elastic_fsm.rpc.process_messages import WriterSpec
from elastic_fsm.rpc.server import RangeClient, Server
from elastic_fsm.rpc.snapshot_messages import SnapshotTaken
from elastic_fsm.rpc.storage_messages import StorageSpec
from elastic_fsm.runtime.history import History
from elastic_fsm.training.embedded_agent import WORKER, EmbeddedAgent, LoopLink

SPEC = WriterSpec("127.0.0.1", "token")
AXES = ("slice", "host", "device")


@dataclass(frozen=True)
class Cluster:
    slices: int
    hosts_per_slice: int
    devices_per_host: int

    @property
    def mesh(self):
        shape = self.slices, self.hosts_per_slice, self.devices_per_host
        return Mesh(np.array(jax.devices()[: math.prod(shape)]).reshape(shape), AXES)

    def host_of(self, device):
        return device.id // self.devices_per_host

    def domains(self):
        hosts = np.arange(self.slices * self.hosts_per_slice)
        return hosts.reshape(self.slices if self.slices > 1 else len(hosts), -1).tolist()


class Hosts:
    """It is the coordinator's `Hosts` and `SaveObserver`. The last agent runs no worker, and has the storage."""

    def __init__(self, cluster, run_dir, stack, copies=2):
        self.cluster, self.policy, self._stack = cluster, quick(snapshot={"copies": copies}), stack
        self.agents, self.embedded, self.errors = {}, [], []
        count = cluster.slices * cluster.hosts_per_slice
        clients = [self._start_agent(str(number)) for number in range(count + 1)]
        workers = [
            Participant(each.new_process(""), number // cluster.hosts_per_slice) for number, each in enumerate(clients)
        ]
        self.head, self.registry = clients[-1], SnapshotRegistry(self)
        storage = StorageSpec(str(run_dir), None)
        self.checkpoints = CheckpointCoordinator(
            self.policy, storage, History(), self, self.registry, lambda *_: None, lambda: 1.0
        )
        saves = AttemptSaves(
            Coordinator(self.policy, self, self.registry, self.checkpoints),
            1,
            StepPlan(),
            workers[:-1],
            self,
            self.errors.append,
        )
        for rank, worker in enumerate(workers):
            worker.process.on_message = functools.partial(saves.on_message, rank)

    def _start_agent(self, name):
        agent = EmbeddedAgent(self.policy, SPEC, lambda message: None, self.errors.append)
        server = self._stack.enter_context(contextlib.closing(Server(SPEC.token, 10, agent.files.find)))
        agent_end, coordinator_end = LoopLink.pair()
        ready = AgentReady(SPEC.host, server.listen(SPEC.host).port, 0, ())
        self.agents[name] = AgentClient(name, coordinator_end, ready, self.policy, lambda *_: None, has_lease=False)
        self.agents[name].on_loss = lambda: self.agents.pop(name)
        agent.attach(agent_end, lambda: None)
        self.embedded.append(agent)
        self._stack.callback(agent.close)
        return self.agents[name]

    async def storage_agent(self):
        return self.head

    def on_commit(self, at):
        self._committed.set()

    def on_commit_failed(self, reason):
        self.errors.append(reason)
        self._committed.set()

    async def take(self, state, step=1):
        self._committed, mesh = asyncio.Event(), self.cluster.mesh
        metadata = snapshot.CheckpointMetadata(Progress(step), None, None, {})
        flattened = snapshot.flatten_state(state, metadata, Layout(), ActiveMesh(mesh, list(mesh.devices.flat)))
        for host, agent in enumerate(self.embedded[:-1]):
            shards, buffers = LocalShards(flattened, host, self.cluster.host_of), SnapshotBuffers()
            buffers.fill(shards, flattened)
            infos, files = zip(*buffers.finish(shards), strict=True)
            taken = SnapshotTaken(Progress(step), host, infos, {})
            agent.from_process(WORKER, KeepFiles(tuple(info.name for info in infos), files, taken))
        await asyncio.wait_for(self._committed.wait(), 60)

    def lose(self, hosts):
        for host in hosts:
            self.embedded[host].close()

    async def restore(self, like):
        """As a replacement would, which has no file of its own. Returns None if the snapshot is lost."""
        if (newest := await self.registry.choose_for_restore()) is None:
            return None
        directory = Directory(self.registry.copies(newest), self)
        files = [source for content in newest.contents for source in directory.sources(content, self.head)]
        with contextlib.closing(RangeClient(SPEC.token, 10)) as client:
            saved = sources.open_snapshot(newest.step, newest.digests, SnapshotReader.of(files, {}, client))
            shardings = {leaf.path: each.sharding for leaf, each in zip(saved.leaves, like, strict=True)}
            return snapshot.read_leaves(saved.leaves, shardings)

    def bytes_held(self):
        return sum(file.size for agent in self.embedded for file in agent.files.by_name.values())


def on_hosts(cluster, scenario, **options):
    async def run():
        with tempfile.TemporaryDirectory() as run_dir, contextlib.ExitStack() as stack:
            await scenario(hosts := Hosts(cluster, run_dir, stack, **options), Path(run_dir))
            assert not hosts.errors

    asyncio.run(run())


@contextlib.contextmanager
def chunks_of(size):
    """So that small arrays have many."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK_BYTES", size)
        chunks.chunk_shape.cache_clear()
        yield
    chunks.chunk_shape.cache_clear()


CLUSTERS = [
    Cluster(slices, hosts, devices)
    for slices in range(1, 9)
    for hosts in range(1, 5)
    for devices in (1, 2)
    if slices * hosts * devices <= 8
]
DTYPES = [jnp.float32, jnp.bfloat16, jnp.int8, jnp.uint16, jnp.complex64, jnp.float8_e4m3b11fnuz]


@st.composite
def specs(draw, dimensions):
    """Each axis of the mesh splits some dimension, or none."""
    chosen = {axis: draw(st.sampled_from([*range(dimensions), None])) for axis in draw(st.permutations(AXES))}
    return PartitionSpec(
        *(tuple(axis for axis in chosen if chosen[axis] == each) or None for each in range(dimensions))
    )


@st.composite
def layouts(draw):
    """A cluster, a state on it, and the same state's shapes on another cluster."""
    before, after = draw(st.sampled_from(CLUSTERS)), draw(st.sampled_from(CLUSTERS))
    state, like = [], []
    for seed in range(draw(st.integers(1, 3))):
        dimensions, dtype = draw(st.integers(0, 3)), np.dtype(draw(st.sampled_from(DTYPES)))
        shardings = [NamedSharding(cluster.mesh, draw(specs(dimensions))) for cluster in (before, after)]
        parts = [[840 // size for size in each.shard_shape((840,) * dimensions)] for each in shardings]
        shape = tuple(math.lcm(*both) * draw(st.integers(1, 5)) for both in zip(*parts, strict=True))
        values = np.frombuffer(np.random.default_rng(seed).bytes(math.prod(shape) * dtype.itemsize), dtype).reshape(
            shape
        )
        state.append(jax.make_array_from_callback(shape, shardings[0], values.__getitem__))
        like.append(jax.ShapeDtypeStruct(shape, dtype, sharding=shardings[1]))
    return before, state, like


def assert_same(restored, state, like):
    assert bits(restored) == bits(state)
    assert [leaf.sharding for leaf in restored] == [leaf.sharding for leaf in like]


@settings(max_examples=max(60, settings.default.max_examples // 4))
@given(layouts(), st.sampled_from([64, 1024, 2**22]), st.data())
def test_any_layout_comes_back_on_any_other_with_one_domain_lost_from_memory_and_from_disk(layout, chunk_bytes, data):
    cluster, state, like = layout

    async def scenario(hosts, run_dir):
        await hosts.take(state)
        if len(domains := cluster.domains()) > 1:
            hosts.lose(data.draw(st.sampled_from(domains)))
        assert_same(await hosts.restore(like), state, like)
        assert await hosts.checkpoints.write_newest() is None
        assert_same(load_checkpoint(run_dir, like=like), state, like)

    with chunks_of(chunk_bytes):
        on_hosts(cluster, scenario)


def rows_on(cluster, spec=AXES, mib=3):
    values = np.random.default_rng(0).random((24, mib * 2**18 // 24), np.float32)
    return [jax.device_put(values, NamedSharding(cluster.mesh, PartitionSpec(spec)))]


@pytest.mark.parametrize(
    ("spec", "copies", "held"),
    [(AXES, 1, 1), (AXES, 2, 2), (AXES, 3, 3), (AXES, 8, 4), ("host", 2, 4), (None, 2, 8)],
    ids=["one copy", "two", "three", "more than there are slices", "replicated across slices", "replicated"],
)
def test_only_shards_with_too_few_copies_are_sent(spec, copies, held):
    cluster = Cluster(4, 2, 1)

    async def scenario(hosts, run_dir):
        await hosts.take(state := rows_on(cluster, spec))
        assert hosts.bytes_held() / state[0].nbytes == pytest.approx(held, abs=0.05)

    on_hosts(cluster, scenario, copies=copies)


@pytest.mark.parametrize(
    ("copies", "lost", "survives"), [(1, [0], False), (2, [0, 2], True), (2, [0, 1], False), (3, [0, 1], True)]
)
def test_the_number_of_copies_decides_which_losses_a_snapshot_survives(copies, lost, survives):
    cluster = Cluster(4, 1, 1)

    async def scenario(hosts, run_dir):
        await hosts.take(state := rows_on(cluster))
        hosts.lose(lost)
        assert (await hosts.restore(state) is not None) == survives

    on_hosts(cluster, scenario, copies=copies)


def test_a_damaged_copy_is_passed_over_and_two_are_an_error():
    cluster = Cluster(2, 1, 1)

    def damage(agent):
        for file in agent.files.by_name.values():
            if file.size > 2**20:
                os.pwrite(file.fd, b"flipped", 1000)

    async def scenario(hosts, run_dir):
        await hosts.take(state := rows_on(cluster))
        damage(hosts.embedded[0])
        assert bits(await hosts.restore(state)) == bits(state)
        damage(hosts.embedded[1])
        assert "does not match its checksum" in str(await hosts.checkpoints.write_newest())
        with pytest.raises(DamageError, match=r"state\[0\] does not match its checksum"):
            await hosts.restore(state)

    on_hosts(cluster, scenario)


def test_the_hosts_share_out_a_replicated_array_and_plain_orbax_opens_the_result():
    cluster = Cluster(3, 1, 1)

    async def scenario(hosts, run_dir):
        await hosts.take(state := rows_on(cluster, None, mib=48))
        await hosts.checkpoints.write_newest()
        stores = (run_dir / "checkpoints/1/default").glob("ocdbt.process_*")
        assert [round(sum(file.stat().st_size for file in store.glob("d/*")) / 2**20) for store in stores] == [16] * 3
        with ocp.CheckpointManager(run_dir / "checkpoints") as manager:
            assert bits(manager.restore(1, args=ocp.args.StandardRestore())) == bits(state)

    on_hosts(cluster, scenario)
