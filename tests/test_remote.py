"""The parts of the pool for nodes that need no Ray."""

import os
import socket

import pytest
from commands import command

from elastic_fsm.launch.remote import gate
from elastic_fsm.launch.remote.hosts import Host, choose_label, group_hosts
from elastic_fsm.launch.vault import Generation, Part
from elastic_fsm.runtime.channel import SharedFile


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
