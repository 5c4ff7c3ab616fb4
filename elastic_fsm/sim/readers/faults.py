"""What nodes did, turned into what their slices did."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from elastic_fsm.sim.readers.nodes import number_nodes
from elastic_fsm.sim.readers.options import ReadOptions, counted
from elastic_fsm.sim.readers.times import time_order
from elastic_fsm.sim.trace import Change, ChangeKind, Trace


class NodeEvents(NamedTuple):
    """Columns, which for a million rows take a fraction of the memory of tuples."""

    lines: Sequence[int]
    times: Sequence[float]
    names: Sequence[str]
    kinds: Sequence[ChangeKind]
    messages: Sequence[str]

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
        )


def to_trace(
    log: NodeEvents, options: ReadOptions, notes: Sequence[str], *, are_slices: bool, may_repeat: bool
) -> Trace:
    """A slice is down while any of its nodes has an open fault. `log` is in order of time."""
    numbers, per_slice, numbering = number_nodes(log.names, log.lines, are_slices, options)
    places = {name: (number, number // per_slice) for name, number in numbers.items()}
    on_node, on_slice = [0] * (options.slices * per_slice), [0] * options.slices
    spare_ups: Sequence[int] = ()
    overlaps = repeats = 0
    changes = []
    down, up, new = (
        ChangeKind.DOWN,
        ChangeKind.UP,
        tuple.__new__,
    )  # looked up once, and no call into Python for each row
    for row, (time, name, kind, message) in enumerate(zip(log.times, log.names, log.kinds, log.messages, strict=True)):
        if not name:
            changes.append(Change(time, None, kind, message))
            continue
        node, index = places[name]
        if kind is down:
            overlaps += on_node[node] > 0
            on_node[node] += 1
            on_slice[index] += 1
            if on_slice[index] > 1:
                continue
        elif kind is up:
            closed = 1 if on_node[node] else 0
            if may_repeat and on_node[node] > 1:
                spare_ups = spare_ups or _spare_ups(log, numbers)
                closed = max(1, on_node[node] - spare_ups[row])
                repeats += closed - 1
            on_node[node] -= closed
            on_slice[index] -= closed
            if on_slice[index]:
                continue
        changes.append(new(Change, (time, index, kind, message, None)))
    if may_repeat:
        repeats += sum(faults - 1 for faults in on_node if faults)
        on_node = [min(faults, 1) for faults in on_node]
    what = "slice" if are_slices else "node"
    remarks = (
        (overlaps - repeats, "outage", f"began on a {what} that was already down; it is up when all have ended"),
        (repeats, "`down` row", f"for a {what} already down, with no `up` to match; taken as a repeat"),
        (sum(on_node), "outage", "with no end; down for the rest of the trace"),
    )
    found = [f"{counted(count, noun)} {remark}" for count, noun, remark in remarks if count]
    return Trace(options.slices, changes, log.times[-1] if log.times else 0.0, [*notes, *numbering, *found])


def _spare_ups(log: NodeEvents, numbers: dict[str, int]) -> Sequence[int]:
    """For each `up`, how many later ones on its node have no `down` or `notice` of their own to end."""
    spare, later = array("i", [0]) * len(log.kinds), dict.fromkeys(numbers.values(), 0)
    for row in reversed(range(len(spare))):
        if (kind := log.kinds[row]) is ChangeKind.UP:
            spare[row] = later[node := numbers[log.names[row]]]
            later[node] += 1
        elif kind in (ChangeKind.DOWN, ChangeKind.NOTICE) and later[node := numbers[log.names[row]]]:
            later[node] -= 1
    return spare
