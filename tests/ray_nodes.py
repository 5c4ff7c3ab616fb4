"""A real Ray head and nodes on this machine. Run it only under `isolated.sh`."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

LABEL = "ray.io/tpu-slice-name"


class Nodes:
    def __init__(self, names, **head):
        assert os.environ.get("ELASTIC_FSM_ISOLATED"), "Ray would reach outward"
        from ray.cluster_utils import Cluster

        self.scratch = tempfile.TemporaryDirectory()
        self._size = {"object_store_memory": 80 * 2**20}
        self._cluster = Cluster(
            head_node_args={"num_cpus": 0, "include_dashboard": False} | self._size | head, initialize_head=True
        )
        self.address, self.by_name = self._cluster.address, {}
        for name in names:
            self.add(name, wait=False)

    def add(self, name, wait=True):
        """`a.1` is the second node of the slice `a`."""
        slice_name, _, place = name.partition(".")
        labels = {LABEL: slice_name, "ray.io/tpu-worker-id": place or "0"}
        marked = {"env_vars": {"RAY_NODES_OF": self.address, "TMPDIR": self.scratch.name}}
        # As on separate hosts. Nodes that share this folder each delete the working_dir that another has unpacked.
        own = {"runtime_env_dir_name": f"runtime_resources_{name}"}
        self.by_name[name] = self._cluster.add_node(wait=wait, num_cpus=1, labels=labels, **self._size, **marked, **own)

    def processes(self, name):
        """Its raylet, and all below."""
        raylet = psutil.Process(self.by_name[name].all_processes["raylet"][0].process.pid)
        return [raylet, *raylet.children(recursive=True)]

    def send(self, processes, number):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self, name):
        """Only its raylet, so that the rest must end by themselves."""
        self._cluster.remove_node(self.by_name.pop(name), allow_graceful=False)

    def drain(self, name):
        """As the autoscaler does before a preemption."""
        words = ["--address", self.address, "--node-id", self.by_name[name].node_id, "--reason-message", "a test"]
        program = [sys.executable, "-m", "ray.scripts.scripts", "drain-node"]
        subprocess.run([*program, *words, "--reason", "DRAIN_NODE_REASON_PREEMPTION"], check=True)

    def kill_head(self):
        self._cluster.head_node.kill_gcs_server()

    def ours(self):
        """The processes of ours that are left on the nodes."""
        found = psutil.process_iter(["cmdline", "environ"])
        return [
            process
            for process in found
            if "elastic_fsm.agent" in " ".join(process.info["cmdline"] or ())
            and (process.info["environ"] or {}).get("RAY_NODES_OF") == self.address
        ]

    def are_clean(self):
        return not self.ours() and not any(Path(self.scratch.name).glob("elastic-fsm-*"))

    def close(self):
        self.send(self.ours(), signal.SIGKILL)
        self._cluster.shutdown()
