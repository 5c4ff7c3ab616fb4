"""The newest committed snapshot, and which slice's memory holds each part of it.

The pool keeps the files open, so they outlive their workers. A lost slice's parts are given up even where its
host is still there, because on real hardware they would go with it.
"""

import bisect
import collections
import contextlib
import functools
import itertools
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from elastic_fsm.launch.pool import File

logger = logging.getLogger("elastic_fsm")


@dataclass(frozen=True)
class Part:
    file: File
    keeper: int | None  # None if it was read from disk
    contents: frozenset[str]


@dataclass(frozen=True)
class Generation:
    step: int
    digests: Sequence[str]  # by rank
    parts: Sequence[Part]

    @functools.cached_property
    def contents(self) -> frozenset[str]:
        return frozenset().union(*(part.contents for part in self.parts))

    @functools.cached_property
    def versions(self) -> Sequence[str]:
        """Each rank's digest, or one for all if they agree."""
        return self.digests if len(set(self.digests)) > 1 else self.digests[:1]

    def files(self, reader: int | None = None) -> list[File]:
        """Enough to make it whole, those in the memory of the slice `reader` first."""
        return [part.file for part in self._cover(itertools.chain(self._by_keeper.get(reader, ()), self._fewest))]

    @functools.cached_property
    def _by_keeper(self) -> dict[int | None, list[Part]]:
        groups = collections.defaultdict(list)
        for part in self._fullest_first:
            groups[part.keeper].append(part)
        return groups

    @functools.cached_property
    def _fullest_first(self) -> list[Part]:
        return sorted(self.parts, key=lambda part: -len(part.contents))

    @functools.cached_property
    def _fewest(self) -> list[Part]:
        return self._cover(self._fullest_first)

    def _cover(self, parts: Iterable[Part]) -> list[Part]:
        chosen, held = [], set[str]()
        for part in parts:
            if not part.contents <= held:
                chosen.append(part)
                held |= part.contents
        return chosen

    def without(self, slices: Collection[int]) -> "Generation | None":
        """None unless the rest is whole."""
        rest = replace(self, parts=[part for part in self.parts if part.keeper not in slices])
        return rest if rest.contents == self.contents else None


def next_slice(index: int, slices: Sequence[int]) -> int:
    """Which of `slices`, which are in order, keeps the second copy of what `index` holds."""
    return slices[bisect.bisect_right(slices, index) % len(slices)]


class Vault:
    def __init__(self) -> None:
        self.newest: Generation | None = None

    def lose(self, slices: Collection[int]) -> None:
        if before := self.newest:
            self.newest = before.without(slices)
            if self.newest is None:
                logger.warning("the snapshot of step %d went with the memory of its slices", before.step)

    async def replicate(self, slices: Sequence[int], copy: Callable[[File, int], Awaitable[File]]) -> None:
        """After a loss, copies what only one slice still holds to another, ready for the next loss."""
        before = self.newest
        if before is None or len(slices) < 2:
            return
        keepers = collections.defaultdict(set)
        for part in before.parts:
            for name in part.contents:
                keepers[name].add(part.keeper)
        copies = []
        for part in sorted(before.parts, key=lambda part: part.file.size):
            if part.keeper is not None and any(len(keepers[name]) == 1 for name in part.contents):
                with contextlib.suppress(OSError):  # a host has gone, which is heard of elsewhere
                    keeper = next_slice(part.keeper, slices)
                    copies.append(Part(await copy(part.file, keeper), keeper, part.contents))
                    for name in part.contents:
                        keepers[name].add(keeper)
        if self.newest is before:
            self.newest = replace(before, parts=[*before.parts, *copies])
