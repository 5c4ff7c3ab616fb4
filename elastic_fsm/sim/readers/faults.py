"""Turns the events of nodes into the changes of their slices."""

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from elastic_fsm.sim.readers.nodes import number_nodes
from elastic_fsm.sim.readers.options import ReadOptions, counted
from elastic_fsm.sim.readers.times import time_order
from elastic_fsm.sim.trace import DEFAULT_FACTOR, Change, ChangeKind, Trace

_ENDED_BY_UP = (ChangeKind.DOWN, ChangeKind.NOTICE, ChangeKind.SLOW, ChangeKind.CORRUPT)


class NodeEvents(NamedTuple):
    """The events of a file, stored as columns, which for a million rows take far less memory than tuples."""

    lines: Sequence[int]
    times: Sequence[float]
    names: Sequence[str]
    kinds: Sequence[ChangeKind]
    messages: Sequence[str]
    factors: Mapping[int, float]  # by row, of the `slow` rows that give one

    def in_order(self) -> "NodeEvents":
        order = time_order(self.times)
        if isinstance(order, range):
            return self
        return NodeEvents(
            array("i", map(self.lines.__getitem__, order)),
            array("d", map(self.times.__getitem__, order)),
            [self.names[row] for row in order],
            [self.kinds[row] for row in order],
            [self.messages[row] for row in order],
            {place: self.factors[row] for place, row in enumerate(order) if row in self.factors},
        )


def to_trace(
    log: NodeEvents, options: ReadOptions, notes: Sequence[str], *, are_slices: bool, may_repeat: bool
) -> Trace:
    """Builds the trace from `log`, which is in order of time. A slice is down while any node has an open fault.

    `are_slices` says that the file names slices and not nodes. With `may_repeat`, a second `down` that no `up` matches
    is taken as a repeat of the first, and not as an overlapping outage.
    """
    numbers, per_slice, numbering = number_nodes(log.names, log.lines, are_slices, options)
    places = {name: (number, number // per_slice) for name, number in numbers.items()}
    node_faults = [0] * (options.slices * per_slice)
    slice_faults = [0] * options.slices
    unmatched_ups: Sequence[int] = ()
    overlaps = 0
    repeats = 0
    changes = []
    # The loop may run for millions of rows, so it looks these up once, and bypasses `Change`'s constructor.
    down = ChangeKind.DOWN
    up = ChangeKind.UP
    new = tuple.__new__
    factor_of = log.factors.get
    for row, (time, name, kind, message) in enumerate(zip(log.times, log.names, log.kinds, log.messages, strict=True)):
        if not name:
            changes.append(Change(time, None, kind, message))
            continue
        node, index = places[name]
        if kind is down:
            overlaps += node_faults[node] > 0
            node_faults[node] += 1
            slice_faults[index] += 1
            if slice_faults[index] > 1:
                continue
        elif kind is up:
            closed = 1 if node_faults[node] else 0
            if may_repeat and node_faults[node] > 1:
                unmatched_ups = unmatched_ups or _unmatched_ups(log, numbers)
                closed = max(1, node_faults[node] - unmatched_ups[row])
                repeats += closed - 1
            node_faults[node] -= closed
            slice_faults[index] -= closed
            if slice_faults[index]:
                continue
        changes.append(new(Change, (time, index, kind, message, None, factor_of(row, DEFAULT_FACTOR))))
    if may_repeat:
        repeats += sum(faults - 1 for faults in node_faults if faults)
        node_faults = [min(faults, 1) for faults in node_faults]
    what = "slice" if are_slices else "node"
    remarks = (
        (overlaps - repeats, "outage", f"began on a {what} that was already down; it is up when all have ended"),
        (repeats, "`down` row", f"for a {what} already down, with no `up` to match; taken as a repeat"),
        (sum(node_faults), "outage", "with no end; down for the rest of the trace"),
    )
    found = [f"{counted(count, noun)} {remark}" for count, noun, remark in remarks if count]
    return Trace(options.slices, changes, log.times[-1] if log.times else 0.0, [*notes, *numbering, *found])


def _unmatched_ups(log: NodeEvents, numbers: dict[str, int]) -> Sequence[int]:
    """For each `up` row, how many later `up` rows of its node have no fault or notice of their own to end."""
    spare = array("i", [0]) * len(log.kinds)
    later = dict.fromkeys(numbers.values(), 0)
    for row in reversed(range(len(spare))):
        if (kind := log.kinds[row]) is ChangeKind.UP:
            spare[row] = later[node := numbers[log.names[row]]]
            later[node] += 1
        elif kind in _ENDED_BY_UP and later[node := numbers[log.names[row]]]:
            later[node] -= 1
    return spare
