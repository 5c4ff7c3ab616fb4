"""`start_healer` and `elastic-fsm heal`, against a model of Miles' cell API."""

import json
import logging
import signal
import subprocess
import sys
import threading

import pytest
from cell_server import CellServer
from commands import command
from support import quick, wait_until

from elastic_fsm import start_healer
from elastic_fsm.healer.cell_api import CellApi
from elastic_fsm.machine.healing import STOPPED

SHORT_WAITS = {"resume_delay": "10ms", "cooldown": "10ms", "backoff": {"initial": "10ms"}}
NAMES = [f"actor-{index}" for index in range(10)]
ONE_HEAL = ["suspend", "resume"]


@pytest.fixture(autouse=True)
def _own_state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def server():
    with CellServer(NAMES) as server:
        yield server


@pytest.fixture
def cell(server):
    return server.cells["actor-0"]


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "elastic_fsm")
    return caplog


def heal(server, healing=None, **options):
    return start_healer(quick("heal_cells", healing=SHORT_WAITS | (healing or {})), cells_url=server.url, **options)


def wait_for_more_polls(server):
    count = server.list_count
    wait_until(lambda: server.list_count > count + 5)


# Healing


def test_a_crashed_cell_which_miles_reports_as_suspended_is_healed(server, cell, log):
    with heal(server):
        cell.crash()
        wait_until(lambda: "cell 'actor-0' is healed" in log.text)
        wait_for_more_polls(server)
    assert "cell 'actor-0' is sick; suspending it" in log.text
    assert cell.is_alive
    assert server.patches == [("actor-0", True), ("actor-0", False)]


def test_a_cell_that_misses_its_heartbeats_is_restarted(server, cell, log):
    hung_process = cell.process
    cell.misses_heartbeats = True
    with heal(server):
        wait_until(lambda: "cell 'actor-0' is healed" in log.text)
    assert cell.is_alive and cell.process is not hung_process
    assert server.calls_to(cell) == ONE_HEAL


def test_a_cell_that_crashes_at_every_start_is_quarantined(server, cell, log):
    cell.crashes_at_start = True
    cell.crash()
    with heal(server):
        wait_until(lambda: "'actor-0' is quarantined after 5 failed heals" in log.text)
        wait_for_more_polls(server)
        assert server.calls_to(cell) == ONE_HEAL * 5


def test_a_cell_whose_resume_was_acknowledged_and_lost_is_healed_again(server, cell, log):
    cell.resumes_to_lose = 1
    cell.misses_heartbeats = True
    with heal(server):
        wait_until(lambda: "cell 'actor-0' is healed" in log.text)
    assert cell.is_alive
    assert server.calls_to(cell) == ONE_HEAL * 2


def test_heals_are_held_back_while_most_cells_are_sick(server, log):
    for name in NAMES[:6]:
        server.cells[name].crash()
    with heal(server):
        wait_for_more_polls(server)
        assert not server.patches
        assert "holding back for 5m" in log.text and "cell 'actor-5' is sick; it is queued" in log.text
        server.cells[NAMES[0]].resume()
        wait_until(lambda: all(cell.is_alive for cell in server.cells.values()))


def test_a_dry_run_touches_nothing_and_leaves_nothing_suspended(server, cell, log):
    cell.crash()
    with heal(server, dry_run=True) as healer:
        wait_until(lambda: "would resume cell 'actor-0'" in log.text)
        assert healer.stop() == set()
    assert not server.patches


def test_the_users_own_functions_work_even_after_a_list_that_hangs_and_one_that_is_malformed():
    health = {"a": False, "b": True, "c": None}
    calls = []
    test_over = threading.Event()
    bad_lists = iter([test_over.wait, lambda: ["a"]])

    def resume(name):
        calls.append(("resume", name))
        health[name] = True

    with start_healer(
        quick(slices={"probe_timeout": "200ms"}),
        list_cells=lambda: next(bad_lists, health.copy)(),
        suspend=lambda name: calls.append(("suspend", name)),
        resume=resume,
    ):
        wait_until(lambda: health["a"])
    test_over.set()
    assert calls == [("suspend", "a"), ("resume", "a")]


# Exemptions


def test_an_exempt_cell_stays_suspended_until_it_is_taken_out_of_the_set(server, cell):
    cell.suspend()
    exempt = {"actor-0"}
    with heal(server, exempt=exempt):
        wait_for_more_polls(server)
        assert not server.patches
        exempt.clear()
        wait_until(lambda: cell.is_alive)


def test_an_operator_can_exempt_a_cell_in_the_file_and_suspend_it_at_once(server, cell, tmp_path, log):
    (file := tmp_path / "exempt").touch()
    with heal(server, exempt_file=file):
        wait_for_more_polls(server)
        file.write_text("# waiting for a new GPU\n\n  actor-0\n")
        cell.suspend()
        wait_for_more_polls(server)
        assert not server.patches
        assert "cell 'actor-0' is exempt" in log.text
        file.write_text("")
        wait_until(lambda: cell.is_alive)


def test_an_exempt_file_that_vanishes_lifts_no_exemption(server, cell, tmp_path, log):
    (file := tmp_path / "exempt").write_text("actor-0\n")
    cell.suspend()
    with heal(server, exempt_file=file):
        file.unlink()
        wait_for_more_polls(server)
    assert not server.patches
    assert log.text.count("its last contents still apply") == 1


def test_an_exempt_cell_in_the_state_file_is_not_resumed(server, cell, tmp_path):
    (file := tmp_path / "state.json").write_text('{"version": 1, "suspended": ["actor-0"]}')
    cell.suspend()
    with heal(server, state_file=file, exempt=["actor-0"]):
        wait_for_more_polls(server)
    assert not server.patches


# The client


def listed_cell(phase, suspend=False, healthy=()):
    conditions = [{"type": "Healthy", "status": status} for status in healthy]
    status = {"phase": phase, "conditions": [{"type": "Allocated", "status": "False"}, *conditions]}
    return {"metadata": {"name": "a"}, "spec": {"suspend": suspend}, "status": status}


@pytest.mark.parametrize(
    ("item", "health"),
    [
        (listed_cell("Running", healthy=["True"]), True),
        (listed_cell("Running", healthy=["False"]), False),
        (listed_cell("Running", healthy=["True", "False"]), False),
        (listed_cell("Running", healthy=["Unknown"]), None),
        (listed_cell("Pending"), None),
        (listed_cell("Suspended", suspend=True), STOPPED),
        (listed_cell("Suspended"), STOPPED),
    ],
)
def test_the_health_of_a_listed_cell(server, item, health):
    server.faults["GET"] = [lambda request: request.reply(200, {"items": [item]})]
    assert CellApi(server.url, quick()).health() == {"a": health}


def test_a_name_that_looks_like_part_of_a_url_reaches_only_its_own_cell():
    names = ["a/b", "..", ".", "x?y=1#z", "é %2F\n", "../cells/safe"]
    with CellServer([*names, "safe"]) as server:
        for name in names:
            server.cells[name].crash()
        with start_healer(quick(healing=SHORT_WAITS), cells_url=f"{server.url}/api/v1/cells/"):
            wait_until(lambda: all(cell.is_alive for cell in server.cells.values()))
        assert server.touched() == set(names)


def server_error(request):
    request.reply(500, {"kind": "Status"})


ENDLESS_REPLIES = [
    lambda request: request.trickle(b"HTTP/1.1 200 OK\r\nX-Slow: a"),
    lambda request: request.trickle(b"HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\n"),
]
BAD_REPLIES = [
    server_error,
    lambda request: request.reply(302, b""),
    lambda request: request.wfile.write(b"nonsense\r\n\r\n"),
    lambda request: None,
    lambda request: request.server.closing.wait(),
    *ENDLESS_REPLIES,
]
BAD_LISTS = [b"\xff<html>", b"[" * 100_000, b"[]", b'{"items": 3}', b'{"items": [1, null, {"metadata": {"name": []}}]}']


def test_no_bad_reply_ends_or_stalls_the_healer(server, cell):
    server.faults["GET"] = BAD_REPLIES + [lambda request, body=body: request.reply(200, body) for body in BAD_LISTS]
    server.faults["PATCH"] = BAD_REPLIES[:]
    healing = SHORT_WAITS | {"timeout": "300ms", "backoff": {"max": "10ms"}, "quarantine": {"after": "never"}}
    cell.crash()
    with start_healer(quick("heal_cells", slices={"probe_timeout": "300ms"}, healing=healing), cells_url=server.url):
        wait_until(lambda: cell.is_alive)
    assert server.faults == {"GET": [], "PATCH": []}
    assert server.touched() == {"actor-0"}


@pytest.mark.parametrize("reply", ENDLESS_REPLIES, ids=["headers", "body"])
def test_a_reply_that_never_ends_times_out(server, reply):
    server.faults["GET"] = [reply]
    with pytest.raises(TimeoutError, match="no whole reply within"):
        CellApi(server.url, quick(slices={"probe_timeout": "100ms"})).health()


# Stopping


def start_a_heal_that_never_resumes(server, cell, drain="1m"):
    cell.crash()
    policy = quick("heal_cells", timeouts={"drain": drain}, healing={"resume_delay": "1h"})
    healer = start_healer(policy, cells_url=server.url)
    wait_until(lambda: server.patches)
    return healer


def test_stopping_repeats_a_resume_that_was_lost(server, cell):
    cell.resumes_to_lose = 1
    healer = start_a_heal_that_never_resumes(server, cell)
    assert healer.stop() == set()
    assert cell.is_alive


def test_stopping_names_a_cell_whose_every_resume_is_lost(server, cell):
    cell.resumes_to_lose = 1000
    healer = start_a_heal_that_never_resumes(server, cell, drain="200ms")
    assert healer.stop() == {"actor-0"}


def test_stopping_names_a_cell_whose_every_resume_is_refused(server, cell):
    healer = start_a_heal_that_never_resumes(server, cell, drain="100ms")
    server.faults["PATCH"] = [server_error] * 100
    assert healer.stop() == {"actor-0"}


def test_a_second_healer_leaves_the_first_ones_state_file_alone(server, cell, tmp_path, log):
    with start_a_heal_that_never_resumes(server, cell):
        (file,) = (tmp_path / "state").rglob("*.json")
        with heal(server):
            wait_until(lambda: "cell 'actor-0' is healed" in log.text)
        assert "another healer is using" in log.text
        assert json.loads(file.read_text()) == {"version": 1, "suspended": ["actor-0"]}


def test_a_stopped_healer_releases_its_state_file(server, log):
    heal(server).stop()
    heal(server).stop()
    assert "another healer" not in log.text


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN, print])
def test_sigterm_is_handled_only_if_the_program_does_not_and_only_while_the_healer_runs(server, handler):
    original = signal.signal(signal.SIGTERM, handler)
    try:
        with heal(server):
            assert (signal.getsignal(signal.SIGTERM) == handler) == (handler != signal.SIG_DFL)
        assert signal.getsignal(signal.SIGTERM) == handler
    finally:
        signal.signal(signal.SIGTERM, original)


@pytest.fixture
def slow_policy(tmp_path):
    """A policy file under which a heal stays between its suspend and its resume."""
    file = tmp_path / "policy.yaml"
    file.write_text("{version: 1, extends: heal_cells, healing: {resume_delay: 1h}}")
    return file


def end_in_mid_heal(server, arguments, end):
    """Runs Python until it has suspended a cell. Then sends the signal `end`, or closes its input if that is None."""
    server.cells["actor-0"].misses_heartbeats = True
    with subprocess.Popen([sys.executable, *arguments], stdin=subprocess.PIPE) as process:
        wait_until(lambda: server.patches)
        if end is None:
            process.stdin.close()
        else:
            process.send_signal(end)
        return process.wait()


@pytest.mark.parametrize("end", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.long)])
def test_the_command_resumes_its_cell_and_no_exempt_one_when_told_to_stop(server, cell, slow_policy, tmp_path, end):
    server.cells["actor-1"].suspend()
    server.cells["actor-2"].suspend()
    (file := tmp_path / "exempt").write_text("actor-2")
    arguments = ["-m", "elastic_fsm", "heal", "--policy", slow_policy, "--cells-url", server.url]
    assert end_in_mid_heal(server, [*arguments, "--exempt", "actor-1", "--exempt-file", file], end) == 0
    assert cell.is_alive
    assert server.touched() == {"actor-0"}
    assert not list((tmp_path / "state").rglob("*.json"))


def job_with_a_healer(server, policy):
    start = f"elastic_fsm.start_healer({str(policy)!r}, cells_url={server.url!r})"
    return ["-c", f"import elastic_fsm, sys; {start}; sys.stdin.read()"]


@pytest.mark.parametrize(("end", "status"), [(None, 0), (signal.SIGTERM, -signal.SIGTERM)], ids=["exit", "sigterm"])
def test_a_job_that_ends_in_mid_heal_resumes_the_cell_first(server, cell, slow_policy, end, status):
    assert end_in_mid_heal(server, job_with_a_healer(server, slow_policy), end) == status
    assert cell.is_alive


def test_a_sigterm_before_start_healer_has_returned_resumes_the_cell_too(server, cell, slow_policy):
    stall = """
import sys
from elastic_fsm.healer.threaded import Healer
start = Healer.__enter__
Healer.__enter__ = lambda healer: (start(healer), sys.stdin.read())
"""
    flag, job = job_with_a_healer(server, slow_policy)
    assert end_in_mid_heal(server, [flag, stall + job], signal.SIGTERM) == -signal.SIGTERM
    assert cell.is_alive


def test_the_next_healer_resumes_at_once_what_a_killed_one_had_suspended(server, cell, slow_policy, tmp_path):
    assert end_in_mid_heal(server, job_with_a_healer(server, slow_policy), signal.SIGKILL) == -signal.SIGKILL
    with start_healer(slow_policy, cells_url=server.url):
        wait_until(lambda: cell.is_alive)
    assert server.calls_to(cell) == ONE_HEAL
    assert not list((tmp_path / "state").rglob("*.json"))


# Bad options


def test_a_url_without_a_scheme_is_refused():
    assert "must begin with http://" in command("heal", "--cells-url", "localhost:80", code=2).output


def test_a_state_file_with_other_contents_is_refused(server, tmp_path):
    (other := tmp_path / "notes.json").write_text("{}")
    assert "not a healer's state" in command("heal", "--cells-url", server.url, "--state-file", other, code=2).output


def test_a_missing_exempt_file_is_refused(server, tmp_path):
    result = command("heal", "--cells-url", server.url, "--exempt-file", tmp_path / "typo", code=2)
    assert "cannot read the exempt file" in result.output


def test_one_name_in_place_of_a_collection_is_refused(server):
    with pytest.raises(TypeError, match="collection of cell names"):
        heal(server, exempt="actor-0")


def test_too_few_functions_are_refused():
    with pytest.raises(TypeError, match="three functions"):
        start_healer(list_cells=dict)
