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

from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.faults import summarize
from elastic_fsm.training import plain, stored
from elastic_fsm.training.layout import may_differ
from elastic_fsm.training.saves import Saves
from elastic_fsm.training.snapshot import Snapshot
from elastic_fsm.training.stored import Stored

if TYPE_CHECKING:
    from elastic_fsm.training.checkpoints import Checkpoints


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


class CollectiveSaves(Saves):
    """Every process makes the same calls at the same steps. All but process 0 keep only a snapshot's step."""

    @property
    def wants_start(self) -> bool:
        return False  # only a new process ever restores

    @property
    def would_wait(self) -> bool:
        return False  # only process 0 knows, and none may skip what the others begin

    def _read(self, checkpoints: "Checkpoints") -> Stored | None:
        found: list[Stored | None] = []

        def choose() -> int | None:
            found.append(newest := checkpoints.restore())
            return newest.bookmark.progress.step if newest else None

        step = from_leader(choose)
        return found[0] if found else None if step is None else checkpoints.read(step)

    def _capture(self, surveyed: Snapshot, donor: Snapshot | None) -> Snapshot:
        leads, leaves, own = jax.process_index() == 0, [], {}
        for leaf in surveyed.leaves:
            value = leaf.value
            if isinstance(value, jax.Array) and not may_differ(value):
                whole = _replicated(value).addressable_data(0).block_until_ready()  # one leaf at a time
                value = np.array(whole) if leads else None
            elif not callable(value):
                value = np.array(value) if may_differ(value) else value
                own[leaf.path] = plain.encode(value)
            leaves.append(replace(leaf, value=value))
        by_process = gather({"position": surveyed.bookmark.position, "leaves": own})
        bookmark, leaves = stored.join(surveyed.bookmark, leaves, by_process)
        return replace(surveyed, bookmark=bookmark, leaves=leaves)

    def _put_on_disk(self, checkpoints: "Checkpoints", snapshot: Snapshot, given_up: threading.Event) -> None:
        if jax.process_index() == 0:
            super()._put_on_disk(checkpoints, snapshot, given_up)


def _replicated(array: jax.Array) -> jax.Array:
    if array.is_fully_replicated:
        return array
    assert isinstance(array.sharding, NamedSharding)
    return jax.jit(_identity, out_shardings=NamedSharding(array.sharding.mesh, PartitionSpec()))(array)  # type: ignore[no-any-return]


def _identity(array: jax.Array) -> jax.Array:
    return array
