"""The parts of the pool for nodes that need no Ray."""

import asyncio
import os
import socket
from importlib.metadata import version
from pathlib import Path

import pytest
from commands import command
from elastic_fsm.launch.output import Output
from elastic_fsm.launch.pool import describe_end
from elastic_fsm.launch.remote import gate
from elastic_fsm.launch.remote.agent import start_agent
from elastic_fsm.launch.remote.hosts import Host, choose_label, explain_grouping, group_hosts
from elastic_fsm.launch.remote.project import find_project
from elastic_fsm.launch.remote.seats import reach
from elastic_fsm.launch.vault import Generation, Part
from elastic_fsm.runtime.channel import SharedFile

from elastic_fsm import ElasticRuntimeError, load_policy
from elastic_fsm.policy.packing import pack_policy


@pytest.fixture(scope="module")
def served():
    file, controls = SharedFile.in_memory(), []
    os.write(file.fd, data := os.urandom(3_000_000))
    return gate.Gate("127.0.0.1", "token", 60, controls.append, {7: file}.get).address, data, controls


def test_a_file_is_given_to_whoever_knows_the_token(served):
    address, data, _ = served
    for _ in range(2):
        file = gate.fetch(address, "token", 60, 7)
        assert os.pread(file.fd, 2 * len(data), 0) == data
    with pytest.raises(OSError, match="closed"):
        gate.fetch(address, "token", 60, 8)


@pytest.mark.parametrize("number", [gate.CONTROL, 7])
def test_a_wrong_token_gets_nothing(served, number):
    address, _, controls = served
    with pytest.raises(OSError, match="closed"):
        gate.enter(address, "another run's", 60, number)
    assert not controls


def test_a_silent_node_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(TimeoutError):
        gate.fetch(server.getsockname(), "token", 0.05, 7)


def test_a_node_that_is_told_to_end_is_lost_before_its_worker_is(tmp_path, monkeypatch):
    """Else the next attempt would start on it, and one loss would cost two retries."""
    (tmp_path / "role.py").write_text("def main(channel, *_):\n    channel.send('up')\n    channel.receive()")
    monkeypatch.chdir(tmp_path)
    policy, heard = load_policy("pause_resume"), []
    order = {"version": version("elastic-fsm"), "token": "token", "policy": pack_policy(policy), "host": "127.0.0.1"}
    agent, address = start_agent(order | {"role": "role", "environment": {"PYTHONPATH": str(tmp_path)}})

    async def end_it():
        node = await reach(address, "token", policy)
        node.on_loss = lambda reason: heard.append("node")
        worker = node.fork({}, Output("", tmp_path / "log"))
        worker.listen(lambda message: (heard.append(message["kind"]), agent.stdin.close()))
        await worker.exited
        await node.close()
        return describe_end(worker)

    with agent:
        assert asyncio.run(end_it()) == "was lost with its node (its agent is ending)"
    assert heard == ["up", "node", "gone"]


def test_a_project_leaves_out_runs_and_warns_of_paths_that_stay_behind(tmp_path, monkeypatch, caplog):
    for name in "src/train.py", "src/runs/old/journal.jsonl", "src/.venv/journal.jsonl", "src/both", "both", "a.yaml":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    words = ["src/train.py", "--config=a.yaml", "both", "--steps", "5", str(tmp_path / "both"), "x" * 5000]
    project = find_project(words, None, [tmp_path / "src/new", tmp_path / "elsewhere"])
    assert (project.command[0], [*map(str, project.unsent)]) == ("train.py", ["new", "runs/old"])
    assert [message.split()[0] for message in caplog.messages] == ["'a.yaml'"]
    caplog.clear()
    assert [*find_project(words, Path(), []).command] == words and not caplog.messages
    with pytest.raises(ElasticRuntimeError, match="must be inside"):
        find_project(words, Path("src/runs"), [])


def test_too_few_slices_are_explained():
    hosts = [Host("a", "", {"rack": "1"}, {}), Host("b", "", {}, {}), Host("head", "", {}, {}, is_head=True)]
    assert explain_grouping(hosts, "rakc", None) == "no node has the label rakc; did you mean 'rack'?"
    assert explain_grouping(hosts, "rack", 1).endswith("without that label are not used: 1")


def grouped(*hosts):
    return {name: [host.id for host in group] for name, group in group_hosts(hosts, choose_label(hosts)).items()}


def test_nodes_group_by_label_in_the_order_of_their_places():
    def tpu(name, place):
        return Host(f"{name}{place}", "", {"ray.io/tpu-slice-name": name, "ray.io/tpu-worker-id": str(place)}, {})

    head = Host("head", "", {}, {"CPU": 8}, is_head=True)
    assert grouped(head, tpu("b", 0), tpu("a", 10), tpu("a", 9)) == {"a": ["a9", "a10"], "b": ["b0"]}
    assert grouped(tpu("a", 0), Host("own", "", {"elastic-fsm/slice": "x"}, {})) == {"x": ["own"]}


def test_without_labels_each_node_that_can_compute_is_a_slice_and_the_head_is_the_last():
    head, idle, cpu = Host("a", "", {}, {"CPU": 8}, is_head=True), Host("b", "", {}, {}), Host("c", "", {}, {"CPU": 1})
    assert [*grouped(head, idle, cpu)] == ["c", "a"]
    assert [*grouped(head, cpu, Host("d", "", {}, {"GPU": 8}))] == ["d"]


def test_a_reader_gets_its_own_slices_parts_and_only_what_they_lack():
    parts = [
        Part(f"{name} on {keeper}", keeper, frozenset(name))
        for name, keeper in [("rx", 0), ("x", 1), ("ry", 1), ("y", 0), ("r", 2)]
    ]
    generation = Generation(1, [], parts)
    assert generation.files(1) == ["ry on 1", "x on 1"]
    assert generation.files(5) == generation.files() == ["rx on 0", "ry on 1"]


@pytest.mark.parametrize(("address", "message"), [("head", "HOST:PORT"), ("ray://head:10001", "not a URL")])
def test_a_bad_address_gets_a_message(tmp_path, address, message):
    words = ["run", "--policy", "spot", "--slices", 1, "--run-dir", tmp_path, "--ray", address, __file__]
    assert any(text in command(*words, code=1).output for text in (message, "needs Ray"))
