"""Files that list faults: a row for each event, or a row for each outage."""

from array import array

from elastic_fsm.sim.readers.faults import Log, to_trace
from elastic_fsm.sim.readers.nodes import expand_hosts
from elastic_fsm.sim.readers.reading import Reading, Unreadable, check_size, counted, quoted
from elastic_fsm.sim.readers.table import Table, plain
from elastic_fsm.sim.readers.times import disorder, read_times
from elastic_fsm.sim.trace import Kind, Trace

_OURS = {kind.value: kind for kind in Kind}
_INFINITEHBD = {"faultstart": Kind.DOWN, "faultend": Kind.UP}
_NOTHING = {"", "-", "\u2013", "\u2014", "n/a", "#n/a", "na", "nan", "nat", "none", "null"}
_NO_END = _NOTHING | {"unknown", "never", "ongoing", "open"}


def has_membership(table: Table) -> bool:
    return _first_event(table) in ("add", "remove")


def read_events(table: Table, reading: Reading) -> Trace:
    is_infinitehbd = _first_event(table) in _INFINITEHBD
    if is_infinitehbd and table.named("time") == "eventtime":
        table.unit = "d"
    lines, blank = table.lines, [""] * len(table.lines)
    kinds = read_kinds(table, _INFINITEHBD if is_infinitehbd else _OURS)
    times, clock = read_times(table.take_times(), lines, table, reading)
    names = _names(table)
    for row, name in enumerate(names):
        if not name and kinds[row] not in (Kind.HANG, Kind.ERROR):
            cause = f"this `{kinds[row]}` names no slice or node"
            raise Unreadable(lines[row], f"{cause}; name one, as only `hang` and `error` may leave it out")
    notes = [table.summary("InfiniteHBD faults" if is_infinitehbd else "events"), clock, *disorder(times)]
    log = Log(lines, times, names, kinds, table.columns.pop("message", blank)).in_order()
    del times, names, kinds, blank  # where the log is a sorted copy, these would double it
    return to_trace(log, reading, notes, are_slices="slice" in table.names, may_repeat=not is_infinitehbd)


def read_outages(table: Table, reading: Reading) -> Trace:
    is_slurm = (table.named("start"), table.named("node")) == ("timestart", "nodename")
    names, starts, ends = _names(table), _dated(table, "start"), _dated(table, "end")
    if "" in names and not is_slurm:
        raise Unreadable(table.lines[names.index("")], "this outage names no slice or node; name one, or drop the row")
    begun = [row for row, name in enumerate(names) if name]
    ended = [row for row in begun if ends[row].lower() not in _NO_END]
    rows = begun + ended  # on a tie starts come first, so outages that touch are one
    texts = [starts[row] for row in begun] + [ends[row] for row in ended]
    times, clock = read_times(texts, array("i", (table.lines[row] for row in rows)), table, reading)
    start_times = dict(zip(begun, times, strict=False))
    for row, time in zip(ended, times[len(begun) :], strict=True):
        if time < start_times[row]:
            cause = f"the end {quoted(ends[row])} is before the start {quoted(starts[row])}"
            raise Unreadable(table.lines[row], f"{cause}; correct one, or leave the end empty if there is none")
    notes = [table.summary("Slurm node events" if is_slurm else "outages"), clock, *disorder(times[: len(begun)])]
    if skipped := len(names) - len(begun):
        notes.append(f"skipped {counted(skipped, 'row')} about the whole cluster, with no node")
    del starts, ends, texts, start_times

    lines, moments, hosts, kinds, messages = array("i"), array("d"), [], [], []
    reasons = table.columns.get("message")
    for position, (row, time) in enumerate(zip(rows, times, strict=True)):
        is_start = position < len(begun)
        for host in expand_hosts(names[row], table.lines[row]):
            lines.append(table.lines[row])
            moments.append(time)
            hosts.append(host)
            kinds.append(Kind.DOWN if is_start else Kind.UP)
            messages.append(reasons[row] if reasons and is_start else "")
        check_size(len(lines), table.lines[row])
    log = Log(lines, moments, hosts, kinds, messages).in_order()
    return to_trace(log, reading, notes, are_slices="slice" in table.names, may_repeat=False)


def read_kinds(table: Table, known: dict[str, Kind]) -> list[Kind]:
    events = table.columns.pop("event")
    kinds = {}
    for event in dict.fromkeys(events):
        if plain(event) not in known:
            cause = f"{quoted(event)} is not an event here" if event else "the event is missing"
            choices = ", ".join(known).replace("fault", "fault_")
            raise Unreadable(table.lines[events.index(event)], f"{cause}; write one of {choices}")
        kinds[event] = known[plain(event)]
    return list(map(kinds.__getitem__, events))


def _dated(table: Table, role: str) -> list[str]:
    """A time of day belongs to its row's date, where that has a column of its own."""
    times = table.columns.pop(role)
    if dates := table.columns.get("date"):
        return [f"{date} {time}" if ":" in time[:3] else time for date, time in zip(dates, times, strict=True)]
    return times


def _first_event(table: Table) -> str:
    return plain(table.columns["event"][0]) if table.lines else ""


def _names(table: Table) -> list[str]:
    names = table.columns.pop("slice", None) or table.columns.pop("node", None) or [""] * len(table.lines)
    if placeholders := {name for name in set(names) if name and name.lower() in _NOTHING}:
        return ["" if name in placeholders else name for name in names]
    return names
