"""The parts of `cluster/` that need no Ray."""

import socket
from pathlib import Path

import pytest

from elastic_fsm import ElasticRuntimeError
from elastic_fsm.cluster.gpus import count_gpus, share_out_gpus
from elastic_fsm.cluster.hosts import Host, choose_label, explain_grouping, group_hosts, require_listening_head
from elastic_fsm.cluster.project import find_project
from elastic_fsm.supervisor.job import JobSpec


@pytest.mark.parametrize(
    ("variables", "count"), [({}, 8), ({"CUDA_VISIBLE_DEVICES": "4,5"}, 2), ({"JAX_PLATFORMS": "cpu"}, 0)]
)
def test_the_gpus_that_jax_would_see_are_counted(variables, count, tmp_path):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\nfor n in 0 1 2 3 4 5 6 7; do echo GPU $n: a card; done")
    tool.chmod(0o700)
    assert count_gpus({"PATH": str(tmp_path)} | variables) == count


def test_each_worker_gets_gpus_of_its_own():
    assert share_out_gpus(JobSpec((), Path(), slices=2, workers_per_slice=2), 8) == [(0, 1), (2, 3), (4, 5), (6, 7)]
    assert share_out_gpus(JobSpec((), Path(), slices=2, devices_per_slice=3), 8) == [(0, 1, 2), (3, 4, 5)]


def test_too_few_gpus_are_refused():
    with pytest.raises(ElasticRuntimeError, match="need 9 GPUs, and this host has 8"):
        share_out_gpus(JobSpec((), Path(), slices=3, devices_per_slice=3), 8)


@pytest.fixture
def command(tmp_path, monkeypatch):
    for name in "src/train.py", "src/runs/old/journal.jsonl", "src/.venv/journal.jsonl", "src/both", "both", "a.yaml":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    return ["src/train.py", "--config=a.yaml", "both", "--steps", "5", str(tmp_path / "both"), "x" * 5000]


def test_a_project_leaves_out_runs_and_warns_of_paths_that_stay_behind(command, tmp_path, caplog):
    project = find_project(command, None, [tmp_path / "src/new", tmp_path / "elsewhere"])
    assert (project.command[0], [*map(str, project.unsent)]) == ("train.py", ["new", "runs/old"])
    assert [message.split()[0] for message in caplog.messages] == ["'a.yaml'"]


def test_a_project_in_the_working_directory_keeps_its_command(command, caplog):
    assert [*find_project(command, Path(), []).command] == command
    assert not caplog.messages


def test_a_script_outside_the_project_is_refused(command):
    with pytest.raises(ElasticRuntimeError, match="must be inside"):
        find_project(command, Path("src/runs"), [])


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


@pytest.mark.parametrize(
    ("address", "message"), [("head", "HOST:PORT"), ("head:70000", "HOST:PORT"), ("ray://head:10001", "not a URL")]
)
def test_a_malformed_ray_address_is_explained(address, message):
    with pytest.raises(ElasticRuntimeError, match=message):
        require_listening_head(address)


def test_a_ray_address_is_accepted_only_while_something_listens_there():
    with socket.create_server(("127.0.0.1", 0)) as head:
        require_listening_head(address := f"127.0.0.1:{head.getsockname()[1]}")
    with pytest.raises(ElasticRuntimeError, match="no Ray head answers"):
        require_listening_head(address)
