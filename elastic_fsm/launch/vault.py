"""The newest committed snapshot, and which slice's memory holds each part of it.

The supervisor keeps the files open, so they outlive their workers. On real hardware a slice's memory goes with
the slice, so it does here too.
"""

import asyncio
import collections
import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from elastic_fsm.runtime.channel import SharedFile

_COPY_BYTES = 2**24

logger = logging.getLogger("elastic_fsm")


@dataclass(frozen=True)
class Part:
    file: SharedFile
    keeper: int | None  # None if it was read from disk
    contents: frozenset[str]


@dataclass(frozen=True)
class Generation:
    step: int
    digests: Sequence[str]  # by rank
    parts: Sequence[Part]

    @property
    def files(self) -> list[SharedFile]:
        return [part.file for part in self.parts]

    @property
    def contents(self) -> frozenset[str]:
        return frozenset().union(*(part.contents for part in self.parts))

    def without(self, slices: Collection[int]) -> "Generation | None":
        """None unless the rest is whole."""
        rest = replace(self, parts=[part for part in self.parts if part.keeper not in slices])
        return rest if rest.contents == self.contents else None


def next_slice(index: int, slices: Sequence[int]) -> int:
    """Which of `slices` keeps the second copy of what `index` holds."""
    return min(slices, key=lambda other: (other <= index, other))


class Vault:
    def __init__(self) -> None:
        self.newest: Generation | None = None

    def lose(self, slices: Collection[int]) -> None:
        if before := self.newest:
            self.newest = before.without(slices)
            if self.newest is None:
                logger.warning("the snapshot of step %d went with the memory of its slices", before.step)

    async def replicate(self, slices: Sequence[int]) -> None:
        """After a loss, copies what only one slice still holds to another, ready for the next loss."""
        before = self.newest
        if before is None or len(slices) < 2:
            return
        keepers = collections.defaultdict(set)
        for part in before.parts:
            for name in part.contents:
                keepers[name].add(part.keeper)
        copies = []
        for part in sorted(before.parts, key=lambda part: os.fstat(part.file.fd).st_size):
            if part.keeper is not None and any(len(keepers[name]) == 1 for name in part.contents):
                copies.append(
                    Part(await asyncio.to_thread(_copy, part.file), next_slice(part.keeper, slices), part.contents)
                )
                for name in part.contents:
                    keepers[name].add(copies[-1].keeper)
        if self.newest is before:
            self.newest = replace(before, parts=[*before.parts, *copies])


def _copy(source: SharedFile) -> SharedFile:
    target = SharedFile.in_memory()
    with open(target.fd, "wb", closefd=False) as file:
        while data := os.pread(source.fd, _COPY_BYTES, file.tell()):
            file.write(data)
    return target
