import asyncio
import functools
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from elastic_fsm.launch.link import Link
from elastic_fsm.launch.local import LocalPool, count_gpus, share_out_gpus
from elastic_fsm.launch.output import Output
from elastic_fsm.launch.plan import Plan
from elastic_fsm.launch.processes import heartbeat_seconds, silence_seconds
from elastic_fsm.launch.pump import MAX_LINE_BYTES, Pump
from elastic_fsm.launch.vault import Generation, Part, Vault
from elastic_fsm.runtime.channel import Channel, SharedFile

from elastic_fsm import ElasticRuntimeError, load_policy
from elastic_fsm.checkpoint.shared_memory import ShardedHostArray


def holding(data):
    file = SharedFile.in_memory()
    os.write(file.fd, data)
    return file


def test_each_worker_gets_gpus_of_its_own(tmp_path):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\nfor n in 0 1 2 3 4 5 6 7; do echo GPU $n: a card; done")
    tool.chmod(0o700)
    host = {"PATH": str(tmp_path)}
    assert [count_gpus(host | more) for more in ({}, {"CUDA_VISIBLE_DEVICES": "4,5"}, {"JAX_PLATFORMS": "cpu"})] == [
        8,
        2,
        0,
    ]
    assert share_out_gpus(Plan((), Path(), slices=2, workers_per_slice=2), 8) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert share_out_gpus(Plan((), Path(), slices=2, devices_per_slice=3), 8) == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(ElasticRuntimeError, match="need 9 GPUs, and this host has 8"):
        share_out_gpus(Plan((), Path(), slices=3, devices_per_slice=3), 8)


@pytest.mark.parametrize("replicates", [True, False])
def test_a_snapshot_outlives_one_loss_and_a_second_only_once_it_is_copied_again(replicates):
    vault = Vault()
    parts = [
        Part(holding(b"%d" % index), (index + hop) % 3, frozenset({str(index)})) for index in range(3) for hop in (0, 1)
    ]
    vault.newest = Generation(5, [], parts)
    vault.lose({0})
    if replicates:
        asyncio.run(vault.replicate([0, 1, 2], functools.partial(LocalPool.copy, None)))
    vault.lose({1})
    found = vault.newest and {os.pread(file.fd, 9, 0) for file in vault.newest.files()}
    assert found == ({b"0", b"1", b"2"} if replicates else None)


def test_a_scattered_array_gives_any_part_and_never_makes_up_a_missing_one():
    whole = np.arange(24).reshape(6, 4)
    array = ShardedHostArray((6, 4), whole.dtype, {((row, row + 2), (0, 4)): whole[row : row + 2] for row in (0, 2)})
    assert np.array_equal(array[slice(1, 4), slice(2, None)], whole[1:4, 2:])
    with pytest.raises(RuntimeError, match="holds 16 of the 24"):
        array[()]


def test_a_link_never_blocks_on_a_frozen_peer_and_keeps_files_with_their_messages():
    async def exchange():
        ours, theirs = socket.socketpair()
        link = Link(ours)
        for number in range(5):
            link.send("note", [holding(b"%d" % number)], text="x" * 500_000)
        messages = iter(Channel(theirs))
        found = [await asyncio.to_thread(next, messages) for _ in range(5)]
        link.close()
        return [(len(message["text"]), os.pread(message["files"][0].fd, 9, 0)) for message in found]

    assert asyncio.run(exchange()) == [(500_000, b"%d" % number) for number in range(5)]


def test_the_private_names_of_jax_are_where_we_look_for_them():
    script = """
from elastic_fsm.training import jax_patches
assert jax_patches.cache_compilations_of_every_process()
assert jax_patches.bind_gloo_to("127.0.0.1")
assert jax_patches.find("jax._src.dispatch", "runtime_tokens").clear
jax_patches.find("jax._src.distributed", "global_state").coordinator_address
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_one_thread_reads_every_pipe_in_whole_lines_to_its_end():
    before, pump, heard = set(threading.enumerate()), Pump(), [[] for _ in range(100)]
    pipes = [pump.pipe(pieces.append) for pieces in heard]
    (thread,) = set(threading.enumerate()) - before
    for piece in (b"a ", b"line\r", b"\nno end"):
        for index in range(len(pipes)):
            os.write(pipes[index].fd, piece)
    os.write(pipes[0].fd, b"x" * 3 * MAX_LINE_BYTES)
    pipes.clear()
    pump.close(60)
    assert not thread.is_alive()
    assert heard[1:] == [[b"a line\r\n", b"no end"]] * 99
    assert b"".join(heard[0]) == b"a line\r\nno end" + b"x" * 3 * MAX_LINE_BYTES
    assert max(map(len, heard[0])) < 2 * MAX_LINE_BYTES


def test_output_is_kept_by_a_supervisor_that_was_started_with_no_stdout(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    Output("[rank 0] ", tmp_path / "log").write(b"a line\n", "stdout")
    assert (tmp_path / "log").read_text() == "a line\n"


@pytest.mark.parametrize("workers", [1, 100, 1024])
@pytest.mark.parametrize("limit", [0.1, 600, float("inf")])
def test_heartbeats_are_bounded_in_all_and_a_few_late_ones_are_no_freeze(workers, limit):
    policy = load_policy("pause_resume")
    beat = heartbeat_seconds(policy, workers)
    assert workers / beat == pytest.approx(min(4 * workers, 400))
    assert 4 * beat <= silence_seconds(policy, workers, limit) < 11
