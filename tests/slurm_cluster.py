"""Starts a real one-node Slurm cluster in a temporary directory. It must run under `isolated.sh`."""

import contextlib
import getpass
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from supervision import ENVIRONMENT

PATH = f"{os.environ['PATH']}:/usr/sbin"
IS_INSTALLED = all(shutil.which(name, path=PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch"))

# Slurm delays a requeued job until its credential expires. The short `cred_expire` and `sched_interval` cut that
# delay from minutes to seconds.
CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge.socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName={host} NodeAddr=127.0.0.1 CPUs=16
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class SlurmCluster:
    """Runs Slurm's commands and daemons with the configuration in `directory`."""

    def __init__(self, directory):
        self.directory = directory
        self.environment = ENVIRONMENT | {"SLURM_CONF": str(directory / "slurm.conf"), "PATH": PATH}

    def run(self, *words, cwd=None):
        """Runs a command, which must succeed, and returns its output."""
        done = subprocess.run(list(map(str, words)), env=self.environment, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def start_daemon(self, *words):
        with (self.directory / "log").open("a") as log:
            return subprocess.Popen(list(map(str, words)), env=self.environment, stdout=log, stderr=log)

    def wait_until(self, condition):
        """Polls less often than `support.wait_until`, because each check may start a process."""
        deadline = time.monotonic() + 120
        while not (result := condition()):
            assert time.monotonic() < deadline, (self.directory / "log").read_text()
            time.sleep(0.2)
        return result

    def job_fields(self, job_id):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job_id)))

    def processes(self):
        """Returns every process of this cluster, orphans included, by the configuration path in its environment."""
        found = psutil.process_iter(["environ"])
        return [p for p in found if (p.info["environ"] or {}).get("SLURM_CONF", "").startswith(f"{self.directory}/")]


@contextlib.contextmanager
def one_node():
    with tempfile.TemporaryDirectory() as name:  # pytest's own paths are too long for a socket
        directory = Path(name)
        slurm = SlurmCluster(directory)
        daemons = []
        host = socket.gethostname().partition(".")[0]
        user = getpass.getuser()
        (directory / "slurm.conf").write_text(CONFIGURATION.format(directory=directory, host=host, user=user))
        (directory / "munge.key").touch(0o600)
        (directory / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")]
        try:
            daemons.append(
                slurm.start_daemon("munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *files)
            )
            slurm.wait_until((directory / "munge.socket").exists)
            daemons += [slurm.start_daemon("slurmctld", "-D"), slurm.start_daemon("slurmd", "-D")]
            slurm.wait_until(lambda: slurm.run("sinfo", "--noheader", "--format=%t") == "idle")
            yield slurm
        finally:
            started = {*slurm.processes(), *(psutil.Process(daemon.pid) for daemon in daemons)}
            for process in started:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            for daemon in daemons:
                daemon.wait()
            slurm.wait_until(lambda: not slurm.processes())
