"""Interprets tables that record available capacity: counts of nodes, or nodes that are added and removed."""

import heapq
from collections import OrderedDict
from collections.abc import Sequence
from itertools import groupby

from elastic_fsm.policy.quantities import format_duration
from elastic_fsm.sim.readers.events import MEMBERSHIP_EVENTS, read_kinds
from elastic_fsm.sim.readers.numbers import parse_whole
from elastic_fsm.sim.readers.options import ReadOptions, UnreadableTrace, check_size, counted, quoted
from elastic_fsm.sim.readers.table import TraceTable
from elastic_fsm.sim.readers.times import disorder_note, read_times, time_order
from elastic_fsm.sim.trace import Change, ChangeKind, Trace


def read_counts(table: TraceTable, options: ReadOptions) -> Trace:
    """Reads a series of counts. A count does not say which node was lost, so the highest slices go down first."""
    counts = _counts(table)
    times: Sequence[float]
    if table.gap:
        times = [row * table.gap for row in range(len(counts))]
        duration = len(counts) * table.gap
        notes = [table.summary("SkyPilot capacity series"), f"a count every {format_duration(table.gap)} from time 0"]
    else:
        times, clock = read_times(table.take_times(), table.lines, table, options)
        notes = [table.summary("capacity series"), clock]
        duration = max(times, default=0.0)
    rows = _without_stale_repeats(times, counts)
    if rows is None:
        rows = time_order(times)
        notes += disorder_note(times)
    elif dropped := len(counts) - len(rows):
        notes.append(f"skipped {counted(dropped, 'row')} that only repeated a count past the next reading's time")
    latest = {times[row]: row for row in rows}
    if ties := len(rows) - len(latest):
        notes.append(f"{counted(ties, 'row')} at the same time as another; the last one is used")

    per_slice = 1 if table.named("count") == "slices" else options.nodes_per_slice
    changes: list[Change] = []
    up = options.slices
    if latest and 0 not in latest:
        changes = [Change(0.0, index, ChangeKind.DOWN) for index in range(up)]
        up = 0
    for time, row in latest.items():
        before = up
        up = min(counts[row] // per_slice, options.slices)
        if up != before:
            kind = ChangeKind.UP if up > before else ChangeKind.DOWN
            changes += [Change(time, index, kind) for index in range(min(before, up), max(before, up))]
            check_size(len(changes), table.lines[row])
    if counts:
        notes.append(f"{min(counts):,} to {counted(max(counts), 'node')}, {per_slice} to a slice; the highest go first")
        notes += _capacity_note(max(counts), options.slices * per_slice)
    return Trace(options.slices, changes, duration, notes)


def read_membership(table: TraceTable, options: ReadOptions) -> Trace:
    """Reads Bamboo's `add` and `remove` rows. Names are never reused, so each new node takes the lowest free slot."""
    kinds = read_kinds(table, MEMBERSHIP_EVENTS)
    times, clock = read_times(table.take_times(), table.lines, table, options)
    names = table.columns.get("node") or table.columns.get("slice") or [""]
    if "" in names:
        raise UnreadableTrace(table.lines[names.index("")], "this row names no node; name one, or give --skip-bad-rows")
    slots = _Slots(options)
    peak = 0
    skipped = 0
    for time, rows in groupby(time_order(times), times.__getitem__):
        for row in rows:
            name = names[row].casefold()
            if slots.has(name) == (kinds[row] is ChangeKind.UP):
                skipped += 1
            elif kinds[row] is ChangeKind.UP:
                slots.waiting[name] = None
            else:
                slots.remove(time, name)
        peak = max(peak, len(slots.taken) + len(slots.waiting))
        slots.fill(time)
    nodes = counted(len({name.casefold() for name in names}), "node")
    notes = [
        table.summary("Bamboo nodes added and removed"),
        clock,
        *disorder_note(times),
        f"{nodes}, at most {peak:,} at once, put into free slots, {options.nodes_per_slice} to a slice",
        *_capacity_note(peak, options.slices * options.nodes_per_slice),
    ]
    if skipped:
        notes.append(f"skipped {counted(skipped, 'row')} that added a node twice, or removed one that was not there")
    return Trace(options.slices, slots.changes(), max(times), notes)


class _Slots:
    """The job's places for nodes, `nodes_per_slice` to a slice. A slice is up while all its slots are filled."""

    def __init__(self, options: ReadOptions) -> None:
        self.taken: dict[str, int] = {}
        self.waiting: OrderedDict[str, None] = OrderedDict()  # live nodes that the job has no room for
        self._per_slice = options.nodes_per_slice
        self._free = list(range(options.slices * options.nodes_per_slice))
        self._missing = [options.nodes_per_slice] * options.slices
        self._changes: list[Change] = []

    def has(self, name: str) -> bool:
        return name in self.taken or name in self.waiting

    def remove(self, time: float, name: str) -> None:
        if name in self.waiting:
            del self.waiting[name]
            return
        heapq.heappush(self._free, slot := self.taken.pop(name))
        self._missing[index := slot // self._per_slice] += 1
        if self._missing[index] == 1:
            self._changes.append(Change(time, index, ChangeKind.DOWN))

    def fill(self, time: float) -> None:
        """Moves waiting nodes into the free slots, oldest first."""
        while self._free and self.waiting:
            name, _ = self.waiting.popitem(last=False)
            slot = heapq.heappop(self._free)
            self.taken[name] = slot
            self._missing[index := slot // self._per_slice] -= 1
            if not self._missing[index]:
                self._changes.append(Change(time, index, ChangeKind.UP))

    def changes(self) -> list[Change]:
        """The changes in a trace's convention: slices start up, so those not filled at time 0 go down then."""
        at_start = {change.slice for change in self._changes if not change.time}
        empty = [Change(0.0, index, ChangeKind.DOWN) for index in range(len(self._missing)) if index not in at_start]
        return empty + self._changes[len(at_start) :]


def _counts(table: TraceTable) -> list[int]:
    texts = table.columns["count"]
    counts = {}
    for text in dict.fromkeys(texts):
        if (count := parse_whole(text)) is None:
            cause = f"{quoted(text)} is not a count of nodes" if text else "the count is missing"
            where = f" (item {texts.index(text)} of `data`)" if table.gap else ""
            fix = "write a whole number such as 1200" + ("" if table.gap else ", or give --skip-bad-rows")
            raise UnreadableTrace(table.lines[texts.index(text)], f"{cause}{where}; {fix}")
        counts[text] = count
    return [counts[text] for text in texts]


def _without_stale_repeats(times: Sequence[float], counts: Sequence[int]) -> Sequence[int] | None:
    """The rows in order of time, if dropping stale repeats is enough to order them. Otherwise None.

    Bamboo's V100 file has each count three times, a minute apart, even when the next count comes sooner. Sorting would
    put the stale copies among the new counts, and invent losses that never happened.
    """
    rows: list[int] = []
    for row, time in enumerate(times):
        while len(rows) > 1 and times[rows[-1]] > time and counts[rows[-1]] == counts[rows[-2]]:
            rows.pop()
        if rows and times[rows[-1]] > time:
            return None
        rows.append(row)
    return rows


def _capacity_note(peak: int, needed: int) -> list[str]:
    """A note if the file's largest capacity differs from what the job needs."""
    if peak < needed:
        return [f"the job's {counted(needed, 'node')} never all exist at once"]
    return [f"capacity beyond the job's {counted(needed, 'node')} is not needed"] if peak > needed else []
