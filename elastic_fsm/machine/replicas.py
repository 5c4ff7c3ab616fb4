"""Compares the checksums of shards that several slices hold, to find a slice that corrupts data in silence."""

import collections
from collections.abc import Iterable

from elastic_fsm.machine.frozen_dataclass import value


@value
class ReplicaChecksum:
    content: str  # shards with the same content must have the same checksum
    slice: int
    crc: int


def outvoted_slices(checksums: Iterable[ReplicaChecksum]) -> frozenset[int] | None:
    """None if all replicas agree. Otherwise the slices that differ from a strict majority, which a tie leaves empty."""
    crcs: dict[str, dict[int, set[int]]] = collections.defaultdict(lambda: collections.defaultdict(set))
    for each in checksums:
        crcs[each.content][each.slice].add(each.crc)
    outvoted: set[int] = set()
    all_agree = True
    for by_slice in crcs.values():
        [(commonest, votes)] = collections.Counter(map(frozenset, by_slice.values())).most_common(1)
        all_agree &= votes == len(by_slice)
        if 2 * votes > len(by_slice):
            outvoted.update(index for index, own in by_slice.items() if own != commonest)
    return None if all_agree else frozenset(outvoted)
