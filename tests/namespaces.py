"""Hosts on a bridge, each with its own network, host name and process table. They share this machine's files.

Run it only under `isolated.sh`, whose network is the one that the bridge is added to.
"""

import contextlib
import itertools
import os
import signal
import subprocess

import psutil
from support import wait_until

_networks = itertools.count()


def ip(words, *prefix):
    subprocess.run([*prefix, "ip", *words.split()], check=True)


class Host:
    def __init__(self, name, address, interface, bridge):
        self.name, self.address, self._interface = name, address, interface
        # The shell is process 1 there: it reaps orphans, and every other process ends with it.
        spaces = ["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        init = ["bash", "-c", 'hostname "$0"; echo; read', name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._unshare = subprocess.Popen(["unshare", *spaces, *init], **pipes)
        assert self._unshare.stdout.readline()
        [self._init] = psutil.Process(self._unshare.pid).children()
        self._pid_namespace = os.readlink(f"/proc/{self._init.pid}/ns/pid")  # noqa: PTH115
        self.prefix = ["nsenter", f"--target={self._init.pid}", "--net", "--uts", "--pid", "--mount", "--wd=."]
        ip(f"link add {interface} master {bridge} up type veth peer name eth0 netns {self._init.pid}")
        for words in (f"addr add {address}/16 dev eth0", "link set eth0 up", "link set lo up"):
            ip(words, *self.prefix)

    def start(self, *words, **options):
        """Gives a `Popen` that ends as the command does. To signal the command, use `process_of`."""
        return subprocess.Popen([*self.prefix, *map(str, words)], **options)

    def processes(self):
        """All but its process 1, and those that have ended."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                is_here = os.readlink(f"/proc/{process.pid}/ns/pid") == self._pid_namespace  # noqa: PTH115
                if is_here and process != self._init and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found if self.is_up else []

    @property
    def is_up(self):
        return self._unshare.poll() is None

    def cut_off(self):
        """Its packets are dropped in both directions, and no connection is closed."""
        ip(f"link set {self._interface} down")

    def reconnect(self):
        ip(f"link set {self._interface} up")

    def freeze(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()

    def thaw(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess, AttributeError):
                process.resume()
                process.parent().resume()  # nsenter stops with its command

    def kill(self):
        """Its connections close. Call `cut_off` first for a host that loses power."""
        if self.is_up:
            self._init.send_signal(signal.SIGKILL)
            self._unshare.communicate()


class Network:
    """This process is on it too, at `own_address`."""

    def __init__(self):
        assert os.environ.get("ELASTIC_FSM_ISOLATED"), "it would change this machine's own network"
        test_process = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
        self._number = 1 + 60 * test_process + next(_networks) % 60
        self._bridge, self._serials = f"bridge{self._number}", itertools.count(2)
        self.own_address, self.hosts = f"10.{self._number}.0.1", []
        ip(f"link add {self._bridge} address 02:00:00:00:00:{self._number:02x} up type bridge")
        ip(f"addr add {self.own_address}/16 dev {self._bridge}")

    def add_host(self, name):
        serial = next(self._serials)
        address = f"10.{self._number}.{serial // 250}.{serial % 250 + 1}"
        self.hosts.append(Host(name, address, f"veth{self._number}.{serial}.{os.getpid() % 100}", self._bridge))
        return self.hosts[-1]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for host in self.hosts:
            host.kill()
        ip(f"link delete {self._bridge}")


def process_of(started):
    """The command that `Host.start` began."""
    return wait_until(psutil.Process(started.pid).children)[0]
