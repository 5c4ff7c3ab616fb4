"""Each format gives the right slices at the right times, however its file was saved, or says what is wrong."""

import json
import math
import re
from collections import Counter
from dataclasses import fields
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic_fsm.cli.trace_options import read_options
from elastic_fsm.machine.classification import classify_text
from elastic_fsm.sim.readers import ReadOptions, read_trace
from elastic_fsm.sim.readers.options import MAX_BYTES, MAX_LINE, MAX_ROWS
from elastic_fsm.sim.readers.table import CHUNK
from elastic_fsm.sim.trace import ChangeKind, TraceError

ROOT = Path(__file__).parent.parent
PUBLIC = ROOT.parent / "shared" / "data" / "traces"
needs_public_traces = pytest.mark.skipif(not PUBLIC.is_dir(), reason=f"the public traces are not in {PUBLIC}")

HEADER = "time,slice,event\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "trace"

    def read(content, slices=4, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, ReadOptions(slices, **options))

    return read


def changes(trace):
    """The trace as one line: each change's time, slice and kind."""
    return ", ".join(f"{time:.10g} {index} {kind}" for time, index, kind, *_ in trace.changes)


def noted(trace, words):
    return any(words in note for note in trace.notes)


@pytest.mark.parametrize(
    "content",
    [
        HEADER + "90.5,1,down\n3600,1,up\n",
        "\ufeffTime ; Slice ; Event\r\n 90,5 ; 1 ; DOWN \r\n\r\n;;\r\n3.600,0;1;Up",
        "Failures in March,,,\n\nowner\tevent\tslice\ttime\nann\tdown\t1.0\t90.5\n\tup\t1\t3 600\n",
        'sep=,\n"time","slice","event"\r"1m30.5s","1","down"\r"1h","1","up"\r',
        HEADER + '"90,5",1,down\n# a comment, too\n' + HEADER + "1:00:00,1,up,,\nTotal,2,\n",
        "Time (ms),slice_id,event\n90500,1,down\n3.6e6,1,up\n",
        "90.5,1,down\n3600,1,up\n",
        '{"time": 90.5, "slice": 1, "event": "down"}\n\n{"Event": "UP", "Slice": "1", "Time": "1h", "x": [1]}',
        '[\n {"time": 3600, "node": 1, "event": "up"},\n {"time": 90.5, "node": 1, "event": "down"}\n]\n',
        "node,start,end\n1,90.5,3600\nTotal,90.5,3600\n",
        '[{"host": 1, "from": 90.5, "to": 3600}]',
    ],
)
def test_one_outage_however_it_is_written(read, content):
    trace = read(content)
    assert (changes(trace), trace.duration) == ("90.5 1 down, 3600 1 up", 3600)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2024-03-01T23:00:00", "2024-03-02 00:30"),
        ("2024-03-01T23:00:00Z", "2024-03-02T02:30:00+02:00"),
        ("2024-03-01 23:00:00 UTC", "2024-03-01 19:30:00 -0500"),
        ("2024/3/1 23:00", "2024/3/2 0:30"),
        ("12/03/2024 23:00", "13/03/2024 00:30"),
        ("3/12/24 11:00 PM", "3/13/24 12:30 AM"),
        ("01.03.2024 23:00", "02.03.2024 00:30"),
        ("March 1st, 2024 11:00 pm", "02-Mar-24 00:30:00"),
        ("Fri Mar  1 23:00:00 2024", "Sat, 2 Mar 2024 00:30:00"),
        ("1709334000", "1709339400"),
    ],
)
def test_dates_count_from_the_earliest_row(read, first, second):
    trace = read(f'{HEADER}"{second}",0,up\n"{first}",0,down\n')
    assert changes(trace) == "0 0 down, 5400 0 up"
    assert noted(trace, "time 0 is the earliest row") and noted(trace, "1 row earlier than the row above")


@pytest.mark.parametrize(
    ("first", "second", "options", "duration"),
    [
        ("01/02/2024", "01/03/2024", {"date_order": "day-first"}, 29 * 86400),
        ("01/02/2024", "01/03/2024", {"date_order": "month-first"}, 86400),
        ("0", "1,234", {"decimal_mark": "point"}, 1234),
        ("0", "1,234", {"decimal_mark": "comma"}, 1.234),
        ("45352.03125", "45352.5", {"time_unit": "d"}, 40500),
        ("20240301", "20240302", {"time_unit": "s"}, 20240302),
    ],
)
def test_an_option_settles_what_is_ambiguous(read, first, second, options, duration):
    content = f"time;slice;event\n{first};0;down\n{second};0;up\n"
    with pytest.raises(TraceError, match=r"trace:[23]: .*could .*--" + next(iter(options)).replace("_", "-")):
        read(content)
    assert read(content, **options).duration == duration


@pytest.mark.parametrize(
    ("events", "expected", "note"),
    [
        ("down down up up", "0 0 down, 3 0 up", "1 outage began on a slice that was already down"),
        ("down down up", "0 0 down, 2 0 up", "taken as a repeat"),
        ("down down up down up", "0 0 down, 2 0 up, 3 0 down, 4 0 up", "taken as a repeat"),
        ("down down up notice up", "0 0 down, 2 0 up, 3 0 notice, 4 0 up", "taken as a repeat"),
        ("up down", "0 0 up, 1 0 down", "1 outage with no end"),
    ],
)
def test_a_second_down_is_an_overlap_only_if_an_up_matches_it(read, events, expected, note):
    trace = read(HEADER + "".join(f"{time},0,{event}\n" for time, event in enumerate(events.split())))
    assert changes(trace) == expected
    assert noted(trace, note)


def test_ties_keep_the_order_of_the_file(read):
    assert changes(read(HEADER + "9,0,down\n9,0,up\n1,1,down\n")) == "1 1 down, 9 0 down, 9 0 up"


def test_names_are_numbered_by_first_appearance_in_time(read):
    trace = read("time,node,event\n3,c,down\n1,z,down\n2,a,down\n4,Z,up\n5,a,up\n", nodes_per_slice=2)
    assert changes(trace) == "1 0 down, 3 1 down, 5 0 up"
    assert noted(trace, "3 nodes numbered by first appearance, 2 to a slice")


def test_numbered_nodes_keep_their_numbers(read):
    assert changes(read("time,node,event\n1,7,down\n2,02,down\n", nodes_per_slice=2)) == "1 3 down, 2 1 down"


def test_hangs_and_errors_need_no_slice_and_keep_their_messages(read):
    trace = read('time,slice,event,message\n1,,hang\n2,,error,"007\n""b"""\n3,2,error,one, two\n')
    assert changes(trace) == "1 None hang, 2 None error, 3 2 error"
    assert [change.message for change in trace.changes] == ["", '007\n"b"', "one, two"]


def test_a_json_key_may_first_appear_late(read):
    rows = [{"time": 1, "event": "hang"}] * CHUNK + [{"time": 2, "slice": 3, "event": "error", "message": 1.5}]
    assert read("\n".join(map(json.dumps, rows))).changes[-1][:4] == (2, 3, ChangeKind.ERROR, "1.5")


@pytest.mark.parametrize("content", [HEADER, "[]", "start,end,node", "time,count"])
def test_no_rows_is_a_trace_with_no_failures(read, content):
    trace = read(content)
    assert (list(trace.changes), trace.duration) == ([], 0)


def test_infinitehbd_counts_in_days(read):
    fault = {"node_id": "a", "fault_type": {"Class": "GPU", "Desc": "Lost"}}
    rows = [fault | {"event_time": day, "event_type": kind} for day, kind in [(0.5, "fault_start"), (2, "fault_end")]]
    trace = read(json.dumps(rows, indent=2))
    assert (changes(trace), trace.changes[0].message) == ("43200 0 down, 172800 0 up", "GPU: Lost")


@pytest.mark.parametrize("header", ["Cluster|NodeName|TimeStart|TimeEnd|State|Reason|User\n", ""])
def test_slurm_node_events_are_outages(read, header):
    trace = read(
        header + "c||2023-01-01T00:00:00|Unknown||Cluster Registered TRES|\n"
        "c|gpu09|2024-03-01T10:00:00|2024-03-01T10:01:00|DRAIN|fan|root(0)\n"
        "c|gpu09|2024-03-01T10:01:00|2024-03-01T10:02:00|DOWN|fan|noisy|root(0)\n"
        "c|gpu[09-10],login|2024-03-01T11:00:00|Unknown|DOWN*|Not responding|slurm(64030)\n"
    )
    assert changes(trace) == "0 0 down, 120 0 up, 3600 0 down, 3600 1 down, 3600 2 down"
    assert noted(trace, "Slurm") and noted(trace, "skipped 1 row about") and noted(trace, "3 outages with no end")


def test_the_documented_sacctmgr_command_covers_all_time():
    commands = re.findall(r"sacctmgr show event[^`\n]*", (ROOT / "docs/traces.md").read_text())
    assert commands and all("All_Time" in command for command in commands)


def test_slurm_does_not_quote(read):
    trace = read('NodeName|TimeStart|TimeEnd|Reason\na|2024-03-01T10:00:00|Unknown|"bad" fan\n')
    assert trace.changes[0].message == '"bad" fan'


def test_any_table_of_outages_by_naming_its_columns(read):
    content = "Ticket,Opened,Closed,Box,Host\n#1,5,5,b,x\n#2,7,,a,x\n"
    trace = read(content, start_column="opened", end_column="Closed", node_column="box")
    assert changes(trace) == "5 0 down, 5 0 up, 7 1 down"
    with pytest.raises(TraceError, match="no column 'shut'; give --end-column one of 'Ticket', 'Opened'"):
        read(content, start_column="opened", end_column="shut")


TWO_SYSTEMS = "System,node,start,end,state\n20,1,5,6,down\n20,1,6,8,up\n7,2,7,8,DOWN\n20.0,3,8,9,Down\n"


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (["system=7"], "7 2 down, 8 2 up"),
        (["System=20", "state=down"], "5 1 down, 6 1 up, 8 3 down, 9 3 up"),
        (["state != up", "node=1", "node=2"], "5 1 down, 6 1 up, 7 2 down, 8 2 up"),
    ],
)
def test_where_selects_rows(read, where, expected):
    assert changes(read(TWO_SYSTEMS, where=where)) == expected


def test_where_counts_the_rows_and_lists_the_values_that_it_leaves_out(read):
    assert noted(read(TWO_SYSTEMS, where=["system=7"]), "--where left out 3 rows whose 'system' is '20' or '20.0'")


@pytest.mark.parametrize(("cell", "value"), [("2.0E+01", "20"), ("Down.", "down"), ("\uff55\uff50", "up"), ("", "")])
def test_where_matches_other_spellings_of_a_value(read, cell, value):
    assert changes(read(f"tag,node,start,end\n{cell},1,5,6\nx,2,7,8\n", where=[f"tag={value}"])) == "5 1 down, 6 1 up"


@pytest.mark.parametrize(
    "content",
    [
        "site,time,slice,event\nb,never,x,rebooted\na,5,1,down\n",
        '{"site": "b", "time": 1, "event": "?"}\n{"Site": "a", "time": 5, "slice": 1, "event": "down"}',
        "site,time,count\na,0,2\nb,1,0\na,5,1\n",
    ],
)
def test_where_works_in_every_kind_of_table(read, content):
    assert changes(read(content, slices=2, where=["site=a"])) == "5 1 down"


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("sytem=20", "no column 'sytem'; give --where one of 'System', 'node'"),
        ("system=21", "leaves no row, as 'system' holds '20', '20.0' and '7'"),
        ("system", "write COLUMN=VALUE"),
    ],
)
def test_a_slip_in_where_is_refused(read, where, message):
    with pytest.raises(TraceError, match=message):
        read(TWO_SYSTEMS, where=[where])


def test_a_table_that_mixes_systems_or_states_points_to_where(read):
    trace = read(TWO_SYSTEMS, where=["state=down"])
    assert noted(trace, "whether 'System' is '20', '20.0' or '7'; to keep only some, give --where 'System=VALUE'")
    assert not noted(trace, "whether 'state'")


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("node,start,end\n,1,2\n1,5,6\nn/a,3,4\n", "with no node or slice"),
        ("node,start,end\n2,,2\n1,5,6\n2,3,soon\n", "with a missing or unreadable time"),
        ("node,start,end\n2,2,1\n1,5,6\n2,9,0\n", "with the end before the start"),
        (HEADER + "1,,down\n5,1,down\n6,1,up\n7,,up\n", "with no node or slice"),
        (HEADER + "1,0,drained\n5,1,down\n6,1,up\n7,0,add\n", "with an unknown event"),
        (HEADER + "#REF!,0,down\n5,1,down\n6,1,up\n-1,0,up\n", "with a missing or unreadable time"),
        ("time,count\n1,?\n0,2\n5,1\n6,2\n7,\n", "with a missing or unreadable count"),
    ],
)
def test_bad_rows_are_skipped_and_counted_on_request(read, content, problem):
    with pytest.raises(TraceError, match=r"trace:\d: .*--skip-bad-rows"):
        read(content, slices=2)
    trace = read(content, slices=2, skip_bad_rows=True)
    assert (changes(trace), trace.duration) == ("5 1 down, 6 1 up", 6)
    assert noted(trace, f"skipped 2 rows {problem}, the first on line 2")


def test_a_skipped_row_does_not_move_time_zero(read):
    content = "node,start,end\n0,2024-03-01T00:00,1970-01-01T00:00\n1,2024-03-02T00:00,2024-03-02T00:01\n"
    assert changes(read(content, skip_bad_rows=True)) == "0 1 down, 60 1 up"


def test_a_hang_with_no_slice_is_not_a_bad_row(read):
    assert changes(read(HEADER + "1,,hang\n", skip_bad_rows=True)) == "1 None hang"


def test_skipping_every_row_is_refused(read):
    with pytest.raises(TraceError, match="would leave no row: all are rows with no node"):
        read("node,start,end\n,1,2\n", skip_bad_rows=True)


@pytest.mark.parametrize(
    "content",
    [
        "# node start end\n1\t5\t6\n",
        "# Failures of the test cluster\n#node  start (s)  end (s)\n# -----\n\n1\t5\t6\t\n",
        "#\tnode\tstart\tend\n1\t5\t6\n",
        "# node, start, end\n1;5;6\n",
        "# node time event\n1\t5\tdown\n1\t6\tup\n",  # with no header, the time would be the first column
        "# time of event\n" + HEADER + "5,1,down\n6,1,up\n",  # prose, as a header follows
        "# my own log\n5,1,down\n6,1,up\n",
        "#,node,start,end\n1,1,5,6\n",  # a column of row numbers
    ],
)
def test_a_header_may_be_written_as_a_comment(read, content):
    assert changes(read(content)) == "5 1 down, 6 1 up"


def test_a_comment_header_in_unknown_words_is_listed(read):
    content = "# box opened closed\n1\t5\t6\n"
    with pytest.raises(TraceError, match="trace:1: these columns do not make a trace: 'box', 'opened', 'closed'"):
        read(content)
    assert changes(read(content, start_column="opened", end_column="closed", node_column="box")) == "5 1 down, 6 1 up"


def test_a_table_with_rows_for_uptime_is_read_with_where(read):
    header = "# event_id node_id event_type event_start_time event_stop_time event_end_reason\n"
    rows = "0\t1\t1\t1100000000\t1100000500\tNULL\n1\t1\t0\t1100000500\t1100000560\t7\n"
    assert noted(read(header + rows), "whether 'event_type' is '0' or '1'")
    assert changes(read(header + rows, where=["event_type=0"])) == "0 1 down, 60 1 up"


def test_outages_with_the_date_in_its_own_column(read):
    trace = read("date,start,end,node\n2024-03-01,9:00,10:00,a\n2024-03-02,09:00:00,,b\n")
    assert changes(trace) == "0 0 down, 3600 0 up, 86400 1 down"


def test_bamboo_nodes_take_free_slots(read):
    rows = "0,add,a 1000,add,b 2000,add,c 2000,add,d 3000,remove,a 3000,remove,c 4000,remove,b 5000,remove,x"
    trace = read("\r\n".join(rows.split()), slices=2)
    assert (changes(trace), trace.duration) == ("0 1 down, 1 1 up, 3 0 down, 3 0 up, 4 1 down", 5)
    assert noted(trace, "beyond the job's 2 nodes is not needed") and noted(trace, "skipped 1 row")


def test_a_slice_needs_all_its_slots(read):
    trace = read("1000,add,a\n2000,add,b\n3000,remove,a\n4000,remove,b\n", slices=1, nodes_per_slice=2)
    assert changes(trace) == "0 0 down, 2 0 up, 3 0 down"


def test_bamboo_counts_drop_stale_repeats_and_make_up_no_losses(read):
    rows = [(0, 4), (1, 4), (2, 4), (1, 3), (2, 3), (3, 3), (2, 2), (3, 2), (4, 2)]
    trace = read("".join(f"2021-12-10, 13:0{minute}:00, {count}\n" for minute, count in rows))
    assert (changes(trace), trace.duration) == ("60 3 down, 120 2 down", 240)
    assert noted(trace, "skipped 2 rows") and noted(trace, "2 rows at the same time")


def test_counts_are_sorted_by_time(read):
    trace = read("time,count\n30,9\n20,3\n10,3\n", slices=2, nodes_per_slice=2)
    assert changes(trace) == "0 0 down, 0 1 down, 10 0 up, 30 1 up"


def test_skypilot_series_lasts_through_its_last_count(read):
    trace = read('{"metadata": {"gap_seconds": 300}, "data": [1, 4, 4, 0]}', slices=2)
    assert (changes(trace), trace.duration) == ("0 1 down, 300 1 up, 900 0 down, 900 1 down", 1200)


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        (HEADER + "1,0,down\n2,4,down\n3,11,down\n", 3, "slice 4 is out of range.*--slices 12"),
        ("time,node,event\n" + "".join(f"1,{name},down\n" for name in "abcdef"), 6, "'e' does not fit.*--slices 6"),
        (HEADER + "1,-1,down\n", 2, "'-1' is not a slice"),
        (HEADER + "1,,down\n", 2, "names no slice"),
        (HEADER + "1,0,dwon\n", 2, "'dwon' is not an event.*down, up, notice"),
        *((HEADER + f"{time},0,down\n", 2, "is not a time") for time in ("nan", "inf", "1e999", "never", "#REF!")),
        (HEADER + "2024-02-30,0,down\n", 2, "'2024-02-30' is not a time"),
        (HEADER + "-1,0,down\n", 2, "negative"),
        (HEADER + "1,0,down\n1e12,0,up\n", 3, "over 20 years.*--time-unit"),
        (HEADER + "1,0,down\n2024-03-01,0,up\n", 3, "is a date, but"),
        (HEADER + "2024-03-01,0,down\n1,0,up\n", 3, "is a number, but"),
        (HEADER + "2024-03-01T01:00Z,0,down\n2024-03-01T02:00,0,up\n", 3, "no zone"),
        (HEADER + "13/01/2024,0,down\n01/14/2024,0,up\n", 3, "not day-first"),
        ("time;slice;event\n1,5;0;down\n2.5;0;up\n", 3, "decimal comma"),
        ('time,slice,event,message\n1,0,down,"two\nlines"\n2,0,down,"open\n3,0,up,\n', 4, "quoted cell"),
        ("time,count\n1,5,3\n", 2, "3 cells"),
        ("time,count\n1,2.5\n", 2, "not a count"),
        ("foo,bar\n1,2\n", 1, "do not make a trace: 'foo', 'bar'"),
        (",add,a\n1,add,b\n", 1, "do not make a trace"),
        ("  Cluster  NodeName  TimeStart  TimeEnd\n", 1, "sacctmgr show event All_Time -P"),
        ("start,end,node\n5,4,a\n", 2, "'4' is before the start '5'"),
        ("start,end,node\n1,2,\n", 2, "names no slice or node"),
        ("start,end,node\n1,2,a[3-1]\n", 2, "not a host list"),
        ("start,end,node\n1,2,a[1-9999][1-9999]\n", 2, "over 1,000,000 nodes"),
        ('{"time": 1, "event": "hang"}\n{"time": 2, "ev', 2, "not valid JSON"),
        ('[\n{"time": 1, "event": "hang"},\n{"time": true, "event": "hang"}]', 3, "'True' is not a time"),
        ('[{"time": 1, "event": "hang"}', 1, "never ends"),
        ("[1, 2]", 1, "is not a row"),
        pytest.param('{"a":' * 50_000, 1, "nested too deeply", id="deep"),
        ('{"metadata": {}, "data": [1]}', 1, "gap_seconds is missing"),
        (HEADER.encode("utf-16"), 1, "not UTF-8"),
        (b"\x80\x04\x95\x00\x00", 1, "not UTF-8"),
        (" \n", 1, "empty"),
        pytest.param(HEADER + "," * (MAX_LINE + 1), 2, "the line is over", id="long"),
        pytest.param(HEADER + "\n" * (MAX_ROWS + 1), MAX_ROWS + 2, "over 5,000,000 rows", id="many"),
    ],
)
def test_a_refusal_names_the_line_the_cause_and_the_fix(read, content, line, words):
    with pytest.raises(TraceError, match=rf"trace:{line}: .*{words}") as caught:
        read(content)
    assert "; " in str(caught.value)


def test_a_path_that_cannot_be_read_is_refused(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    for path, words in [(tmp_path, "directory"), (tmp_path / "absent", "No such"), (tmp_path / "huge", "256 MiB")]:
        with pytest.raises(TraceError, match=f"{re.escape(str(path))}: .*{words}"):
            read_trace(path, ReadOptions(1))


@pytest.mark.parametrize("options", [{"slices": 0}, {"slices": 10**6}, {"nodes_per_slice": 10**9}, {"time_unit": "y"}])
def test_an_option_out_of_range_is_refused(read, options):
    with pytest.raises(TraceError, match="give"):
        read(HEADER, **options)


_OUTAGES = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 20), st.integers(0, 8)), min_size=1, max_size=10)


@settings(max_examples=60)
@given(_OUTAGES)
def test_a_slice_is_down_while_any_of_its_nodes_is(read, outages):
    table = "node,start,end\n" + "".join(f"{node},{at},{at + length}\n" for node, at, length in outages)
    events = "node,time,event\n" + "".join(f"{n},{at},down\n{n},{at + length},up\n" for n, at, length in outages)
    down = {(node // 2, time) for node, at, length in outages for time in range(at, at + length)}
    for trace in (read(table, 3, nodes_per_slice=2), read(events, 3, nodes_per_slice=2)):
        for index in range(3):
            kinds = [change.kind for change in trace.changes if change.slice == index]
            assert kinds == [ChangeKind.DOWN, ChangeKind.UP] * (len(kinds) // 2)
        assert not trace.duration or math.isclose(trace.availability(), 1 - len(down) / 3 / trace.duration)


_HEADS = [
    HEADER,
    "# node start end\n",
    "start,end,node\n",
    "time;count\n",
    "0,add,a\n",
    '{"time": 1, "event": "hang", "slice": ',
    "[",
]
_PIECES = [*',,,;|\n\n"{}[]#.-: 019', "down", "up", "remove", "5m", "1e9", "2024-03-01", "1/2/24", "10:00", "Z", "²"]


@given(st.sampled_from(_HEADS), st.lists(st.sampled_from(_PIECES), max_size=20), st.booleans())
def test_any_text_is_read_or_refused(read, head, pieces, skip_bad_rows):
    try:
        trace = read(head + "".join(pieces), skip_bad_rows=skip_bad_rows)
    except TraceError as error:
        assert re.search(r"trace:\d+: .+; ", str(error))
    else:
        times = [0, *(change.time for change in trace.changes), trace.duration]
        assert times == sorted(times)


def test_there_is_an_option_for_each_field():
    @click.command()
    @read_options
    def command(**options):
        assert options.keys() == {field.name for field in fields(ReadOptions)} - {"slices"}
        assert ReadOptions(slices=1, **options) == ReadOptions(1)

    assert CliRunner().invoke(command, catch_exceptions=False).exit_code == 0


def test_the_example_trace_has_every_kind_of_event():
    trace = read_trace(ROOT / "examples" / "trace.csv", ReadOptions(8))
    assert trace.duration == 7 * 86400
    assert Counter(change.kind for change in trace.changes).keys() == {"down", "up", "notice", "hang", "error"}
    (error,) = (change for change in trace.changes if change.kind is ChangeKind.ERROR)
    assert classify_text(error.message, "JaxRuntimeError", ()).kind == "transient"


@needs_public_traces
def test_the_infinitehbd_trace_has_its_known_availability():
    trace = read_trace(PUBLIC / "infinitehbd" / "fault_trace.json", ReadOptions(50, 8))
    assert round(trace.availability(), 6) == 0.901560
    assert noted(trace, "231 nodes") and noted(trace, "2 outages began on a node that was already down")


@needs_public_traces
@pytest.mark.parametrize("name", ["p3-trace.csv", "g4dn-trace.csv"])
def test_the_bamboo_traces_keep_every_node_second(name):
    rows = [line.split(",") for line in (PUBLIC / "bamboo" / name).read_text().split()]
    end = int(rows[-1][0])
    alive = sum((end - int(time)) * (1 if event == "add" else -1) for time, event, _ in rows)
    assert math.isclose(read_trace(PUBLIC / "bamboo" / name, ReadOptions(32)).availability(), alive / 32 / end)


@needs_public_traces
def test_the_v100_trace_needs_no_sorting():
    trace = read_trace(PUBLIC / "bamboo" / "v100x1-east1c.txt", ReadOptions(80))
    assert noted(trace, "skipped 15 rows") and not noted(trace, "sorted")
    assert list(dict(trace.healthy()).items())[:4] == [(0, 80), (60, 70), (120, 60), (193, 58)]
