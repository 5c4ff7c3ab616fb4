"""A cluster whose hosts are agents on this machine, each with memory of its own.

As a script it takes the place of `elastic-fsm run`. A host exists for as long as its file in FOLDER/hosts does.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from elastic_fsm import load_policy
from elastic_fsm.agent.processes import python_command
from elastic_fsm.cli.common import log_to_stderr
from elastic_fsm.cluster.hosts import SLICE_LABEL, Host
from elastic_fsm.cluster.nodes import NodeCluster
from elastic_fsm.rpc.channel import Channel
from elastic_fsm.supervisor.job import JobSpec
from elastic_fsm.supervisor.main import supervise


def add_host(folder, name, prefix=()):
    """`a.1` is a host of the slice `a`. `prefix` is a command to start its agent under."""
    (folder / "hosts").mkdir(exist_ok=True)
    (folder / "host").write_text(json.dumps(prefix))
    (folder / "host").rename(folder / "hosts" / name)


def processes_on(folder, name):
    found = psutil.process_iter(["environ"])
    return [each for each in found if (each.info["environ"] or {}).get("TEST_HOST") == str(folder / "hosts" / name)]


def kill_host(folder, name, processes=None):
    """All its processes stop at one moment, and then die."""
    processes = processes or processes_on(folder, name)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    (folder / "hosts" / name).unlink()


class LocalHosts:
    own_address = "127.0.0.1"

    def __init__(self, folder):
        self._files = folder / "hosts"
        (folder / "empty").mkdir(exist_ok=True)  # an agent copies its working directory

    def hosts(self):
        files = sorted(self._files.iterdir())
        return [Host(file.name, self.own_address, {SLICE_LABEL: file.stem}, {}) for file in files]

    def start_agent(self, host, spec, timeout):
        file, (ours, theirs) = self._files / host.id, socket.socketpair()
        with theirs:
            subprocess.Popen(
                [*json.loads(file.read_text()), *python_command("elastic_fsm.agent.main")],
                env=os.environ | {"TEST_HOST": str(file), "TMPDIR": str(self._files.parent)},
                cwd=self._files.parent / "empty",
                stdin=theirs.fileno(),
                start_new_session=True,
            )
        (channel := Channel(ours)).send(spec)
        return channel.close


def main():
    parser = argparse.ArgumentParser()
    for flag in ("--policy", "--run-dir", "--checkpoint-dir"):
        parser.add_argument(flag)
    parser.add_argument("--slices", type=int)
    parser.add_argument("--workers-per-slice", type=int)
    parser.add_argument("command", nargs="+")
    options = parser.parse_args(sys.argv[2:])
    run_dir, policy = Path(options.run_dir), load_policy(options.policy)
    job = JobSpec(
        tuple(options.command),
        run_dir,
        options.slices,
        environment=dict(os.environ),
        workers_per_slice=options.workers_per_slice,
        checkpoint_dir=options.checkpoint_dir,
    )
    log_to_stderr()
    supervise(job, policy, NodeCluster(LocalHosts(run_dir.parent), job, policy, SLICE_LABEL, ()))


if __name__ == "__main__":
    main()
