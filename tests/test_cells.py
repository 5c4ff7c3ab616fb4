import json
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

HURRIED = {"resume_delay": "10ms", "cooldown": "10ms", "backoff": {"initial": "10ms"}}
NAMES = [f"actor-{index}" for index in range(10)]


@pytest.fixture(autouse=True)
def _own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def server():
    with CellServer(NAMES) as server:
        yield server


def after_more_polls(server):
    lists = server.lists
    wait_until(lambda: server.lists > lists + 5)


def test_killed_cells_come_back_a_hopeless_one_is_quarantined_and_the_rest_are_never_touched(server, caplog):
    first, second, hopeless, operators = (server.cells[name] for name in NAMES[:4])
    hopeless.command = ["false"]
    operators.set(suspend=True)
    pids = {name: server.cells[name].process.pid for name in NAMES[4:]}
    with start_healer(quick("heal_cells", healing=HURRIED), cells_url=server.url):
        for cell in first, second, hopeless:
            cell.kill()
        wait_until(lambda: first.is_alive and second.is_alive and "'actor-2' is quarantined" in caplog.text)
        after_more_polls(server)
    assert [state for name, state in server.patches if name == first.name] == [True, False]
    assert [state for name, state in server.patches if name == hopeless.name] == [True, False] * 5
    assert server.touched() == set(NAMES[:3]) and operators.suspended
    assert pids == {name: server.cells[name].process.pid for name in pids if server.cells[name].is_alive}


def test_it_holds_back_when_most_are_sick(server, caplog):
    for name in NAMES[:6]:
        server.cells[name].kill()
    with start_healer(quick("heal_cells", healing=HURRIED), cells_url=server.url):
        after_more_polls(server)
        assert not server.patches and "holding back for 5m" in caplog.text
        server.cells[NAMES[0]].set(suspend=True)
        wait_until(lambda: all(server.cells[name].is_alive for name in NAMES[1:]))


def test_names_stay_text():
    names = ["a/b", "..", ".", "x?y=1#z", "é %2F\n", "../cells/safe"]
    with CellServer([*names, "safe"]) as server:
        for name in names:
            server.cells[name].kill()
        with start_healer(quick(healing=HURRIED), cells_url=f"{server.url}/api/v1/cells/"):
            wait_until(lambda: all(cell.is_alive for cell in server.cells.values()))
        assert server.touched() == set(names)


MISCHIEF = [
    lambda request: request.reply(500, {"kind": "Status"}),
    lambda request: request.reply(302, b""),
    lambda request: request.wfile.write(b"nonsense\r\n\r\n"),
    lambda request: None,
    lambda request: request.server.closing.wait(),
    lambda request: request.drip(b"HTTP/1.1 200 OK\r\nX-Slow: a"),
    lambda request: request.drip(b"HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\n"),
]
NOT_LISTS = [b"\xff<html>", b"[" * 100_000, b"[]", b'{"items": 3}', b'{"items": [1, null, {"metadata": {"name": []}}]}']


def test_no_reply_ends_or_stalls_it(server):
    server.mischief["GET"] = MISCHIEF + [lambda request, body=body: request.reply(200, body) for body in NOT_LISTS]
    server.mischief["PATCH"] = MISCHIEF[:]
    healing = HURRIED | {"timeout": "300ms", "backoff": {"max": "10ms"}, "quarantine": {"after": "never"}}
    server.cells["actor-0"].kill()
    with start_healer(quick("heal_cells", slices={"probe_timeout": "300ms"}, healing=healing), cells_url=server.url):
        wait_until(lambda: server.cells["actor-0"].is_alive)
    assert server.mischief == {"GET": [], "PATCH": []} and server.touched() == {"actor-0"}


def test_a_dripping_reply_is_let_go(server):
    server.mischief["GET"] = MISCHIEF[-2:]
    for _ in range(2):
        with pytest.raises(TimeoutError, match="no whole reply within"):
            CellApi(server.url, quick(slices={"probe_timeout": "100ms"})).health()


def test_what_counts_as_sick(server):
    def cell(name, phase="Running", suspend=False, **conditions):
        status = {"phase": phase, "conditions": [{"type": k.strip("_"), "status": v} for k, v in conditions.items()]}
        return {"metadata": {"name": name}, "spec": {"suspend": suspend}, "status": status}

    cells = {
        True: [cell("a", Healthy="True", Allocated="False")],
        False: [cell("b", Healthy="False"), cell("c", Healthy="True", Healthy_="False"), cell("d", "Suspended")],
        None: [cell("e", Healthy="Unknown"), cell("f", "Pending"), cell("g", "Suspended", True, Healthy="False")],
    }
    server.mischief["GET"] = [lambda request: request.reply(200, {"items": [c for cs in cells.values() for c in cs]})]
    expected = {each["metadata"]["name"]: verdict for verdict, group in cells.items() for each in group}
    assert CellApi(server.url, quick()).health() == expected


def test_a_dry_run_touches_nothing(server, caplog):
    server.cells["actor-0"].kill()
    with start_healer(quick("heal_cells", healing=HURRIED), cells_url=server.url, dry_run=True):
        wait_until(lambda: "would resume cell 'actor-0'" in caplog.text)
    assert not server.patches


def test_it_takes_the_users_own_functions_even_a_list_that_hangs():
    well, calls, never = {"a": False, "b": True, "c": None}, [], threading.Event()
    lists = iter([never.wait, lambda: ["a"]])

    def resume(name):
        calls.append(("resume", name))
        well[name] = True

    functions = {
        "list_cells": lambda: next(lists, well.copy)(),
        "suspend": lambda name: calls.append(("suspend", name)),
    }
    with start_healer(quick(slices={"probe_timeout": "200ms"}), **functions, resume=resume):
        wait_until(lambda: well["a"])
    never.set()
    assert calls == [("suspend", "a"), ("resume", "a")]


def test_stopping_names_a_cell_that_could_not_be_resumed(server):
    server.cells["actor-0"].kill()
    policy = quick("heal_cells", timeouts={"drain": "100ms"}, healing={"resume_delay": "1h"})
    healer = start_healer(policy, cells_url=server.url)
    wait_until(lambda: server.patches)
    server.mischief["PATCH"] = MISCHIEF[:1] * 100
    assert healer.stop() == {"actor-0"}


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL, "exit"])
def test_a_heal_that_is_cut_short_leaves_no_cell_suspended_for_good(server, tmp_path, ending):
    policy = tmp_path / "policy.yaml"
    policy.write_text(json.dumps({"version": 1, "extends": "heal_cells", "healing": {"resume_delay": "1h"}}))
    (cell := server.cells["actor-0"]).kill()
    server.cells["actor-1"].set(suspend=True)
    job = f"import elastic_fsm as e, sys; e.start_healer({str(policy)!r}, cells_url={server.url!r}); sys.stdin.read()"
    words = (
        ["-c", job]
        if ending == "exit"
        else ["-m", "elastic_fsm", "heal", "--policy", policy, "--cells-url", server.url]
    )
    with subprocess.Popen([sys.executable, *words], stdin=subprocess.PIPE) as process:
        wait_until(lambda: cell.suspended)
        process.stdin.close() if ending == "exit" else process.send_signal(ending)
        assert process.wait() == (-9 if ending == signal.SIGKILL else 0)
    if ending == signal.SIGKILL:
        with start_healer(policy, cells_url=server.url):
            wait_until(lambda: not cell.suspended)
    assert cell.is_alive and server.touched() == {"actor-0"} and not list((tmp_path / "state").rglob("*.json"))


def test_bad_options_get_a_message(server, tmp_path):
    assert "must begin with http://" in command("heal", "--cells-url", "localhost:80", code=2).output
    (other := tmp_path / "notes.json").write_text("{}")
    assert "not a healer's state" in command("heal", "--cells-url", server.url, "--state-file", other, code=2).output
    with pytest.raises(TypeError, match="three functions"):
        start_healer(list_cells=dict)
