"""A real Slurm of one node, in a folder of its own. It must run under `isolated.sh`."""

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

# With the short credentials and scheduling interval, a requeue takes seconds and not minutes.
CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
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


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self.environment = ENVIRONMENT | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": PATH}

    def __call__(self, *words, cwd=None):
        done = subprocess.run(list(map(str, words)), env=self.environment, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def start(self, *words):
        with (self.folder / "log").open("a") as log:
            return subprocess.Popen(list(map(str, words)), env=self.environment, stdout=log, stderr=log)

    def until(self, condition):
        """Each look may start a process, so it looks less often than `wait_until`."""
        deadline = time.monotonic() + 120
        while not (result := condition()):
            assert time.monotonic() < deadline, (self.folder / "log").read_text()
            time.sleep(0.2)
        return result

    def job(self, number):
        return dict(re.findall(r"(\w+)=(\S*)", self("scontrol", "show", "job", number)))

    def processes(self):
        """All that it started, orphans too."""
        found = psutil.process_iter(["environ"])
        return [p for p in found if (p.info["environ"] or {}).get("SLURM_CONF", "").startswith(f"{self.folder}/")]


@contextlib.contextmanager
def one_node():
    with tempfile.TemporaryDirectory() as name:  # pytest's own paths are too long for a socket
        slurm, daemons = Slurm(folder := Path(name)), []
        host, user = socket.gethostname().partition(".")[0], getpass.getuser()
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, host=host, user=user))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        try:
            daemons.append(slurm.start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files))
            slurm.until((folder / "munge.socket").exists)
            daemons += [slurm.start("slurmctld", "-D"), slurm.start("slurmd", "-D")]
            slurm.until(lambda: slurm("sinfo", "--noheader", "--format=%t") == "idle")
            yield slurm
        finally:
            started = {*slurm.processes(), *(psutil.Process(daemon.pid) for daemon in daemons)}
            for process in started:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            for daemon in daemons:
                daemon.wait()
            slurm.until(lambda: not slurm.processes())
