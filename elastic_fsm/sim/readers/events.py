"""Interprets tables that list faults, with a row for each event or a row for each outage."""

from array import array

from elastic_fsm.sim.readers.faults import NodeEvents, to_trace
from elastic_fsm.sim.readers.nodes import expand_hosts
from elastic_fsm.sim.readers.numbers import parse_number
from elastic_fsm.sim.readers.options import ReadOptions, UnreadableTrace, check_size, counted, quoted
from elastic_fsm.sim.readers.table import TraceTable, normalize
from elastic_fsm.sim.readers.times import disorder_note, read_times
from elastic_fsm.sim.trace import MAX_FACTOR, ChangeKind, Trace

_OWN_EVENTS = {normalize(kind): kind for kind in ChangeKind}
_INFINITEHBD_EVENTS = {"faultstart": ChangeKind.DOWN, "faultend": ChangeKind.UP}
MEMBERSHIP_EVENTS = {"add": ChangeKind.UP, "remove": ChangeKind.DOWN}
FORMATS_BY_EVENT = {word: words for words in (_OWN_EVENTS, _INFINITEHBD_EVENTS, MEMBERSHIP_EVENTS) for word in words}
"""For each event's word, all the words of its format."""

NEED_NO_NODE = (ChangeKind.HANG, ChangeKind.ERROR, ChangeKind.BAD_BATCH, ChangeKind.NAN)
NO_VALUE = {"", "-", "\u2013", "\u2014", "n/a", "#n/a", "na", "nan", "nat", "none", "null"}
NO_END = NO_VALUE | {"unknown", "never", "ongoing", "open"}


def has_membership(table: TraceTable) -> bool:
    """Whether the events are Bamboo's `add` and `remove`, which `capacity` reads."""
    return _first_event(table) in MEMBERSHIP_EVENTS


def read_events(table: TraceTable, options: ReadOptions) -> Trace:
    """Reads a row for each event: our own format, or InfiniteHBD's."""
    is_infinitehbd = _first_event(table) in _INFINITEHBD_EVENTS
    if is_infinitehbd and table.named("time") == "eventtime":
        table.unit = "d"
    lines = table.lines
    blank = [""] * len(table.lines)
    kinds = read_kinds(table, _INFINITEHBD_EVENTS if is_infinitehbd else _OWN_EVENTS)
    times, clock = read_times(table.take_times(), lines, table, options)
    names = _names(table)
    for row, name in enumerate(names):
        if not name and kinds[row] not in NEED_NO_NODE:
            cause = f"this `{kinds[row]}` names no slice or node"
            raise UnreadableTrace(lines[row], f"{cause}; name one, or give --skip-bad-rows")
    notes = [table.summary("InfiniteHBD faults" if is_infinitehbd else "events"), clock, *disorder_note(times)]
    factors = _factors(table, kinds)
    log = NodeEvents(lines, times, names, kinds, table.columns.pop("message", blank), factors).in_order()
    del times, names, kinds, blank  # if the log is a sorted copy, keeping these would double the memory
    return to_trace(log, options, notes, are_slices="slice" in table.names, may_repeat=not is_infinitehbd)


def read_outages(table: TraceTable, options: ReadOptions) -> Trace:
    """Reads a row for each outage, with its start and end: any such table, or Slurm's node events."""
    is_slurm = (table.named("start"), table.named("node")) == ("timestart", "nodename")
    names = _names(table)
    starts = table.dated("start")
    ends = table.dated("end")
    if "" in names and not is_slurm:
        raise UnreadableTrace(
            table.lines[names.index("")], "this outage names no slice or node; name one, or give --skip-bad-rows"
        )
    begun = [row for row, name in enumerate(names) if name]
    ended = [row for row in begun if ends[row].lower() not in NO_END]
    rows = begun + ended  # on a tie starts come first, so outages that touch are one
    texts = [starts[row] for row in begun] + [ends[row] for row in ended]
    times, clock = read_times(texts, array("i", (table.lines[row] for row in rows)), table, options)
    start_times = dict(zip(begun, times, strict=False))
    for row, time in zip(ended, times[len(begun) :], strict=True):
        if time < start_times[row]:
            cause = f"the end {quoted(ends[row])} is before the start {quoted(starts[row])}"
            raise UnreadableTrace(
                table.lines[row], f"{cause}; correct one, leave the end empty, or give --skip-bad-rows"
            )
    notes = [table.summary("Slurm node events" if is_slurm else "outages"), clock, *disorder_note(times[: len(begun)])]
    if skipped := len(names) - len(begun):
        notes.append(f"skipped {counted(skipped, 'row')} about the whole cluster, with no node")
    del starts, ends, texts, start_times, table.columns["start"], table.columns["end"]  # parsed; free their memory

    lines = array("i")
    moments = array("d")
    hosts = []
    kinds = []
    messages = []
    reasons = table.columns.get("message")
    for position, (row, time) in enumerate(zip(rows, times, strict=True)):
        is_start = position < len(begun)
        for host in expand_hosts(names[row], table.lines[row]):
            lines.append(table.lines[row])
            moments.append(time)
            hosts.append(host)
            kinds.append(ChangeKind.DOWN if is_start else ChangeKind.UP)
            messages.append(reasons[row] if reasons and is_start else "")
        check_size(len(lines), table.lines[row])
    log = NodeEvents(lines, moments, hosts, kinds, messages, factors={}).in_order()
    return to_trace(log, options, notes, are_slices="slice" in table.names, may_repeat=False)


def read_kinds(table: TraceTable, known: dict[str, ChangeKind]) -> list[ChangeKind]:
    """Takes the `event` column out of the table, and translates it by `known`."""
    events = table.columns.pop("event")
    kinds = {}
    for event in dict.fromkeys(events):
        if normalize(event) not in known:
            cause = f"{quoted(event)} is not an event here" if event else "the event is missing"
            choices = ", ".join(known).replace("fault", "fault_").replace("badbatch", "bad_batch")
            raise UnreadableTrace(
                table.lines[events.index(event)], f"{cause}; write one of {choices}, or give --skip-bad-rows"
            )
        kinds[event] = known[normalize(event)]
    return list(map(kinds.__getitem__, events))


def _factors(table: TraceTable, kinds: list[ChangeKind]) -> dict[int, float]:
    """Takes the `factor` column out of the table. Only `slow` rows use it."""
    factors = {}
    for row, text in enumerate(table.columns.pop("factor", ())):
        if kinds[row] is not ChangeKind.SLOW or text.lower() in NO_VALUE:
            continue
        number = text.lower().removesuffix("x").removesuffix("\u00d7").strip()
        # A factor is under a thousand, so 1,500 and 1.500 both mean one and a half.
        factor = parse_number(number, "comma" if "," in number else "point")
        if factor is None or not 1 <= factor <= MAX_FACTOR:
            fix = f"write how many times as long a step takes, from 1 to {MAX_FACTOR:g}, such as 2.5"
            raise UnreadableTrace(table.lines[row], f"{quoted(text)} is not a factor; {fix}")
        factors[row] = factor
    return factors


def _first_event(table: TraceTable) -> str:
    return normalize(table.columns["event"][0]) if table.lines else ""


def _names(table: TraceTable) -> list[str]:
    """Takes the column of slices or nodes out of the table. A placeholder such as `n/a` becomes empty."""
    names = table.columns.pop("slice", None) or table.columns.pop("node", None) or [""] * len(table.lines)
    if placeholders := {name for name in set(names) if name and name.lower() in NO_VALUE}:
        return ["" if name in placeholders else name for name in names]
    return names
