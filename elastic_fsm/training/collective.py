"""Saves for a job of several processes with no supervisor: process 0 gathers the state, and writes it."""

import json
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from elastic_fsm.checkpoint import json_values, serialization
from elastic_fsm.checkpoint.layout import may_differ
from elastic_fsm.checkpoint.serialization import SerializedSnapshot
from elastic_fsm.checkpoint.snapshot import StateSnapshot
from elastic_fsm.runtime.error_to_event import summarize
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.training.snapshot_store import LocalSnapshotStore

if TYPE_CHECKING:
    from elastic_fsm.checkpoint.store import CheckpointStore


def gather(value: Any) -> list[Any]:
    """Each process's JSON value, in every process."""
    data = json.dumps(value).encode()
    with jax.set_mesh(None):
        longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
        padded = data.ljust(max(1024, 1 << longest.bit_length()))  # few lengths, so few compilations
        return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))]


def from_leader(work: Callable[[], Any]) -> Any:
    """Process 0 does the work. All get its JSON result, or all raise."""
    if jax.process_index():
        result, failure = gather(None)[0]
        if failure:
            raise ElasticRuntimeError(f"process 0 cannot go on: {failure}")
        return result
    try:
        result = work()
    except ElasticRuntimeError as error:
        gather([None, summarize(error)])
        raise
    return gather([result, None])[0][0]


class CollectiveSaves(LocalSnapshotStore):
    """Every process makes the same calls at the same steps. All but process 0 keep only a snapshot's step."""

    @property
    def wants_start(self) -> bool:
        return False  # only a new process ever restores

    @property
    def would_wait(self) -> bool:
        return False  # only process 0 knows, and none may skip what the others begin

    def _read(self, checkpoints: "CheckpointStore") -> SerializedSnapshot | None:
        found: list[SerializedSnapshot | None] = []

        def choose() -> int | None:
            found.append(newest := checkpoints.restore())
            return newest.metadata.progress.step if newest else None

        step = from_leader(choose)
        return found[0] if found else None if step is None else checkpoints.read(step)

    def _capture(self, flattened: StateSnapshot, reusable: StateSnapshot | None) -> StateSnapshot:
        leads, leaves, own = jax.process_index() == 0, [], {}
        for leaf in flattened.leaves:
            value = leaf.value
            if isinstance(value, jax.Array) and not may_differ(value):
                whole = _replicated(value).addressable_data(0).block_until_ready()  # one leaf at a time
                value = np.array(whole) if leads else None
            elif not callable(value):
                value = np.array(value) if may_differ(value) else value
                own[leaf.path] = json_values.encode(value)
            leaves.append(replace(leaf, value=value))
        by_process = gather({"position": flattened.metadata.position, "leaves": own})
        metadata, leaves = serialization.join(flattened.metadata, leaves, by_process)
        return replace(flattened, metadata=metadata, leaves=leaves)

    def _put_on_disk(self, checkpoints: "CheckpointStore", snapshot: StateSnapshot, cancelled: threading.Event) -> None:
        if jax.process_index() == 0:
            super()._put_on_disk(checkpoints, snapshot, cancelled)


def _replicated(array: jax.Array) -> jax.Array:
    if array.is_fully_replicated:
        return array
    assert isinstance(array.sharding, NamedSharding)
    return jax.jit(_identity, out_shardings=NamedSharding(array.sharding.mesh, PartitionSpec()))(array)  # type: ignore[no-any-return]


def _identity(array: jax.Array) -> jax.Array:
    return array
