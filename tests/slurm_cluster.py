"""Starts a real Slurm cluster whose nodes are hosts from `namespaces.py`. It must run under `isolated.sh`."""

import contextlib
import getpass
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from namespaces import Network

PATH = f"{os.environ['PATH']}:/usr/sbin"
IS_INSTALLED = all(shutil.which(name, path=PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch"))
CPUS, GPUS = 4, 2  # of each node, as far as Slurm knows

# Slurm delays a requeued job until its credential expires. The short `cred_expire` and `sched_interval` cut that
# delay from minutes to seconds. A job in the partition `urgent` preempts the others.
CONFIGURATION = """\
ClusterName=test
SlurmctldHost=controller({controller})
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
{nodes}
PartitionName=all Nodes=ALL Default=YES GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class SlurmCluster:
    """Runs Slurm's commands and daemons with the configuration in `directory`. `nodes` has each node's host."""

    def __init__(self, directory, network, node_count, environment):
        self.directory = directory
        self.environment = environment | {"SLURM_CONF": str(directory / "slurm.conf"), "PATH": PATH}
        self._controller = network.add_host("controller")
        self.nodes = {name: network.add_host(name) for name in (f"node{index}" for index in range(node_count))}
        self._daemons = []

    def start(self):
        directory = self.directory
        self._write_configuration()
        files = [f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._start_daemon(self._controller, "munged", "-F", "--force", f"--socket={directory}/munge.socket", *files)
        self.wait_until((directory / "munge.socket").exists)
        self._start_daemon(self._controller, "slurmctld", "-D")
        for host in self.nodes.values():
            self._start_daemon(host, "slurmd", "-D")
        self.wait_until(lambda: self.run("sinfo", "--noheader", "--format=%t") == "idle")

    def _write_configuration(self):
        directory = self.directory
        hosts = (self._controller, *self.nodes.values())
        nodes = [f"NodeName={host.name} NodeAddr={host.address} CPUs={CPUS} Gres=gpu:{GPUS}" for host in hosts[1:]]
        fields = {"controller": self._controller.address, "user": getpass.getuser(), "nodes": "\n".join(nodes)}
        (directory / "slurm.conf").write_text(CONFIGURATION.format(directory=directory, **fields))
        (directory / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")  # any device will do
        (directory / "munge.key").touch(0o600)
        (directory / "munge.key").write_bytes(os.urandom(128))
        names = "".join(f"{host.address} {host.name}\n" for host in hosts)
        (directory / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        for host in hosts:
            assert host.start("mount", "--bind", directory / "hosts", "/etc/hosts").wait() == 0

    def _start_daemon(self, host, *words):
        with (self.directory / "log").open("a") as log:
            self._daemons.append(host.start(*words, env=self.environment, stdout=log, stderr=log))

    def reap_daemons(self):
        for daemon in self._daemons:
            daemon.wait()

    def run(self, *words, cwd=None, **variables):
        """Runs a command, which must succeed, and returns its output."""
        environment = self.environment | variables
        done = subprocess.run(list(map(str, words)), env=environment, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def wait_until(self, condition):
        """Polls less often than `support.wait_until`, because each check may start a process."""
        deadline = time.monotonic() + 180
        while not (result := condition()):
            assert time.monotonic() < deadline, (self.directory / "log").read_text()[-5000:]
            time.sleep(0.2)
        return result

    def job_fields(self, job_id):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job_id)))

    def mark_down(self, name):
        """Does at once what Slurm does when a node has been silent for `SlurmdTimeout`."""
        self.run("scontrol", "update", f"NodeName={name}", "State=DOWN", "Reason=test")


@contextlib.contextmanager
def cluster(node_count, environment):
    """Gives a running cluster. Its jobs get `environment`, and all its processes end with their hosts."""
    # pytest's own paths are too long for a socket.
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as after_hosts, Network() as network:
        slurm = SlurmCluster(Path(name), network, node_count, environment)
        after_hosts.callback(slurm.reap_daemons)
        slurm.start()
        yield slurm
